"""The figures of a gradient, right at any magnitude and without a float64 copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from gradcli.report.model import GradStats, pooled
from gradcli.runtime import private
from gradcli.runtime.readings import Readings

K = TypeVar("K")

MAX_VALUES = 1000
CPU_CHUNK = 1 << 17  # fits the cache
PIECE = 1 << 21  # what is converted or copied at a time; float32 counts so many exactly


def measure(grads: Sequence[Tensor], values: bool = False) -> list[GradStats]:
    readings, found = Readings(), dict[int, GradStats]()
    read_stats(readings, dict(enumerate(grads)), found.__setitem__, values)
    readings.fetch()
    return [found[index] for index in range(len(grads))]


def read_stats(
    readings: Readings,
    grads: Mapping[K, Tensor],
    then: Callable[[K, GradStats], object],
    values: bool = False,
) -> None:
    """No gradient is needed after this call, though its figures may come only with a fetch."""
    with private.unobserved(), torch.no_grad(), private.autocast_off():
        for key, grad in grads.items():
            part = private.local_part(grad).detach()
            read = partial(_read, readings, then=partial(then, key), values=values)
            if part.is_nested or private.has_no_data(part):
                read(part)
            else:
                readings.with_tensors([part], read)


def _read(
    readings: Readings, grad: Tensor, then: Callable[[GradStats], object], values: bool
) -> None:
    grad = grad.values() if grad.is_nested else grad  # its rows, one after the other
    shape = list(grad.shape)
    if private.has_no_data(grad):
        then(GradStats(shape))
        return
    flat, extras = flattened(stored(grad)), dict[str, Any]()
    if values and grad.numel() <= MAX_VALUES:
        exact = _real(grad.to_dense())
        layout = exact.shape
        readings.add(exact.reshape(-1), lambda found: extras.update(values=_nested(found, layout)))
    if grad.is_complex() and grad.layout is torch.strided and grad.numel():
        readings.add(grad[(0,) * grad.dim()].real, lambda found: extras.update(first=found[0]))
    sizes = [len(piece) for piece in flat.split(PIECE)] if len(flat) > PIECE else [len(flat)]

    def finish(stats: GradStats) -> None:
        if absent := math.prod(shape) - sum(sizes):
            stats = pooled([stats, _zeros([absent])], shape)
        vars(stats).update(extras, shape=shape)
        then(stats)

    def from_pieces(figures: list[float]) -> None:
        parts = [_from_moments(size, *figures[9 * i : 9 * i + 9]) for i, size in enumerate(sizes)]
        finish(pooled(parts, [sum(sizes)]))

    if not len(flat):
        finish(_zeros([0]))
    elif flat.is_cpu and (quick := _from_sums(flat)):
        finish(quick)
    else:
        readings.add(torch.cat([_moments(piece) for piece in flat.split(PIECE)]), from_pieces)


def _nested(numbers: list[float], shape: Sequence[int]) -> Any:
    return numpy.reshape(numbers, shape).tolist()


def as_array(grad: Tensor) -> Any:
    """A copy, for saving."""
    return _real(grad.detach().to_dense().to("cpu", copy=True)).contiguous().numpy()


def count_nonzero(data: Tensor) -> int:
    """For a tensor on the CPU, at more than ten times the speed of torch's own function.

    NumPy is only ever given a copy, since a storage that it has seen can never be resized again.
    """
    masks = (piece.to(torch.bool, copy=True).numpy() for piece in pieces(data, PIECE))
    return sum(int(numpy.count_nonzero(mask)) for mask in masks)


def pieces(data: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most so many elements, which cover a tensor. None of it is copied."""
    if data.numel() <= most:
        yield data
    elif data.is_contiguous():
        yield from data.view(-1).split(most)
    else:
        dim = max((dim for dim in range(data.dim()) if data.shape[dim] > 1), key=data.stride)
        for part in data.split(max(most * data.shape[dim] // data.numel(), 1), dim):
            yield from pieces(part, most)


def _real(dense: Tensor) -> Tensor:
    """Every value stays exact; a complex one becomes a pair of reals."""
    dense = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return dense if dense.dtype is torch.float64 else dense.float()


def stored(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_sparse_coo().coalesce().values()


def flattened(data: Tensor) -> Tensor:
    """The elements as a real vector: magnitudes if complex, in any order."""
    if data.is_complex():
        data = data.abs()
    if not data.is_contiguous():
        data = data.permute(sorted(range(data.dim()), key=data.stride, reverse=True))
    return data.reshape(-1)


def _zeros(shape: list[int]) -> GradStats:
    return GradStats(shape, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, math.prod(shape), 0, 0, 0.0)


def _from_sums(flat: Tensor) -> GradStats | None:
    """The quick way on a CPU. None where float32 sums cannot be trusted."""
    size, figures, nonzero = len(flat), [flat[0]], 0
    chunks = flat.split(CPU_CHUNK) if size > CPU_CHUNK else [flat]
    for chunk in chunks:  # all five figures are taken while it is in the cache
        chunk = chunk.float() if chunk.element_size() < 4 else chunk
        nonzero += count_nonzero(chunk)
        # `sum` adds pairwise; `dot` and `norm` lose the fifth digit on a chunk of like values.
        figures += [*torch.aminmax(chunk), chunk.sum(), (chunk * chunk).sum()]
    first, *numbers = torch.stack(figures).tolist()
    lows, highs, totals, squared = (numbers[start::4] for start in range(4))
    if not all(map(math.isfinite, squared)):
        return None
    low, high, squares = min(lows), max(highs), math.fsum(squared)
    if not nonzero:
        return _zeros([size])
    total, norm = math.fsum(totals), math.sqrt(squares)
    spread = squares - total * total / size
    if max(-low, high) < 1e-14 or spread < 0.2 * squares:  # squares vanish, or the variance cancels
        return None
    if abs(total) < 0.03 * norm:  # the mean cancels
        total = torch.stack([chunk.sum(dtype=torch.float64) for chunk in chunks]).sum().item()
    rms, std = norm / math.sqrt(size), math.sqrt(spread / (size - 1))
    return GradStats([size], norm, rms, total / size, std, low, high, size - nonzero, 0, 0, first)


def _moments(piece: Tensor) -> Tensor:
    """Figures that need no second look, so that a device is read once. MPS has no float64."""
    wide, limit = (piece.float(), 1e12) if piece.is_mps else (piece.double(), 1e100)
    low, high = torch.aminmax(wide)
    largest = torch.maximum(-low, high)
    extreme = ((largest > limit) | (largest < 1 / limit)) & (largest > 0) & largest.isfinite()
    unit = torch.where(extreme, largest, 1.0)
    scaled = wide / unit
    mean = scaled.mean()
    spread = scaled.sub_(mean).square_().sum()
    counts = [each.sum(dtype=torch.float32) for each in (wide == 0, wide.isnan(), wide.isinf())]
    return torch.stack([wide[0], low, high, unit, mean, spread, *counts])


def _from_moments(size: int, *figures: float) -> GradStats:
    first, low, high, unit, mean, spread, *counted = figures
    zeros, nans, infs = map(int, counted)
    norm = math.sqrt(spread + size * mean * mean) * unit
    std = math.sqrt(spread / max(size - 1, 1)) * unit
    if nans or infs:
        norm, std = math.nan if nans else math.inf, math.nan
    rms = norm / math.sqrt(size)
    return GradStats([size], norm, rms, mean * unit, std, low, high, zeros, nans, infs, first)


def unscaled(stats: GradStats, scale: float) -> GradStats:
    """Without the factor that a GradScaler has multiplied the gradient by."""
    if stats.norm is None or scale in (0, 1):
        return stats
    figures = ("norm", "rms", "mean", "std", "min", "max", "first")
    values = None if stats.values is None else numpy.divide(stats.values, scale).tolist()
    return replace(stats, values=values, **{name: getattr(stats, name) / scale for name in figures})
