"""Figures of the values in a tensor of the forward pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradcli.facts.trace import ValueFigures
from gradcli.report.model import ValueStats
from gradcli.runtime import private
from gradcli.runtime.contents import readable
from gradcli.runtime.readings import Readings

BOUNDS = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}
NEAR_BOUND = 0.01
LARGEST_COPY = 1 << 21  # elements; a larger tensor in half precision is not widened


def read_values(
    readings: Readings, tensor: Tensor, op: str, then: Callable[[ValueFigures], object]
) -> None:
    """`op` has made the tensor. `then` is not called for one that cannot be read."""
    is_dense = readable(tensor) and tensor.layout is torch.strided
    if not is_dense or not tensor.numel() or tensor.is_complex() or private.in_transform():
        return
    readings.with_tensors([tensor], partial(_read_values, readings, op, then))


def _read_values(
    readings: Readings, op: str, then: Callable[[ValueFigures], object], tensor: Tensor
) -> None:
    data = torch.atleast_1d(tensor.detach())
    if not data.is_floating_point() or (data.itemsize < 4 and data.numel() <= LARGEST_COPY):
        data = data.float()
    elif data.itemsize < 2:
        return
    # Channels come second in an image, and features come last in anything else.
    units = (data if data.dim() > 3 else data.movedim(-1, 0)[None])[..., None]
    others = [0, *range(2, units.dim())]
    lows, highs = units.amin(others), units.amax(others)
    low, high = BOUNDS.get(op, (0, 0))
    saturated = (data < low + NEAR_BOUND) | (data > high - NEAR_BOUND) if op in BOUNDS else lows[:1]
    mean, std, across_samples = _moments(data)
    figures = [
        mean,
        std,
        lows.min(),
        highs.max(),
        ((lows == 0) & (highs == 0)).sum() / len(lows),
        saturated.sum() / saturated.numel(),
        across_samples,
        torch.maximum(highs.max() - highs.min(), lows.max() - lows.min()),
    ]

    def arrived(numbers: list[float]) -> None:
        mean, std, least, most, dead, share, across_samples, across_units = numbers
        stats = ValueStats(mean, std, least, most, dead, share if op in BOUNDS else None)
        then(ValueFigures(stats, len(lows), across_samples, across_units))

    readings.add(torch.stack([each.to(highs.dtype) for each in figures]), arrived)


def _moments(data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the standard deviation, and the mean deviation of one element across samples."""
    if not data.is_cpu or data.numel() > LARGEST_COPY:
        std, mean = torch.std_mean(data, correction=0)
        return mean, std, data.std(0, correction=0).mean()
    # On the CPU, `std` takes several times as long as these ops together.
    wide = data.to(torch.float64, copy=True)
    means = wide.mean(0)
    variances = wide.sub_(means).square_().mean(0)
    total = variances.mean() + (means - means.mean()).square().mean()
    return means.mean(), total.sqrt(), variances.sqrt().mean()
