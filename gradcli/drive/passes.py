"""Run one forward and backward pass of a loaded model, and return its facts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.drive.terms import TermMeter
from gradcli.errors import GradcliError
from gradcli.experiment.isolate import left_as_found
from gradcli.facts.trace import Failure, Parameter, Trace, Value, reach
from gradcli.load.batches import Batch
from gradcli.load.hints import forward_error
from gradcli.load.job import Job
from gradcli.load.losses import Objective
from gradcli.load.python import Function
from gradcli.report.model import ParameterRow, TermRow
from gradcli.runtime import accelerator, inventory, private, pytree
from gradcli.runtime.inventory import NamedTensor
from gradcli.trace.recorder import Recorder

# A gradient of LARGE elements is dropped as soon as it is measured, if such ones add up to MANY.
LARGE = 1 << 18
MANY = 1 << 24
FIRST_SCALE = 65536.0
WANTS_THE_CPU = r"(?i)should be a .*CPU .*tensor|tensor_indices_or_sections to be on cpu"


class Passes:
    """The forward and backward passes of a loaded model, traced or not."""

    def __init__(self, job: Job, recorder: Recorder, keep_gradients: bool) -> None:
        self.job = job
        self.recorder = recorder
        self.keep_gradients = keep_gradients
        self.objective = Objective([], "")  # of the latest pass, without its tensors
        # Libraries avoid reading values from fake tensors; some ops take only plain meta ones.
        self.fake = job.device.type == "meta"
        # In float16, real training scales the loss, or small gradients would round to zero.
        self.scale = FIRST_SCALE if job.spec.autocast == "float16" and not self.fake else 1.0
        self._on_cpu: set[str] = set()  # inputs that an op wants there
        self._inputs: dict[Value, str] = {}
        self._modules = list(inventory.modules(job.model))
        paths: dict[int, list[str]] = {}
        for path, module, _ in self._modules:
            paths.setdefault(id(module), []).append(path)
        recorder.watcher.module_names = lambda module: paths.get(id(module), [])
        recorder.watcher.reserve_output()
        self.entries = inventory.parameters(job.model)

    def lower_scale(self, trace: Trace) -> bool:
        """Returns whether the pass overflowed at this scale, and should be run again."""
        overflowed = self.scale > 1 and bool(trace.with_status("non-finite"))
        self.scale /= 16 if overflowed else 1
        return overflowed

    def adapt_to(self, error: GradcliError) -> bool:
        """Returns whether another try may get past this error."""
        if self.fake:
            self.fake = False
            return True
        operands = self.recorder.tracer.raised_on if re.search(WANTS_THE_CPU, error.message) else ()
        upstream = reach(operands, lambda value: () if value.requires_grad else value.sources)
        wanted = {name for v, name in self._inputs.items() if v in upstream and len(v.shape) == 1}
        fresh = wanted - self._on_cpu
        self._on_cpu |= fresh
        return bool(fresh)

    def _fresh(self, batch: Batch) -> Batch:
        named = batch.tensors(self.job.model) if self._on_cpu else {}
        return batch.fresh([tensor for name, tensor in named.items() if name in self._on_cpu])

    def forward(self, batch: Batch) -> Any:
        try:
            with self._autocast(), self._differentiable_rnns():
                return self.job.model(*batch.args, **batch.kwargs)
        except GradcliError:
            raise
        except (Exception, SystemExit) as error:
            found = forward_error(error, self.job.model, self.job.device.type == "meta")
            if self.job.larger:
                found.help = (
                    "gradcli found no inputs that it takes; give them with --input or --batch"
                )
            raise found from error

    def loss(self, output: Any, batch: Batch) -> Objective:
        with self._autocast():
            return self.job.loss(output, batch.target)

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype, device = self.job.spec.autocast, self.job.device.type
        return (
            torch.autocast(device, getattr(torch, dtype))
            if dtype and device != "meta"
            else nullcontext()
        )

    def _differentiable_rnns(self) -> AbstractContextManager[Any]:
        """In eval mode, cuDNN's recurrent layers refuse backward. torch's own do not."""
        idle = (m for _, m, _ in self._modules if isinstance(m, nn.RNNBase) and not m.training)
        if self.job.device.type == "cpu" or not any(idle):
            return nullcontext()
        return accelerator.without_cudnn()

    def _unscale(self) -> None:
        if self.scale != 1:
            for entry in self.entries:
                if entry.tensor.grad is not None:
                    entry.tensor.grad /= self.scale

    def clear(self, batch: Batch) -> None:
        for tensor in (
            *(entry.tensor for entry in self.entries),
            *batch.tensors(self.job.model).values(),
        ):
            if tensor.is_leaf:
                tensor.grad = None

    def untraced(self, batch: Batch) -> Tensor:
        """A plain pass, for a retry or an optimizer's closure."""
        self.clear(batch)
        batch = self._fresh(batch)
        objective = self.loss(self.forward(batch), batch)
        backward(objective, self.scale, retain=self.recorder.tracer.reads_older_graph)
        self._unscale()
        return objective.roots[0]

    def traced(self, batch: Batch, probed: bool) -> Trace:
        self.clear(batch)
        for _ in range(self.job.spec.passes):
            trace = self._once(self._fresh(batch), probed)
            if trace.failure:
                break
        self._unscale()
        return trace

    def terms(self, batch: Batch) -> list[TermRow]:
        """A pass of its own, for terms that the real one could not have differentiated twice."""
        recorder, batch = self.recorder, self._fresh(batch)
        recorder.begin(probed=False)
        with recorder.tracing():
            output, inputs, outputs = self.traced_forward(batch)
            objective = self.loss(output, batch)
        return self._terms(objective, batch, inputs, outputs, in_replay=True)

    def _terms(
        self,
        objective: Objective,
        batch: Batch,
        inputs: dict[Value, str],
        outputs: dict[Value, str],
        in_replay: bool,
    ) -> list[TermRow]:
        if objective.projected:
            return []
        recorder, model = self.recorder, self.job.model
        with private.unobserved(), left_as_found(model):  # a checkpoint's forward runs again
            trace = recorder.trace(objective.roots, None, [])
            targets = pytree.tensors(batch.target, "target")
            trace.inputs = inputs | {recorder.tracer.value_of(t): name for name, t in targets}
            trace.outputs = outputs
            tensors = dict(model.named_buffers()) | {e.name: e.tensor for e in self.entries}
            return TermMeter(recorder, in_replay).measure(trace, tensors, self.scale)

    def scalar(self, batch: Batch) -> Tensor:
        """The loss alone, with no autocast."""
        batch = self._fresh(batch)
        objective = self.job.loss(self.job.model(*batch.args, **batch.kwargs), batch.target)
        vectors: list[Any] = objective.vectors or [1.0] * len(objective.roots)
        return torch.stack(
            [(root * v).real.sum() for root, v in zip(objective.roots, vectors)]
        ).sum()

    def traced_forward(self, batch: Batch) -> tuple[Any, dict[Value, str], dict[Value, str]]:
        """The output, and the names of the input and output values. Tracing must be on."""
        tracer, watcher = self.recorder.tracer, self.recorder.watcher
        inputs, outputs = {}, {}
        with private.unobserved():
            for name, tensor in batch.tensors(self.job.model).items():
                value = tracer.value_of(tensor)
                inputs[value], value.foreign = name, False
                watcher.offer(name, "input", tensor, always=tensor.requires_grad)
        self._inputs = inputs
        output = self.forward(batch)
        with private.unobserved():
            for name, tensor in pytree.tensors(pytree.opened(output), "output"):
                outputs[tracer.value_of(tensor)] = name
                watcher.offer(name, "output", tensor)
        return output, inputs, outputs

    def _once(self, batch: Batch, probed: bool) -> Trace:
        recorder = self.recorder
        recorder.begin(probed)
        failure: Failure | None = None
        terms: list[TermRow] = []
        with private.fake_mode() if self.fake else nullcontext(), recorder.tracing():
            output, inputs, outputs = self.traced_forward(batch)
            forward_end = recorder.tracer.time
            objective = self.loss(output, batch)
            del output
            recorder.watcher.require_matches()
            if recorder.annotator and self.scale == self.job.spec.passes == 1:
                terms = self._terms(objective, batch, inputs, outputs, in_replay=False)
            with recorder.backward(), self._measuring_early():
                try:
                    backward(objective, self.scale, retain=recorder.tracer.reads_older_graph)
                except Exception as error:
                    if self.job.device.type == "meta" and "inplace" not in str(error):
                        raise forward_error(error, self.job.model, on_meta=True) from error
                    if accelerator.trouble(error):
                        raise
                    failure = recorder.failure(error)

        held = {id(e.tensor): e.tensor.grad for e in self.entries if e.tensor.grad is not None}
        loss, _, stats = recorder.read(
            [] if objective.vectors else objective.roots, held, self.scale
        )
        parameters = [recorder.parameter(e, stats.get(id(e.tensor))) for e in self.entries]
        trace = recorder.trace(objective.roots, loss, parameters)
        trace.inputs, trace.outputs, trace.forward_end = inputs, outputs, forward_end
        if objective.from_number:  # the last number taken out of a tensor is the likeliest
            trace.roots[0].sources = tuple(trace.escapes[-1:])
        if isinstance(self.job.model, Function):  # which cannot register what it uses
            trace.forward_end = 0
        trace.failure, trace.projected, trace.terms = failure, objective.projected, terms
        trace.has_graph = any(root.requires_grad for root in objective.roots)
        trace.training = self.job.model.training
        trace.left_out, trace.inputs_chosen = batch.left_out(self.job.model), bool(self.job.larger)
        trace.unregistered = [
            unregistered_tensor
            for entry in self._unregistered()
            if (unregistered_tensor := recorder.unregistered_tensor(entry))
        ]
        self.objective = replace(objective, roots=[], vectors=None)
        if not (
            trace.parameters
            or trace.unregistered
            or any(value.requires_grad for value in trace.values)
        ):
            raise GradcliError(
                "the model has no parameters, and no input requires a gradient",
                "pass a model that can learn, or give an input `requires_grad: true`",
            )
        return _with_inputs(trace)

    @contextmanager
    def _measuring_early(self) -> Iterator[None]:
        """Measure each large gradient as it arrives and drop it, which nearly halves the memory."""

        def arrived(tensor: Tensor) -> None:
            if tensor.grad is not None:
                self.recorder.read_stats({id(tensor): tensor.grad})
                tensor.grad = None

        # A custom function may run a backward of its own, and add to a gradient twice.
        final = self.job.spec.passes == 1 and not self.recorder.functions.used
        sized = [e.tensor for e in self.entries if not torch.nn.parameter.is_lazy(e.tensor)]
        large = [tensor for tensor in sized if tensor.requires_grad and tensor.numel() >= LARGE]
        worthwhile = sum(tensor.numel() for tensor in large) >= MANY
        with ExitStack() as hooks:
            if final and worthwhile and not self.keep_gradients:
                for tensor in large:
                    hooks.callback(tensor.register_post_accumulate_grad_hook(arrived).remove)
            yield

    def _unregistered(self) -> list[NamedTensor]:
        found = inventory.unregistered(self.job.model)
        known = {id(entry.tensor) for entry in self.entries}
        if any(id(parameter) not in known for parameter in self.job.model.parameters()):
            old = {id(module) for _, module, _ in self._modules}
            for entry in inventory.parameters(self.job.model):  # some were registered in forward
                if id(entry.tensor) not in known:
                    holders = tuple(link for link in entry.lineage if id(link[1]) in old)
                    found.append(replace(entry, lineage=holders))
        return found


def backward(objective: Objective, scale: float, retain: bool) -> None:
    """`retain` spares a graph from before the pass, which a second pass would need again."""
    vectors: list[Any] = objective.vectors or [None] * len(objective.roots)
    if scale != 1:
        grad_outputs = zip(objective.roots, vectors)
        vectors = [scale * (torch.ones_like(root) if v is None else v) for root, v in grad_outputs]
    pairs = [(root, vector) for root, vector in zip(objective.roots, vectors) if root.requires_grad]
    if pairs:
        roots, vectors = map(list, zip(*pairs))
        torch.autograd.backward(roots, vectors, retain_graph=retain)


def _with_inputs(trace: Trace) -> Trace:
    """Judge an input's gradient like a parameter's if it is NaN, or if nothing else has one."""
    inputs = [row for row in trace.watched if row.kind == "input" and row.value.requires_grad]
    nothing = not trace.parameters and not any(row.grad for row in inputs)
    for row in inputs:
        status = row.grad.status if row.grad else "none"
        if nothing or status == "non-finite":
            as_row = ParameterRow(row.name, list(row.value.shape), "", status, row.grad)
            trace.parameters.append(Parameter(as_row, row.value))
    return trace
