"""Vanishing and exploding gradients.

Healthy RMS values span 17 orders of magnitude, and 11 within one model, so no rule looks at the
smallest gradient or at the overall spread. docs/findings.md gives the rules.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from gradcli.diagnose.passes.flow import Flow
from gradcli.diagnose.source import found_at
from gradcli.facts.trace import Parameter, Value
from gradcli.report.model import Finding
from gradcli.report.names import parent, say

VANISHING_RATIO = 1e-5
FADED_RATIO = 1e-2  # what the finding names, and what must remain without the two largest drops
EXPLODING_RMS = 1e6
FEW_VALUES = 4  # per channel, in a batch normalisation
RECURRENT = ("rnn_tanh", "rnn_relu", "lstm", "gru")
MANY_STEPS = 10


class Layer(NamedTuple):
    weight: Parameter
    rms: float
    use: Value | None  # the first op that reads it


def check(flow: Flow) -> Iterator[Finding]:
    if flow.facts.with_status("non-finite"):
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
    for parameter in flow.facts.with_status("ok"):
        if len(parameter.row.shape) > 1 and _rms(parameter) and not parameter.row.shard:
            users = flow.consumers[parameter.value] if parameter.value else []
            use = next((user for user in users if user.live), None)
            if not (use and use.op.startswith("embedding")):
                layers.append(Layer(parameter, _rms(parameter), use))
    if all(layer.use for layer in layers):
        layers.sort(key=lambda layer: layer.use.time if layer.use else 0)
    return layers


def _normalisations(flow: Flow) -> list[Value]:
    return [
        v for v in flow.facts.values if v.op == "batch_norm" and len(v.shape) > 1 and v.shape[1]
    ]


def _exploding(flow: Flow, layers: list[Layer]) -> Finding:
    peak = max(layers, key=lambda layer: layer.rms)
    first = next(layer for layer in layers if layer.rms > EXPLODING_RMS)
    names = [p.name for p in flow.facts.parameters if _rms(p) > EXPLODING_RMS / 1000]
    found = found_at(
        first.use.stack if first.use else (),
        "exploding",
        say(names, "gets a huge gradient", "get huge gradients"),
        subjects=names,
        notes=[f"the RMS gradient of `{peak.weight.name}` is {peak.rms:.1e}"],
    )
    fewest = min(
        (math.prod(v.shape) // v.shape[1] for v in _normalisations(flow)), default=math.inf
    )
    if fewest <= FEW_VALUES and flow.facts.training:
        found.severity, found.help = "info", "use a larger input or batch"
        found.notes.append(
            f"a batch normalisation sees only {fewest} values, which inflates gradients"
        )
    return found


def _fades_through_time(flow: Flow, climb: list[Layer]) -> bool:
    """One drop is no mere factor where it comes from a layer that runs over many steps."""

    def recurs(layer: Layer) -> bool:
        uses = flow.consumers[layer.weight.value] if layer.weight.value else []
        return len(uses) >= MANY_STEPS or any(use.op in RECURRENT for use in uses)

    first = climb[0]
    # A learnt initial state is meant to be forgotten.
    if first.use is None or len(first.use.sources) < 2 or recurs(first):
        return False
    return any(recurs(b) and a.rms < VANISHING_RATIO * b.rms for a, b in pairwise(climb))


def _vanishing(flow: Flow, layers: list[Layer]) -> Iterator[Finding]:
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
    before = flow.differentiated(s for s in (first.use.sources if first.use else ()) if not s.leaf)
    earlier = [p for value, p in flow.parameter_of.items() if value in before]
    if any(_rms(parameter) > 10 * VANISHING_RATIO * peak.rms for parameter in earlier):
        return
    faded = list(takewhile(lambda layer: layer.rms < FADED_RATIO * peak.rms, layers))
    modules = {parent(layer.weight.name) for layer in faded}
    names = [
        parameter.name
        for parameter in flow.facts.with_status("ok")
        if parent(parameter.name) in modules and _rms(parameter) < 10 * FADED_RATIO * peak.rms
    ]
    note = (
        f"over {len(climb)} layers the RMS gradient falls from {peak.rms:.1e} at "
        f"`{peak.weight.name}` to {first.rms:.1e} at `{first.weight.name}`"
    )
    message = say(names, "gets a vanishing gradient", "get vanishing gradients")
    found = found_at(
        first.use.stack if first.use else (), "vanishing", message, subjects=names, notes=[note]
    )
    if through_time:
        found.notes.append("it fades over the steps of a recurrent layer")
        found.help = "feed this result in at every step, or shorten the sequence"
    if not flow.facts.training and _normalisations(flow):
        found.severity, found.help = "info", "use train mode, or load trained weights"
        found.notes.append(
            "in eval mode, a batch normalisation that was never trained does not normalise"
        )
    yield found
