"""Whether a run has learned, and what its probes showed, as every format says it."""

from __future__ import annotations

from gradcli.render import words
from gradcli.render.terminal import Page
from gradcli.report.model import DataRange, Report

OPENINGS = {
    "learned": "the model has learned",
    "not-learned": "the model has not learned so far",
    "unknown": "gradcli cannot tell whether the model has learned",
}
ANSWERS = {True: "Yes", False: "No", None: "Cannot tell"}
DATA_COLUMNS = ("data", "place", "min", "max", "labels ignored", "seen through step")


def lines(report: Report) -> list[tuple[str, str]]:
    """Each has a label and a text."""
    learning = report.learning
    if learning is None:
        return []
    found = [("learning", f"{OPENINGS[learning.verdict]}: {learning.reason}")]
    found += [("probe", f"{p.question} {ANSWERS[p.answer]}: {p.result}") for p in learning.probes]
    if learning.probe_cost:
        found.append(("probe", f"These experiments used {learning.probe_cost}"))
    if learning.conclusion:
        found.append(("conclusion", learning.conclusion))
    return found


def sentences(report: Report) -> list[str]:
    return [f"{label}: {text}" for label, text in lines(report)]


def data_rows(report: Report) -> list[list[str]]:
    """The ranges of the inputs and targets, for a report that shows forward values."""
    if report.learning is None or report.last_watched_step is None:
        return []
    return [_cells(row) for row in report.learning.data]


def _cells(row: DataRange) -> list[str]:
    place = row.location and words.short_place(row.location)
    ends = ("-" if each is None else f"{each:.3g}" for each in (row.min, row.max))
    return [row.role, place or "-", *ends, words.percent(row.ignored), str(row.last_step)]


def add_data_to(page: Page, report: Report) -> None:
    if rows := data_rows(report):
        page.gap()
        page.table(DATA_COLUMNS, rows, right=range(2, len(DATA_COLUMNS)))


def add_to(page: Page, report: Report) -> None:
    for label, text in lines(report):
        page.paragraph((f"{label}: ", "bold"), text, indent=2)
