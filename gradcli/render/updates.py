"""How fast each parameter moves, as every format shows it."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

from gradcli.render import words
from gradcli.report.model import ParameterRow, Report

COLUMNS = ("lr", "update")
STANDS_OUT = 100  # times the median, or a share of it


class Pace(NamedTuple):
    """A parameter's learning rate, and the size of its update relative to its own."""

    lr: float | None = None
    ratio: float | None = None
    ratio_step: int | None = None
    remark: str = ""

    @property
    def cells(self) -> list[str]:
        ratio = f"{self.ratio:.1e}" if self.ratio else words.number(self.ratio)
        return ["-" if self.lr is None else f"{self.lr:.2g}", ratio]


def paces(report: Report) -> dict[str, Pace]:
    """The latest rate and update ratio of each parameter. Not every step measures the ratio."""
    found: dict[str, Pace] = {}
    matrices = set()
    for step in report.last_model_steps:
        for row in step.parameters:
            pace = found.get(row.name, Pace())
            if row.lr is not None:
                found[row.name] = pace = pace._replace(lr=row.lr)
            if row.update_ratio or (row.update_ratio == 0 and row.lr is not None):
                found[row.name] = pace._replace(ratio=row.update_ratio, ratio_step=step.step)
            if len(row.shape) > 1:
                matrices.add(row.name)
    # A bias starts near zero, so that any step is large beside it. Only matrices are compared.
    peers = {
        name: pace.ratio
        for name, pace in found.items()
        if name in matrices and pace.ratio and math.isfinite(pace.ratio)
    }
    median = statistics.median(peers.values()) if peers else 1.0
    for name, ratio in peers.items():
        if not 1 / STANDS_OUT <= ratio / median <= STANDS_OUT:
            found[name] = found[name]._replace(remark="fast" if ratio > median else "slow")
    return found


def title(report: Report, found: dict[str, Pace]) -> str:
    """The title of the table of parameters, which names the step of each figure in it."""
    last = report.applied_steps[-1]
    text = words.at_step(report, "Gradients", last)
    steps = sorted({pace.ratio_step for pace in found.values() if pace.ratio_step is not None})
    if steps in ([], [last.step]):
        return text
    if len(steps) == 1:
        return f"{text}; the update ratio is from step {steps[0]}"
    return f"{text}; the update ratios are from steps {steps[0]} to {steps[-1]}"


def typical(members: list[Pace]) -> Pace:
    """The member with the median update ratio, which stands for a folded row."""
    return (
        sorted(members, key=lambda pace: pace.ratio or 0)[len(members) // 2] if members else Pace()
    )


def columns(found: dict[str, Pace]) -> tuple[str, ...]:
    return COLUMNS if found else ()


def wide_cells(found: dict[str, Pace], row: ParameterRow) -> list[str]:
    """Empty where the report has no update."""
    pace = found.get(row.name, Pace())
    return [pace.cells[0], f"{pace.cells[1]} {pace.remark}".strip()] if found else []
