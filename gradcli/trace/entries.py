"""What the tape is made of: its entries, the tensors between them, and its passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor

from gradcli.facts.stacks import Stack
from gradcli.runtime import private, pytree
from gradcli.runtime.identity import Reference
from gradcli.runtime.randomness import RandomState


class Held:
    """A tensor or a module that an entry uses and that no other entry made."""

    __slots__ = ("is_data", "strong", "version", "weak")

    def __init__(self, target: Any, is_data: bool = False) -> None:
        self.strong, self.is_data = target, is_data
        self.weak: Callable[[], Any] | None = None
        self.version: int | None = None

    def get(self) -> Any:
        """The tensor or the module; None if it has been freed or overwritten since its pass."""
        target = self.weak() if self.weak else self.strong
        overwritten = target is not None and self.version not in (None, _version(target))
        return None if overwritten else target

    def weaken(self) -> None:
        if self.weak is None:
            weak = WeakMethod if type(self.strong) is MethodType else Reference
            self.weak, self.strong = weak(self.strong), None


def _version(target: Any) -> int | None:
    return private.version(target) if isinstance(target, Tensor) else None


@dataclass(slots=True, eq=False)
class TapeEntry:
    """An entry of the tape. A `Result` or a `Held` stands for each tensor among its arguments."""

    function: Any
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    stack: Stack = ()
    needs: list[TapeEntry] = field(default_factory=list)
    autocast: dict[str, torch.dtype] | None = None
    random: RandomState | None = None
    order: int = 0
    born: int = 0  # the backward pass before the oldest entry that it needs
    depth: int = 0
    held: list[Held] = field(default_factory=list)
    size: int = 0  # the bytes of data among those
    released: bool = False  # its pass has finished


@dataclass(slots=True, eq=False)
class Result:
    """One of the tensors that an entry made."""

    call: TapeEntry
    index: int


@dataclass(slots=True, eq=False)
class TapedPass:
    """The entries behind one backward pass."""

    roots: list[Result]
    grad_outputs: Sequence[Tensor]
    number: int = 0  # counts all backward passes
    seconds: float = 0.0  # since the one before
    earlier_state: dict[int, Any] = field(default_factory=dict)  # see `Tape.state_of`
    size: int = 0  # the bytes that it keeps alive

    @property
    def is_intact(self) -> bool:
        """Whether all that it used is still there."""
        found: list[Held | Result] = []  # a result is not looked into, or every path would be
        for call in calls_behind(self.roots):
            pytree.mapped(found.append, (call.function, call.args, call.kwargs), Held | Result)
        return all(each.get() is not None for each in found if isinstance(each, Held))

    @property
    def stack(self) -> Stack:
        """Where its loss was made."""
        return self.roots[0].call.stack


def calls_behind(roots: Sequence[Result]) -> list[TapeEntry]:
    """The entries that these results need, in the order in which they ran."""
    found = list(dict.fromkeys(root.call for root in roots))
    seen = set(found)
    for call in found:
        for needed in call.needs:
            if needed not in seen:
                seen.add(needed)
                found.append(needed)
    return sorted(found, key=lambda call: call.order)
