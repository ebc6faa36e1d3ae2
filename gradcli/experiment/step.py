"""A step of a running script, captured so that it can be run again after the script has ended."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.experiment.copying import GraphCopy, Variable
from gradcli.experiment.isolate import RandomStreams, default_dtype, variables_assigned
from gradcli.experiment.run import NotReplayable
from gradcli.facts.stacks import Stack
from gradcli.runtime import callsites, private
from gradcli.runtime.contents import readable
from gradcli.runtime.identity import Reference
from gradcli.trace.entries import Result, TapedPass, TapeEntry, calls_behind
from gradcli.trace.playback import left_in_modules, modules_of

BUDGET_BYTES = 1 << 30  # of main memory, for all the captured steps of a run together
LEAST_SECONDS = 20  # that a replay may take
SLOWDOWN = 30  # and for each second that the step took, so many more
SPARE_BYTES = 32 << 20  # of a step's copy, for tensors that are neither its batch nor its model's


@dataclass
class StepLabels:
    """What the running loop knows of its tensors and modules."""

    name_of: Callable[[Tensor], str | None]
    written_at: Callable[[Tensor], Stack | None]
    paths_of: Callable[[nn.Module], list[str]]
    result_of: Callable[[Tensor], Result | None]


@dataclass
class LiveStep:
    """A captured step, built into new objects that are ready to run."""

    passes: list[TapedPass]
    references: list[TapedPass]  # ordinary passes of an earlier step
    scale: Tensor | None  # a GradScaler's
    paths: list[tuple[str | None, nn.Module]]  # of the outermost modules that it calls
    left_in_modules: list[tuple[Tensor, nn.Module, str]]
    variables: list[Variable]
    locals: list[tuple[str, str, Result]]  # the function, the variable's name, and its tensor
    names: dict[int, str] = field(default_factory=dict)  # of the parameters, by `id`
    parameters: dict[str, Tensor] = field(default_factory=dict)
    written_at: dict[int, Stack] = field(default_factory=dict)

    @property
    def attributes_by_id(self) -> dict[int, tuple[nn.Module, str]]:
        """The module and the attribute that each tensor of `left_in_modules` is read from."""
        return {id(tensor): (module, name) for tensor, module, name in self.left_in_modules}


class _StoredTensor:
    """A tensor of a captured step: a copy in main memory, or else a weak reference to it."""

    def __init__(self, tensor: Tensor, depth: int, labels: StepLabels) -> None:
        self.original, self.version = Reference(tensor), private.version(tensor)
        self.name, self.written_at = labels.name_of(tensor), labels.written_at(tensor)
        self.is_plain = readable(tensor)
        self.is_parameter = isinstance(tensor, nn.Parameter)
        self.requires_grad, self.device = tensor.requires_grad, tensor.device
        self.size = tensor.numel() * tensor.element_size() if self.is_plain else 0
        self.is_needed = depth == 0 or bool(self.name and self.requires_grad)
        self.is_frozen = self.is_parameter and not self.requires_grad
        self.copy: Tensor | None = None
        self.view_of: tuple[_StoredTensor, tuple[Any, ...]] | None = None  # and its `as_strided`
        self.pinned: Tensor | None = None

    @property
    def is_intact(self) -> bool:
        original = self.original()
        unchanged = original is not None and private.version(original) == self.version
        return self.copy is not None or unchanged

    def take_copy(self) -> None:
        if (original := self.original()) is not None:
            self.copy = original.detach().to("cpu", copy=True)

    def build(self, memory: dict[_StoredTensor, Tensor]) -> Tensor | None:
        """`memory` has the data of those that were built before, which views share."""
        if self.copy is not None:
            base, window = self.view_of or (self, ())
            assert base.copy is not None
            if base not in memory:
                memory[base] = base.copy.to(self.device, copy=True)
            data = (memory[base].as_strided(*window) if window else memory[base]).detach()
        elif (original := self.original()) is not None and self.is_plain:
            data = original.detach()
        else:
            return original
        if self.is_parameter:
            return Tensor._make_subclass(nn.Parameter, data, self.requires_grad)
        return data.requires_grad_(self.requires_grad)


def _link_views(tensors: list[_StoredTensor]) -> None:
    """A write to a preallocated cache must show in the views of it, in the copy too."""
    copied = [(each, each.original()) for each in tensors if each.copy is not None]
    dense = [(each, t) for each, t in copied if t is not None and t.layout is torch.strided]
    whole = {
        (tensor.untyped_storage().data_ptr(), tensor.dtype): each
        for each, tensor in dense
        if tensor.is_contiguous() and 0 < each.size == tensor.untyped_storage().nbytes()
    }
    for each, tensor in dense:
        base = whole.get((tensor.untyped_storage().data_ptr(), tensor.dtype))
        if base and base is not each:
            each.view_of = base, (tensor.shape, tensor.stride(), tensor.storage_offset())


class CapturedStep:
    """The passes of one step, with their batch, weights, attributes and random state.

    Capturing runs none of the user's code. What does not fit in `budget` is not copied, and can be
    used only as long as the script leaves it unchanged.
    """

    def __init__(
        self,
        passes: Sequence[TapedPass],
        labels: StepLabels,
        budget: int,
        references: Sequence[TapedPass] = (),
        scale: Tensor | None = None,
    ) -> None:
        self.deadline = LEAST_SECONDS + SLOWDOWN * sum(taped.seconds for taped in passes)
        self._budget = budget
        self._tensors: list[_StoredTensor] = []
        self._built: list[tuple[_StoredTensor, Tensor | None]] = []
        self._memory: dict[_StoredTensor, Tensor] = {}
        self._default_device, self._default_dtype = (
            private.default_device(),
            torch.get_default_dtype(),
        )
        calls = calls_behind([root for taped in passes for root in taped.roots])
        modules = modules_of(calls)
        if not passes:
            raise NotReplayable("its loss was not on record")
        if any(map(private.communicates, modules)):
            raise NotReplayable("it would make collectives")
        earlier: dict[int, Any] = {}
        for taped in reversed(passes):
            earlier |= taped.earlier_state
        paths = [(next(iter(labels.paths_of(module)), None), module) for module in modules]
        contents = (
            [(taped.roots, list(taped.grad_outputs)) for taped in (*passes, *references)],
            scale,
            paths,
            list(left_in_modules(calls)),
            list(_locals_among(set(calls), labels)),
        )
        self.pass_count = len(passes)

        def store(tensor: Tensor, depth: int) -> Callable[[], Any]:
            self._tensors.append(_StoredTensor(tensor, depth, labels))
            return partial(_build, self._tensors[-1], self._built, self._memory)

        with private.unobserved():
            self._graph = GraphCopy(contents, store, earlier)
            for stored in self._worth_copying():
                stored.take_copy()
            _link_views(self._tensors)

    def _worth_copying(self) -> Iterator[_StoredTensor]:
        """All that the step will change or free, if that fits; then the rest, smallest first."""
        room, spare = self._budget, SPARE_BYTES
        plain = sorted((each for each in self._tensors if each.is_plain), key=lambda e: e.size)
        changing = [each for each in plain if each.is_needed and not each.is_frozen]
        fits = sum(each.size for each in changing) <= room
        if fits:
            yield from changing
            room -= sum(each.size for each in changing)
            plain = [each for each in plain if each.is_frozen or not each.is_needed]
        for each in plain:
            is_spare = not (fits and each.is_needed)
            if each.size <= room and (not is_spare or each.size <= spare):
                room -= each.size
                spare -= each.size if is_spare else 0
                yield each

    @property
    def size(self) -> int:
        """The bytes that its copies take."""
        return sum(each.size for each in self._tensors if each.copy is not None)

    @property
    def shortfall(self) -> str:
        """Why it will not outlast an update of the weights. Empty if it will."""
        needed = [each for each in self._tensors if each.is_needed and each.is_plain]
        if all(each.copy is not None or each.is_frozen for each in needed):
            return ""
        return self._too_large()

    def _too_large(self) -> str:
        needed = sum(each.size for each in self._tensors if each.is_needed)
        return (
            f"a copy of its weights and batch would take {needed / 2**20:,.0f} MiB, and only "
            f"{self._budget / 2**20:,.0f} MiB were left for captured steps"
        )

    def pin(self) -> None:
        """Keep alive what was not copied. This is for a script that gradcli is about to stop."""
        for each in self._tensors:
            if each.copy is None:
                each.pinned = each.original()

    def build(self) -> LiveStep:
        if not all(each.is_intact for each in self._tensors if each.is_needed and each.is_plain):
            raise NotReplayable(self._too_large())
        with private.unobserved():
            (passes, scale, paths, left, named), variables = self._graph.build()
        taped = [TapedPass(roots, grad_outputs) for roots, grad_outputs in passes]
        own, references = taped[: self.pass_count], taped[self.pass_count :]
        step = LiveStep(own, references, scale, paths, left, variables, named)
        for stored, tensor in self._built:
            if stored.name:
                step.names[id(tensor)] = stored.name
                if tensor is not None:
                    step.parameters[stored.name] = tensor
            if stored.written_at:
                step.written_at[id(tensor)] = stored.written_at
        self._built.clear()
        self._memory.clear()
        return step

    @contextmanager
    def restored(self) -> Iterator[LiveStep]:
        """Inside, the step's code sees the globals that it saw when it was captured."""
        step = self.build()
        with (
            variables_assigned(step.variables),
            RandomStreams().restored(),
            self._default_device or nullcontext(),
            default_dtype(self._default_dtype),
        ):
            yield step


def _locals_among(calls: set[TapeEntry], labels: StepLabels) -> Iterator[tuple[str, str, Result]]:
    """The variables of the user's running functions that hold a result of these calls."""
    for frame in callsites.frames():
        if callsites.owner(frame.f_code.co_filename) != "user":
            continue
        for name, value in list(callsites.variables_of(frame).items()):
            result = labels.result_of(value) if issubclass(type(value), Tensor) else None
            if result and result.call in calls:
                yield frame.f_code.co_name, name, result


def _build(
    stored: _StoredTensor,
    built: list[tuple[_StoredTensor, Tensor | None]],
    memory: dict[_StoredTensor, Tensor],
) -> Any:
    built.append((stored, stored.build(memory)))
    return built[-1][1]


class Capturer:
    """Captures steps within one budget. A step's share of it comes back when it is dropped."""

    def __init__(self, labels: StepLabels) -> None:
        self.labels = labels
        self._steps: weakref.WeakSet[CapturedStep] = weakref.WeakSet()

    def capture(
        self, passes: Sequence[TapedPass], references: Sequence[TapedPass], scale: Tensor | None
    ) -> CapturedStep:
        left = BUDGET_BYTES - sum(step.size for step in self._steps)
        step = CapturedStep(passes, self.labels, left, references, scale)
        self._steps.add(step)
        return step

    def attempt(self, passes: Sequence[TapedPass], scale: Tensor | None) -> CapturedStep | None:
        """Capture a step that is only nice to have, unless it cannot be or does not fit."""
        with suppress(NotReplayable):
            step = self.capture(passes, (), scale)
            return None if step.shortfall else step
        return None
