"""Capture a step of a running loop when it shows a fault, and replay it after the script's end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from gradcli.diagnose.pass_rules import jump, nonfinite
from gradcli.diagnose.thresholds import (
    SCALER_NONFINITE_LOSSES,
    SPIKE_LEAST_GROWTH,
    SPIKE_REPLAY_SHARE,
)
from gradcli.diagnose.timeline import Timeline
from gradcli.drive.saved_fault import SavedFault
from gradcli.experiment.replay import traced_pass
from gradcli.experiment.run import NotReplayable, Refused, run
from gradcli.experiment.sandbox import Sandbox
from gradcli.experiment.step import CapturedStep, Capturer, LiveStep
from gradcli.facts import events
from gradcli.facts.trace import Trace
from gradcli.trace.entries import TapedPass
from gradcli.trace.tape import Tape

MOST_NON_FINITE = 8  # steps that are captured in one run
REFERENCE_STEPS = 5  # after a spike, in which to look for an ordinary pass if none was kept


@dataclass
class _Spike:
    """A step that was captured for its spike, with an ordinary pass to compare it with."""

    captured: CapturedStep
    norm: float  # of the step's gradient
    has_reference: bool
    later_reference: CapturedStep | None = None


class FaultReplays:
    """The captured steps of one run. Nothing here runs the user's code before `replay`."""

    def __init__(
        self,
        tape: Tape,
        capturer: Capturer,
        timeline: Timeline,
        emit: Callable[[events.Event], None],
        saved: SavedFault | None,
    ) -> None:
        self._emit = emit
        self.tape, self.capturer, self.timeline, self.saved = tape, capturer, timeline, saved
        self._non_finite: dict[int, CapturedStep] = {}
        self._overflow_steps: set[int] = set()  # of those, the ones that a GradScaler skipped
        self._spikes: dict[int, _Spike] = {}
        self._last_spike_step = -1
        self._compiled: CapturedStep | None = None
        self._tried_compiled = False

    def __bool__(self) -> bool:
        return bool(self._non_finite or self._spikes or self._compiled)

    def at_non_finite(self, event: events.Backward, scale: Tensor | None, compiled: bool) -> None:
        """Before the timeline hears of the pass, and before any update has spoilt the weights."""
        trace, faults, step = event.trace, self.timeline.faults, self.timeline.step
        if event.scale is None:
            is_new = not faults.has_nonfinite
        else:
            before = len(faults.overflow.steps) if faults.overflow else 0
            # Occasional overflows are normal, unless the loss itself is not finite.
            persists = before == SCALER_NONFINITE_LOSSES - 1
            is_new = persists or not (before or math.isfinite(trace.loss or 0.0))
        if not is_new or trace.failure or step.number in self._non_finite:
            return
        loss_is_finite = math.isfinite(trace.loss or 0.0)
        if self.saved:
            self.saved.save_now(self.tape.latest(1), step.number, "non-finite", not loss_is_finite)
        if trace.values and not compiled and not (self.saved and self.saved.awaits_replay):
            return  # the trace has the cause
        if len(self._non_finite) >= MOST_NON_FINITE:
            self._refuse(step.number, f"only {MOST_NON_FINITE} steps of a run are captured")
            return
        captured = self._capture(step.passes + 1, scale)
        if captured and captured.shortfall and event.scale is None and self._drop_lesser():
            captured = self._capture(step.passes + 1, scale)
        if captured:
            self._non_finite[step.number] = captured
            self._overflow_steps.update([step.number] if event.scale is not None else [])
            self._emit(events.StepCaptured(step.number, captured.shortfall))

    def _drop_lesser(self) -> bool:
        """Make room for a NaN. Return whether there was anything to drop."""
        dropped = bool(self._spikes or self._compiled)
        for step in self._spikes:
            self._refuse(step, "its copy gave way to that of a later NaN")
        self._spikes, self._compiled = {}, None
        return dropped

    def after_pass(self, scale: Tensor | None) -> bool:
        """After the timeline has heard of a pass. Return whether a new spike has become known."""
        timeline, step = self.timeline, self.timeline.step
        if self._overflow_steps and not timeline.faults.overflow:  # a lower scale has cured it
            while self._overflow_steps:
                del self._non_finite[number := self._overflow_steps.pop()]
                self._refuse(number, "the GradScaler had recovered")
        norm = step.norm() or 0.0
        if step.number not in self._spikes and timeline.spikes.would_become_main(norm):
            self._at_spike(norm, scale)
        elif (spike := self._lacking_reference()) and norm < spike.norm / SPIKE_LEAST_GROWTH:
            spike.later_reference = self.capturer.attempt(self.tape.latest(1), scale)
        main = timeline.spikes.main
        is_news = main is not None and main.step != self._last_spike_step
        self._last_spike_step = main.step if main else -1
        return is_news

    def _lacking_reference(self) -> _Spike | None:
        """A recent spike whose earlier pass was too large to keep, so that a later one serves."""
        for step, spike in self._spikes.items():
            recent = 0 < self.timeline.step.number - step <= REFERENCE_STEPS
            if recent and not (spike.has_reference or spike.later_reference):
                return spike
        return None

    @property
    def is_busy(self) -> bool:
        """Whether the next passes must be heard one by one."""
        step = self.timeline.step.number
        return any(step - each <= REFERENCE_STEPS for each in self._spikes)

    def _at_spike(self, norm: float, scale: Tensor | None) -> None:
        step, main = self.timeline.step, self.timeline.spikes.main
        self._spikes = {n: each for n, each in self._spikes.items() if main and n == main.step}
        if self.saved:
            self.saved.save_now(self.tape.latest(1), step.number, "spike", is_own=False)
        references = self.tape.like(self.tape.latest(step.passes), before=step.passes)
        if captured := self._capture(step.passes, scale, references):
            self._spikes[step.number] = _Spike(captured, norm, bool(references))
            self._emit(events.StepCaptured(step.number, captured.shortfall))

    def at_compiled_pass(self, event: events.Backward, scale: Tensor | None) -> None:
        """Compiled code hides why a gradient is missing or zero, which an eager replay shows."""
        if not any(row.status in ("none", "zero") for row in event.rows.values()):
            self._compiled = None
        elif not (self._compiled or self._tried_compiled) and (passes := self.tape.latest(1)):
            self._compiled = self.capturer.attempt(passes, scale)
            self._tried_compiled = self.timeline.step.number > 0

    def _capture(
        self, count: int, scale: Tensor | None, references: Sequence[TapedPass] = ()
    ) -> CapturedStep | None:
        """Capture the last `count` passes, or tell the timeline why not."""
        try:
            return self.capturer.capture(self.tape.latest(count), references, scale)
        except NotReplayable as error:
            self._refuse(self.timeline.step.number, str(error))
            return None

    def _refuse(self, step: int, reason: str) -> None:
        self._emit(events.ReplayRefused(step, reason))

    def pin(self) -> None:
        """gradcli is about to stop the script, so what was too large to copy can be kept alive."""
        for captured in self._non_finite.values():
            captured.pin()

    def settle(self, compiled_cause_is_unknown: bool) -> None:
        """At the end of the run, drop the captured steps that no finding needs."""
        main = self.timeline.spikes.main
        self._spikes = {n: each for n, each in self._spikes.items() if main and n == main.step}
        if not compiled_cause_is_unknown:
            self._compiled = None

    def give_up(self, reason: str) -> None:
        for step in (*self._non_finite, *self._spikes):
            self._refuse(step, reason)
        self._non_finite, self._spikes, self._compiled = {}, {}, None

    def replay(self, sandbox: Sandbox) -> Iterator[events.Event]:
        """Run the captured steps again, each once, and yield what they show."""
        non_finite, spikes, compiled = self._non_finite, self._spikes, self._compiled
        self._non_finite, self._spikes, self._compiled = {}, {}, None
        for step, captured in non_finite.items():
            found = sandbox.call(
                partial(_worst_pass, captured, _non_finite_score), captured.deadline
            )
            if isinstance(found, Refused):
                yield self._not_repeated(step, found)
                continue
            if self.saved:
                self.saved.save_replayed(captured, found[0], step, "non-finite")
            yield events.NonFiniteReplayed(step, found[1])
        for step, spike in spikes.items():
            yield self._replay_spike(sandbox, step, spike)
        if compiled:
            trace = sandbox.call(partial(_replay_pass, compiled, 0), compiled.deadline)
            if not isinstance(trace, Refused):
                yield events.CompiledPassReplayed(trace)

    def _replay_spike(self, sandbox: Sandbox, step: int, spike: _Spike) -> events.Event:
        captured = spike.captured
        enough = SPIKE_REPLAY_SHARE * spike.norm / captured.pass_count

        def score(trace: Trace) -> float:
            return norm if (norm := jump.norm_of(trace)) > enough else 0.0

        found = sandbox.call(partial(_worst_pass, captured, score), captured.deadline)
        if isinstance(found, Refused):
            return self._not_repeated(step, found)
        index, trace = found
        if self.saved:
            self.saved.save_replayed(captured, index, step, "spike")
        if later := spike.later_reference:
            ordinary = sandbox.call(partial(_replay_pass, later, 0), later.deadline)
        else:
            ordinary = sandbox.call(partial(_replay_reference, captured, index), captured.deadline)
        return events.SpikeReplayed(
            step, trace, None if isinstance(ordinary, Refused) else ordinary
        )

    def _not_repeated(self, step: int, refusal: Refused) -> events.ReplayRefused:
        if self.saved:
            self.saved.note_no_repeat(step, refusal.reason)
        return events.ReplayRefused(step, refusal.reason)


def _non_finite_score(trace: Trace) -> float:
    return float(nonfinite.present(trace))


def _replay_pass(captured: CapturedStep, index: int, probed: bool = True) -> Trace:
    return run(captured, lambda step: traced_pass(step, step.passes[index], probed))


def _worst_pass(captured: CapturedStep, score: Callable[[Trace], float]) -> tuple[int, Trace]:
    """Return the index and the trace of the pass that scores highest."""
    index = 0
    if captured.pass_count > 1:
        indices = range(captured.pass_count)
        index = max(indices, key=lambda each: score(_replay_pass(captured, each, probed=False)))
    trace = _replay_pass(captured, index)
    if not score(trace):
        raise NotReplayable("it gave another result")
    return index, trace


def _replay_reference(captured: CapturedStep, index: int) -> Trace:
    """Trace the earlier pass that made its loss at the same line as this one."""

    def traced(step: LiveStep) -> Trace:
        for reference in step.references:
            if reference.stack == step.passes[index].stack:
                return traced_pass(step, reference, probed=True)
        raise NotReplayable("no earlier pass was kept")

    return run(captured, traced)
