"""The facts of one forward and backward pass."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradcli.report.model import GradStats, ParameterRow


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""
    library: bool = False


Stack = tuple[Frame, ...]
"""The frames outside torch and gradcli, innermost first."""


def in_forward(stack: Stack) -> bool:
    return any(frame.function == "forward" for frame in stack)


Cut = Literal["detached", "non-differentiable", "no-grad"]


class Health(NamedTuple):
    """A tensor's contents in brief."""

    size: int
    zeros: int
    nans: int = 0
    infs: int = 0
    low: float = math.nan
    high: float = math.nan

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infs)

    @property
    def zero(self) -> bool:
        return self.zeros == self.size


class Write(NamedTuple):
    """An in-place op, and the version counter that it left."""

    time: int
    op: str
    stack: Stack
    version: int


@dataclass(slots=True, eq=False)
class Memory:
    """What the views of one tensor share."""

    writes: list[Write] = field(default_factory=list)
    contents: Value | None = None


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """A tensor at one moment, and the values that its numbers came from.

    `sources` follows data, where autograd's graph follows gradients. The two part at a `cut`.
    """

    time: int
    op: str  # empty for a tensor made out of sight
    stack: Stack
    sources: tuple[Value, ...]
    live: bool  # it requires a gradient
    shape: tuple[int, ...]
    cut: Cut | None = None
    block: Stack = ()  # where gradients were switched off, for a `no-grad` cut
    called: str = ""  # the helper of torch's that made the cut
    memory: Memory | None = None
    leaf: bool = False  # a parameter, or any tensor that collects a `.grad`
    parameter: bool = False
    severed: bool = False  # shares memory with a tensor that it was detached from
    replaced: bool = False  # its tensor went on as another value after a write
    random: bool = False  # random numbers went into it
    foreign: bool = False  # Python or NumPy data went into it
    opaque: bool = False  # made by code that cannot be traced
    inner: Value | None = None  # of a custom function's result: what its forward returned
    frozen_at: Stack | None = None
    variables: tuple[str, ...] = ()
    # Only in a probed pass:
    health: Health | None = None
    spent: bool = False  # an earlier backward went through it
    hazard: str = ""  # "sqrt of 0 in 8 of 64 elements"
    module: str = ""  # the class of the torch module that ran the op

    @property
    def in_a_model(self) -> bool:
        return bool(self.module) or in_forward(self.stack)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A node of the autograd graph, and the gradients that passed through it."""

    name: str
    value: Value
    edges: list[Node | Value | None] = field(default_factory=list)  # a Value is a leaf
    within: Node | None = None  # the checkpoint whose backward ran it
    incoming: Health | None = None
    outgoing: list[Health | None] = field(default_factory=list)


@dataclass(eq=False)
class Parameter:
    row: ParameterRow
    value: Value | None  # None if no traced op has touched it
    homes: list[tuple[str, Stack]] = field(default_factory=list)
    """Each module above it, outermost first, then itself, with where that was assigned."""
    hidden: bool = False  # it may be read by code that cannot be traced

    @property
    def name(self) -> str:
        return self.row.name


@dataclass(eq=False)
class Stray:
    """A tensor that requires a gradient, held by a module without being its parameter."""

    name: str
    value: Value
    holder: str  # the attribute it hangs from
    holder_type: str
    assigned: Stack
    kind: Literal["layer", "tensor", "computed"]


@dataclass(eq=False)
class Watched:
    name: str
    kind: str  # variable, line, module, input or output
    stack: Stack
    value: Value
    is_leaf: bool
    made_by: str  # its `grad_fn`
    floating: bool
    grad: GradStats | None = None


@dataclass
class Failure:
    """An error raised by backward."""

    message: str
    stack: Stack
    node: Node | None  # the one that was running, in a probed pass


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


@dataclass
class Trace:
    """One forward and backward pass."""

    values: list[Value]  # in order of creation
    start: int  # the time of its first value
    roots: list[Value]  # what backward started from
    loss: float | None
    parameters: list[Parameter]
    forward_end: int = 0  # when the model returned and the loss began
    inputs: dict[Value, str] = field(default_factory=dict)
    outputs: dict[Value, str] = field(default_factory=dict)
    escapes: list[Value] = field(default_factory=list)  # tensors turned into Python or NumPy data
    strays: list[Stray] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # in the order that backward ran them
    watched: list[Watched] = field(default_factory=list)
    disagreements: list[Disagreement] = field(default_factory=list)
    failure: Failure | None = None
    projected: bool = False  # the loss is a stand-in made from the outputs
    training: bool = True
    lucky: frozenset[str] = frozenset()  # parameters that got their gradient on a retry

    def made(self, value: Value) -> bool:
        """The pass computed it, and did not merely see it for the first time."""
        return value.time >= self.start and bool(value.op)

    def with_status(self, status: str) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.row.status == status]
