"""A backward pass, as the script has asked for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradcli.loop.loss_scale import OwnScale
from gradcli.runtime import private
from gradcli.trace.entries import TapedPass


@dataclass
class BackwardCall:
    """A call of `backward`, or of `autograd.grad` for the sake of training."""

    roots: list[Tensor]
    scaler: Any = None  # the GradScaler or the `OwnScale` that has multiplied the loss
    returned: dict[int, Tensor | None] | None = None  # by `autograd.grad`, per input's `id`
    error: Exception | None = None
    grad_outputs: Sequence[Tensor] = ()
    taped: TapedPass | None = None
    is_auxiliary: bool = False  # it reaches no weight, so its loss is no part of the step's

    @property
    def has_own_scale(self) -> bool:
        return isinstance(self.scaler, OwnScale)

    @property
    def loss_scale(self) -> Tensor | None:
        if isinstance(self.scaler, OwnScale):
            return self.scaler.scale
        return private.loss_scale(self.scaler) if self.scaler else None

    @property
    def is_plain(self) -> bool:
        return len(self.roots) == 1 and not (self.scaler or self.grad_outputs or self.returned)

    @property
    def has_graph(self) -> bool:
        return all(root.requires_grad for root in self.roots)


def listed(given: Any) -> list[Tensor]:
    """torch takes one tensor, a sequence or a dict of them, and edges of the graph besides."""
    if isinstance(given, Tensor):
        return [given]
    items = given.values() if isinstance(given, dict) else given
    return [t for t in items if isinstance(t, Tensor)] if isinstance(items, Collection) else []
