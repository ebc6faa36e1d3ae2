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
    lr: float | None = None
    ratio: float | None = None
    remark: str = ""

    @property
    def cells(self) -> list[str]:
        ratio = f"{self.ratio:.1e}" if self.ratio else words.number(self.ratio)
        return ["-" if self.lr is None else f"{self.lr:.2g}", ratio]


def paces(report: Report) -> dict[str, Pace]:
    """The latest that is known of each parameter: not every step updates it, or measures that."""
    latest = {
        row.name: row
        for step in report.applied_steps
        for row in step.parameters
        if row.update_ratio
        or (row.lr is not None and (row.update_ratio == 0 or step is report.applied_steps[0]))
    }
    # A bias starts near zero, so that any step is large beside it. Only matrices are compared.
    peers = {
        name: row.update_ratio
        for name, row in latest.items()
        if len(row.shape) > 1 and row.update_ratio and math.isfinite(row.update_ratio)
    }
    median, found = statistics.median(peers.values()) if peers else 1.0, {}
    for name, row in latest.items():
        times = peers.get(name, median) / median
        remark = "fast" if times > STANDS_OUT else "slow" if times < 1 / STANDS_OUT else ""
        found[name] = Pace(row.lr, row.update_ratio, remark)
    return found


def typical(members: list[Pace]) -> Pace:
    """The one in the middle."""
    return (
        sorted(members, key=lambda pace: pace.ratio or 0)[len(members) // 2] if members else Pace()
    )


def wide_cells(found: dict[str, Pace], row: ParameterRow) -> list[str]:
    """Empty where the report has no update."""
    pace = found.get(row.name, Pace())
    return [pace.cells[0], f"{pace.cells[1]} {pace.remark}".strip()] if found else []
