"""The terminal's table of parameters and their gradients."""

from __future__ import annotations

import math
from collections.abc import Collection

from gradcli.errors import count
from gradcli.render import updates, words
from gradcli.render.folding import FAR, far_from_peers, folded, frozen_apart
from gradcli.render.terminal import STYLES, Cell, Page, level, log_span, trend
from gradcli.render.updates import STANDS_OUT
from gradcli.render.view import merged
from gradcli.report.model import ParameterRow, Report, total_norm

BAR_WIDTH, TREND_WIDTH = 7, 8
WIDE = 100  # columns; a narrower terminal has no room for both the RMS and the update
MARKS = {
    "high": f"high: the gradient is over {FAR} times that of layers of the same shape.",
    "low": f"low: the gradient is under 1/{FAR} of that of layers of the same shape.",
    "fast": f"fast: the update is over {STANDS_OUT} times that of a typical weight matrix.",
    "slow": f"slow: the update is under 1/{STANDS_OUT} of that of a typical weight matrix.",
}


def add_to(page: Page, report: Report) -> None:
    view, latest = page.view, report.applied_steps[-1].parameters
    rows = view.rows(latest)
    if not rows:
        if view.globs:
            page.gap()
            page.line("no parameter matches the filter")
        return
    paces: dict[str, updates.Pace] = {}
    marks: dict[str, str] = {}
    if not view.depth:
        paces = updates.paces(report)
        marks = {name: pace.remark for name, pace in paces.items() if pace.remark}
        marks |= far_from_peers(latest)
    is_chosen = view.every_row or view.globs or view.sort or view.top or view.depth
    rows, frozen = (rows, []) if is_chosen else frozen_apart(rows)
    if report.is_of_a_run and not is_chosen:
        groups = folded(rows, marks)
    else:
        groups = [(row.name, [row.name]) for row in rows]
    page.gap()
    if len(report.steps) > 1 or report.steps[0].step:
        page.paragraph("", updates.title(report, paces), "dim")
    _add_table(page, report, groups, paces, marks)
    legend = _legend(report, bool(paces), {marks.get(name) for name, _ in groups})
    if len(groups) < len(rows):
        legend.append("(N) stands for N parameters of a module; --all lists them.")
    if frozen:
        legend.append(f"{count(len(frozen), 'frozen parameter')} left out; --all lists them.")
    for line in legend:
        page.paragraph("", line, "dim", indent=2)
    for tie in words.ties([*rows, *frozen]):
        page.paragraph(("tied weights: ", "dim"), tie, indent=2)
    if any(row.shard and row.grad for row in rows):
        page.line("sharded gradients are shown only as far as their ranks reported them")


def _add_table(
    page: Page,
    report: Report,
    groups: list[tuple[str, list[str]]],
    paces: dict[str, updates.Pace],
    marks: dict[str, str],
) -> None:
    """Add a row for each group, which is a name and the parameters that it stands for."""
    view = page.view
    history = {
        step.step: {row.name: row for row in view.grouped(step.parameters)}
        for step in report.last_model_steps
    }
    latest = history[max(history)]
    span = log_span((row.grad.rms for row in latest.values() if row.grad), least=3)
    body: list[list[Cell]] = []
    for name, members in groups:
        parts = [latest[member] for member in members]
        row = parts[0] if len(parts) == 1 else merged(name, parts)
        *figures, status = words.cells(row)
        if len(parts) > 1:
            figures[1] = f"({len(parts)})"
        if paces:
            figures += updates.typical([paces[each] for each in members if each in paces]).cells
        remark = marks.get(row.name) if status == "ok" else None
        mark = (remark, "yellow") if remark else (status, STYLES[status])
        picture = _trend(history, members) if len(history) > 1 else _bar(row, span)
        body.append([*figures, mark, (picture, "cyan")])
    titles = [*words.COLUMNS[:-1], *updates.columns(paces), "status"]
    titles.append("trend" if len(history) > 1 else "log rms")
    if view.depth:
        titles[:2] = "module", "numel"
    if paces and view.width and view.width < WIDE:
        rms = titles.index("grad rms")
        del titles[rms]
        for cells in body:
            del cells[rms]
    page.table(titles, body, right=range(2, len(titles) - 2))


def _trend(history: dict[int, dict[str, ParameterRow]], members: list[str]) -> str:
    norms = {
        step: total_norm(filter(None, map(rows.get, members))) for step, rows in history.items()
    }
    return trend(norms, TREND_WIDTH)


def _bar(row: ParameterRow, span: tuple[float, float]) -> str:
    rms = row.grad.rms if row.grad else None
    return "▇" * (1 + level(rms, span, BAR_WIDTH)) if rms and math.isfinite(rms) else ""


def _legend(report: Report, has_updates: bool, marks: Collection[str | None]) -> list[str]:
    lines = []
    if has_updates:
        lines.append("update: the size of one step's change to the weight, relative to the weight.")
    if len(report.last_model_steps) > 1:
        lines.append("trend: the gradient norm over the run (· is None, 0 zero, ! NaN or Inf).")
    return lines + [text for mark, text in MARKS.items() if mark in marks]
