"""Trace through `autograd.Function`, and keep its calls for `--verify`.

A function whose backward runs its forward again is a checkpoint, whatever its name. The ops inside
then count as any others do.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradcli.facts.trace import Tampering, Value, Watched, reach
from gradcli.runtime import callsites, private, pytree
from gradcli.trace.tampering import Signature, TamperWatch
from gradcli.trace.tracer import Tracer
from gradcli.trace.watch import Watcher


@dataclass
class FunctionCall:
    """A call of a custom `autograd.Function`, kept so that it can be verified."""

    function: Any
    args: list[Any]  # detached copies
    kwargs: dict[str, Any]
    sources: dict[int, Value]  # per argument that needs a gradient


class CustomFunctions:
    """The tracing of custom `autograd.Function`s and checkpoints, forward and backward."""

    def __init__(self, tracer: Tracer, watcher: Watcher, tampering: TamperWatch | None) -> None:
        """`tampering` is given under `--verify`."""
        self.tracer, self.watcher, self.tampering = tracer, watcher, tampering
        self.used = False
        self._displaced: list[Any] = []
        self._calls: dict[Any, FunctionCall | None] = {}  # one per function and line

    def take_calls(self) -> list[FunctionCall]:
        """The calls that have not been handed out before."""
        calls = list(filter(None, self._calls.values()))
        self._calls = dict.fromkeys(self._calls)
        return calls

    def apply(
        self, function: Any, apply: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        tracer, first_row = self.tracer, len(self.watcher.rows)
        key, self.used = (function, callsites.here()[:1]), True
        if self.tampering and key not in self._calls and not private.ops_are_recorded():
            with tracer.guard:
                self._keep(key, function, args, kwargs)
        tracer.in_function = True
        try:
            result = apply(*args, **kwargs)
        finally:
            tracer.in_function = False
        with tracer.guard:
            given = [tracer.value_of(a) for a in (*args, *kwargs.values()) if isinstance(a, Tensor)]
            results = result if isinstance(result, tuple) else [result]
            tensors = [each for each in results if isinstance(each, Tensor)]
            outputs = {
                self._record(function, tensor, given): self.tampering.signature(tensor)
                if self.tampering
                else []
                for tensor in tensors
            }
            if node := next(filter(None, map(private.node_of, tensors)), None):
                rows = self.watcher.rows[first_row:]
                node.register_prehook(partial(self._backward_begins, key, outputs, rows))
                node.register_hook(self._backward_ends)
        return result

    def _keep(self, key: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        needing = {i: a for i, a in enumerate(args) if isinstance(a, Tensor) and a.requires_grad}
        if needing and not function.__module__.startswith("torch."):
            copies = [arg.detach().clone() if isinstance(arg, Tensor) else arg for arg in args]
            sources = {index: self.tracer.value_of(arg) for index, arg in needing.items()}
            self._calls[key] = FunctionCall(function, copies, kwargs, sources)

    def _record(self, function: Any, tensor: Tensor, arguments: list[Value]) -> Value:
        inner = self.tracer.known.get(tensor)
        if inner is None and (base := private.base(tensor)) is not None:
            inner = self.tracer.known.get(base)  # an argument that was returned as it came
        op = "checkpoint" if function is CheckpointFunction else f"{function.__name__}.apply"
        value = self.tracer.produce(op, tensor, [*arguments, inner] if inner else arguments)
        value.opaque, value.inner = True, None if inner in arguments else inner
        if inner and inner.memory:
            value.memory = inner.memory
        if value.cut == "non-differentiable" and pytree.is_floating(tensor):
            marked = any(argument.requires_grad for argument in arguments)
            value.cut = "non-differentiable" if marked else "no-grad"
        return value

    def _backward_begins(
        self, key: Any, outputs: dict[Value, Signature], rows: list[Watched], _: Any
    ) -> None:
        if self.watcher.listening and not private.ops_are_recorded():
            self.tracer.on_backward = partial(self._differentiates, key, outputs, self.tracer.time)
            self.watcher.waiting = list(rows)
            private.place_mode(self.tracer, True)
            if rows:  # a device runs backward in a thread of its own
                self._displaced.append(sys.gettrace())
                sys.settrace(self.watcher.enter_frame or sys.gettrace())

    def _backward_ends(self, *_: Any) -> None:
        if self.watcher.listening:
            self.tracer.on_backward = self.watcher.waiting = None
            private.place_mode(self.tracer, False)
            if self._displaced:
                sys.settrace(self._displaced.pop())

    def _differentiates(
        self, key: Any, outputs: dict[Value, Signature], began: int, tensors: list[Tensor]
    ) -> None:
        roots = {self.tracer.value_of(tensor): tensor for tensor in tensors}
        unmatched = list(roots)
        for value, first in outputs.items():
            inner = value.inner
            alike = (r for r in unmatched if inner and (r.op, r.shape) == (inner.op, inner.shape))
            if inner and (again := next(alike, None)):
                unmatched.remove(again)
                value.sources, value.opaque = (inner,), False
                if self.tampering:
                    found = Tampering("recomputation", value.stack, [value])
                    self.tampering.compare(first, roots[again], found)
        inside = reach(roots, lambda value: value.sources if value.time > began else ())
        if any(value.parameter and value.requires_grad for value in inside):
            self._calls[key] = None  # running it again could add to the weights' gradients
