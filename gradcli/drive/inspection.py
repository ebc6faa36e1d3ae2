"""`inspect` and `check`: run a model for one step or several, and report."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from gradcli.diagnose.history import over_steps
from gradcli.diagnose.passes import diagnose, needs_probes
from gradcli.diagnose.passes.watched import tensor_rows
from gradcli.drive.passes import Passes
from gradcli.drive.provenance import provenance
from gradcli.errors import GradcliError
from gradcli.facts.trace import Parameter, Trace
from gradcli.load.batches import Batch
from gradcli.load.job import Job, blamed_on, load_job
from gradcli.load.optimizers import load_optimizer
from gradcli.load.usercode import forgetting_imports, users_errors
from gradcli.replay.eager import eagerly
from gradcli.replay.state import ModelState, left_as_found
from gradcli.report.allow import apply_allowances
from gradcli.report.dump import DumpWriter
from gradcli.report.model import Finding, ParameterRow, Report, Step, total_norm
from gradcli.runtime import inventory, nest, private
from gradcli.runtime.boundary import outermost
from gradcli.runtime.stats import as_array
from gradcli.spec.model import Spec
from gradcli.trace.recorder import Recorder

Progress = Callable[[str], None]

RETRIES = 32
NOT_ON_META = (
    "on the meta device there are no numbers, so only missing gradients were checked: "
    "not zero-gradient, non-finite, vanishing, exploding or wrong-backward"
)


def recorder_for(spec: Spec) -> Recorder:
    return Recorder(
        spec.watch, spec.activations, spec.values, spec.verify and spec.device != "meta"
    )


@contextmanager
def loaded(spec: Spec, recorder: Recorder) -> Iterator[Job]:
    """Load under the tracer, which then knows where each parameter was made or frozen."""
    with forgetting_imports(), eagerly() as compiled, torch.enable_grad():
        with recorder.tracing(watching=False):
            job = outermost(load_job, spec)
        job.compiled = compiled
        yield job


def inspect_spec(
    spec: Spec,
    progress: Progress = lambda text: None,
    dump: DumpWriter | None = None,
    dump_steps: Collection[int] | None = None,
) -> Report:
    progress(f"loading {spec.model}")
    recorder = recorder_for(spec)
    with loaded(spec, recorder) as job:
        return outermost(Inspection(job, recorder, progress, dump, dump_steps).report)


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
        self.lucky: set[str] = set()
        self.retried: set[str] = set()
        if self.on_meta and (dump or self.spec.steps):
            raise GradcliError(
                "the meta device has no numbers to train on or save", "use --device cpu"
            )

    def report(self) -> Report:
        spec = self.spec
        with blamed_on(spec, "optimizer"):
            optimizer = load_optimizer(spec.optimizer, self.model) if spec.steps else None
        steps: list[Step] = []
        findings: list[list[Finding]] = []
        for number, batch in zip(range(spec.steps + 1), self.job.batches):
            self.progress(
                f"step {number} of {spec.steps}" if spec.steps else "forward and backward"
            )
            if number == 0:
                source = self._source(batch)
            with collector_paused():
                step, facts = self._step(number, batch)
                findings.append(diagnose(facts))
            steps.append(step)
            if facts.failure:
                break
            if optimizer and number < spec.steps:
                self._update(optimizer, batch, step.loss)

        source["loss"] = self.passes.objective.description
        if optimizer:
            source["optimizer"] = f"{type(optimizer).__name__}, lr {optimizer.defaults.get('lr')}"
        return Report(
            source,
            steps,
            apply_allowances(over_steps(findings), spec.allow, steps[-1].parameters),
            self._skipped(facts, batch),
            complete=not self.recorder.tracer.guard.faults,
            backward_raised=facts.failure is not None,
        )

    def _step(self, number: int, batch: Batch) -> tuple[Step, Trace]:
        before = ModelState(self.model)
        facts = self._observe(batch, before)
        rows = [parameter.row for parameter in facts.parameters[: len(self.passes.entries)]]
        if self.dump and (self.dump_steps is None or number in self.dump_steps):
            for entry in self.passes.entries:
                if entry.tensor.grad is not None:
                    self.dump.add(entry.name, number, as_array(entry.tensor.grad))
        step = Step(
            number, facts.loss, total_norm(rows), rows, tensor_rows(facts, self.spec.passes)
        )
        facts.disagreements = self.recorder.disagreements()
        if not facts.failure and not self.on_meta:
            self._differentiate_inputs(step, batch, before)
            facts.lucky = self._retry(facts, batch, before)
        elif facts.failure and self._chance_steers(facts, before):  # no retry can tell
            facts.lucky = frozenset(parameter.name for parameter in facts.parameters)
        return step, facts

    def _observe(self, batch: Batch, before: ModelState) -> Trace:
        """Trace lightly, and look closer only if there is something to explain."""
        lazy = any(nn.parameter.is_lazy(entry.tensor) for entry in self.passes.entries)
        probed = lazy or self.spec.steps > 0  # a replay would differ, or disturb the training
        facts = self._first_pass(batch, before, probed)
        if needs_probes(facts) and not probed:
            self.progress("running again to find the cause")
            before.restore()
            with suppress(GradcliError):  # a model with hidden state need not run twice alike
                again = _with_inputs(self.passes.traced(batch, probed=True))
                if _outcome(again) == _outcome(facts):
                    return again
        return facts

    def _first_pass(self, batch: Batch, before: ModelState, probed: bool) -> Trace:
        # Libraries avoid reading values from fake tensors; some ops take only plain meta ones.
        self.passes.fake = self.on_meta
        try:
            return _with_inputs(self.passes.traced(batch, probed))
        except GradcliError:
            if not self.on_meta:
                raise
        before.restore()
        self.passes.fake = False
        return _with_inputs(self.passes.traced(batch, probed))

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """For extra passes, which must leave the training as it would have been."""
        with left_as_found(self.model), suppress(GradcliError, RuntimeError):
            yield

    def _retry(self, facts: Trace, batch: Batch, before: ModelState) -> frozenset[str]:
        """Find the parameters that were skipped by chance, as under layer drop."""
        missing = {parameter.name for parameter in facts.with_status("none")} - self.retried
        self.retried |= missing
        if missing and self._chance_steers(facts, before):
            with self._aside():
                for attempt in range(RETRIES):
                    self.progress(
                        f"retrying for branches that are skipped at random ({attempt + 1})"
                    )
                    self.passes.untraced(batch)
                    self.lucky |= {
                        e.name for e in self.passes.entries if e.tensor.grad is not None
                    } & missing
                    if missing <= self.lucky:
                        break
        return frozenset(self.lucky)

    def _chance_steers(self, facts: Trace, before: ModelState) -> bool:
        generators = (random.Random, numpy.random.Generator, numpy.random.RandomState)
        held = (
            value
            for module in self.model.modules()
            for value in inventory.attributes(module).values()
        )
        return (
            before.random.python_drew()
            or any(escape.random for escape in facts.escapes)
            or any(isinstance(value, generators) for value in held)
        )

    def _differentiate_inputs(self, step: Step, batch: Batch, before: ModelState) -> None:
        """A watched input needs `requires_grad`. That can hide a bug, so it gets its own pass."""
        wanted = {row.name: row for row in step.tensors if row.kind == "input" and not row.grad}
        plain = batch.tensors(self.model).items()
        ids = {
            id(t)
            for name, t in plain
            if name in wanted and nest.is_floating(t) and not t.requires_grad
        }
        if not ids:
            return

        def switched(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_(id(tensor) in ids or tensor.requires_grad)

        with self._aside():
            before.restore()
            args, kwargs = private.map_tensors(switched, (batch.args, batch.kwargs))
            again = Batch(args, kwargs, batch.target)
            for row in tensor_rows(self.passes.traced(again, probed=False), self.spec.passes):
                if row.kind == "input" and row.name in wanted:
                    row.notes.append(
                        "it does not require a gradient; a second pass turned that on for this row"
                    )
                    step.tensors[step.tensors.index(wanted[row.name])] = row

    def _update(self, optimizer: torch.optim.Optimizer, batch: Batch, loss: float | None) -> None:
        evaluated = [torch.tensor(loss or 0.0, dtype=torch.float64)]

        def closure() -> Any:  # the first evaluation has been made; L-BFGS asks for more
            return evaluated.pop() if evaluated else self.passes.untraced(batch)

        with users_errors("the optimizer's step"):
            optimizer.step(closure)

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
        return source | provenance()

    def _skipped(self, facts: Trace, batch: Batch) -> list[str]:
        notes = [*self.job.notes, *self.recorder.skipped]
        notes += [
            f"an observer failed, so causes may be missing: {f}"
            for f in self.recorder.tracer.guard.faults
        ]
        if self.on_meta:
            notes.append(NOT_ON_META)
        if self.job.compiled or any(map(private.is_compiled, self.model.modules())):
            notes.append("`torch.compile` was switched off: the model was inspected eagerly")
        if any(value.op == "TorchScript" for value in facts.values):
            notes.append("TorchScript code was not traced inside; its gradients are still measured")
        if not self.spec.verify and any(v.opaque and v.op.endswith(".apply") for v in facts.values):
            notes.append("custom backward functions were not checked; --verify does that")
        objective = self.passes.objective
        ignored = self.spec.target is not None or (batch.target is not None and objective.projected)
        if ignored and not objective.reads_target:
            notes.append("the loss does not read the target; choose one that does with --loss")
        if isinstance(self.job.loss.function, nn.Module) and list(
            self.job.loss.function.parameters()
        ):
            notes.append("the loss has parameters of its own, which were not checked")
        if facts.failure:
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


def _with_inputs(facts: Trace) -> Trace:
    """Judge an input's gradient like a parameter's if it is NaN, or if nothing else has one."""
    inputs = [row for row in facts.watched if row.kind == "input" and row.value.live]
    nothing = not facts.parameters and not any(row.grad for row in inputs)
    for row in inputs:
        status = row.grad.status if row.grad else "none"
        if nothing or status == "non-finite":
            as_row = ParameterRow(row.name, list(row.value.shape), "", status, row.grad)
            facts.parameters.append(Parameter(as_row, row.value))
    return facts


def _outcome(facts: Trace) -> tuple[Any, ...]:
    return facts.failure and facts.failure.message[:60], [p.row.status for p in facts.parameters]
