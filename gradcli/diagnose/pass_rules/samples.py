"""Which samples of the batch a part of a tensor belongs to."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts import ops
from gradcli.facts.trace import TENSOR, TensorSummary, Value

RESHAPES = ops.KEEPS_NUMBERS | {"unflatten"}


class Axis(NamedTuple):
    """Index `i` along `dim` belongs to sample `i // run % size`."""

    dim: int
    size: int
    run: int = 1


class Samples:
    """Follows the batch's axis from the data that the first layer takes."""

    def __init__(self, flow: Flow) -> None:
        values = flow.trace.values
        self.axes: dict[Value, Axis | None] = {}
        self.size = 0
        data = next(filter(None, (_data_of(flow, value) for value in values)), None)
        if data:
            for dim in range(min(len(data.shape), 2)):
                assert data
                self.axes, self.size = {data: Axis(dim, data.shape[dim])}, data.shape[dim]
                for value in values:
                    known = [source for source in value.sources if source in self.axes]
                    if known and value is not data:
                        carried = (_carried(value, source, self.axes[source]) for source in known)
                        self.axes[value] = next(filter(None, carried), None)
                if not any(map(self._runs_along_the_batch, values)):
                    break

    def _runs_along_the_batch(self, value: Value) -> bool:
        """Then that axis is time, and the data is time-major."""
        over_time = value.op in ops.RECURRENT or value.op.startswith("multi_head")
        axis = self.axes.get(value.sources[0]) if over_time and value.sources else None
        batch_first = value.op in ops.RECURRENT and value.arguments[0][-1:] == (True,)
        return axis is not None and len(value.sources[0].shape) == 3 and axis.dim == batch_first

    def axis(self, value: Value) -> Axis | None:
        if value in self.axes:
            return self.axes[value]
        fits = not value.parameter and self.size in value.shape[:2]  # a target, or raw data
        return Axis(value.shape.index(self.size), self.size) if fits else None

    def where(
        self, value: Value, summary: TensorSummary | None, picked: Callable[[float], bool]
    ) -> list[int] | None:
        """The samples whose largest magnitude is `picked`. None if they cannot be told apart."""
        axis = self.axis(value)
        peaks = summary.peaks[axis.dim : axis.dim + 1] if summary and axis else ()
        if axis is None or not peaks or len(peaks[0]) != value.shape[axis.dim]:
            return None
        found = {i // axis.run % axis.size for i, peak in enumerate(peaks[0]) if picked(peak)}
        return sorted(found) if len(found) < axis.size else []


def _data_of(flow: Flow, value: Value) -> Value | None:
    if not (value.requires_grad and value.time >= flow.trace.start):
        return None
    data = [source for source in value.sources if not flow.is_weight(source)]
    weighs = any(source.leaf and source.requires_grad for source in value.sources) or flow.is_layer(
        value
    )
    found = data[0] if weighs and data and len(data) < len(value.sources) else None
    while found and found.sources and found.kind in ops.RESHAPES | {"unbind"}:
        before = found.sources[0]
        if before.time < flow.trace.start or not (before.in_call or found.in_call):
            break
        found = before  # as the model was given it
    return found if found and found.shape else None


def _carried(value: Value, source: Value, axis: Axis | None) -> Axis | None:
    if axis is None or not value.shape or not source.size:
        return None
    kind, shape, rank = value.kind, value.shape, len(source.shape)
    given = value.arguments[0][1:]
    flat = [n for each in given for n in (each if isinstance(each, tuple) else [each])]
    dims = [n % rank for n in (*flat, value.option("dim", None)) if type(n) is int]
    if kind in ("transpose", "swapaxes", "t", "T", "mT"):
        pair = dims or [rank - 2, rank - 1]
        return axis._replace(dim=sum(pair) - axis.dim) if axis.dim in pair and rank > 1 else axis
    if kind == "permute" and axis.dim in dims:
        return axis._replace(dim=dims.index(axis.dim))
    if kind in RESHAPES and value.size == source.size:
        stretch = axis.run * math.prod(source.shape[axis.dim + 1 :])  # of one sample's elements
        for dim in range(len(shape)):
            stride = math.prod(shape[dim + 1 :])
            if not (stretch % stride or stride * shape[dim] % (stretch * axis.size)):
                return Axis(dim, axis.size, stretch // stride)
        return None
    picks = kind == "getitem" and source is value.sources[0] and flat[axis.dim :][:1] == [TENSOR]
    if picks or (len(shape) < rank and kind != "getitem" and dims[:1] == [axis.dim]):
        return None
    fitting = [dim for dim, size in enumerate(shape) if size == source.shape[axis.dim]]
    return axis._replace(dim=min(fitting, key=lambda dim: abs(dim - axis.dim))) if fitting else None
