"""How far apart the samples of two runs are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy

from gradcli.diagnose.thresholds import SIGNIFICANT_SHARE
from gradcli.facts.digests import Array, StepDigest


def _wide(numbers: Array) -> Array:
    """NaN and Inf become large numbers, which are equal only to themselves."""
    wide: Array = numbers.astype("float64")
    return wide if numpy.isfinite(wide).all() else numpy.nan_to_num(wide, False, 3e38, 2e38, -2e38)


def _norm(numbers: Array) -> float:
    return math.sqrt(numbers @ numbers)


def distance(a: Array, b: Array) -> float:
    return _norm(_wide(a) - _wide(b)) if a.shape == b.shape else math.inf


def relative_gap(a: Array, b: Array) -> float:
    """The norm of the difference, over the larger norm."""
    return distance(a, b) / (max(_norm(_wide(a)), _norm(_wide(b))) or 1.0)


def pooled_gap(a: Mapping[Any, Array], b: Mapping[Any, Array]) -> float:
    """The relative gap of all that both have, taken as one vector."""
    keys = [key for key in a if key in b and a[key].shape == b[key].shape]
    if not keys:
        return math.inf
    return relative_gap(*(numpy.concatenate([side[key] for key in keys]) for side in (a, b)))


class GradientGap(NamedTuple):
    """The difference between the gradients of one step of each run."""

    overall: float  # relative to the larger norm
    by_parameter: dict[str, float]  # of those that have a significant share of that norm
    factor: float  # that brings A's nearest to B's
    residual: float  # the gap that remains with that factor

    @property
    def size(self) -> float:
        """One parameter alone rounds more coarsely than the whole, so it counts a tenth."""
        return max(self.overall, max(self.by_parameter.values(), default=0.0) / 10)


def gradient_gap(a: StepDigest, b: StepDigest, least_norm: float = 0.0) -> GradientGap:
    """Each parameter's samples give the direction of its gradient, and its norm the length."""
    names = list(a.norms | b.norms)
    pairs = [_vectors(name, a, b) for name in names]
    first, second = (
        numpy.concatenate([p[side] for p in pairs] or [numpy.zeros(1)]) for side in (0, 1)
    )
    whole = max(_norm(first), _norm(second), least_norm) or 1.0
    by_parameter = {
        name: _norm(x - y) / size
        for name, (x, y) in zip(names, pairs)
        if (size := max(_norm(x), _norm(y))) > SIGNIFICANT_SHARE * whole
    }
    factor = math.copysign(_norm(second) / (_norm(first) or 1.0), first @ second)
    residual = _norm(factor * first - second) / (_norm(second) or 1.0)
    return GradientGap(_norm(first - second) / whole, by_parameter, factor, residual)


def _vectors(name: str, a: StepDigest, b: StepDigest) -> tuple[Array, Array]:
    norms = _wide(numpy.array([a.norms.get(name, 0.0), b.norms.get(name, 0.0)]))
    if name in a.gradients and name in b.gradients:
        x, y = _wide(a.gradients[name]), _wide(b.gradients[name])
        if x.shape == y.shape and _holds_its_share(x, name, a) and _holds_its_share(y, name, b):
            return x * (norms[0] / _norm(x)), y * (norms[1] / _norm(y))
    return norms[:1], norms[1:]


def _holds_its_share(numbers: Array, name: str, step: StepDigest) -> bool:
    """Samples that have missed the few large elements of a gradient show only its rounding."""
    expected = step.norms[name] * math.sqrt(len(numbers) / (math.prod(step.shapes[name]) or 1))
    return _norm(numbers) > SIGNIFICANT_SHARE * expected
