"""The terms of the loss, as every format shows them."""

from __future__ import annotations

import math

from gradcli.render import words
from gradcli.render.terminal import Cell, Page, sparkline
from gradcli.report.model import Report, Step, TermRow

COLUMNS = ("term", "multiplier", "value", "grad norm", "cosine")
WIDE_COLUMNS = (*COLUMNS, "notes", "grad norm by module", "formula")
BAR_WIDTH = 8
DOMINATES = 10  # times the norms of all the others
OPPOSES = -0.5  # the cosine with the others' gradient
MOST_MODULES = 6
LEGEND = (
    "The value and the grad norm include the multiplier. The cosine compares the term's gradient "
    "with that of all other terms."
)


def measured(report: Report) -> list[Step]:
    return [step for step in report.applied_steps if step.terms]


def latest(report: Report) -> list[TermRow]:
    return next((step.terms for step in reversed(measured(report))), [])


def title(report: Report) -> str:
    return words.at_step(report, "Terms of the loss", next(reversed(measured(report)), None))


def history(report: Report, row: TermRow) -> dict[int, TermRow]:
    """The same term at each step that has it."""
    return {
        step.step: each
        for step in measured(report)
        for each in step.terms
        if (each.name, each.location) == (row.name, row.location)
    }


def cells(row: TermRow) -> list[str]:
    return [
        row.name + (f" (x{row.count})" if row.count > 1 else ""),
        "-" if row.weight is None else f"{row.weight:.3g}",
        "-" if row.value is None else f"{row.value:.4g}",
        words.number(row.grad_norm),
        "-" if row.cosine is None else f"{round(row.cosine, 2) + 0:+.2f}",
    ]


def standing(row: TermRow, rows: list[TermRow]) -> str:
    """A fact and no fault: only the author knows what balance was meant."""
    others = sum(each.grad_norm or 0 for each in rows if each is not row)
    if row.grad_norm == 0:
        return "no gradient"
    if row.grad_norm and others and row.grad_norm > DOMINATES * others:
        return "dominates"
    return "opposes" if row.cosine is not None and row.cosine < OPPOSES else ""


def reach(row: TermRow) -> str:
    """The modules that a term drives, the strongest first."""
    ranked = sorted(row.modules.items(), key=lambda pair: -pair[1])
    parts = [f"{name} {norm:.2g}" for name, norm in ranked[:MOST_MODULES]]
    more = len(ranked) - MOST_MODULES
    return ", ".join(parts + ([f"and {more} more"] if more > 0 else []))


def wide_cells(report: Report) -> list[list[str]]:
    rows = latest(report)
    return [[*cells(r), r.note or standing(r, rows), reach(r), r.formula] for r in rows]


def add_to(page: Page, report: Report) -> None:
    rows = latest(report)
    if not rows:
        return
    over_time = len(measured(report)) > 1
    largest = max(
        (r.grad_norm for r in rows if r.grad_norm and math.isfinite(r.grad_norm)), default=0
    )
    body: list[list[Cell]] = []
    for row in rows:
        if over_time:
            picture = sparkline([r.grad_norm for r in history(report, row).values()], BAR_WIDTH)
        elif row.grad_norm and math.isfinite(row.grad_norm):
            picture = "▇" * round(BAR_WIDTH * row.grad_norm / largest) or "▁"
        else:
            picture = ""
        body.append([*cells(row), (picture, "cyan"), (standing(row, rows), "yellow")])
    page.gap()
    if len(report.steps) > 1:
        page.line((title(report), "dim"))
    page.table([*COLUMNS, "trend" if over_time else "relative", ""], body, right=(1, 2, 3, 4))
    page.paragraph("", LEGEND, "dim")
    for row in rows:
        page.gap()
        page.line((row.name, "bold"), (f"  {row.location or ''}", "dim"))
        whole, _, definitions = row.formula.partition(", where ")
        page.paragraph("  = ", whole)
        for index, definition in enumerate(filter(None, definitions.split("; "))):
            page.paragraph((" " * 10 if index else "    where ", "dim"), definition, indent=12)
        if row.modules:
            page.paragraph(("  grad norm by module: ", "dim"), reach(row), indent=4)
        if row.note:
            page.paragraph(("  its gradient was not measured: ", "dim"), row.note, indent=4)
