"""Labels that a loss should not be given, and micro-batches that weigh theirs unevenly."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from itertools import groupby

from gradcli.diagnose import thresholds
from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.state.losses import LossSeries
from gradcli.diagnose.timeline import Timeline

CODE = "loss-argument"
WEIGHT_ROUNDING = 0.99  # allows for half precision


def check(timeline: Timeline) -> Iterator[Cause]:
    every_series = list(timeline.losses.series.values())
    # A model that also predicts the next token may well predict others too.
    has_next_token = any(_matches(each, shift=1) for each in every_series)
    for series in every_series:
        if not series.first.classes:
            continue
        is_settled = timeline.end or len(series.points) >= thresholds.PATIENCE
        if not any(point.labels for point in series.points):
            is_only_loss = not any(p.labels for each in every_series for p in each.points)
            if is_settled and is_only_loss and len(series.points) >= thresholds.HABIT:
                yield cause(
                    CODE, "labels.ignored", at=series.first.stack, passes=len(series.points)
                )
        elif not has_next_token and is_settled:
            yield from _misplaced(series, timeline)
        if timeline.end:
            yield from _uneven(series)


def _matches(series: LossSeries, shift: int) -> bool:
    """Whether the labels are the input tokens, so many places ahead."""
    shares = [max(each[shift] for each in tensors) for tensors in series.token_matches]
    return bool(shares) and statistics.fmean(shares) >= thresholds.SAME_TOKENS


def _misplaced(series: LossSeries, timeline: Timeline) -> Iterator[Cause]:
    stack = series.first.stack
    if _matches(series, shift=0):
        # A model that shifts its input by itself cannot copy it, so its loss stays up.
        first, last = series.points[0].loss, series.points[-1].loss
        if last < thresholds.COPIED_LOSS * first and timeline.end:
            yield cause(CODE, "labels.unshifted", at=stack, first=first, last=last)
    elif _matches(series, shift=2):
        yield cause(CODE, "labels.shifted-twice", at=stack)


def are_uneven(fewest: Sequence[float], most: Sequence[float]) -> bool:
    """Whether each label of the smaller of two batches counts for more than one of the larger.

    A batch is given as its number of labels, and the weight of one of them.
    """
    (few, heavy), (many, light) = fewest, most
    is_unequal = 0 < thresholds.UNEVEN_LABELS * few <= many
    return is_unequal and heavy >= WEIGHT_ROUNDING * thresholds.UNEVEN_LABELS * light > 0


def _uneven(series: LossSeries) -> Iterator[Cause]:
    steps = (list(points) for _, points in groupby(series.points, lambda point: point.step))
    counted = ([point for point in points if point.labels and point.weight > 0] for points in steps)
    accumulated = [points for points in counted if len(points) > 1]
    uneven = []
    for points in accumulated:
        fewest, *_, most = sorted(points, key=lambda point: point.labels)
        if are_uneven((fewest.labels, fewest.weight), (most.labels, most.weight)):
            uneven.append((fewest, most))
    if len(uneven) >= thresholds.HABIT and 2 * len(uneven) > len(accumulated):
        fewest, most = uneven[0]
        yield cause(
            "uneven-accumulation",
            "labels.uneven",
            at=series.first.stack,
            step=fewest.step,
            fewest=fewest.labels,
            most=most.labels,
            times=fewest.weight / most.weight,
        )
