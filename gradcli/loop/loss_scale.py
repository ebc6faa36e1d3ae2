"""Recognise a loss scale of the script's own, which does for float16 what a GradScaler does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradcli.facts.stacks import Stack
from gradcli.runtime import callsites, private

LEAST_SCALE = 128  # at first; a smaller factor is taken for a weight of the loss
LAST_OPS = 4  # of the loss, among which the scale is looked for


@dataclass(frozen=True)
class OwnScale:
    """Stands where a GradScaler would, in a pass whose loss the script has scaled itself."""

    scale: Tensor


class OwnScales:
    """A scale is a large power of two that multiplies the loss last, in a graph with float16."""

    def __init__(self) -> None:
        self._positions: dict[Stack, int] = {}  # by the call of backward, among the last ops

    def __bool__(self) -> bool:
        return bool(self._positions)

    def of(self, root: Tensor, search: bool) -> OwnScale | None:
        """Only a `search` reads the device. A scale that is known may fall as low as it likes."""
        factors = list(_last_factors(root.grad_fn))
        if not any(each is not None for each in factors):
            return None
        stack = callsites.here()
        if search and stack not in self._positions:
            for position, factor in enumerate(factors):
                if factor is not None and _is_scale(float(factor)) and _has_float16(root.grad_fn):
                    self._positions[stack] = position
                    break
        found = dict(enumerate(factors)).get(self._positions.get(stack, -1))
        return None if found is None else OwnScale(found.detach().view(()).float().clone())


def _last_factors(node: Any) -> Iterator[Tensor | None]:
    """For each of the last ops that has one operand with a gradient, its constant factor if any."""
    for _ in range(LAST_OPS):
        children = private.children(node) if node is not None else []
        live = [child for child in children if child is not None]
        if len(live) != 1:
            return
        factor = None
        if node.name().startswith("MulBackward"):
            factor = private.saved(node, "self" if children[0] is None else "other")
            factor = torch.tensor(factor, device="cpu") if type(factor) in (int, float) else factor
        is_number = isinstance(factor, Tensor) and factor.numel() == 1 and not factor.is_complex()
        yield factor if is_number else None
        node = live[0]


def _is_scale(factor: float) -> bool:
    return factor >= LEAST_SCALE and math.frexp(factor)[0] == 0.5


def _has_float16(root: Any) -> bool:
    nodes, seen = [root], {root}
    for node in nodes:
        if torch.float16 in private.gradient_dtypes(node):
            return True
        fresh = {child for child in private.children(node) if child is not None} - seen
        seen |= fresh
        nodes += fresh
    return False
