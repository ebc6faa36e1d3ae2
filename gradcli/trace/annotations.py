"""What `--terms` needs beyond the trace: numbers, edges of the graph, and the user's names."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradcli.facts import ops
from gradcli.facts.trace import ModuleCall, Value
from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.contents import readable
from gradcli.trace.tracer import Tracer

DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)
TRANSFORMS = torch.distributions.transforms.__file__
MOST_NUMBERS, MOST_ITEMS = 4096, 64
COMBINES = (
    ops.ARITHMETIC | ops.LOSSES | ops.JOINS | ops.SUMS | ops.ESCAPES | {"neg", "radd", "float"}
)


class Annotator:
    """A listener of the tracer that keeps each scalar's number, name and edge in the graph."""

    def __init__(self, tracer: Tracer, module_names: Callable[[nn.Module], list[str]]) -> None:
        self.tracer, self.module_names = tracer, module_names
        self.edges: dict[Value, GradientEdge] = {}
        self._after_a_layer = False
        self._starts = [0]
        tracer.on_value.append(self._made)
        tracer.on_operands.append(self._about_to_run)

    def _about_to_run(self, op: str, operands: list[Tensor]) -> None:
        if not callsites.called_directly(or_by_a_module=True):
            return
        if op.strip("_") not in COMBINES:
            unnamed = [each for each in operands if not self.tracer.value_of(each).variables]
            self.name([each for each in unnamed if each.requires_grad and each.dim()], depth=1)
            self.name([each for each in unnamed if not each.requires_grad], depth=-3)
        else:
            self.name(operands, depth=1 if any(tensor.numel() > 1 for tensor in operands) else 3)
            for tensor in operands:
                self._read(self.tracer.value_of(tensor), tensor)

    def name(self, tensors: list[Tensor] | None, depth: int) -> None:
        """Give tensors, or all in reach, the names that the innermost frames have for them.

        With a negative `depth` the outermost comes first: a helper calls all its data by one name.
        """
        if tensors is not None and not tensors:
            return
        wanted = None if tensors is None else set(map(id, tensors))
        callers = (
            f for f in callsites.frames() if callsites.owner(f.f_code.co_filename) != "hidden"
        )
        found: dict[Value, str] = {}
        for frame in list(islice(callers, abs(depth)))[:: 1 if depth > 0 else -1]:
            for name, tensor in _variables(frame):
                if (wanted is None or id(tensor) in wanted) and (
                    value := self.tracer.known.get(tensor)
                ):
                    found.setdefault(value, name)
        for value, name in found.items():
            if tensors is not None or not value.variables:
                value.variables = (name, *(each for each in value.variables if each != name))

    def _read(self, value: Value, tensor: Tensor) -> None:
        """Losses, their weights, and losses per sample."""
        small = value.size == max(value.shape, default=1) and 0 < value.size <= MOST_NUMBERS
        if (
            small
            and readable(tensor)
            and tensor.layout is torch.strided
            and not tensor.is_complex()
        ):
            store = partial(setattr, value, "numbers")
            self.tracer.readings.add(tensor.detach().reshape(-1), store)
            if tensor.requires_grad and torch.is_grad_enabled() and not tensor.is_inference():
                self.edges[value] = get_gradient_edge(tensor)

    def _made(self, value: Value, tensor: Tensor) -> None:
        self._read(value, tensor)
        value.in_loss = self._after_a_layer
        value.saved_by_hooks = private.saved_tensors_are_hooked()
        for frame in callsites.torch_frames():  # the outermost counts
            if frame.f_code.co_filename == TRANSFORMS:  # its ops say more than its name
                value.helper = ""
            elif frame.f_code.co_filename.startswith(DISTRIBUTIONS):
                name = frame.f_code.co_name
                value.helper = type(frame.f_locals["self"]).__name__ if name == "__init__" else name
        if value.size == 1 and (caller := callsites.caller()):
            value.text = _expression(caller)

    def begin(self) -> None:
        """A graph may serve several backward passes, so edges are kept for a few."""
        self._after_a_layer = False
        self._starts = [*self._starts[-7:], self.tracer.start]
        self.edges = {v: edge for v, edge in self.edges.items() if v.time >= self._starts[0]}

    def let_go(self) -> None:
        """Of the graphs of earlier passes."""
        self.edges = {v: edge for v, edge in self.edges.items() if v.time >= self.tracer.start}

    def module_returned(self, module: nn.Module, args: Any, output: Any) -> None:
        """A formula ends at the outermost module that has weights, and is not the whole model."""
        if private.backward_is_running() or next(module.parameters(), None) is None:
            return
        with self.tracer.guard:
            self._after_a_layer = True
            path = next(iter(self.module_names(module)), type(module).__name__)
            tensors = list(pytree.tensors(pytree.opened(output)))
            plain = type(module).__module__.startswith("torch.nn.modules")
            if not (path or plain) or any(
                t.dim() == 0 and t.is_floating_point() for _, t in tensors
            ):
                return
            arguments = tuple(self.tracer.value_of(tensor) for _, tensor in pytree.tensors(args))
            learns = any(parameter.requires_grad for parameter in module.parameters())
            off = not torch.is_grad_enabled() and (
                learns or any(each.requires_grad for each in arguments)
            )
            for key, tensor in tensors:
                if (value := self.tracer.value_of(tensor)) not in arguments:
                    part = "" if len(tensors) == 1 else f"[{key}]" if key.isdigit() else f".{key}"
                    value.returned = ModuleCall(path or "model", part, arguments, off)


def _variables(frame: FrameType) -> Iterator[tuple[str, Tensor]]:
    """A dictionary's keys come first, since a loop over it gives all its values one name."""
    variables = callsites.variables_of(frame)
    scope = list(variables.items())
    for _, held in scope:
        if isinstance(held, dict) and len(held) <= MOST_ITEMS:
            yield from (
                (k, v) for k, v in held.items() if isinstance(k, str) and isinstance(v, Tensor)
            )
    yield from ((name, v) for name, v in scope if isinstance(v, Tensor) and name.isidentifier())
    if isinstance(owner := variables.get("self"), nn.Module):
        yield from ((name, v) for name, v in vars(owner).items() if isinstance(v, Tensor))


def _expression(frame: FrameType) -> str:
    """The source of what a frame is running; before Python 3.11, its whole line."""
    code = frame.f_code
    span: Any = None
    if hasattr(code, "co_positions"):
        span = next(islice(code.co_positions(), frame.f_lasti // 2, None), None)
    if span is None or None in span:
        return linecache.getline(code.co_filename, frame.f_lineno).strip()
    first, last, start, end = span
    lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    return " ".join(b" ".join(lines)[start:].decode(errors="replace").split())
