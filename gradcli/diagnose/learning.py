"""Whether the model has learned: is its loss better than with the predictions shuffled?

A model that knows nothing of its inputs can lower its loss, by learning how common each target is.
It cannot do better on the right samples than on the wrong ones.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from gradcli.diagnose import thresholds
from gradcli.diagnose.state.losses import LossPoint, LossSeries
from gradcli.diagnose.timeline import Timeline
from gradcli.errors import count
from gradcli.facts.stacks import location
from gradcli.report.model import DataRange, Learning

Verdict = Literal["learned", "not-learned", "unknown"]
TAKE_TURNS = "several losses take turns, as in a GAN, and need not fall"


@dataclass
class LossTrend:
    """One loss at the start of the training, and in its last quarter."""

    series: LossSeries
    early: list[LossPoint]
    late: list[LossPoint]

    def mean(self, name: str) -> float:
        return statistics.fmean(getattr(point, name) for point in self.late)

    @property
    def gain(self) -> float:
        """The share of the shuffled loss that the right pairing takes away."""
        return _gain(self.late)

    @property
    def error(self) -> float:
        """The standard error of that."""
        gaps = [point.shuffled - point.loss for point in self.late]
        return statistics.stdev(gaps) / math.sqrt(len(gaps)) / (self.mean("shuffled") or 1.0)

    @property
    def beats_shuffling(self) -> bool:
        return self.gain > max(thresholds.LEARNED_GAIN, thresholds.SURE_ERRORS * self.error)

    @property
    def is_no_better(self) -> bool:
        return self.gain <= thresholds.LEARNED_GAIN and self.error <= thresholds.LEARNED_GAIN

    @property
    def has_improved(self) -> bool:
        start = statistics.fmean(point.loss for point in self.early)
        has_fallen = self.mean("loss") < (1 - thresholds.LEARNED_GAIN) * start
        return has_fallen or self.gain - _gain(self.early) > thresholds.LEARNED_GAIN

    @property
    def steps(self) -> str:
        return f"steps {self.late[0].step} to {self.late[-1].step}"


@dataclass
class Assessment:
    """The verdict, the reason in words, and the loss that it rests on."""

    verdict: Verdict
    reason: str
    trend: LossTrend | None = None

    @property
    def is_poor(self) -> bool:
        """Whether the loss ends about as high as that of a constant prediction, or higher."""
        trend = self.trend
        return bool(trend and trend.mean("loss") > thresholds.POOR_LOSS * trend.mean("constant"))


def _gain(points: list[LossPoint]) -> float:
    shuffled = sum(point.shuffled for point in points)
    return 1 - sum(point.loss for point in points) / shuffled if shuffled else 0.0


def assess(timeline: Timeline) -> Assessment:
    points = timeline.model_curve
    steps = points[-1].step + 1 - points[0].step if points else 0
    if steps and not math.isfinite(points[-1].loss or 0.0) and timeline.faults.has_nonfinite:
        return Assessment("not-learned", f"the loss is {points[-1].loss} at step {points[-1].step}")
    if steps < thresholds.FEWEST_STEPS_TO_LEARN:
        return Assessment("unknown", f"a run of {count(steps, 'step')} is too short")
    log = timeline.losses
    usable = [each for each in log.series.values() if 2 * each.weighted <= len(each.points)]
    start = points[-1].step - steps * thresholds.LATE_SHARE
    trends = sorted(
        filter(None, (_trend(each, start) for each in usable)), key=lambda t: -t.mean("share")
    )
    if not trends:
        return Assessment("unknown", _why_no_loss(timeline, usable))
    if timeline.takes_turns and len(trends) < len(log.series):
        return Assessment("unknown", TAKE_TURNS)
    learnt = [each for each in trends if each.beats_shuffling and each.has_improved]
    if learnt and learnt[0].mean("share") >= thresholds.SLIGHT_LOSS_SHARE:
        return Assessment("learned", _progress(learnt[0]), learnt[0])
    if doubt := _doubt(timeline, trends):
        return Assessment("unknown", doubt)
    if steps < thresholds.SHORT_RUN:
        return Assessment(
            "unknown", f"there is no progress yet, but {steps} steps are too few", trends[0]
        )
    if not all(each.is_no_better for each in trends):
        return Assessment("unknown", "the loss varies too much from batch to batch", trends[0])
    return Assessment("not-learned", _standstill(trends[0]), trends[0])


def _trend(series: LossSeries, late_start: float) -> LossTrend | None:
    points = [
        point
        for point in series.points
        if point.is_informative and 0 <= point.loss + point.shuffled < math.inf
    ]
    late = [point for point in points if point.step > late_start]
    if len(late) < thresholds.FEWEST_LOSS_SAMPLES:
        return None
    return LossTrend(series, points[: thresholds.FEWEST_LOSS_SAMPLES], late)


def _why_no_loss(timeline: Timeline, usable: list[LossSeries]) -> str:
    if timeline.takes_turns:
        return TAKE_TURNS
    if timeline.losses.series and not usable:
        return "the loss weighs each sample differently, as a policy gradient does"
    if any(not point.labels for each in usable for point in each.points[-1:]):
        return "the loss has no label that counts"
    if any(point.loss < 0 for each in usable for point in each.points[-1:]):
        return "the loss is negative, which its function does not allow for"
    if usable:
        return "in the part of the loss that gradcli recognizes, the samples share one target"
    if timeline.compiled:
        return "the loss is inside compiled code, or is not a standard one such as MSE"
    return "the loss is not a standard one, such as cross-entropy or MSE"


def _doubt(timeline: Timeline, trends: list[LossTrend]) -> str:
    """Why a loss that shows no progress does not prove that there was none."""
    main, rates = trends[0], [point.lr for point in timeline.model_curve[-3:] if point.lr]
    highest = max((point.lr or 0 for point in timeline.model_curve), default=0)
    if main.beats_shuffling:
        return "the predictions beat shuffled ones from the start, and have not clearly improved"
    if len(rates) > 1 and rates[-1] > rates[0] and rates[-1] >= highest:
        return "there is no progress yet, but the learning rate is still warming up"
    if timeline.takes_turns:
        return TAKE_TURNS
    if timeline.forward.teaches_itself or timeline.losses.went_negative:
        return "the targets come from a model, as in reinforcement learning, and may keep moving"
    if sum(each.mean("share") for each in trends) < thresholds.MAIN_LOSS_SHARE:
        return "most of the loss is not a standard one, such as cross-entropy or MSE"
    return ""


def _progress(trend: LossTrend) -> str:
    first, constant = trend.early[0], trend.mean("constant")
    text = (
        f"the {trend.series.first.name} went from {first.loss:.3g} at step {first.step} to "
        f"a mean of {trend.mean('loss'):.3g} in {trend.steps}; with the predictions shuffled "
        f"across the batch, it would be {trend.mean('shuffled'):.3g}"
    )
    if trend.mean("loss") > thresholds.POOR_LOSS * constant:
        return f"{text}; the loss is still near that of a constant prediction, {constant:.3g}"
    return text


def _standstill(trend: LossTrend) -> str:
    loss, classes = trend.mean("loss"), trend.series.first.classes
    text = f"the {trend.series.first.name} is {loss:.3g} in {trend.steps}"
    if classes and math.isclose(loss, math.log(classes), rel_tol=thresholds.LEARNED_GAIN):
        text += f", which is chance for {classes:,} classes"
    shuffled = trend.mean("shuffled")
    return f"{text}; it is no worse ({shuffled:.3g}) with the predictions shuffled across the batch"


def data_ranges(timeline: Timeline) -> list[DataRange]:
    found = [
        DataRange("input", location(each.stack), each.low, each.high, each.last_step)
        for each in timeline.forward.inputs.values()
    ]
    for series in timeline.losses.series.values():
        ends = series.lowest_target, series.highest_target
        low, high = ends if ends[0] <= ends[1] else (None, None)
        row = DataRange("target", location(series.first.stack), low, high, series.points[-1].step)
        if series.first.classes:
            row.ignored = statistics.fmean(point.ignored for point in series.points)
        found.append(row)
    return found


def learning_of(timeline: Timeline) -> Learning | None:
    """The part of a run's report that says whether it has learned."""
    if not timeline.passes:
        return None
    found = assess(timeline)
    result = Learning(found.verdict, found.reason, data=data_ranges(timeline))
    if found.trend:
        result.loss, result.shuffled_loss = found.trend.mean("loss"), found.trend.mean("shuffled")
        result.steps = [found.trend.late[0].step, found.trend.late[-1].step]
    return result
