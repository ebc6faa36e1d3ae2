"""The learning rate, as the cause of a failed run."""

from __future__ import annotations

import linecache
import math
import re
import statistics
from collections.abc import Sequence
from itertools import pairwise, takewhile

from gradcli.diagnose import thresholds
from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.learning import Assessment
from gradcli.diagnose.probes import better_rate
from gradcli.diagnose.run_rules.failure.initialization import first_look, weight_layers
from gradcli.diagnose.state.forward import LayerOutput, Look
from gradcli.diagnose.timeline import Timeline
from gradcli.facts.stacks import Frame, Stack
from gradcli.report.model import Point, Step

NUMBER = re.compile(r"(?<![\w.])[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?")


def _rate_set_at(timeline: Timeline) -> Stack:
    used = [each for h in timeline.named.values() for each in h.of.optimizers if each.rate]
    if not used:
        return timeline.updated_by_hand_at
    optimizer = max(used, key=lambda each: timeline.handling.rates[each].peak)
    if optimizer.created and optimizer.created[0].library:
        written = _line_with(timeline.handling.rates[optimizer].peak, optimizer.created)
        return written or optimizer.created
    return optimizer.created


def _line_with(rate: float, stack: Stack) -> Stack:
    """A trainer makes the optimizer, so the rate stands elsewhere in the user's files."""
    found = [
        Frame(file, number)
        for file in dict.fromkeys(frame.file for frame in stack if not frame.library)
        for number, line in enumerate(linecache.getlines(file), 1)
        if any(math.isclose(float(each), rate) for each in NUMBER.findall(line.partition("#")[0]))
    ]
    return tuple(found) if len(found) == 1 else ()


def _rate_finding(timeline: Timeline, step: int, rate: float | None) -> Cause:
    found = cause("learning-rate", at=_rate_set_at(timeline), step=step)
    return found.plus("learning.rate" if rate else "learning.step-size", rate=rate)


def blow_up_steps(timeline: Timeline) -> Sequence[Point]:
    """The steps over which the loss has left its first value behind for good, if it has."""
    points = timeline.model_curve
    if len(points) < 3 or not 0 < (first := points[0].loss or 0) < math.inf:
        return ()
    if len(points) < thresholds.PATIENCE and math.isfinite(points[-1].loss or 0):
        return ()  # it may yet come back
    limit = thresholds.BLOW_UP * first
    if (points[-1].loss or 0) <= (limit if timeline.end else limit * thresholds.BLOW_UP**2):
        return ()
    finite = list(takewhile(lambda p: p.loss is not None and math.isfinite(p.loss), points))
    losses = [point.loss or 0.0 for point in finite]
    past = next((index for index, loss in enumerate(losses) if loss > limit), None)
    if past is None:
        return ()
    onset = max(index for index in range(past) if losses[index] <= thresholds.LOSS_RISE * first)
    is_early = points[onset].step - points[0].step <= thresholds.SHORT_RUN
    if not (
        is_early or (points[onset].lr or 0) > thresholds.RATE_RISE * (points[0].lr or math.inf)
    ):
        return ()
    factors = [
        after / (before or first)
        for before, after in pairwise(losses[max(onset - 2, 0) : past + 3])
    ]
    if (
        onset > 2
        and max(factors[:2]) < thresholds.LOSS_RISE
        and factors[2] > thresholds.ONE_BAD_BATCH
    ):
        return ()  # one batch did it
    is_rapid = sum(each > thresholds.LOSS_RISE for each in factors) > 1 or (
        past <= 2 and len(losses) <= past + 2
    )
    return finite[onset : past + 2] if is_rapid or _overshoots(timeline) else ()


def _measured(timeline: Timeline) -> list[Step]:
    segment = timeline.segments.number
    return [step for step in timeline.record.measured if step.segment == segment]


def _overshoots(timeline: Timeline) -> bool:
    """Whether the largest gradient keeps changing its sign, which rules out gradient ascent."""
    flips = []
    for before, after in pairwise(_measured(timeline)):
        rows = [(a, b) for a, b in zip(before.parameters, after.parameters) if a.grad and b.grad]
        if rows and after.step == before.step + 1:
            a, b = max(rows, key=lambda pair: pair[1].norm or 0)
            flips.append(((a.grad and a.grad.first) or 0) * ((b.grad and b.grad.first) or 0) < 0)
    return len(flips) >= thresholds.STREAK and statistics.fmean(flips) > thresholds.OVERSHOOT_SHARE


def diverging_rate(timeline: Timeline, points: Sequence[Point]) -> Cause:
    shown = points if len(points) <= 6 else [*points[:2], *points[-3:]]
    found = _rate_finding(timeline, points[1].step, points[0].lr or points[1].lr).plus(
        "learning.diverges",
        first=shown[0].step,
        last=shown[-1].step,
        losses=[point.loss for point in shown],
    )
    # A range test multiplies the rate by a constant in each step, until the loss blows up.
    is_range_test = any(rate.had_range_test for rate in timeline.handling.rates.values())
    return found.plus("learning.sweep", "info") if is_range_test else found


def harmful_rate(timeline: Timeline, verdict: Assessment, died: bool) -> Cause | None:
    """Updates as large as the weights, after which the loss jumped or the units died."""
    ratios = {}
    for step in _measured(timeline)[: thresholds.SHORT_RUN]:
        own = [r.update_ratio for r in step.parameters if len(r.shape) > 1 and r.update_ratio]
        if finite := list(filter(math.isfinite, own)):
            ratios[step.step] = statistics.median_low(finite)
    points = [p for p in timeline.model_curve if p.loss is not None and math.isfinite(p.loss)]
    losses = [point.loss or 0.0 for point in points]
    if not ratios or max(ratios.values()) < thresholds.NOTABLE_UPDATE or len(losses) < 4:
        return None
    early, late = losses[1 : thresholds.SHORT_RUN], losses[len(losses) // 2 :]
    first, peak, trend = losses[0], max(early), verdict.trend
    usual = max(first, statistics.median(late))
    jumped = peak > thresholds.LOSS_JUMP * usual and peak > thresholds.LOSS_RISE * max(late)
    spike = timeline.spikes.main
    has_later_cause = spike is not None and spike.step > points[len(early)].step
    stays_high = False
    if trend and not has_later_cause:
        level = max(trend.early[0].loss, trend.mean("constant"))
        stays_high = trend.mean("loss") > thresholds.LOSS_RISE * level
    killed = peak > thresholds.SLIGHT_LOSS_RISE * first and (
        died or _dead_share(timeline.forward.last) > thresholds.WHOLE_LAYER
    )
    is_large = max(ratios.values()) >= thresholds.LARGE_UPDATE
    collapsed = peak > thresholds.LOSS_RISE * first and _has_collapsed(timeline)
    if first <= 0 or not (collapsed or (is_large and (jumped or stays_high or killed))):
        return None
    moved, at_peak = max(ratios, key=ratios.__getitem__), points[losses.index(peak)]
    rate = max(point.lr or 0 for point in points if point.step <= at_peak.step)
    return _rate_finding(timeline, at_peak.step, rate).plus(
        "learning.large-updates", ratio=ratios[moved], moved=moved, start=first, peak=peak
    )


def _has_collapsed(timeline: Timeline) -> bool:
    """Whether a hidden layer now gives nearly the same values for every sample."""
    first, last = first_look(timeline), timeline.forward.last
    if not (first and last):
        return False

    def variety(layer: LayerOutput) -> float:
        return layer.figures.across_samples / (layer.figures.stats.std or math.inf)

    before = {each.name: variety(each) for each in weight_layers(first)[:-1]}
    limit = thresholds.COLLAPSED_VARIETY
    return any(variety(each) < limit * before.get(each.name, 0) for each in weight_layers(last))


def _dead_share(look: Look | None) -> float:
    return max((each.figures.stats.dead for each in look.outputs), default=0.0) if look else 0.0


def probed_rate(timeline: Timeline, verdict: Assessment) -> Cause | None:
    if timeline.probes is None or (better := better_rate(timeline.probes)) is None:
        return None
    first, last = timeline.model_curve[0].loss or 0, timeline.model_curve[-1].loss or 0
    is_flat = (
        len(timeline.model_curve) >= thresholds.SHORT_RUN and last > thresholds.POOR_LOSS * first
    )
    if not (verdict.is_poor or verdict.verdict == "not-learned" or (is_flat and not verdict.trend)):
        return None
    own = timeline.probes.rates[0]
    found = cause("learning-rate", at=_rate_set_at(timeline), better=better.rate)
    return found.plus("learning.probed", rate=own.rate, loss=own.loss, better_loss=better.loss)
