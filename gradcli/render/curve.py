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
    first, steps = report.curve[0].step, report.curve[-1].step + 1 - report.curve[0].step
    width = min(WIDTH, steps)
    for field, title in FIGURES.items():
        columns: list[list[float]] = [[] for _ in range(width)]
        for point in report.curve:
            if (value := getattr(point, field)) is not None:
                columns[(point.step - first) * width // steps].append(value)
        if finite := [value for column in columns for value in column if math.isfinite(value)]:
            low, high = min(finite), max(finite)
            picture = "".join(_mark(column, low, high) for column in columns)
            page.line((f"{title:<11}", "dim"), (picture, "cyan"), f"  in [{low:.3g}, {high:.3g}]")


def _mark(values: list[float], low: float, high: float) -> str:
    """The highest of them, on a log scale if all are positive."""
    if not values or not all(map(math.isfinite, values)):
        return "!" if values else "·"
    bottom, value, top = (
        math.log(each) if low > 0 else each / 2 for each in (low, max(values), high)
    )
    return LEVELS[round((value - bottom) / (top - bottom or 1) * (len(LEVELS) - 1))]
