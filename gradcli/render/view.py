"""Which rows to show, and in what order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradcli.report.comparison import Change
from gradcli.report.model import Finding, ParameterRow, Status, pooled
from gradcli.report.names import matches

WORST_FIRST: tuple[Status, ...] = ("non-finite", "none", "zero", "ok", "frozen")


def _descending(number: float | None) -> float:
    return math.inf if number is None else -math.inf if math.isnan(number) else -number


def zero_share(row: ParameterRow) -> float | None:
    return (
        row.grad.zeros / row.grad.size
        if row.grad and row.grad.size and row.grad.zeros is not None
        else None
    )


ORDERS: dict[str, Callable[[ParameterRow], float | str]] = {
    "name": lambda row: row.name,
    "norm": lambda row: _descending(row.norm),
    "rms": lambda row: _descending(row.grad.rms if row.grad else None),
    "zeros": lambda row: _descending(zero_share(row)),
    "status": lambda row: WORST_FIRST.index(row.status),
}


@dataclass(frozen=True)
class View:
    """The choices that say which parts of a report are shown, and how."""

    globs: Sequence[str] = ()
    sort: str | None = None
    top: int | None = None
    depth: int | None = None
    brief: bool = False  # findings and verdict only
    every_row: bool = False  # or else a long table of a training run is folded
    already_shown: Sequence[Finding] = ()  # just now, so that they are only pointed to
    fail_on: str = "error"
    width: int | None = None  # None leaves tables as wide as they need
    color: bool = False
    ascii: bool = False

    def grouped(self, rows: list[ParameterRow]) -> list[ParameterRow]:
        if self.globs:
            rows = [
                r for r in rows if any(matches(name, self.globs) for name in (r.name, *r.aliases))
            ]
        if not self.depth:
            return rows
        groups = defaultdict(list)
        for row in rows:
            groups[".".join(row.name.split(".")[: self.depth])].append(row)
        return [merged(name, members) for name, members in groups.items()]

    def rows(self, rows: list[ParameterRow]) -> list[ParameterRow]:
        rows = self.grouped(rows)
        if order := self.sort or (self.top and "norm"):
            rows = sorted(rows, key=ORDERS[order])
        return rows[: self.top]

    def changes(self, rows: list[Change]) -> list[Change]:
        return [row for row in rows if not self.globs or matches(row.name, self.globs)][: self.top]


def merged(name: str, members: list[ParameterRow]) -> ParameterRow:
    if len(members) == 1 and members[0].name == name:
        return members[0]
    size = [sum(math.prod(row.shape) for row in members)]
    grads = [row.grad for row in members if row.grad]
    grad = pooled(grads, [sum(each.size for each in grads)]) if grads else None
    status = min((row.status for row in members), key=WORST_FIRST.index)
    return ParameterRow(name, size, members[0].dtype, status, grad)
