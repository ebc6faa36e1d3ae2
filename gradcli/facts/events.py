"""The facts of a training run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradcli.facts.trace import Stack, Trace, Value


@dataclass(eq=False)
class OptimizerRecord:
    created: Stack
    order: int  # of creation, on the same clock as `Career.order`
    steps: int = 0
    stepped: Stack = ()
    scheduler: Stack = ()


class Event(NamedTuple):
    step: int
    stack: Stack
    by_hand: bool = False  # not through `zero_grad`


@dataclass(eq=False)
class Career:
    """What became of one parameter over the closely observed steps of a training run."""

    name: str
    dtype: str
    model: str | None  # the root module that holds it; None for a bare tensor
    assigned: Stack
    order: int
    optimizers: list[OptimizerRecord] = field(default_factory=list)
    training: bool = True  # its model is in train mode
    data: bool = False  # a tensor that is differentiated at, not learnt
    rebuilt: int = 0  # how many untrained tensors had this name before it
    supplants: bool = False  # it took the name of one that an optimizer holds
    reached: bool = False  # a backward pass gave it a gradient, if only of zeros
    passes: int = 0  # that gave it a gradient other than zeros
    first: Event | None = None  # the first of those
    updates: int = 0  # optimizer steps that found a gradient
    rates: tuple[float, float] | None = None  # the learning rate at the first and last of those
    moved: bool = False
    stale: Event | None = None  # a backward that added to a gradient already applied
    emptied: list[Event] = field(default_factory=list)  # clearings that left an update nothing


class Waste(NamedTuple):
    """A backward pass whose gradients were all cleared unused."""

    step: int
    cleared: Stack
    backward: Stack
    names: list[str]


class GradRead(NamedTuple):
    """A script read `.grad` of a computed tensor, and got None."""

    step: int
    name: str
    value: Value
    stack: Stack
    retained: bool
    after: Trace | None  # the latest backward pass since the tensor was made


class Bypass(NamedTuple):
    """A direct call of `forward` on a module that has hooks."""

    step: int
    module: str
    stack: Stack


@dataclass
class Loop:
    """A training run so far."""

    careers: list[Career]
    optimizers: list[OptimizerRecord]
    wasted: list[Waste]
    reads: list[GradRead]
    bypasses: list[Bypass]
    gradientless: set[str]  # parameters that had no gradient in some step
    traced_steps: int
    finished: bool  # the script ended without an error
    cut_short: bool  # by a step limit
