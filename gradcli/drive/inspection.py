"""`inspect` and `check`: run a model for one step or several, and report."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.diagnose.expectations import require_matches
from gradcli.diagnose.judge import findings, judge
from gradcli.diagnose.passes import needs_probes, nonfinite
from gradcli.diagnose.passes.watched import tensor_rows
from gradcli.diagnose.timeline import Timeline
from gradcli.drive.passes import Passes
from gradcli.drive.provenance import provenance
from gradcli.errors import GradcliError
from gradcli.facts import events, ops
from gradcli.facts.trace import Leak, Trace
from gradcli.load import devices
from gradcli.load.batches import Batch, signature
from gradcli.load.job import Job, blamed_on, load_job
from gradcli.load.losses import select
from gradcli.load.optimizers import load_optimizer
from gradcli.load.usercode import forgetting_imports, users_errors
from gradcli.loop.changes import Changes
from gradcli.loop.movement import Movement
from gradcli.replay.chance import chance_steers, retry
from gradcli.replay.derivative import disagreeing_slopes
from gradcli.replay.eager import eagerly
from gradcli.replay.leaks import LeakSearch
from gradcli.replay.snapshot import Snapshot, rerun
from gradcli.replay.verify import verify
from gradcli.report.dump import DumpWriter
from gradcli.report.model import Report, Step, total_norm
from gradcli.runtime import accelerator, nest, private
from gradcli.runtime.boundary import outermost
from gradcli.runtime.stats import as_array
from gradcli.spec.model import Spec
from gradcli.trace.freezes import vain_freeze
from gradcli.trace.recorder import Recorder

Progress = Callable[[str], None]

MIXED_DEVICES = r"on the same device|and weight type .* should be the same"
BY_THE_BATCH = ("unused", "dead-end", "zero-gradient")
LARGER_BATCHES = (5, 16)
NOT_ON_META = (
    "on the meta device there are no numbers, so only missing gradients were checked: "
    "not zero-gradient, non-finite, vanishing, exploding or wrong-backward"
)


def recorder_for(spec: Spec) -> Recorder:
    numbers = spec.device != "meta"
    return Recorder(
        spec.watch, spec.activations, spec.values, spec.verify and numbers, spec.terms and numbers
    )


@contextmanager
def loaded(spec: Spec, recorder: Recorder) -> Iterator[Job]:
    """Load under the tracer, which then knows where each parameter was made or frozen."""
    with blamed_on(spec, "device"):
        device = devices.resolve(spec.device)
    default = torch.get_default_device()
    with (
        forgetting_imports(),
        eagerly() as compiled,
        torch.enable_grad(),
        devices.made_current(device),
        accelerator.troubles_explained(),
    ):
        try:
            with recorder.tracing(watching=False):
                job = outermost(load_job, spec, device)
            job.compiled = compiled
            yield job
        finally:
            if torch.get_default_device() != default:
                torch.set_default_device(None if default.type == "cpu" else default)


def inspect_spec(
    spec: Spec,
    progress: Progress = lambda text: None,
    dump: DumpWriter | None = None,
    dump_steps: Collection[int] | None = None,
) -> Report:
    progress(f"loading {spec.model}")
    recorder = recorder_for(spec)
    try:
        with loaded(spec, recorder) as job:
            return outermost(Inspection(job, recorder, progress, dump, dump_steps).report)
    except GradcliError as error:
        if spec.device in ("cpu", "meta") or not re.search(MIXED_DEVICES, error.message):
            raise
        # `.to()` misses what a model has not registered. On the CPU, that shows as what it is.
        with suppress(GradcliError):
            report = inspect_spec(replace(spec, device="cpu"), progress, dump, dump_steps)
            if any(found.code in ("unregistered", "non-leaf") for found in report.findings):
                report.skipped.append(
                    f"it ran on the CPU, since not all of it moves to {spec.device}"
                )
                return report
        raise


class Inspection:
    def __init__(
        self,
        job: Job,
        recorder: Recorder,
        progress: Progress = lambda text: None,
        dump: DumpWriter | None = None,
        dump_steps: Collection[int] | None = None,
    ) -> None:
        self.job, self.spec, self.model = job, job.spec, job.model
        self.recorder = recorder
        self.progress = progress
        self.dump, self.dump_steps = dump, dump_steps
        self.on_meta = job.device.type == "meta"
        self.passes = Passes(job, recorder, keep_gradients=bool(dump or job.spec.steps))
        self.timeline = Timeline(bounded=False)
        self._learnables: dict[str, events.Learnable] = {}
        self._changes = Changes(recorder.tracer.readings)
        self._movement = Movement(recorder.tracer.readings)
        self._unverified: list[str] = []
        if self.on_meta and (
            dump or self.spec.steps or any(e.is_of_a_dimension for e in self.spec.expect)
        ):
            raise GradcliError(
                "the meta device has no numbers to train on, save or change", "use --device cpu"
            )

    def report(self) -> Report:
        spec, timeline = self.spec, self.timeline
        with blamed_on(spec, "optimizer"):
            optimizer = load_optimizer(spec.optimizer, self.model) if spec.steps else None
        steps, steered, info = [], False, events.OptimizerInfo()
        if optimizer:
            timeline.advance(events.OptimizerMade(info))
        for entry in self.passes.entries:
            held = [info] if optimizer and entry.tensor.requires_grad else []
            learnable = events.Learnable(entry.name, "", entry.classes, given=True, optimizers=held)
            learnable.vain_freeze = vain_freeze(entry, self.recorder.origins)
            self._learnables[entry.name] = learnable
        for number, batch in zip(range(spec.steps + 1), self.job.batches):
            self.progress(
                f"step {number} of {spec.steps}" if spec.steps else "forward and backward"
            )
            if number == 0:
                source = self._source(batch)
            with collector_paused():
                step, trace = self._step(number, batch)
            steps.append(step)
            steered |= trace.chance
            if trace.failure:
                break
            if optimizer and number < spec.steps:
                self._update(optimizer, info, batch, step.loss)
        timeline.advance(events.End(finished=not trace.failure))
        require_matches(timeline, spec.expect)
        if steered and not trace.failure and not self.on_meta:
            self._retry(batch)
        if self.job.larger and not trace.failure and not self.on_meta:
            self._try_larger_batches(self.job.larger)

        source["loss"] = self.passes.objective.description
        if self.passes.scale != 1:
            source["loss_scale"] = self.passes.scale
        if optimizer:
            source["optimizer"] = f"{type(optimizer).__name__}, lr {optimizer.defaults.get('lr')}"
        return Report(
            source,
            steps,
            findings(timeline, spec.allow, expect=spec.expect),
            self._skipped(trace, batch),
            complete=not self.recorder.tracer.guard.faults,
            backward_raised=trace.failure is not None,
        )

    def _step(self, number: int, batch: Batch) -> tuple[Step, Trace]:
        before = Snapshot(self.model)
        trace = self._observe(batch, before)
        trace.chance = bool(trace.with_status("none")) and chance_steers(trace, before)
        trace.disagreements, skipped = verify(self.recorder.functions.take_calls())
        self._unverified += skipped
        if self.recorder.tampering and number == 0 and not nonfinite.present(trace):
            self._verify_whole(trace, batch, before)
        if number == 0 and not trace.failure:
            trace.leaks = self._leaks(batch, before)
        for parameter in trace.parameters[len(self.passes.entries) :]:  # inputs
            self._learnables.setdefault(
                parameter.name, events.Learnable(parameter.name, given=True)
            )
        self.timeline.advance(events.BackwardStarts())
        self.timeline.advance(
            events.Backward(trace, {self._learnables[p.name]: p.row for p in trace.parameters})
        )

        rows = [parameter.row for parameter in trace.parameters[: len(self.passes.entries)]]
        step = Step(
            number, trace.loss, total_norm(rows), rows, tensor_rows(trace, self.spec.passes)
        )
        if self.dump and (self.dump_steps is None or number in self.dump_steps):
            for entry in self.passes.entries:
                if entry.tensor.grad is not None:
                    self.dump.add(entry.name, number, as_array(entry.tensor.grad))
        if not trace.failure and not self.on_meta:
            self._differentiate_inputs(step, batch, before)
        step.terms = trace.terms
        if self.recorder.annotator and (not step.terms or any(row.note for row in step.terms)):
            step.terms = rerun(before, lambda: self.passes.terms(batch)) or []
        return step, trace

    def _observe(self, batch: Batch, before: Snapshot) -> Trace:
        """Trace lightly, and look closer only if there is something to explain."""
        lazy = any(nn.parameter.is_lazy(entry.tensor) for entry in self.passes.entries)
        # A replay would differ for a lazy model, and cost each of many steps twice.
        probed = lazy or self.spec.steps > 0 or self.recorder.tampering is not None
        trace = self._first_pass(batch, before, probed)
        if needs_probes(trace) and not probed:
            self.progress("running again to find the cause")
            again = rerun(before, lambda: self.passes.traced(batch, probed=True))
            if again and _outcome(again) == _outcome(trace):  # hidden state can make them differ
                return again
        return trace

    def _first_pass(self, batch: Batch, before: Snapshot, probed: bool) -> Trace:
        while True:
            try:
                trace = self.passes.traced(batch, probed)
                if not self.passes.lower_scale(trace):
                    return trace
            except GradcliError as error:
                if not self.passes.adapt_to(error):
                    raise
            before.restore()

    def _verify_whole(self, trace: Trace, batch: Batch, before: Snapshot) -> None:
        if trace.failure or not trace.has_graph or not self.passes.entries:
            return
        self.progress("comparing the gradient with finite differences")
        try:
            if trace.tamperings or trace.disagreements:
                return  # each has its own finding
            trace.slopes = disagreeing_slopes(before, lambda: self.passes.scalar(batch))
            rewraps = (v.op == "data=" or (v.cut and v.op in ops.REBUILDS) for v in trace.values)
            if trace.slopes and (self.recorder.functions.used or any(rewraps)):
                trace.slopes = None
                raise ValueError("a custom function, a checkpoint or a rebuilt tensor hides a part")
        except Exception as error:
            why = str(error).strip().partition("\n")[0][:200] or f"it raised {type(error).__name__}"
            self._unverified.append(
                f"the whole gradient was not compared with the loss's slope: {why}"
            )

    def _leaks(self, batch: Batch, before: Snapshot) -> list[Leak]:
        def forward(arguments: Any) -> Any:
            return select(self.passes.forward(Batch(*arguments).fresh()), self.spec.output)

        order = dict.fromkeys([*(each.name for each in signature(self.model)), *batch.kwargs])
        keywords = {name: batch.kwargs[name] for name in order if name in batch.kwargs}
        search = LeakSearch(before, forward, (batch.args, keywords))
        found = [search.find(each) for each in self.spec.expect if each.is_of_a_dimension]
        if search.steady.statistics:
            self._unverified.append("--expect held the statistics of batch normalisations fixed")
        return list(filter(None, found))

    def _retry(self, batch: Batch) -> None:
        starved = (e for e in self.passes.entries if self.timeline.named[e.name].ends("none"))
        if missing := {entry.name: entry.tensor for entry in starved}:
            self.progress("retrying for branches that are skipped at random")
            found = retry(self.model, lambda: self.passes.untraced(batch), missing)
            self.timeline.advance(events.Retry(found))

    def _try_larger_batches(self, larger: Callable[[int], Batch | None]) -> None:
        alarms = (found for found in judge(self.timeline) if found.severity != "info")
        idle = {n for f in alarms if f.code in BY_THE_BATCH for n in f.subjects}
        missing = {entry.name: entry.tensor for entry in self.passes.entries if entry.name in idle}
        for size in LARGER_BATCHES:
            if missing and (batch := larger(size)):
                self.progress(f"trying a batch of {size}")
                found = retry(self.model, partial(self.passes.untraced, batch), missing, 1)
                self.timeline.advance(events.Retry(found, larger_batch=True))
                missing = {name: tensor for name, tensor in missing.items() if name not in found}

    def _differentiate_inputs(self, step: Step, batch: Batch, before: Snapshot) -> None:
        """A watched input needs `requires_grad`. That can hide a bug, so it gets its own pass."""
        wanted = {row.name: row for row in step.tensors if row.kind == "input" and not row.grad}
        inputs = [tensor for name, tensor in batch.tensors(self.model).items() if name in wanted]
        ids = {id(t) for t in inputs if nest.is_floating(t) and not t.requires_grad}
        if not ids:
            return

        def switched(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_(id(tensor) in ids or tensor.requires_grad)

        args, kwargs = nest.mapped(switched, (batch.args, batch.kwargs))
        again = rerun(before, lambda: self.passes.traced(Batch(args, kwargs, batch.target), False))
        for row in tensor_rows(again, self.spec.passes) if again else ():
            if row.kind == "input" and row.name in wanted:
                row.notes.append(
                    "it does not require a gradient; a second pass turned that on for this row"
                )
                step.tensors[step.tensors.index(wanted[row.name])] = row

    def _update(
        self, optimizer: Optimizer, info: events.OptimizerInfo, batch: Batch, loss: float | None
    ) -> None:
        evaluated = [torch.tensor(loss or 0.0, dtype=torch.float64, device="cpu")]

        def closure() -> Any:  # the first evaluation has been made; L-BFGS asks for more
            return evaluated.pop() if evaluated else self.passes.untraced(batch)

        tensors = {self._learnables[entry.name]: entry.tensor for entry in self.passes.entries}
        still = {e: t for e, t in tensors.items() if not self.timeline.named[e.name].moved}
        self._changes.follow(still)
        rate = float(optimizer.defaults.get("lr") or 0)
        self.timeline.advance(events.Apply(info, dict.fromkeys(tensors, rate)))
        self._movement.copy({each: t for each, t in tensors.items() if t.requires_grad})
        with users_errors("the optimizer's step"):
            optimizer.step(closure)
        self.timeline.advance(events.Update(info, (), tensors, self._changes.look(still).moved))
        self.timeline.step.note_movement(self._movement.measure())
        self.timeline.advance(events.Clear(tensors))

    def _source(self, batch: Batch) -> dict[str, Any]:
        spec = self.spec
        named = batch.named(self.model).items()
        source = {
            "command": "inspect",
            "model": self.job.description,
            "input": ", ".join(f"{name}={nest.sketch(value)}" for name, value in named),
            "target": None if batch.target is None else nest.sketch(batch.target),
            "weights": spec.weights,
            "device": str(self.job.device),
            "seed": spec.seed,
            "mode": spec.mode,
            "spec": spec.to_data(),
        }
        if lines := list(spec.lines.values()):
            source["spec_file"] = lines[0].rpartition(":")[0]
        return source | provenance()

    def _skipped(self, trace: Trace, batch: Batch) -> list[str]:
        notes = [*self.job.notes, *self._unverified]
        notes += [
            f"an observer failed, so causes may be missing: {f}"
            for f in self.recorder.tracer.guard.faults
        ]
        if self.on_meta:
            notes.append(NOT_ON_META)
        if self.job.compiled or any(map(private.is_compiled, self.model.modules())):
            notes.append("`torch.compile` was switched off: the model was inspected eagerly")
        if any(value.op == "TorchScript" for value in trace.values):
            notes.append("TorchScript code was not traced inside; its gradients are still measured")
        if not self.spec.verify and any(v.opaque and v.op.endswith(".apply") for v in trace.values):
            notes.append("custom backward functions were not checked; --verify does that")
        objective = self.passes.objective
        if self.spec.terms and (objective.projected or self.on_meta):
            notes.append(
                "--terms needs a real loss with numbers: the model's own, or one from --loss"
            )
        ignored = self.spec.target is not None or (batch.target is not None and objective.projected)
        if ignored and not objective.reads_target:
            notes.append("the loss does not read the target; choose one that does with --loss")
        if isinstance(self.job.loss.function, nn.Module) and list(
            self.job.loss.function.parameters()
        ):
            notes.append("the loss has parameters of its own, which were not checked")
        if trace.failure:
            notes.append("backward raised, so the gradients are incomplete and were not judged")
        return notes


@contextmanager
def collector_paused() -> Iterator[None]:
    """A trace only grows, and searching it for garbage again and again costs more than linearly."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _outcome(trace: Trace) -> tuple[Any, ...]:
    return trace.failure and trace.failure.message[:60], [p.row.status for p in trace.parameters]
