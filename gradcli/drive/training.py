"""Wire an observed loop to a timeline: a script's, or the body of `gradcli.record`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gradcli.diagnose import thresholds
from gradcli.diagnose.advice import Advice
from gradcli.diagnose.expectations import require_matches
from gradcli.diagnose.judge import findings, needs_eager_replay, settle_model
from gradcli.diagnose.pass_rules import nonfinite
from gradcli.diagnose.run_report import Coverage, run_report
from gradcli.diagnose.state.forward import is_loss
from gradcli.diagnose.timeline import Timeline
from gradcli.drive.debug import DebugLog
from gradcli.drive.digesting import Digesting
from gradcli.drive.fault_replay import FaultReplays
from gradcli.drive.loop_terms import LoopTerms
from gradcli.drive.planner import RunPlanner
from gradcli.drive.postponed import Postponed
from gradcli.drive.probing import Probing
from gradcli.drive.provenance import provenance
from gradcli.drive.saved_fault import SavedFault
from gradcli.drive.schedule import MOST_OPS_IN_A_PASS, Schedule, StepLimit
from gradcli.errors import count
from gradcli.experiment.isolate import state_before_forward
from gradcli.experiment.sandbox import Sandbox
from gradcli.experiment.step import Capturer, StepLabels
from gradcli.facts import events
from gradcli.facts.ending import Ending
from gradcli.facts.requests import DigestRequest
from gradcli.loop.call import BackwardCall
from gradcli.loop.hooks import LoopHooks
from gradcli.loop.machine import StepMachine
from gradcli.loop.meter import TensorMeter
from gradcli.loop.redefinitions import redefined_classes
from gradcli.loop.registry import TrackedParam
from gradcli.loop.retention import Retention
from gradcli.report.allow import LEARNS, Allowance, Expectation
from gradcli.report.model import Finding, Report
from gradcli.runtime import private
from gradcli.runtime.patching import patched
from gradcli.trace.recorder import Recorder
from gradcli.trace.tape import Tape


class Training:
    """One observed run: its hooks, its step machine, its timeline and its postponed replays."""

    def __init__(
        self,
        recorder: Recorder,
        schedule: Schedule,
        expect: Sequence[Expectation],
        model: nn.Module | None = None,
        save_fault: Path | None = None,
        probe: bool = False,
    ) -> None:
        self.recorder, self.schedule, self.expect = recorder, schedule, expect
        self.on_pass: Callable[[bool], None] = lambda may_have_news: None
        self.ending: Ending | None = None
        self._debug = debug = DebugLog()
        self.timeline = timeline = Timeline()
        timeline.sinks.append(lambda record: debug.write("steps", record.step, record))
        recorder.tracer.limit = MOST_OPS_IN_A_PASS

        tape = Tape(recorder.tracer)
        self.meter = TensorMeter(recorder, tape, model)
        self._thread_error: type | None = None  # that ended the thread which trained
        self._planner = RunPlanner(schedule, timeline, tape, self._is_busy, debug)
        self.machine = StepMachine(self.meter, self._planner, self._on_event, timeline.is_input)
        self.hooks = LoopHooks(self.machine, self.meter, tape)
        self.meter.on_pass.append(self._before_pass)
        self.meter.on_traced_pass.append(self._before_traced_pass)
        self._retention = Retention(recorder)
        self._digesting: Digesting | None = None
        self._weights_copied = False
        self._loss_scale: Tensor | None = None

        registry = self.meter.registry
        labels = StepLabels(registry.name_of, tape.written.get, registry.paths_of, tape.result_of)
        capturer, self._saved = Capturer(labels), None
        if save_fault:
            self._saved = SavedFault(save_fault, labels, lambda: self.rank)
            tape.state_of = state_before_forward
        self.replays = FaultReplays(tape, capturer, timeline, self._advance, self._saved)
        self.postponed = Postponed(self.replays, LoopTerms(recorder, tape, capturer))
        self.probing = Probing(probe, expect, registry, tape, capturer, timeline)

    @property
    def rank(self) -> tuple[int, int] | None:
        """This process's rank and the world size, if it is one of several."""
        return self.hooks.ddp.rank

    def write_digests(self, request: DigestRequest) -> None:
        """For `diff --run`, before observing begins."""
        self._digesting = Digesting(
            request, self.meter, self.machine, lambda: (self.rank or [0])[0]
        )
        self.timeline.sinks.append(self._digesting.step_ended)
        self.hooks.tape.follows_data = False

    @contextmanager
    def observing(self) -> Iterator[None]:
        with self.hooks.installed(), patched(threading, "excepthook", self._noting_errors()):
            # Even the first step may be captured.
            if self._saved or self.recorder.annotator or self.probing.is_wanted or self._digesting:
                self.hooks.modes.tape_may_rest = False
                self.hooks.modes.start_tape()
            yield

    def _noting_errors(self) -> Callable[[Any], None]:
        original = threading.excepthook

        def excepthook(arguments: Any) -> None:
            error = arguments.exc_value
            ends_well = isinstance(error, SystemExit) and not error.code
            if arguments.thread is self.hooks.dispatcher.trainer.owner and not ends_well:
                self._thread_error = type(error)
            if not isinstance(error, StepLimit):
                original(arguments)

        return excepthook

    def _is_busy(self) -> bool:
        is_collecting = self.probing.is_collecting or self._digesting is not None
        return self._weights_copied or self.replays.is_busy or is_collecting

    # What the meter is asked for besides, while a pass's graph is whole.

    def _before_pass(self, call: BackwardCall) -> Iterator[events.Event]:
        self._loss_scale = call.loss_scale
        ddp = self.hooks.ddp
        if ddp.look_for_ranks():
            if self.timeline.replicas.wants(self.machine.step.number):
                yield ddp.checksums()
            yield from ddp.syncs(call)
            self.machine.is_distributed = True

    def _before_traced_pass(
        self, call: BackwardCall, members: list[TrackedParam]
    ) -> Iterator[events.Event]:
        step = self.machine.step
        if not self.timeline.named:  # a model's first pass
            in_graph = set(map(id, self.meter.measurer.leaves(call.roots)))
            yield from redefined_classes(m for m in members if id(m.tensor) in in_graph)
        if counted := self._retention.count(call.roots, step.number):
            yield counted
            if self.timeline.retention.wants_search:
                yield self._retention.search(thresholds.RETAINED_GROWTH_STEPS - 1)
        if self.recorder.annotator and not call.is_auxiliary:
            yield events.TermsMeasured(self.postponed.terms.measure(call, members, step))

    # The machine's events.

    def _advance(self, event: events.Event) -> None:
        self._debug.write("events", self.timeline.step.number, event)
        if self._digesting:
            self._digesting.on_event(event)
        self.timeline.advance(event)

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.BackwardSummary():
                if event.revived:
                    self._planner.note_summary(event, self.machine.step.number)
                self._advance(event)
                self._after_pass(measured=False)
            case events.BackwardStarts() | events.OptimizerPreStep():
                self._advance(event)
                self._in_step()
            case events.StepEnd():
                self._measure_movement()
                self._advance(event)
            case events.SegmentStart():
                self._stop_at_limit()
                self.schedule.trace_new_model(self.machine.step.number)
                settle_model(self.timeline)
                self.probing.restart()
                self._advance(event)
            case events.Backward():
                self._before_diagnosis(event)
                self._advance(event)
                self._after_pass(measured=True)
            case _:
                self._advance(event)

    def _stop_at_limit(self) -> None:
        if self.machine.step.number == self.schedule.max_steps:
            raise StepLimit

    def _in_step(self) -> None:
        """At an event that may be the first of a step."""
        step = self.machine.step
        self._stop_at_limit()
        if not self._weights_copied and self._planner.measures(step):
            params = self.meter.registry.params.items()
            trained = {e: t for t, e in params if t.is_leaf and (t.requires_grad or e.optimizers)}
            self.meter.movement.copy(trained)
            self._weights_copied = True

    def _measure_movement(self) -> None:
        if self._weights_copied:
            self._weights_copied = False
            with self.recorder.tracer.guard:
                self._advance(self.meter.movement.measure())

    def _before_diagnosis(self, event: events.Backward) -> None:
        step = self.machine.step.number
        if self.schedule.was_asked_for(step):
            self.timeline.keep_step()
        compiled = self.meter.measurer.compiled
        if nonfinite.present(event.trace):
            self.replays.at_non_finite(event, self._loss_scale, compiled)
        elif compiled:
            self.replays.at_compiled_pass(event, self._loss_scale)
        if calls := self.recorder.functions.take_calls():
            self.postponed.verify_later(step, event.trace, calls)

    def _after_pass(self, measured: bool) -> None:
        self.schedule.note_pass(self.machine.step.number, traced=measured and self.recorder.on)
        self.probing.after_pass(self._loss_scale)
        new_spike = self.replays.after_pass(self._loss_scale)
        self._planner.note_lost_gradients(self.machine.step.number, self.recorder.on)
        self.on_pass(measured or new_spike)

    # The end, and the report.

    def end(self, ending: Ending) -> Ending:
        """Take a last look at the weights, and return how the run ended. No user code runs here."""
        if self._thread_error is StepLimit:
            ending = replace(ending, stopped=True)
        elif self._thread_error and ending == Ending():
            ending = Ending(interruption=f"its thread raised {self._thread_error.__name__}")
        self.ending = ending
        with_nan: list[events.ParamInfo] = []
        with self.recorder.tracer.guard:
            self.machine.flush()
            on_cpu = all(tensor.is_cpu for tensor, _ in self.meter.registry.params.items())
            if on_cpu or not ending.by_signal:
                self._measure_movement()
                self.machine.detect_changes()
                with_nan = self.meter.weights_with_nan()
                if not self.machine.last_backward_measured:
                    self._advance(self.meter.final_gradients())
        unused = [] if self.timeline.passes else list(filter(is_loss, self.recorder.tracer.values))
        self._advance(events.RunEnd(ending.finished, ending.stopped, with_nan, unused))
        self.replays.settle(needs_eager_replay(self.timeline))
        return ending

    @property
    def has_replays(self) -> bool:
        return not self._digesting and (bool(self.postponed) or self.probing.is_wanted)

    def prepare_for_exit_handlers(self) -> None:
        private.keep_custom_ops()

    def replay(self, sandbox: Sandbox, progress: Callable[[str], None] = lambda _: None) -> None:
        """Run the user's code again, for all that has waited for the end of the script."""
        try:
            for event in self.postponed.run(sandbox):
                self._advance(event)
            if not (self.ending and self.ending.by_signal):
                for event in self.probing.run(sandbox, progress):
                    self._advance(event)
        except Exception as error:
            self.recorder.tracer.guard.note(error)

    def findings(self, allow: Sequence[Allowance], advice: Advice) -> list[Finding]:
        """At any moment of the run."""
        self.machine.flush()
        if self.meter.in_other_thread:
            advice = replace(advice, trace_step="train in the main thread")
        return findings(self.timeline, allow, advice, self.expect)

    def report(self, source: dict[str, Any], allow: Sequence[Allowance], advice: Advice) -> Report:
        found = self.findings(allow, advice)
        if self._saved and self._saved.spec:
            source = source | {"saved_fault": self._saved.spec}
        if part := self.hooks.ddp.model_part():
            source = source | {"part": part}
        source = source | provenance() | (self.ending.marks if self.ending else {})
        return run_report(self.timeline, source, found, self._coverage(), LEARNS in self.expect)

    def require_matches(self) -> None:
        self.recorder.watcher.require_matches()
        require_matches(self.timeline, self.expect)

    def _coverage(self) -> Coverage:
        dispatcher, faults = self.hooks.dispatcher, self.recorder.tracer.guard.faults
        gaps = [f"an observer failed, so findings may be missing: {fault}" for fault in faults]
        notes = [*self.postponed.notes, *self.probing.notes, *self.meter.device_troubles]
        if self._saved:
            notes += self._saved.notes
            if self.timeline.end and not (self._saved.code or self.timeline.distributed):
                notes.append("no step was saved, since none had a NaN, an Inf or a spike")
        steps = self.timeline.step_count
        late = [each[0] for each in self.schedule.asked if each and each[0] >= steps > 0]
        if late and self.timeline.end and not self._digesting:
            notes.append(f"step {late[0]} was not traced, since the run had {count(steps, 'step')}")
        if self.meter.measurer.taken.any_unmeasured:
            notes.append(
                "some gradients were not measured: a hook takes them out of `.grad`, and sums "
                "them over passes or ranks out of sight"
            )
        if dispatcher.saw_device_graph:
            notes.append("ops were captured in a device graph, whose replays were not checked")
        if self.recorder.tampering:
            notes.append(
                "--verify watched hooks, writes and checkpoints; "
                "finite differences of the whole loss need `check`"
            )
        return Coverage(gaps + dispatcher.unseen_training + self.probing.gaps, notes)
