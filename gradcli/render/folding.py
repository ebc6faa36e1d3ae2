"""A long table of parameters, cut down to what stands out."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Collection

from gradcli.report.model import ParameterRow

MOST_ROWS, MOST_GROUPS, MOST_ALONE = 20, 10, 8
FAR = 100  # times the median of its peers, or a share of it


def frozen_apart(rows: list[ParameterRow]) -> tuple[list[ParameterRow], list[ParameterRow]]:
    """The rows to show, and the frozen ones that are set aside because they would crowd those."""
    frozen = [row for row in rows if row.status == "frozen"]
    if len(rows) <= MOST_ROWS or len(frozen) == len(rows):
        return rows, []
    return [row for row in rows if row.status != "frozen"], frozen


def far_from_peers(rows: list[ParameterRow]) -> dict[str, str]:
    """Mark each matrix whose gradient norm is far from the median of those with the same shape.

    Other shapes are not compared, since they differ widely even in a healthy model.
    """
    peers: dict[tuple[int, ...], dict[str, float]] = defaultdict(dict)
    for row in rows:
        if len(row.shape) > 1 and row.norm and math.isfinite(row.norm):
            peers[tuple(row.shape)][row.name] = row.norm
    found = {}
    for norms in (each for each in peers.values() if len(each) > 2):
        median = statistics.median(norms.values())
        for name, norm in norms.items():
            if not median / FAR <= norm <= median * FAR:
                found[name] = "high" if norm > median else "low"
    return found


def folded(rows: list[ParameterRow], marked: Collection[str]) -> list[tuple[str, list[str]]]:
    """Each row to show, with its members: a module's parameters of one status, or one alone."""
    if len(rows) <= MOST_ROWS:
        return [(row.name, [row.name]) for row in rows]
    odd = [row.name for row in rows if row.status not in ("ok", "frozen")]
    alone = set(list(marked)[:MOST_ALONE])
    if len(odd) <= MOST_ALONE:
        alone.update(odd)

    def groups(depth: int) -> dict[tuple[str, str], list[str]]:
        found: dict[tuple[str, str], list[str]] = defaultdict(list)
        for row in rows:
            module = ".".join(row.name.split(".")[:depth]) or "*"
            found[row.name if row.name in alone else module, row.status].append(row.name)
        return found

    fitting = (
        each for each in map(groups, range(8, 0, -1)) if len(each) <= MOST_GROUPS + len(alone)
    )
    return [(name, members) for (name, _), members in next(fitting, groups(0)).items()]
