"""Look at every value and every gradient of a pass, to place a NaN or a zero.

This costs several times the pass itself, so a healthy `inspect` never runs it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradcli.facts.trace import Health, Node, Value
from gradcli.runtime import nest, private, sites
from gradcli.runtime.guard import Guard

Test = tuple[str, Callable[[Tensor], Tensor]]

NEGATIVE: Test = ("a negative number", lambda x: x < 0)
ZERO: Test = ("0", lambda x: x == 0)
OUTSIDE: Test = ("a number beyond ±1", lambda x: x.abs() > 1)
EDGE: Test = ("±1", lambda x: x.abs() == 1)

DOMAINS: dict[str, tuple[str, int, list[Test]]] = {
    **{op: (f"{op} of", 0, [NEGATIVE, ZERO]) for op in ("sqrt", "rsqrt", "log", "log2", "log10")},
    **{op: (f"{op} of", 0, [OUTSIDE, EDGE]) for op in ("acos", "asin", "atanh", "erfinv")},
    **{op: (f"{op} of", 0, [OUTSIDE, EDGE]) for op in ("arccos", "arcsin", "arctanh")},
    **{op: ("division by", 1, [ZERO]) for op in ("div", "divide", "true_divide")},
    **{op: ("division by", 0, [ZERO]) for op in ("reciprocal", "rdiv", "rtruediv")},
    "pow": ("power of", 0, [NEGATIVE, ZERO]),
    "log1p": ("log1p of", 0, [("-1 or less", lambda x: x <= -1)]),
    "acosh": ("acosh of", 0, [("1 or less", lambda x: x <= 1)]),
    "logit": ("logit of", 0, [("a number outside (0, 1)", lambda x: (x <= 0) | (x >= 1))]),
}
"""Per op: its wording, the operand that matters, and where its value or slope is not finite."""


def _readable(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter)  # ops on a DTensor would communicate
    if not plain or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.layout is not torch.strided or not tensor.numel() or private.has_memory(tensor)


def health(tensor: Tensor | None) -> Health | None:
    if tensor is None or private.ops_are_recorded() or not _readable(tensor):
        return None
    size, data = tensor.numel(), tensor.detach()
    try:
        if data.layout is not torch.strided:
            data = data.to_sparse_coo().coalesce().values()
        zeros = size - int(torch.count_nonzero(data))
        data = data.abs() if data.is_complex() else data
        if zeros == size or not data.is_floating_point():
            return Health(size, zeros)
        low, high = (end.item() for end in torch.aminmax(data))
        if math.isfinite(low) and math.isfinite(high):
            return Health(size, zeros, 0, 0, low, high)
        return Health(size, zeros, int(data.isnan().sum()), int(data.isinf().sum()), low, high)
    except RuntimeError:  # a dtype without these ops
        return None


def _hazard(op: str, args: Sequence[Any]) -> str:
    if op.strip("_") not in DOMAINS or private.ops_are_recorded():
        return ""
    wording, position, tests = DOMAINS[op.strip("_")]
    operand = args[position] if position < len(args) else None
    if isinstance(operand, int | float):
        return f"{wording} 0" if operand == 0 else ""
    if not isinstance(operand, Tensor) or not _readable(operand):
        return ""
    if operand.is_complex() or operand.layout is not torch.strided:
        return ""
    if wording == "power of" and isinstance(args[-1], int | float) and args[-1] % 1 == 0:
        tests = [ZERO] if args[-1] < 0 else []
    for what, test in tests:
        if hits := int(test(operand.detach()).sum()):
            return f"{wording} {what} in {hits:,} of {operand.numel():,} elements"
    return ""


class Probes:
    def __init__(self, value_of: Callable[[Tensor], Value], guard: Guard) -> None:
        self.value_of, self.guard = value_of, guard
        self.fired: list[Node] = []
        self.running: list[Node] = []
        self.elements = 0
        self._fresh: set[Value] = set()

    def before(self, op: str, args: Sequence[Any], operands: list[Tensor]) -> tuple[str, list[int]]:
        """What can only be seen before an op runs, since it may work in place."""
        return _hazard(op, args), [private.version(tensor) for tensor in operands]

    def read(self, value: Value, tensor: Tensor, start: int) -> None:
        """A leaf may have been updated since an earlier pass looked at it."""
        if value.health is None or (value.leaf and value not in self._fresh):
            self._fresh.add(value)
            value.health = health(tensor)
            if value.time >= start and not value.op:
                self.follow(value, tensor)

    def made(self, value: Value, tensor: Tensor) -> None:
        value.health = health(tensor)
        self.elements += value.size
        for frame in sites.torch_frames():
            if frame.f_code is private.MODULE_CALL:
                value.module = type(frame.f_locals["self"]).__name__
                break
        if value.in_call and any(s.live and not (s.in_call or s.parameter) for s in value.sources):
            self._note_arguments()
        self.follow(value, tensor)

    def _note_arguments(self) -> None:
        """Tell what a model was called with from what it reads by itself, such as a global."""
        for frame in [f for f in sites.frames() if f.f_code is private.MODULE_CALL][-1:]:
            for _, tensor in nest.tensors([frame.f_locals["args"], frame.f_locals["kwargs"]]):
                if tensor.requires_grad:
                    self.value_of(tensor).argument = True

    def follow(self, value: Value, tensor: Tensor) -> None:
        """Hook the autograd nodes that `value`'s op has added."""
        if private.in_transform() or private.node_of(tensor) is None:
            return
        fresh, pending = [], [private.node_of(tensor)]
        while pending:
            node: Any = pending.pop()
            if node is not None and not hasattr(node, "variable") and Node not in node.metadata:
                node.metadata[Node] = Node(node.name(), value)
                fresh.append(node)
                pending += private.children(node)
        for node in fresh:
            record = node.metadata[Node]
            record.edges = list(map(self._target, private.children(node)))
            node.register_prehook(partial(self._enter, record))
            node.register_hook(partial(self._leave, record))

    def _target(self, node: Any) -> Node | Value | None:
        if hasattr(node, "variable"):
            return self.value_of(node.variable)
        return None if node is None else cast(Node, node.metadata[Node])

    def succeed(self, earlier: Probes) -> None:
        """Hear from the nodes of an earlier pass too, should backward reach them."""
        self.fired, self.running = earlier.fired, earlier.running

    def _enter(self, record: Node, grads: Sequence[Tensor | None]) -> None:
        record.within = self.running[-1] if self.running else None
        self.running.append(record)
        with self.guard:
            seen = [found for grad in grads if (found := health(grad))]
            record.incoming = seen[0] if len(seen) == 1 else _together(seen)

    def _leave(self, record: Node, grads: Sequence[Tensor | None], _: Any) -> None:
        del self.running[-1:]
        with self.guard:
            record.outgoing = [health(grad) for grad in grads]
        self.fired.append(record)


def _together(parts: list[Health]) -> Health | None:
    if not parts:
        return None
    size, zeros, nans, infs, lows, highs = zip(*parts)
    return Health(sum(size), sum(zeros), sum(nans), sum(infs), min(lows), max(highs))
