"""For `--verify`: catch code in the act of making a gradient differ from the derivative.

Autograd notices none of these: a hook that returns another gradient, a write through `.data` to a
tensor that backward needs, and a checkpoint that computes something else the second time.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from gradcli.facts import ops
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import HookEffect, Node, Tampering, Value
from gradcli.runtime import callsites, private
from gradcli.runtime.contents import readable
from gradcli.runtime.patching import patched
from gradcli.trace.tracer import Tracer

Signature = list[float]
"""A few sums of a tensor, filled in once its device has been read."""


class TamperWatch:
    """Measures what hooks, writes through `.data` and checkpoints change."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.listening = False  # the backward that counts is running
        self._found: list[Tampering] = []
        self._pairs: list[tuple[Signature, Signature, Tampering]] = []
        self._saved: dict[int, list[tuple[Node, Tensor, Signature]]] = defaultdict(list)
        self._writes: list[tuple[int, int, Stack]] = []  # the storage, the time and the place
        tracer.on_operands.append(self._about_to_run)
        tracer.on_node.append(self._node_made)

    @contextmanager
    def observing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name, wrap in [
                (Tensor, "register_hook", self._registering),
                (nn.Module, "register_full_backward_hook", self._registering),
                (nn.Module, "register_full_backward_pre_hook", self._registering),
                (saved_tensors_hooks, "__init__", self._packing),
            ]:
                original = getattr(owner, name)
                stack.enter_context(patched(owner, name, functools.wraps(original)(wrap(original))))
            yield

    def take(self, fired: Sequence[Node]) -> list[Tampering]:
        """Once backward has run."""
        ran = set(fired)
        for storage, time, stack in self._writes:
            for node, tensor, first in self._saved.get(storage, ()):
                if node in ran and node.value.time < time:
                    self.compare(first, tensor, Tampering("write", stack, [node.value]))
        self.tracer.readings.fetch()
        for first, second, found in self._pairs:
            if first and second and (scale := first[0] + second[0]):
                largest = max(abs(a - b) for a, b in zip(first, second))
                found.gap = largest * math.sqrt(first[-1]) / scale
                if largest:
                    self._found.append(found)
        self._saved.clear()
        caught, self._found, self._pairs, self._writes = self._found, [], [], []
        return caught

    def signature(self, tensor: Tensor) -> Signature:
        figures: Signature = []
        if readable(tensor) and tensor.layout is torch.strided and tensor.numel():
            flat = tensor.detach().reshape(-1)
            flat = (flat.abs() if flat.is_complex() else flat).float().nan_to_num(0, 0, 0)
            parts = [flat.abs().sum(), flat.sum(), flat[::2].sum(), flat[::3].sum()]
            self.tracer.readings.add(
                torch.stack([*parts, flat.new_full((), len(flat))]), figures.extend
            )
        return figures

    def compare(self, first: Signature, tensor: Tensor, found: Tampering) -> None:
        self._pairs.append((first, self.signature(tensor), found))

    def _node_made(self, record: Node, node: Any) -> None:
        for tensor in private.saved_tensors(node):
            if readable(tensor) and tensor.layout is torch.strided:
                self._saved[private.address(tensor)].append((record, tensor, []))

    def _about_to_run(self, op: str, operands: list[Tensor]) -> None:
        if not (operands and ops.writes_first_argument(op) and readable(operands[0])):
            return
        value = self.tracer.known.get(operands[0])
        if (
            value
            and (value.is_detached_alias or op == "data=")
            and operands[0].layout is torch.strided
        ):
            savers = self._saved.get(storage := private.address(operands[0]), [])
            savers[:] = [(node, t, first or self.signature(t)) for node, t, first in savers]
            if savers:
                self._writes.append((storage, self.tracer.time + 1, callsites.here()))

    def _packing(self, init: Callable[..., None]) -> Callable[..., None]:
        def __init__(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
            if type(hooks).__module__ != "torch.utils.checkpoint" or private.backward_is_running():
                return init(hooks, pack_hook, unpack_hook)
            stack, tracer = callsites.here(), self.tracer

            def pack(tensor: Tensor) -> Any:
                with private.unobserved():  # the op that saves it is recorded next
                    return (
                        pack_hook(tensor),
                        self.signature(tensor),
                        tracer.values,
                        len(tracer.values),
                    )

            def unpack(packed: Any) -> Any:
                holder, first, values, index = packed
                tensor = unpack_hook(holder)
                if self.listening:
                    with tracer.guard:
                        made = [
                            value for value in values[index : index + 4] if value.requires_grad
                        ][:1]
                        self.compare(first, tensor, Tampering("recomputation", stack, made))
                return tensor

            return init(hooks, pack, unpack)

        return __init__

    def _registering(self, register: Callable[..., Any]) -> Callable[..., Any]:
        def registers(owner: Any, hook: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(hook, "watched") or not callsites.called_directly():
                return register(owner, hook, *args, **kwargs)
            value = self.tracer.known.get(owner) if isinstance(owner, Tensor) else None
            return register(owner, self._watched(hook, callsites.here(), value), *args, **kwargs)

        return registers

    def _watched(self, hook: Any, stack: Stack, value: Value | None) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            if not self.listening:
                return hook(*args)
            given = args[:1] if len(args) == 1 else args[1]  # a module's hook gets a tuple
            with private.unobserved():
                copies = [None if grad is None else grad.detach().clone() for grad in given]
            result = hook(*args)
            with self.tracer.guard:
                fired = self.tracer.probes.fired[-1:] if self.tracer.probes else []
                values = [value] if value else [node.value for node in fired]
                after = given if result is None else [result] if len(args) == 1 else result
                for old, new in zip(copies, after):
                    if old is not None and new is not None and old.layout is torch.strided:
                        self._measure_hook(
                            old, new.detach(), Tampering("hook", stack, list(values))
                        )
            return result

        watched.watched = True  # type: ignore[attr-defined]
        return watched

    def _measure_hook(self, old: Tensor, new: Tensor, found: Tampering) -> None:
        if not readable(old) or old.is_complex() or old.shape != new.shape:
            return
        old, new = old.float().nan_to_num(0, 0, 0), new.float().nan_to_num(0, 0, 0)
        figures = [
            (old != new).any(),
            ((old * new).sum().abs() / (old.norm() * new.norm())).nan_to_num(1, 1, 1),
            ((old * new >= 0) & (new.abs() <= old.abs())).all(),
            *(each.sum() for each in (old < 0, new < 0, new > 0)),
        ]

        def measured(numbers: list[float]) -> None:
            changed, cosine, only_shrinks, *counts = numbers
            if changed:
                found.effect = HookEffect(cosine, bool(only_shrinks), *map(int, counts))
                self._found.append(found)

        self.tracer.readings.add(torch.stack([each.float() for each in figures]), measured)
