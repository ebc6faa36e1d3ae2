"""Vanishing and exploding gradients.

Healthy RMS values span 17 orders of magnitude, and 11 within one model, so no rule looks at the
smallest gradient or at the overall spread. docs/findings.md gives the rules.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.thresholds import (
    EXPLODING_RMS,
    FADED_RATIO,
    FEW_BATCH_NORM_VALUES,
    MANY_RECURRENT_STEPS,
    VANISHING_RATIO,
)
from gradcli.facts import ops
from gradcli.facts.trace import (
    Parameter,
    Value,
    differentiated,
)
from gradcli.report.names import parent


class Layer(NamedTuple):
    """A weight with the RMS of its gradient, and the op that uses it."""

    weight: Parameter
    rms: float
    use: Value | None  # the first op that reads it


def check(flow: Flow) -> Iterator[Cause]:
    if flow.trace.with_status("non-finite"):
        return
    layers = _layers(flow)
    if layers and max(layer.rms for layer in layers) > EXPLODING_RMS:
        yield _exploding(flow, layers)
    elif len(layers) > 2:
        yield from _vanishing(flow, layers)


def _rms(parameter: Parameter) -> float:
    return (parameter.row.grad and parameter.row.grad.rms) or 0.0


def _layers(flow: Flow) -> list[Layer]:
    """The weight matrices and kernels with a gradient, in the order that forward reads them."""
    layers = []
    for parameter in flow.trace.with_status("ok"):
        if len(parameter.row.shape) > 1 and _rms(parameter) and not parameter.row.shard:
            users = flow.consumers[parameter.value] if parameter.value else []
            use = next((user for user in users if user.requires_grad), None)
            if not (use and use.kind in ops.LOOKUPS and use.sources[1:]):
                layers.append(Layer(parameter, _rms(parameter), use))
    if all(layer.use for layer in layers):
        layers.sort(key=lambda layer: layer.use.time if layer.use else 0)
    return layers


def _normalisations(flow: Flow) -> list[Value]:
    return [
        v for v in flow.trace.values if v.op == "batch_norm" and len(v.shape) > 1 and v.shape[1]
    ]


def _exploding(flow: Flow, layers: list[Layer]) -> Cause:
    peak = max(layers, key=lambda layer: layer.rms)
    first = next(layer for layer in layers if layer.rms > EXPLODING_RMS)
    names = [p.name for p in flow.trace.parameters if _rms(p) > EXPLODING_RMS / 1000]
    found = cause("exploding", at=first.use.stack if first.use else (), of=names)
    found = found.plus("scale.exploding", peak=peak.weight.name, high=peak.rms)
    fewest = min((v.size // v.shape[1] for v in _normalisations(flow)), default=math.inf)
    if fewest <= FEW_BATCH_NORM_VALUES and flow.trace.training:
        return found.plus("scale.few-values", "info", fewest=fewest)
    return found


def _fades_through_time(flow: Flow, climb: list[Layer]) -> bool:
    """One drop is no mere factor where it comes from a layer that runs over many steps."""

    def recurs(layer: Layer) -> bool:
        uses = flow.consumers[layer.weight.value] if layer.weight.value else []
        return len(uses) >= MANY_RECURRENT_STEPS or any(use.op in ops.RECURRENT for use in uses)

    first = climb[0]
    # A learnt initial state is meant to be forgotten.
    if first.use is None or len(first.use.sources) < 2 or recurs(first):
        return False
    return any(recurs(b) and a.rms < VANISHING_RATIO * b.rms for a, b in pairwise(climb))


def _vanishing(flow: Flow, layers: list[Layer]) -> Iterator[Cause]:
    first, peak = layers[0], max(layers, key=lambda layer: layer.rms)
    ratio = first.rms / peak.rms
    if ratio >= VANISHING_RATIO:
        return
    # A small factor or two, such as a layer scale, make single steps, and train their way out.
    climb = layers[: layers.index(peak) + 1]
    steps = sorted(b / a for a, b in pairwise(accumulate((layer.rms for layer in climb), max)))
    through_time = _fades_through_time(flow, climb)
    if math.prod(steps[:-2]) * FADED_RATIO <= 1 and not through_time:
        return
    # The first weight may sit on a quiet branch, as a query does, past which the gradient flows.
    before = differentiated(s for s in (first.use.sources if first.use else ()) if not s.leaf)
    earlier = [p for value, p in flow.parameter_of.items() if value in before]
    if any(_rms(parameter) > 10 * VANISHING_RATIO * peak.rms for parameter in earlier):
        return
    faded = list(takewhile(lambda layer: layer.rms < FADED_RATIO * peak.rms, layers))
    modules = {parent(layer.weight.name) for layer in faded}
    names = [
        parameter.name
        for parameter in flow.trace.with_status("ok")
        if parent(parameter.name) in modules and _rms(parameter) < 10 * FADED_RATIO * peak.rms
    ]
    found = cause("vanishing", at=first.use.stack if first.use else (), of=names, layers=len(climb))
    found = found.plus(
        "scale.vanishing",
        peak=peak.weight.name,
        high=peak.rms,
        first=first.weight.name,
        low=first.rms,
    )
    if through_time:
        found = found.plus("scale.through-time")
    if not flow.trace.training and _normalisations(flow):
        found = found.plus("scale.untrained-norm", "info")
    yield found
