"""A softmax or a sigmoid whose result goes into a loss that applies one again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts import ops
from gradcli.facts.trace import Value

SQUASHES = ("softmax", "sigmoid", "special_expit")
TAKES_LOGITS = (
    "cross_entropy",
    "binary_cross_entropy_with_logits",
    "multilabel_soft_margin_loss",
    "log_softmax",
    "log_sigmoid",
)
BY_HAND = {"softmax": ("log",), "sigmoid": ("log", "binary_cross_entropy"), "logsumexp": ("sub",)}
"""Ops that take logits where one of these follows."""

MOVES = (
    ops.KEEPS_NUMBERS | ops.RESHAPES | ops.JOINS | {"chunk", "split", "unbind", "dropout", "mean"}
)
MOST_TRACKED = 1 << 26


def check(flow: Flow) -> Iterator[Cause]:
    for value in flow.loss_part:
        if value.requires_grad and value.sources and _takes_logits(flow, value):
            # Which elements of a joined tensor the loss reads is worked out only if it matters.
            starts = list(_origins(value.sources[0], tracked=False))
            if len({start.kind in SQUASHES for start in starts}) == 2:
                starts = list(
                    _origins(value.sources[0], tracked=value.sources[0].size < MOST_TRACKED)
                )
            if starts and all(start.kind in SQUASHES for start in starts):
                found = cause("double-activation", at=starts[0].stack, op=Op.of(starts[0]))
                yield found.plus("activation.twice", second=Op(value.op), loss=value.stack)


def _takes_logits(flow: Flow, value: Value) -> bool:
    if value.kind in BY_HAND:
        return any(user.kind in BY_HAND[value.kind] for user in flow.consumers[value])
    return value.kind in TAKES_LOGITS


def _origins(start: Value, tracked: bool) -> Iterator[Value]:
    """The ops that computed a value's numbers, behind those that only move or shrink them."""
    import numpy  # not before the script has set its number of threads

    pending, seen = [(start, numpy.ones(start.shape, bool) if tracked else None)], set()
    while pending:
        value, used = pending.pop()
        number = value.number if len(value.sources) == 1 else None
        shrinks = number and (
            0 < number <= 1 if value.kind == "mul" else value.kind == "div" and number >= 1
        )
        if (used is not None and not used.any()) or (value in seen and not tracked):
            continue
        seen.add(value)
        if value.sources and (value.kind in MOVES or shrinks):
            joined = value.sources if value.kind in ops.JOINS else value.sources[:1]
            pending += zip(joined, _used_before(value, used) or [None] * len(joined))
        else:
            yield value


def _used_before(value: Value, used: Any) -> list[Any] | None:
    """From the elements of a value that are read to those of its sources. None stands for all."""
    import numpy

    if used is None:
        return None
    kind, source, (_, *given) = value.kind, value.sources[0], value.arguments[0] or (None,)
    with suppress(ValueError, IndexError, TypeError):
        if kind == "getitem":
            before = numpy.zeros(source.shape, bool)
            before[given[0]] = used
            return [before]
        if kind == "setitem":
            rest = used.copy()
            rest[given[0]] = False
            return [rest, None if used[given[0]].any() else numpy.zeros(1, bool)]
        if kind == "permute":
            order = numpy.ravel(given) % used.ndim
            return [used.transpose(numpy.argsort(order))]
        if kind == "transpose":
            return [used.swapaxes(*given)]
        if kind in ("cat", "concat", "concatenate"):
            axis = value.option("dim", given[0] if given else 0)
            ends = numpy.cumsum([each.shape[axis] for each in value.sources])
            return numpy.split(used, ends[:-1], axis)
        if kind in ops.KEEPS_NUMBERS:
            return [used.reshape(source.shape)]
    return None
