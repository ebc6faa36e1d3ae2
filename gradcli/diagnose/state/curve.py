"""The loss and the gradient norm of every step, in bounded memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import groupby

from gradcli.report.model import Point

MOST_POINTS = 2000
LEAD_UP = 5  # steps that are shown with a NaN


class Curve:
    """The points of a run so far, thinned whenever there are too many."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.latest: deque[Point] = deque(maxlen=LEAD_UP)

    def add(self, point: Point) -> None:
        self.points.append(point)
        self.latest.append(point)
        if len(self.points) > 4 * MOST_POINTS:
            self.points = thinned(self.points)


def thinned(points: list[Point]) -> list[Point]:
    """Past `MOST_POINTS`: the first, the last, and the extremes of each stretch of steps."""
    if len(points) <= MOST_POINTS:
        return points
    first, last = points[0], points[-1]
    width = math.ceil((last.step + 1) / ((MOST_POINTS - 2) // 4))
    stretches = (list(each) for _, each in groupby(points, lambda point: point.step // width))
    kept = {point.step: point for each in stretches for point in _extremes(each)}
    kept |= {first.step: first, last.step: last}
    return [kept[step] for step in sorted(kept)]


def _extremes(points: list[Point]) -> Iterator[Point]:
    for name in ("loss", "grad_norm"):
        ranked = [
            (math.inf if math.isnan(value) else value, -index)
            for index, point in enumerate(points)
            if (value := getattr(point, name)) is not None
        ]
        yield from (points[-pick(ranked)[1]] for pick in (min, max) if ranked)
