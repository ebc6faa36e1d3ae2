"""Notice what becomes of weights and gradients by what they hold, not by which calls were made.

Hand-written updates and hand-written clearing then count like an optimizer's.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from gradcli.facts.events import Learnable
from gradcli.runtime import private
from gradcli.runtime.stats import fingerprints


@dataclass
class _Seen:
    tensor: weakref.ref[Tensor]
    weight: int | None = None  # fingerprints
    grad: int | None = None
    stamp: tuple[int, int] | None = None  # tells a gradient of zeros from the same one cleared
    moved: bool = False


@dataclass
class Found:
    gone: list[Learnable] = field(default_factory=list)
    rewritten: list[Learnable] = field(default_factory=list)
    moved: list[Learnable] = field(default_factory=list)
    cleared: list[Learnable] = field(default_factory=list)


def stamp(grad: Tensor | None) -> tuple[int, int] | None:
    return None if grad is None else (id(grad), private.version(grad))


class Changes:
    def __init__(self) -> None:
        self.seen: dict[Learnable, _Seen] = {}

    def follow(self, tensors: Mapping[Learnable, Tensor]) -> None:
        """Take note of new gradients, and of the weights of tensors that are new."""
        new = {each: tensor for each, tensor in tensors.items() if each not in self.seen}
        marks = iter(fingerprints([*new.values(), *(t.grad for t in tensors.values())]))
        for learnable, tensor in new.items():
            self.seen[learnable] = _Seen(weakref.ref(tensor), next(marks))
        for learnable, tensor in tensors.items():
            self.seen[learnable].grad, self.seen[learnable].stamp = next(marks), stamp(tensor.grad)

    def look(self, among: Iterable[Learnable] | None = None) -> Found:
        """What has changed since the last look."""
        found, alive = Found(), []
        for learnable in list(self.seen) if among is None else filter(self.seen.get, among):
            if (tensor := self.seen[learnable].tensor()) is not None and tensor.is_leaf:
                alive.append((learnable, self.seen[learnable], tensor))
            else:
                found.gone.append(learnable)
                del self.seen[learnable]
        marks = iter(fingerprints([each for _, _, t in alive for each in (t, t.grad)]))
        for learnable, seen, tensor in alive:
            weight, grad, now = next(marks), next(marks), stamp(tensor.grad)
            if weight != seen.weight:
                found.moved.append(learnable)
            if grad is not None and grad != seen.grad:
                found.rewritten.append(learnable)
            elif grad is None and seen.stamp and (seen.grad is not None or now != seen.stamp):
                found.cleared.append(learnable)
            seen.moved |= weight != seen.weight
            seen.weight, seen.grad, seen.stamp = weight, grad, now
        return found

    def sample(self) -> list[Learnable]:
        """The smallest tensor that moves, which shows cheaply whether a step is over."""

        def cost(learnable: Learnable) -> tuple[bool, int]:
            tensor = self.seen[learnable].tensor()
            return not self.seen[learnable].moved, 0 if tensor is None else tensor.numel()

        return [min(self.seen, key=cost)] if self.seen else []
