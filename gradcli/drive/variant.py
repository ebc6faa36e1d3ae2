"""One side of a comparison: a loaded model, run under its own setting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradcli.drive.passes import Passes, backward
from gradcli.errors import GradcliError, suggest
from gradcli.experiment.changes import seeded
from gradcli.experiment.isolate import Snapshot
from gradcli.experiment.run import Change, run
from gradcli.facts.trace import Fingerprints, Trace
from gradcli.load import devices
from gradcli.load.batches import Batch
from gradcli.load.job import Job
from gradcli.load.usercode import users_errors
from gradcli.report.model import ParameterRow
from gradcli.runtime import private, pytree
from gradcli.runtime.inventory import NamedTensor
from gradcli.runtime.randomness import RandomState
from gradcli.runtime.stats import measure
from gradcli.spec.versus import Versus
from gradcli.trace.fingerprints import Fingerprinter
from gradcli.trace.recorder import Recorder

T = TypeVar("T")


@dataclass
class PassResult:
    """The outputs and gradients of one side's pass."""

    outputs: list[Tensor]  # and the loss, if it is a real one
    rows: list[ParameterRow]
    grads: dict[str, Tensor]
    drew: bool


class Variant:
    """One side of a comparison: a loaded model with the settings of `--vs`."""

    def __init__(self, job: Job, recorder: Recorder, versus: Versus) -> None:
        self.job, self.recorder, self.versus = job, recorder, versus
        self.passes = Passes(job, recorder, keep_gradients=True)
        self.label = job.description + (f", with {versus}" if str(versus) else "")
        self.notes: list[str] = []
        training = (
            m for m in job.model.modules() if m.training and "BatchNorm" in type(m).__name__
        )
        if versus.accumulate > 1 and any(training):
            self.notes.append("a batch normalisation sees other statistics in each micro-batch")

    def cast(self, tensor: Tensor) -> Tensor:
        if not (self.versus.dtype and tensor.is_floating_point()):
            return tensor
        return (
            tensor.detach()
            .to(getattr(torch, self.versus.dtype))
            .requires_grad_(tensor.requires_grad)
        )

    def dtypes(self, batch: Batch) -> set[str]:
        tensors = [*self.job.model.parameters(), *self._own(batch).tensors(self.job.model).values()]
        return {
            *map(pytree.dtype_name, tensors),
            self.job.spec.autocast or "",
            self.versus.dtype or "",
        }

    def _own(self, batch: Batch) -> Batch:
        def copy(tensor: Tensor) -> Tensor:
            return self.cast(tensor.detach().clone().requires_grad_(tensor.requires_grad))

        parts = pytree.mapped(copy, (batch.args, batch.kwargs, batch.target))
        return Batch(*devices.moved(parts, self.job.device))

    def make_whole(self, batch: Batch) -> None:
        """A lazy module has no weights before its first call."""
        if any(map(nn.parameter.is_lazy, self.job.model.parameters())):
            self._from_seed(lambda: self.passes.forward(self._own(batch)))

    def _from_seed(self, action: Callable[[], T], *changes: Change) -> T:
        if self.job.imports:  # for an import inside `forward`
            self.job.imports.resume()
        start = Snapshot(self.job.model)
        return run(start, lambda _: action(), [seeded(self.job.spec.seed), *changes])

    def run(self, batch: Batch, mode: AbstractContextManager[Any] | None) -> PassResult:
        """In float16, at the highest scale of the loss that does not overflow."""
        outcome = self._run(batch, mode)
        while self.passes.scale > 1 and any(row.status == "non-finite" for row in outcome.rows):
            self.passes.scale /= 16
            outcome = self._run(batch, mode)
        return outcome

    def _run(self, batch: Batch, mode: AbstractContextManager[Any] | None) -> PassResult:
        passes, batch = self.passes, self._own(batch)
        inputs = [
            NamedTensor(n, t) for n, t in batch.tensors(self.job.model).items() if t.requires_grad
        ]

        def measured() -> PassResult:
            before = RandomState()
            with mode or nullcontext():
                outputs = self._differentiate(batch)
            entries = [*passes.entries, *inputs]
            grads = {e.name: e.tensor.grad for e in entries if e.tensor.grad is not None}
            grads = {name: grad / passes.scale for name, grad in grads.items()}
            stats = dict(zip(grads, measure(list(grads.values()))))
            return PassResult(
                outputs, [e.row(stats.get(e.name)) for e in entries], grads, before.drew()
            )

        return self._from_seed(measured, self._compiled())

    def _differentiate(self, batch: Batch) -> list[Tensor]:
        passes, number = self.passes, self.versus.accumulate
        parts = _split(batch, number)
        outputs = [passes.forward(part) for part in parts]
        objectives = [passes.loss(output, part) for output, part in zip(outputs, parts)]
        shares = [_size(part) / _size(batch) for part in parts] if number > 1 else [1.0]
        if number > 1 and objectives[0].projected and self.job.spec.loss == "auto":
            objectives, shares = [passes.loss(_joined(outputs), batch)], [1.0]  # no loss to average
        with users_errors(f"the backward pass of {self.label}"):
            for objective, share in zip(objectives, shares):
                backward(objective, passes.scale * share, self.recorder.tracer.reads_older_graph)
        results = [t for _, t in pytree.tensors(pytree.opened(outputs[0])) if pytree.is_floating(t)]
        results += [] if objectives[0].projected else objectives[0].roots
        return [tensor.detach() for tensor in results]

    @contextmanager
    def _compiled(self) -> Iterator[None]:
        backend, job = self.versus.compile, self.job
        if not backend:
            yield
            return
        if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise GradcliError(f"--vs: unknown backend `{backend}`", suggest(backend, known))
        self.passes.job = replace(job, model=torch.compile(job.model, backend=backend))  # type: ignore[arg-type]
        try:
            with torch.compiler.set_stance("default"):
                yield
        finally:
            self.passes.job = job

    def fingerprinted(self, batch: Batch, insides: bool) -> tuple[Trace, Fingerprints]:
        tracer = self.recorder.tracer
        fingerprinter = Fingerprinter(tracer, self.recorder.watcher.module_names, self.passes.scale)
        tracer.on_value.append(fingerprinter.made)
        changes = [private.seeing_inside(fingerprinter.inside)] if insides else []
        trace = self._from_seed(lambda: self.passes.traced(self._own(batch), False), *changes)
        return trace, fingerprinter.fingerprints


def _size(batch: Batch) -> int:
    """The number of samples, going by the first tensor."""
    tensors = pytree.tensors((batch.args, batch.kwargs, batch.target))
    return next((len(tensor) for _, tensor in tensors if tensor.dim()), 0)


def _split(batch: Batch, number: int) -> list[Batch]:
    if number == 1:
        return [batch]
    whole, size = (batch.args, batch.kwargs, batch.target), _size(batch)
    if size < number:
        raise GradcliError(f"a batch of {size} cannot be split in {number}", "use a larger --input")

    def part(index: int) -> Batch:
        def pick(tensor: Tensor) -> Tensor:
            return tensor.tensor_split(number)[index] if tensor.shape[:1] == (size,) else tensor

        return Batch(*pytree.mapped(pick, whole))

    return list(map(part, range(number)))


def _joined(outputs: list[Any]) -> Any:
    columns = zip(
        *([tensor for _, tensor in pytree.tensors(pytree.opened(each))] for each in outputs)
    )
    return [torch.cat(each) if each[0].dim() else torch.stack(each).mean() for each in columns]
