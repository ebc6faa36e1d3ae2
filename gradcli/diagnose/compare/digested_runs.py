"""Walk through the digests of two runs, up to the first step at which they differ."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from gradcli.diagnose.compare.alignment import matching_position, paired_names
from gradcli.diagnose.compare.gaps import gradient_gap, pooled_gap
from gradcli.diagnose.compare.rounding import Rounding
from gradcli.diagnose.compare.step_differences import StepPair
from gradcli.diagnose.state.curve import Curve, thinned
from gradcli.diagnose.thresholds import SAME_WEIGHTS, SIGNIFICANT_SHARE
from gradcli.errors import GradcliError, count
from gradcli.facts.digests import StepDigest
from gradcli.report.comparison import Change, Comparison, FirstDifference, RunSummary
from gradcli.report.model import Point

Steps = Callable[[], Iterator[StepDigest]]
"""It reads a run's steps from the start, as often as it is called."""

LOOK_AHEAD = 2  # steps, to see whether a gap lasts


class RunComparer:
    """Compares two runs. Afterwards, `pair` is the step at which they differ, if they do."""

    def __init__(self, a: Steps, b: Steps, lockstep: bool) -> None:
        self._a, self._b, self._lockstep = a, b, lockstep
        self.pair: StepPair | None = None
        self.first_inexact: int | None = None  # the first step whose gradients differ by any bit
        self._skipped = self._align()

    def _align(self) -> tuple[int, int]:
        """How many steps of each come before the other one's first."""
        a, b = next(self._a()), next(self._b())
        if position := matching_position(b, self._a()):
            return position, 0
        if position := matching_position(a, self._b()):
            return 0, position
        for labels, first, steps in (("BA", b, self._a), ("AB", a, self._b)):
            (last,) = deque(steps(), maxlen=1)
            moved = pooled_gap(last.weights, last.updated) > SAME_WEIGHTS
            if moved and pooled_gap(first.weights, last.updated) <= SAME_WEIGHTS / 10:
                raise GradcliError(
                    f"{labels[0]} begins where {labels[1]} has ended, so they share no step",
                    f"let {labels[1]} go on past the checkpoint, and raise --max-steps if need be",
                )
        return 0, 0

    def _pairs(self) -> Iterator[tuple[StepPair, list[float]]]:
        """Each pair of steps, with the gaps of the next ones."""
        window: deque[StepPair] = deque()
        largest = 0.0
        for a, b in zip(*(islice(s(), n, None) for s, n in zip((self._a, self._b), self._skipped))):
            b = b.renamed(paired_names(a.shapes, b.shapes))
            gap = gradient_gap(a, b, SIGNIFICANT_SHARE * largest)
            if math.isfinite(norm := a.norm):
                largest = max(largest, norm)
            window.append(StepPair(a, b, gap, is_resumed=any(self._skipped)))
            if len(window) > LOOK_AHEAD:
                yield window.popleft(), [each.gap.size for each in window]
        while window:
            yield window.popleft(), [each.gap.size for each in window]

    def compare(self, labels: tuple[str, str], max_steps: int) -> Comparison:
        result = Comparison(*labels, [], "", with_tensors=False, parameters=[])
        result.runs = [_summary(self._a()), _summary(self._b())]
        result.runs[1].offset = self._skipped[0] - self._skipped[1]
        rounding, drift = None, None
        for pair, later in self._pairs():
            rounding = rounding or Rounding(pair.a.dtypes | pair.b.dtypes, self._lockstep)
            pair.noise, pair.drift = rounding.noise, drift
            if pair.gap.size and self.first_inexact is None:
                self.first_inexact = pair.a.step
            same_weights = not pooled_gap(pair.a.weights, pair.b.weights)
            verdict = rounding.verdict(pair.gap.size, later, same_weights)
            found = list(pair.in_state())
            if rounding.stands_out(pair.gap.size, same_weights):
                found += pair.in_inputs()
            if not found and verdict == "different":
                found.append(pair.computation(not rounding.explains_loss(_loss_gap(pair))))
                result.parameters, result.factor = _changes(pair), pair.factor
                result.gradient_gap = pair.gap.overall
            if not found and verdict == "undecided":
                result.undecided_from, result.gradient_gap = pair.a.step, pair.gap.overall
                break
            if found := found or list(filter(None, [pair.update()])):
                self.pair, result.first_difference = pair, found[0]
                found[0].notes += [f"also in this step, {each.message}" for each in found[1:]]
                break
            rounding.accept(pair.gap.size, _loss_gap(pair))
            result.agree_through, drift = pair.a.step, pair.drift_after()
            result.gradient_gap = max(result.gradient_gap or 0.0, pair.gap.overall)
        else:
            self._compare_lengths(result, max_steps)
        result.judge_runs()
        return result

    def _compare_lengths(self, result: Comparison, max_steps: int) -> None:
        a, b = (run.curve[-1].step for run in result.runs)
        offset = result.runs[1].offset
        if offset:
            labels = "BA" if offset > 0 else "AB"
            result.differences.append(f"{labels[0]} begins at step {abs(offset)} of {labels[1]}")
        elif a != b:
            labels, end = "AB" if a < b else "BA", min(a, b) + 1
            message = f"{labels[0]} has ended, and {labels[1]} goes on"
            result.first_difference = FirstDifference(end, end, None, message)
        if max(a, b) + 1 >= max_steps:
            note = f"later steps were not compared, since --max-steps is {count(max_steps, 'step')}"
            result.differences.append(note)


def _loss_gap(pair: StepPair) -> float:
    a, b = pair.a.loss, pair.b.loss
    if a is None or b is None or a == b or (math.isnan(a) and math.isnan(b)):
        return 0.0
    return abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a - b) else math.inf


def _summary(steps: Iterator[StepDigest]) -> RunSummary:
    curve, names, rates = Curve(), dict[str, None](), list[float]()
    for step in steps:
        norm = step.norm if step.norms else None
        curve.add(Point(step.step, step.loss, norm, step.rate))
        names.update(dict.fromkeys(each.name for each in step.updates))
        if step.rate is not None:
            rates[1:] = [step.rate]
    rate = " to ".join(dict.fromkeys(f"{each:.3g}" for each in rates))
    settings = {"optimizer": ", ".join(names), "learning rate": rate}
    return RunSummary(thinned(curve.points), {key: text for key, text in settings.items() if text})


def _changes(pair: StepPair) -> list[Change]:
    """The gradients of the step that differs, the biggest change first."""
    a, b, gaps = pair.a, pair.b, pair.gap.by_parameter
    least, rows = max(gaps.values(), default=0.0) / 100, []
    for position, (name, shape) in enumerate(a.shapes.items()):
        norms = a.norms.get(name), b.norms.get(name)
        change = "changed" if gaps.get(name, 0.0) > least else "same"
        if (norms[0] is None) != (norms[1] is None):
            change = "gained" if norms[0] is None else "lost"
        row = Change(name, change, *norms, position=position)
        row.ratio = norms[1] / norms[0] if norms[0] and norms[1] is not None else None
        row.status_a, row.status_b = map(_status, norms)
        row.shape_a = row.shape_b = list(shape)
        rows.append(row)
    return sorted(rows, key=lambda row: -gaps.get(row.name, 0.0))


def _status(norm: float | None) -> str:
    if norm is None:
        return "none"
    return "non-finite" if not math.isfinite(norm) else "ok" if norm else "zero"
