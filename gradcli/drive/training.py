"""Wire an observed loop to a timeline: a script's, or the body of `gradcli.record`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradcli.diagnose.expectations import require_matches
from gradcli.diagnose.judge import findings
from gradcli.diagnose.passes import nonfinite
from gradcli.diagnose.steps import OpenStep
from gradcli.diagnose.timeline import Timeline
from gradcli.drive.hindsight import Hindsight
from gradcli.drive.passes import Passes
from gradcli.drive.provenance import provenance
from gradcli.drive.schedule import MOST_OPS_IN_A_PASS, Schedule, StepLimit
from gradcli.drive.terms import TermMeter
from gradcli.errors import count
from gradcli.facts import events
from gradcli.load.batches import Batch
from gradcli.load.job import Job
from gradcli.load.losses import Loss
from gradcli.loop.call import BackwardCall
from gradcli.loop.observer import Observer
from gradcli.loop.registry import Member
from gradcli.loop.retention import Retention
from gradcli.loop.routine import Leeway
from gradcli.replay.eager import eagerly
from gradcli.replay.snapshot import Snapshot, rerun
from gradcli.replay.verify import verify
from gradcli.report.allow import Allowance, Expectation
from gradcli.report.model import Finding, Report, TermRow
from gradcli.runtime import private
from gradcli.runtime.boundary import outermost
from gradcli.spec.model import Spec
from gradcli.trace.recorder import Recorder

VAGUE_IF_COMPILED = ("no-gradient", "zero-gradient")


class Training:
    def __init__(
        self,
        recorder: Recorder,
        schedule: Schedule,
        expect: Sequence[Expectation],
        model: nn.Module | None = None,
        save_fault: Path | None = None,
    ) -> None:
        self.recorder, self.schedule, self.expect = recorder, schedule, expect
        self.timeline = Timeline()
        self.observer = Observer(recorder, self, model)
        self.hindsight = Hindsight(self.observer, self.timeline, save_fault)
        self.on_pass: Callable[[bool], None] = lambda measured: None
        self._unverified: list[str] = []
        self._meter: tuple[object, TermMeter] | None = None  # with the phase that it belongs to
        self._retention = Retention(recorder)
        self._copied_for: OpenStep | None = None
        self._terms: list[TermRow] = []
        recorder.tracer.limit = MOST_OPS_IN_A_PASS

    @contextmanager
    def observing(self) -> Iterator[None]:
        with self.observer.observing():
            if self.hindsight.folder:  # even the first step may have to be saved
                self.observer.start_tape()
            yield

    def backward_starts(self, call: BackwardCall) -> None:
        self.hindsight.keep(call)
        replicas, timeline = self.observer.replicas, self.timeline
        if replicas.look_for_ranks():
            if timeline.replicas.wants(timeline.step.number):
                timeline.advance(replicas.sketch())
            for event in replicas.syncs(call):
                timeline.advance(event)

    def measures(self) -> bool:
        step = self.timeline.step
        return self.schedule.measures(step.number, step.passes, begun=bool(step.latest))

    def traces(self) -> bool:
        return self.schedule.traces(self.timeline.step.number)

    def leeway(self) -> Leeway:
        timeline = self.timeline
        busy = timeline.distributed or timeline.lapses.since or timeline.faults.spoilt
        if busy or self._copied_for:
            return Leeway()
        passes = self.schedule.ordinary_after(timeline.step.number)
        return Leeway(passes, timeline.spikes.harmless(passes + 1))

    def backward_comes(self, call: BackwardCall, members: list[Member]) -> None:
        if retained := self._retention.look(call.roots, self.timeline.step.number):
            self.timeline.advance(retained)
        self._measure_terms(call, members)

    def _measure_terms(self, call: BackwardCall, members: list[Member]) -> None:
        recorder, step = self.recorder, self.timeline.step
        if not recorder.annotator or not all(root.numel() == 1 for root in call.roots):
            return
        phase = id(step), step.number, len(step.stepped)
        if self._meter is None or self._meter[0] != phase or step.ended:
            self._meter = phase, TermMeter(recorder, in_replay=False)
        recorder.annotator.name(None, depth=8)
        models = {id(m): m for member in members for _, m, _ in member.entry.lineage[:1]}.values()
        tensors = {name: t for model in models for name, t in model.named_buffers()}
        learnt = [m for m in members if m.learnable.model is not None or m.learnable.optimizers]
        tensors |= {member.learnable.name: member.tensor for member in learnt or members}
        scale = private.loss_scale(call.scaler) if call.scaler else None
        obstacle = "a further backward would make collectives" * any(
            map(private.communicates, models)
        )
        before = Snapshot(nn.ModuleList(models))  # a checkpoint updates its statistics again
        try:
            with self.observer.interceptor.unseen_backward():
                trace = recorder.trace(call.roots, None, [])
                trace.start = 0
                self._terms = self._meter[1].measure(
                    trace, tensors, 1.0 if scale is None else float(scale), obstacle
                )
        finally:
            before.restore()

    def hear(self, event: events.Event) -> None:
        timeline, kind = self.timeline, type(event)
        if isinstance(event, events.Backward):
            self._before_weighing(event)
        elif isinstance(event, events.Gap) and event.revived:
            known = (timeline.named.get(each.name) for each in event.revived)
            if not all(h and h.reached and h.of in event.revived for h in known):
                self.schedule.measure_after(timeline.step.number)
        timeline.advance(event)
        if kind is events.Backward or kind is events.Gap:
            self.hindsight.at_any_pass()
            if timeline.lapses.since and timeline.lapses.news(timeline.step.number):
                self._trace_a_lapse()
            self.on_pass(kind is events.Backward)
        elif kind in _OPENS_A_STEP:
            if timeline.step.number == self.schedule.max_steps:
                raise StepLimit
            if timeline.step is not self._copied_for:
                self._note_movement()
                if self.measures():
                    self._copy_weights()

    def _trace_a_lapse(self) -> None:
        if not self.recorder.on:
            self.schedule.trace_after(self.timeline.step.number)

    def _copy_weights(self) -> None:
        learnables = self.observer.registry.learnables.items()
        tensors = {e: t for t, e in learnables if t.is_leaf and (t.requires_grad or e.optimizers)}
        self.observer.movement.copy(tensors)
        self._copied_for = self.timeline.step

    def _note_movement(self) -> None:
        step, self._copied_for = self._copied_for, None
        if step:
            with self.recorder.tracer.guard:
                step.note_movement(self.observer.movement.measure())

    def _before_weighing(self, event: events.Backward) -> None:
        step, tracer = self.timeline.step, self.recorder.tracer
        event.trace.terms, self._terms = self._terms, []
        step.notable |= self.schedule.was_asked_for(step.number)
        if self.recorder.on and tracer.probes:
            self.schedule.spend(step.number, len(tracer.values), tracer.probes.elements)
        if nonfinite.present(event.trace):
            self.hindsight.at_non_finite(event)
        if calls := self.recorder.functions.take_calls():
            with self.recorder.mode_off():
                event.trace.disagreements, skipped = verify(calls)
            self._unverified += skipped

    def end(self, finished: bool, stopped: bool = False) -> None:
        """`finished` means that the loop ran to its end, or was `stopped` by gradcli."""
        with self.recorder.tracer.guard:
            self.observer.routine.end()
        self._note_movement()
        self.timeline.advance(events.End(finished, stopped, self.observer.last_look()))
        vague = (f for f in findings(self.timeline, ()) if f.code in VAGUE_IF_COMPILED)
        if self.observer.compiled.first_call and any(found.severity != "info" for found in vague):
            self._look_behind_compile(*self.observer.compiled.first_call)

    def _look_behind_compile(self, model: nn.Module, arguments: Any) -> None:
        """Now that the script cannot be disturbed, an eager pass shows what compiling hid."""
        model = private.replica_of(model)
        if private.communicates(model):
            return
        spec, batch = Spec(mode="train"), Batch(list(arguments[0]), dict(arguments[1]))
        job = Job(spec, model, repeat(batch), Loss(spec), torch.device("cpu"), "")
        passes = Passes(job, Recorder(), keep_gradients=False)
        for entry in passes.entries:
            learnable = self.observer.registry.learnables.get(entry.tensor)
            entry.name = learnable.name if learnable else entry.name
        with eagerly(), torch.enable_grad(), private.collectives_refused():
            trace = rerun(Snapshot(model), lambda: outermost(passes.traced, batch, True))
        if trace:
            self.timeline.advance(events.Rerun(trace))

    def findings(self, allow: Sequence[Allowance], rerun: str) -> list[Finding]:
        """At any moment of the run. `rerun` says how to trace step `{}`."""
        self.observer.routine.end()
        rerun = "train in the main thread" if self.observer.in_thread else rerun
        found = findings(self.timeline, allow, rerun, self.expect)
        if self.observer.compiled.first_call and not self.timeline.end:
            return [each for each in found if each.code not in VAGUE_IF_COMPILED]
        return found

    def report(self, source: dict[str, Any], allow: Sequence[Allowance], rerun: str) -> Report:
        found, timeline = self.findings(allow, rerun), self.timeline
        steps = timeline.steps()
        counts = {
            "steps": timeline.step_count,
            "backward_passes": timeline.passes,
            "scaler_skips": timeline.scaler_skips,
        }
        measured = any(row.grad for step in steps for row in step.parameters)
        measured |= any(row.grad for row in timeline.inputs.rows.values()) and not timeline.passes
        checked = measured or any(each.severity == "error" for each in findings(timeline, ()))
        if saved := self.hindsight.spec:
            source = source | {"saved_fault": saved}
        return Report(
            source | counts | provenance(),
            steps,
            found,
            self._skipped(),
            complete=checked
            and not (self.recorder.tracer.guard.faults or self.observer.interceptor.unseen),
            backward_raised=timeline.faults.raised and not timeline.finished,
            loop=timeline.outline.rows(),
            curve=timeline.curve(),
        )

    def require_matches(self) -> None:
        self.recorder.watcher.require_matches()
        require_matches(self.timeline, self.expect)

    def _skipped(self) -> list[str]:
        timeline, faults = self.timeline, self.recorder.tracer.guard.faults
        notes = [f"an observer failed, so findings may be missing: {fault}" for fault in faults]
        notes += self.observer.interceptor.unseen + self._unverified
        notes += [*self.observer.troubles, *self.hindsight.notes]
        if (
            self.hindsight.folder
            and timeline.end
            and not (self.hindsight.saved or timeline.distributed)
        ):
            notes.append(
                "no step was saved, since none was seen again with a NaN, an Inf or a spike"
            )
        if self.observer.interceptor.captured:
            notes.append("ops were captured in a device graph, whose replays were not checked")
        if self.recorder.tampering:
            notes.append(
                "--verify watched hooks, writes and checkpoints; "
                "finite differences of the whole loss need `check`"
            )
        if timeline.inputs.rows and not timeline.passes:
            notes.append("only gradients of inputs were taken, so no parameter was checked")
        elif not timeline.passes:
            notes.append("no backward pass was seen in this process, so nothing was checked")
        elif not any(history.reached for history in timeline.histories):
            notes.append("no backward pass gave a gradient to any parameter")
        traced, steps = timeline.traced_steps, timeline.step_count
        if timeline.passes and traced + (timeline.step.traced and not timeline.end) < steps:
            notes.append(
                f"{traced} of {count(steps, 'step')} were traced; "
                "of the rest, the loss and the gradient norm were read"
            )
        if skips := timeline.scaler_skips:
            notes.append(f"the GradScaler skipped {count(skips, 'step')} after an overflow")
        if self.observer.measurer.compiled:
            notes.append(
                "compiled code was not traced inside; TORCHDYNAMO_DISABLE=1 runs it eagerly"
            )
        if not timeline.end:
            notes.append("this report was saved while the script was still running")
        return notes


_OPENS_A_STEP = (events.BackwardStarts, events.Apply)
