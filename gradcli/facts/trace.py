"""The facts of one backward pass, and of the forward passes that it belongs to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gradcli.facts.stacks import Stack
from gradcli.report.model import GradStats, ParameterRow, TermRow, ValueStats

Cut = Literal["detached", "non-differentiable", "no-grad"]


class TensorSummary(NamedTuple):
    """A tensor's contents in brief."""

    size: int
    zeros: int
    nans: int = 0
    infs: int = 0
    low: float = math.nan
    high: float = math.nan
    peaks: Sequence[list[float]] = ()  # the largest magnitude at each index of the first two axes

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infs)

    @property
    def zero(self) -> bool:
        return self.zeros == self.size


class ValueFigures(NamedTuple):
    """A forward value's statistics, and how much it varies along each of two axes."""

    stats: ValueStats
    units: int  # features, or channels
    across_samples: float  # the mean standard deviation
    across_units: float  # how far apart the units' extremes lie


class Overwrite(NamedTuple):
    """An in-place op, and the version counter that it left."""

    time: int
    op: str
    stack: Stack
    version: int


@dataclass(slots=True, eq=False)
class Memory:
    """What the views of one tensor share."""

    writes: list[Overwrite] = field(default_factory=list)
    contents: Value | None = None


TENSOR = object()
"""Stands for a tensor among an op's arguments."""


class Unknown:
    """Stands for an argument that is not kept, such as an array."""

    def __str__(self) -> str:
        return "..."


Arguments = tuple[tuple[Any, ...], dict[str, Any]]
NO_ARGUMENTS: Arguments = ((), {})


class ModuleCall(NamedTuple):
    """The call of a module that has returned a value."""

    path: str
    part: str  # of its output, as `[0]` or `.logits`
    arguments: tuple[Value, ...]
    gradients_off: bool


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """A tensor at one moment, and the values that its numbers came from.

    `sources` follows data, where autograd's graph follows gradients. The two part at a `cut`.
    """

    time: int
    op: str  # empty for a tensor made out of sight
    stack: Stack
    sources: tuple[Value, ...]
    requires_grad: bool
    shape: tuple[int, ...]
    cut: Cut | None = None
    block: Stack = ()  # where gradients were switched off, for a `no-grad` cut
    called: str = ""  # the helper of torch's that made the cut
    memory: Memory | None = None
    leaf: bool = False  # a parameter, or any tensor that collects a `.grad`
    parameter: bool = False
    is_detached_alias: bool = False  # shares memory with a tensor that it was detached from
    replaced: bool = False  # its tensor went on as another value after a write
    random: bool = False  # random numbers went into it
    foreign: bool = False  # Python or NumPy data went into it
    entered: tuple[Value, ...] = ()  # the escapes whose very numbers those were
    in_call: bool = False  # it was made while a module was being called
    unread: bool = False  # it is data, and too much of it for the probes to read
    opaque: bool = False  # made by code that cannot be traced
    inner: Value | None = None  # of a custom function's result: what its forward returned
    arguments: Arguments = NO_ARGUMENTS  # of the op, unless all of them are tensors
    floating: bool = True
    inside_function: bool = False  # made by the forward of an `autograd.Function`
    hooked: Stack = ()  # where a hook or `retain_grad` began to wait for its gradient
    frozen_at: Stack | None = None
    variables: tuple[str, ...] = ()
    # Only in a probed pass:
    summary: TensorSummary | None = None
    figures: ValueFigures | None = None  # of a layer's output, in some passes of a run
    spent: bool = False  # an earlier backward went through it
    hazard: str = ""  # "sqrt of 0 in 8 of 64 elements"
    module: str = ""  # the class of the torch module that ran the op
    argument: bool = False  # a model was called with it
    # Only under `--terms`:
    numbers: list[float] | None = None  # of a scalar, or a short vector
    text: str = ""  # the expression that made a scalar
    returned: ModuleCall | None = None
    helper: str = ""  # the function of `torch.distributions` that ran the op
    saved_by_hooks: bool = False  # as inside a checkpoint, whose backward runs its forward again
    in_loss: bool = False  # it was made after some layer had run

    @property
    def number(self) -> float | None:
        """The Python number that the op took as its other operand."""
        given = [*self.arguments[0][:2], self.arguments[1].get("other")]
        return next((each for each in given if type(each) in (int, float)), None)

    def option(self, keyword: str, default: Any) -> Any:
        return self.arguments[1].get(keyword, default)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """The op, in place or not, and as a method or an operator."""
        return self.op.strip("_")


def reach(starts: Iterable[Value], onward: Callable[[Value], Iterable[Value]]) -> dict[Value, None]:
    """All that can be reached from `starts`, nearest first."""
    queue = list(dict.fromkeys(starts))
    seen = dict.fromkeys(queue)
    for value in queue:
        for other in onward(value):
            if other not in seen:
                seen[other] = None
                queue.append(other)
    return seen


def differentiated(starts: Iterable[Value]) -> dict[Value, None]:
    """The values that a gradient of `starts` flows back to."""
    return reach(starts, lambda v: () if v.cut or v.leaf or not v.requires_grad else v.sources)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A node of the autograd graph, and the gradients that passed through it."""

    name: str
    value: Value
    edges: list[Node | Value | None] = field(default_factory=list)  # a Value is a leaf
    within: Node | None = None  # the checkpoint whose backward ran it
    incoming: TensorSummary | None = None
    outgoing: list[TensorSummary | None] = field(default_factory=list)


@dataclass(eq=False)
class Parameter:
    """A parameter in one pass: its figures, and its value in the trace."""

    row: ParameterRow
    value: Value | None  # None if no traced op has touched it
    homes: list[tuple[str, Stack]] = field(default_factory=list)
    """Each module above it, outermost first, then itself, with where that was assigned."""
    hidden: bool = False  # it may be read by code that cannot be traced

    @property
    def name(self) -> str:
        return self.row.name


@dataclass(eq=False)
class UnregisteredTensor:
    """A tensor that requires a gradient, held by a module without being its parameter."""

    name: str
    value: Value
    holder: str  # the attribute it hangs from
    holder_type: str
    assigned: Stack
    kind: Literal["layer", "tensor", "computed"]


@dataclass(eq=False)
class Watched:
    """A tensor that `--watch` or `--activations` has asked for, with its figures."""

    name: str
    kind: str  # variable, line, module, input or output
    stack: Stack
    value: Value
    is_leaf: bool
    made_by: str  # its `grad_fn`
    floating: bool
    grad: GradStats | None = None
    figures: ValueFigures | None = None


@dataclass
class Failure:
    """An error raised by backward."""

    message: str
    stack: Stack
    node: Node | None  # the one that was running, in a probed pass


class Elementwise(NamedTuple):
    """How a custom function's result relates to an argument of the same shape."""

    is_identity: bool
    distance: float  # between the two, relative to the argument
    keeps_or_flattens: bool  # each element is either unchanged, or unmoved by a nudge
    distinct_inputs: float  # the share of elements whose value occurs once
    distinct_outputs: float
    passes_gradient_on: bool  # its backward returns what it is given
    reverses_gradient: bool


@dataclass
class FiniteDifferences:
    """A custom function's slopes for one argument, along a few random directions."""

    function: str
    backward: Stack
    argument: str
    source: Value | None
    has_grad: bool  # its backward did not return None
    claimed: list[float]  # by its backward
    measured: list[list[float]]  # at ever larger step sizes
    unmoved_share: float  # of its outputs, under a large nudge
    elementwise: Elementwise | None


@dataclass
class Disagreement:
    """A custom backward that differs from finite differences for one argument."""

    function: str
    backward: Stack
    argument: str
    source: Value | None
    analytic: float | None  # None where backward returned None
    numeric: float
    intent: str = ""  # what it looks like, where the difference seems meant


class HookEffect(NamedTuple):
    """How the gradient that a hook returned differs from the one that it was given."""

    cosine: float  # its magnitude; 1 if either is all zeros
    only_shrinks: bool  # no element has grown or changed its sign
    negatives_before: int
    negatives_after: int
    positives_after: int


@dataclass
class Tampering:
    """Code that was seen to change a gradient, or what one is computed from, however little."""

    kind: Literal["hook", "write", "recomputation"]
    stack: Stack
    values: list[Value]  # whose gradients it changes
    gap: float = 0.0  # of a write or a recomputation, relative to the tensor's size
    effect: HookEffect | None = None


@dataclass
class Leak:
    """A change at one index of the input has reached indices of the output that it should not."""

    kind: str  # `independent` or `causal`
    dim: int
    size: int
    index: int
    reached: list[int]
    output: Value
    changes: dict[Value, list[list[int]] | None]  # by dimension; None where the shape has changed


class Fingerprint(NamedTuple):
    """A tensor's numbers in brief. Only `order` depends on how they are laid out."""

    size: int
    rms: float
    shape: tuple[float, ...]  # of their distribution, in units of the RMS
    low: float
    high: float
    order: float

    @classmethod
    def of(cls, size: int, *figures: float) -> Fingerprint:
        square, magnitude, mean, cube, low, high, ramped = figures
        unit = math.sqrt(square) or 1.0
        shape = magnitude / unit, mean / unit, cube / square / unit if square else 0.0
        return cls(size, math.sqrt(square), shape, low, high, ramped / unit / 72 / math.sqrt(size))

    def gap(self, other: Fingerprint) -> float:
        if self.size != other.size:
            return math.inf
        peak = max(-self.low, self.high) or 1.0
        ends = abs(self.low - other.low) / peak, abs(self.high - other.high) / peak
        shapes = (abs(a - b) / max(abs(a), 1) for a, b in zip(self.shape, other.shape))
        return max(abs(self.rms - other.rms) / (self.rms or 1.0), *ends, *shapes)


@dataclass
class Fingerprints:
    """The fingerprints of all the values and gradients of one pass."""

    values: dict[Value, Fingerprint] = field(default_factory=dict)
    gradients: dict[Value, Fingerprint] = field(default_factory=dict)
    insides: list[Fingerprint] = field(
        default_factory=list
    )  # of the steps that fused ops are made of
    modules: dict[Value, str] = field(default_factory=dict)  # the innermost, by its path


@dataclass
class Trace:
    """The record of one backward pass and its forward passes, which the rules read."""

    values: list[Value]  # in order of creation; empty if the forward pass was not traced
    start: int  # the time at which the earliest of its forward passes began
    roots: list[Value]  # what backward started from
    loss: float | None
    parameters: list[Parameter]
    since: int = 0  # the time of the previous backward pass
    forward_end: int = 0  # when the model returned and the loss began
    inputs: dict[Value, str] = field(default_factory=dict)
    outputs: dict[Value, str] = field(default_factory=dict)
    escapes: list[Value] = field(default_factory=list)  # tensors turned into Python or NumPy data
    unregistered: list[UnregisteredTensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # in the order that backward ran them
    watched: list[Watched] = field(default_factory=list)
    disagreements: list[Disagreement] = field(default_factory=list)
    tamperings: list[Tampering] = field(default_factory=list)
    leaks: list[Leak] = field(default_factory=list)
    slopes: tuple[float, float] | None = None  # autograd's and the loss's own, if they differ
    shows_stops: bool = False  # stop-gradients that are meant are listed too
    terms: list[TermRow] = field(default_factory=list)
    failure: Failure | None = None
    projected: bool = False  # the loss is a stand-in made from the outputs
    training: bool = True
    has_graph: bool = True
    left_out: Sequence[str] = ()  # the model's optional arguments that stay None
    inputs_chosen: bool = False  # by gradcli, and not by the user
    switched_off: Stack | None = None  # where, if gradients were off when backward was called
    chance: bool = False  # random numbers may have chosen which code ran

    def made(self, value: Value) -> bool:
        """The pass computed it, and did not merely see it for the first time."""
        return value.time >= self.start and bool(value.op)

    def with_status(self, status: str) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.row.status == status]
