"""The whole run, drawn in a few lines of the terminal."""

from __future__ import annotations

import math

from gradcli.render.terminal import LEVELS, Page
from gradcli.report.model import Report

WIDTH = 40
FEWEST_STEPS = 10
FIGURES = {"loss": "loss", "grad_norm": "grad norm"}


def add_to(page: Page, report: Report) -> None:
    if len(report.curve) < FEWEST_STEPS:
        return
    page.gap()
    steps = range(report.curve[0].step, report.curve[-1].step + 1)
    page.line((f"Steps {steps[0]} to {steps[-1]}", "dim"))
    for field, title in FIGURES.items():
        (picture,), low, high = pictures([{p.step: getattr(p, field) for p in report.curve}], steps)
        if low is not None:
            ends = f"  min {low:.3g}, max {high:.3g}"
            page.line((f"{title:<11}", "dim"), (picture, "cyan"), ends)


def pictures(
    curves: list[dict[int, float | None]], steps: range
) -> tuple[list[str], float | None, float | None]:
    """A line of marks for each curve, all on one scale, with that scale's ends."""
    width = min(WIDTH, len(steps))
    finite = [v for each in curves for v in each.values() if v is not None and math.isfinite(v)]
    if not finite:
        return [""] * len(curves), None, None
    low, high, lines = min(finite), max(finite), []
    for values in curves:
        columns: list[list[float]] = [[] for _ in range(width)]
        for step, value in values.items():
            if value is not None:
                columns[(step - steps[0]) * width // len(steps)].append(value)
        lines.append("".join(_mark(column, low, high) for column in columns))
    return lines, low, high


def _mark(values: list[float], low: float, high: float) -> str:
    """The highest of them, on a log scale if all are positive."""
    if not values or not all(map(math.isfinite, values)):
        return "!" if values else "·"
    bottom, value, top = (
        math.log(each) if low > 0 else each / 2 for each in (low, max(values), high)
    )
    return LEVELS[round((value - bottom) / (top - bottom or 1) * (len(LEVELS) - 1))]
