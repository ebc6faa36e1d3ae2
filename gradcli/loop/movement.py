"""How far one step moves each weight, from a copy or a sample that is taken before it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradcli.facts.events import GradMask, ParamInfo, WeightMovement
from gradcli.facts.stacks import Stack
from gradcli.runtime import private
from gradcli.runtime.contents import read_fingerprint, readable
from gradcli.runtime.identity import IdentityMap
from gradcli.runtime.readings import Readings

ALL_AT_ONCE = 1 << 22  # elements; only so small a model on the CPU is copied whole
SAMPLE = 1 << 14  # elements of each larger weight
GOLDEN = (math.sqrt(5) - 1) / 2  # of the size, as a stride that spreads a sample evenly


@dataclass
class _Before:
    """A weight's elements before the step, and the zeros of its gradient if that was edited."""

    param: ParamInfo
    shape: torch.Size
    elements: Tensor
    is_sample: bool
    mask: tuple[Tensor, Tensor, Stack] | None = None  # at those elements, and how many in all
    figures: dict[str, Any] = field(default_factory=dict)


class Movement:
    """Keeps enough of each weight to give its update ratio once the step is over."""

    def __init__(self, readings: Readings) -> None:
        self.readings = readings
        self._before: IdentityMap[Tensor, _Before] = IdentityMap()

    def copy(self, tensors: Mapping[ParamInfo, Tensor]) -> None:
        with private.unobserved():
            plain = {e: t for e, t in tensors.items() if readable(t) and t.layout is torch.strided}
            is_small = sum(tensor.numel() for tensor in plain.values()) <= ALL_AT_ONCE
            for param, tensor in plain.items():
                is_sample = tensor.numel() > SAMPLE and not (is_small and tensor.is_cpu)
                elements = _sample(tensor) if is_sample else tensor.detach().clone()
                self._before[tensor] = _Before(param, tensor.shape, elements, is_sample)

    def note_mask(self, tensor: Tensor, stack: Stack) -> None:
        """The script has edited this gradient, and an optimizer is about to take it."""
        before, grad = self._before.get(tensor), tensor.grad
        if before and grad is not None and grad.layout is torch.strided:
            mask = (_sample(grad) if before.is_sample else grad) == 0
            before.mask = mask, grad.numel() - grad.count_nonzero(), stack

    def measure(self) -> WeightMovement:
        """It lets go of the copies."""
        copies, self._before = self._before.items(), IdentityMap()
        ratios: dict[ParamInfo, float] = {}
        with private.unobserved(), private.autocast_off():
            for tensor, before in copies:
                is_alike = (tensor.shape, tensor.device) == (before.shape, before.elements.device)
                if is_alike and readable(tensor):
                    new = _sample(tensor) if before.is_sample else tensor.detach()
                    read = partial(self._read_ratio, ratios, before.param)
                    self.readings.with_tensors([before.elements, new], read)
                    self._read_mask(before, new)
        self.readings.fetch()
        masked = {
            each.param: GradMask(each.mask[2], **each.figures)
            for _, each in copies
            if each.mask and each.figures
        }
        return WeightMovement(ratios, masked)

    def _read_ratio(
        self, ratios: dict[ParamInfo, float], param: ParamInfo, old: Tensor, new: Tensor
    ) -> None:
        def arrived(norms: list[float]) -> None:
            if norms[0]:
                ratios[param] = norms[1] / norms[0]

        self.readings.add(torch.stack([_norm(old), _norm(_wide(new) - _wide(old))]), arrived)

    def _read_mask(self, before: _Before, new: Tensor) -> None:
        """The figures of a `GradMask`, which are there after the next fetch."""
        if before.mask is None:
            return
        (mask, zeros, _), found = before.mask, before.figures
        read_fingerprint(self.readings, mask.int(), partial(found.__setitem__, "pattern"))
        self.readings.add(zeros, lambda n: found.update(zeros=int(n[0])))
        moved = (mask & (new != before.elements)).sum()
        self.readings.add(moved, lambda n: found.update(moved=int(n[0])))


def _sample(tensor: Tensor) -> Tensor:
    """`SAMPLE` elements from all over a tensor, at places that depend only on its size."""
    size = tensor.numel()
    stride = next(n for n in count(int(size * GOLDEN)) if math.gcd(n, size) == 1)
    places = torch.arange(0, SAMPLE * stride, stride, device=tensor.device)
    return tensor.detach().take(places.remainder(places.new_full((), size)))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensor: Tensor) -> Tensor:
    exact = torch.promote_types(tensor.dtype, torch.float64 if tensor.is_cpu else torch.float32)
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=exact)
    return norm
