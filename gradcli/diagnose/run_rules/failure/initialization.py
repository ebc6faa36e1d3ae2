"""The initial weights, as the cause of a failed run."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from gradcli.diagnose import thresholds
from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.learning import Assessment
from gradcli.diagnose.state.forward import LayerOutput, Look
from gradcli.diagnose.timeline import Timeline


def first_look(timeline: Timeline) -> Look | None:
    """The layers as they were before the first update."""
    look = timeline.forward.first
    return look if look and look.step <= timeline.model_curve[0].step else None


def weight_layers(look: Look) -> list[LayerOutput]:
    return [each for each in look.outputs if not each.is_activation]


def _is_uniform(layer: LayerOutput) -> bool:
    figures = layer.figures
    size = max(abs(figures.stats.min), abs(figures.stats.max))
    return figures.units > 2 and figures.across_units <= thresholds.SAME_UNITS * size


def identical_units(timeline: Timeline, verdict: Assessment, failed: bool) -> Cause | None:
    first, last, trend = first_look(timeline), timeline.forward.last, verdict.trend
    is_mediocre = trend and trend.mean("loss") > thresholds.GOOD_LOSS * trend.mean("constant")
    if not (first and last and last.step > first.step and (failed or is_mediocre)):
        return None
    still = {each.name for each in weight_layers(last) if _is_uniform(each)}
    for layer in weight_layers(first)[:-1]:
        if _is_uniform(layer) and layer.name in still:
            found = cause("initialization", at=layer.initialized_at or layer.stack)
            return found.plus(
                "learning.identical", layer=layer.name, units=layer.figures.units, look=last.step
            )
    return None


def first_activations(timeline: Timeline, verdict: Assessment) -> Cause | None:
    first, last = first_look(timeline), timeline.forward.last
    if not (first and last and (layers := weight_layers(first))):
        return None
    spreads = [each.figures.stats.std for each in layers]
    start = verdict.trend.early[0] if verdict.trend else None
    is_far_off = start and start.loss > thresholds.FAR_FIRST_LOSS * start.constant
    if is_far_off and spreads[-1] > thresholds.EXPLODING_ACTIVATIONS:
        return _at_steepest("learning.large-start", layers, spreads, max)
    spreads, least = [e.figures.across_samples for e in layers], thresholds.VANISHING_ACTIVATIONS
    stays_small = any(each.figures.across_samples < least**0.5 for each in weight_layers(last)[-1:])
    is_saturated = any(
        (each.figures.stats.saturated or 0) > thresholds.WHOLE_LAYER for each in first.outputs
    )
    if 0 < spreads[-1] < least and stays_small and not is_saturated:
        return _at_steepest("learning.small-start", layers, spreads, min)
    return None


def _at_steepest(
    reason: str,
    layers: list[LayerOutput],
    spreads: list[float],
    pick: Callable[[list[float]], float],
) -> Cause:
    """A finding at the layer that changes the spread of the activations most."""
    gains = [after / (before or 1) for before, after in pairwise([1.0, *spreads])]
    layer = layers[gains.index(pick(gains))]
    found = cause("initialization", at=layer.initialized_at or layer.stack)
    return found.plus(reason, layer=layers[-1].name, spreads=spreads[-8:])
