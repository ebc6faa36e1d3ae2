"""Look at every value and every gradient of a pass, to place a NaN or a zero.

This costs several times the pass itself, so a healthy `inspect` never runs it.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from gradcli.facts.trace import Node, TensorSummary, Value
from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.contents import SERIAL, read_summary, readable
from gradcli.runtime.guard import Guard
from gradcli.runtime.readings import Readings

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


@dataclass
class Hazard:
    """Operands at which an op's value or slope is not finite, and the values that it made."""

    text: str = ""
    values: Sequence[Value] = ()

    def mark(self, values: Sequence[Value]) -> None:
        self.values = values
        for value in values:
            value.hazard = self.text


def _hazard(readings: Readings, op: str, args: Sequence[Any]) -> Hazard | None:
    if op.strip("_") not in DOMAINS:
        return None
    wording, position, tests = DOMAINS[op.strip("_")]
    operand = args[position] if position < len(args) else None
    if isinstance(operand, int | float):
        return Hazard(f"{wording} 0") if operand == 0 else None
    if not isinstance(operand, Tensor) or not readable(operand):
        return None
    if operand.is_complex() or operand.layout is not torch.strided:
        return None
    if wording == "power of" and isinstance(args[-1], int | float) and args[-1] % 1 == 0:
        tests = [ZERO] if args[-1] < 0 else []
    hazard, size = Hazard(), operand.numel()

    def counted(what: str, hits: list[float]) -> None:
        if hits[0] and not hazard.text:
            hazard.text = f"{wording} {what} in {int(hits[0]):,} of {size:,} elements"
            hazard.mark(hazard.values)

    for what, test in tests:
        readings.add(test(operand.detach()).sum(), partial(counted, what))
    return hazard


DATA_BUDGET = 1 << 24
"""The elements, in one pass, that may be read although no op has just computed them all."""
READS_PER_COMPUTED = 8  # that each computed element adds to that, for its views and writes
FREE_READS = 3  # of a parameter in one pass: as it is made, initialized and used

OperandState = tuple[Hazard | None, list[int]]


class Probes:
    """The readings of one pass's values, and the hooks that read its gradients."""

    def __init__(
        self,
        value_of: Callable[[Tensor], Value],
        guard: Guard,
        readings: Readings,
        on_node: Sequence[Callable[[Node, Any], None]],
        closely: bool,
    ) -> None:
        self.value_of, self.guard, self.readings = value_of, guard, readings
        self.on_node, self.closely = on_node, closely
        self.fired: list[Node] = []
        self.running: dict[int, list[Node]] = defaultdict(list)  # each device has its own thread
        self.elements = 0
        self._data_left = DATA_BUDGET
        self._reads: Counter[Value] = Counter()
        self.fresh: set[Value] = set()  # looked at in this pass

    def before(self, op: str, args: Sequence[Any], operands: list[Tensor]) -> OperandState:
        """What can only be seen before an op runs, since it may work in place."""
        return _hazard(self.readings, op, args), [private.version(tensor) for tensor in operands]

    def _look(self, value: Value, tensor: Tensor, is_computed: bool = False) -> None:
        self.fresh.add(value)
        value.summary = None
        self._data_left += READS_PER_COMPUTED * value.size * is_computed
        value.unread = not (is_computed or self._affords(value))
        if not value.unread:
            is_set_up = not (self.closely or value.in_call) and private.is_leaf(tensor)
            then = partial(setattr, value, "summary")
            read_summary(self.readings, tensor, then, self.closely, in_one_thread=is_set_up)

    def _affords(self, value: Value) -> bool:
        """A view of a data set, or a write to one row of a table, costs its op next to nothing.

        Reading the whole each time would load a mapped file, or make filling a buffer quadratic.
        """
        if value.leaf:
            self._reads[value] += 1
            is_free = self._reads[value] <= FREE_READS
        else:
            is_free = value.requires_grad
        if is_free or value.size <= SERIAL:
            return True
        if value.size > self._data_left:
            return False
        self._data_left -= value.size
        return True

    def read(self, value: Value, tensor: Tensor, start: int) -> None:
        """A leaf may have been updated since an earlier pass looked at it."""
        if value not in self.fresh and (value.leaf or value.summary is None):
            self._look(value, tensor)
            if value.time >= start and not value.op:
                self.follow(value, tensor)

    def read_whole(self, operands: Iterable[tuple[Value, Tensor]], results: list[Value]) -> None:
        """An op that computes its results has just read these operands, so a probe can too."""
        for value, tensor in operands:
            if value.unread and any(value in each.sources and not each.memory for each in results):
                self._look(value, tensor, is_computed=True)

    def made(self, value: Value, tensor: Tensor, is_computed: bool) -> None:
        self._look(value, tensor, is_computed)
        self.elements += value.size
        for frame in callsites.torch_frames():
            if frame.f_code is private.MODULE_CALL:
                value.module = type(frame.f_locals["self"]).__name__
                break
        if value.in_call and any(
            s.requires_grad and not (s.in_call or s.parameter) for s in value.sources
        ):
            self._note_arguments()
        self.follow(value, tensor)

    def _note_arguments(self) -> None:
        """Tell what a model was called with from what it reads by itself, such as a global."""
        for frame in [f for f in callsites.frames() if f.f_code is private.MODULE_CALL][-1:]:
            for _, tensor in pytree.tensors([frame.f_locals["args"], frame.f_locals["kwargs"]]):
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
            for listener in self.on_node:
                listener(record, node)

    def _target(self, node: Any) -> Node | Value | None:
        if hasattr(node, "variable"):
            return self.value_of(node.variable)
        return None if node is None else cast(Node, node.metadata[Node])

    def succeed(self, earlier: Probes) -> None:
        """Hear from the nodes of an earlier pass too, should backward reach them."""
        self.fired, self.running = earlier.fired, earlier.running

    def _enter(self, record: Node, grads: Sequence[Tensor | None]) -> None:
        if self.readings.paused:
            return
        running = self.running[threading.get_ident()]
        record.within, record.incoming = running[-1] if running else None, None
        running.append(record)
        with self.guard:
            for grad in grads:
                read_summary(self.readings, grad, partial(_received, record))

    def _leave(self, record: Node, grads: Sequence[Tensor | None], _: Any) -> None:
        if self.readings.paused:
            return
        del self.running[threading.get_ident()][-1:]
        record.outgoing = [None] * len(grads)
        with self.guard:
            for index, grad in enumerate(grads):
                then = partial(record.outgoing.__setitem__, index)
                read_summary(self.readings, grad, then, self.closely)
        self.fired.append(record)


def _received(node: Node, summary: TensorSummary) -> None:
    if first := node.incoming:
        size, zeros, nans, infs = (a + b for a, b in zip(first[:4], summary[:4]))
        summary = TensorSummary(
            size, zeros, nans, infs, min(first.low, summary.low), max(first.high, summary.high)
        )
    node.incoming = summary
