"""Whether two steps had the same data, however it was divided over passes and ranks."""

from __future__ import annotations

from collections import defaultdict

import numpy

from gradcli.diagnose.thresholds import SAME_DATA
from gradcli.errors import count, shape_text
from gradcli.facts.digests import Array, DataDigest, StepDigest

PADDING_VALUES = 2  # integers that padding adds more of: a token, and a label that is ignored


def batch_difference(a: StepDigest, b: StepDigest, noise: float) -> str | None:
    """What differs, or None if nothing is seen to. Computed data may be off by the `noise`."""
    ours, theirs = ([data for each in step.passes for data in each.data] for step in (a, b))
    tolerance = SAME_DATA + 100 * noise
    if [each.shape for each in ours] == [each.shape for each in theirs]:
        differing = [(x, y) for x, y in zip(ours, theirs) if not _close(x, y, tolerance)]
        if not differing:
            return None
        shape = differing[0][0].shape[1:], differing[0][0].is_floating
        return _describe(_by_row_shape(ours)[shape], _by_row_shape(theirs)[shape], tolerance)
    groups = _by_row_shape(ours), _by_row_shape(theirs)
    for key in groups[0].keys() & groups[1].keys():
        x, y = (_rows(side[key]) for side in groups)
        if _found(x, y, tolerance).all() and _found(y, x, tolerance).all():
            del groups[0][key], groups[1][key]  # the same rows, or a constant of each pass
    for floating in (True, False):
        left, right = ({k: v for k, v in side.items() if k[1] == floating} for side in groups)
        if left and right and not _same_elements(left, right, tolerance):
            key = max(left, key=lambda key: (key in right, len(key[0])))
            return _describe(left[key], right.get(key) or next(iter(right.values())), tolerance)
    return None


Groups = dict[tuple[tuple[int, ...], bool], list[DataDigest]]


def _by_row_shape(data: list[DataDigest]) -> Groups:
    groups: Groups = defaultdict(list)
    for each in data:
        groups[each.shape[1:], each.is_floating].append(each)
    return groups


def _rows(data: list[DataDigest]) -> Array:
    rows: Array = numpy.nan_to_num(numpy.concatenate([each.rows for each in data], dtype="float64"))
    return rows


def _slack(rows: Array, tolerance: float) -> float:
    return tolerance * float(numpy.sqrt(numpy.square(rows).mean()))


def _close(a: DataDigest, b: DataDigest, tolerance: float) -> bool:
    x, y = _rows([a]), _rows([b])
    return bool(abs(x - y).max() <= _slack(x, tolerance if a.is_floating else SAME_DATA))


def _found(rows: Array, among: Array, tolerance: float) -> Array:
    """For each row, whether there is one like it."""
    among = numpy.sort(among)
    slack = _slack(among, tolerance)
    return numpy.searchsorted(among, rows - slack) < numpy.searchsorted(
        among, rows + slack, "right"
    )


def _same_elements(a: Groups, b: Groups, tolerance: float) -> bool:
    """Whether they agree in any layout, and with any amount of padding."""
    data = [[each for group in side.values() for each in group] for side in (a, b)]
    x, y = (numpy.sum([each.summary for each in side], 0, "float64") for side in data)
    if not data[0][0].is_floating:
        return int((x != y).sum()) <= (0 if a.keys() == b.keys() else PADDING_VALUES)
    size = sum(numpy.prod(each.shape) for each in data[0])
    scale = numpy.array([numpy.sqrt(x[1] * size), x[1]])
    return bool((abs(x - y) <= 10 * tolerance * scale).all())


def _describe(a: list[DataDigest], b: list[DataDigest], tolerance: float) -> str:
    if a[0].shape[1:] != b[0].shape[1:]:
        return f"A has a tensor of {shape_text(a[0].shape)}, and B of {shape_text(b[0].shape)}"
    x, y = _rows(a), _rows(b)
    where = f"in the tensor of {shape_text(a[0].shape)}"
    if len(x) == len(y) and abs(numpy.sort(x) - numpy.sort(y)).max() <= _slack(x, tolerance):
        return f"{where}, both have the same rows, in another order"
    for name, own, other in (("B", y, x), ("A", x, y)):
        distinct = len(numpy.unique(own))
        times = len(own) // distinct
        if times > 1 and not len(own) % distinct and len(numpy.unique(other)) > 1.5 * distinct:
            often = "twice" if times == 2 else f"{times} times"
            return f"{name} has the same {count(distinct, 'row')} {often}; do its ranks share data?"
    if len(x) != len(y):
        return f"{where}, A has {count(len(x), 'row')} in this step, and B has {len(y):,}"
    unlike = int((~_found(y, x, tolerance)).sum()) or int((x != y).sum())
    return f"{where}, {unlike:,} of {count(len(y), 'row')} differ"
