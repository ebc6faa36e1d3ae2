"""The figures of a gradient, right at any magnitude and without a float64 copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradcli.report.model import GradStats, pooled
from gradcli.runtime import private

MAX_VALUES = 1000
CPU_CHUNK = 1 << 17  # fits the cache
PIECE = 1 << 20  # what the careful path converts to float64 at a time


def measure(grads: Sequence[Tensor], values: bool = False, scale: float = 1.0) -> list[GradStats]:
    """`scale` is the factor that a GradScaler has multiplied the gradients by."""
    with private.unobserved(), torch.no_grad(), private.autocast_off():
        grads = [private.local_part(grad).detach() for grad in grads]
        flats = [_flat(grad) for grad in grads]
        sums = _fetch([_sums(flat) for flat in flats])
        result = []
        for grad, flat, figures in zip(grads, flats, sums):
            stats = _complete(grad, flat, figures)
            if values and stats.norm is not None and grad.numel() <= MAX_VALUES:
                stats.values = (as_array(grad) / scale).tolist()
            result.append(stats if scale == 1 else _unscaled(stats, scale))
        return result


def totals(grads: Sequence[Tensor]) -> list[complex]:
    """Each gradient's sum: the cheapest figure that no NaN or Inf escapes."""
    sums = []
    for grad in grads:
        grad = grad if type(grad) is Tensor else private.local_part(grad)
        if not grad.ndim:  # a loss
            sums.append(grad)
        else:
            sums.append(grad.sum() if grad.itemsize > 2 else grad.sum(dtype=torch.float32))
    if sums and not sums[0].is_cpu and len({total.device for total in sums}) == 1:
        return list(torch.stack(sums).tolist())  # one transfer
    return [total.item() for total in sums]


def holds_nan(tensor: Tensor) -> bool:
    data = _flat(private.local_part(tensor).detach())
    return private.has_memory(data) and not private.has_no_data(data) and bool(data.isnan().any())


def fingerprints(tensors: Sequence[Tensor | None]) -> list[int | None]:
    """Each changes when any bit does. None for no tensor, and for one of zeros."""
    return list(map(_fingerprint, tensors))


def _fingerprint(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    data = private.local_part(tensor).detach()
    data = data if data.layout is torch.strided else data.to_sparse_coo().coalesce().values()
    if private.has_no_data(data) or not data.any():
        return None
    bits = data.resolve_conj().contiguous().view(-1)
    if bits.numel() <= CPU_CHUNK:  # in so few, opposite changes could cancel in a sum
        return hash(bits.view(torch.uint8).cpu().numpy().tobytes())
    return int(
        bits.view(torch.int32 if bits.element_size() > 2 else torch.int16).sum(dtype=torch.int32)
    )


def as_array(grad: Tensor) -> Any:
    """For saving. Every value stays exact; a complex one becomes a pair of reals."""
    dense = grad.detach().to_dense().cpu()
    dense = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    return (dense if dense.dtype is torch.float64 else dense.float()).contiguous().numpy()


def _flat(grad: Tensor) -> Tensor:
    """The stored elements as a real vector: magnitudes if complex, in any order."""
    if private.has_no_data(grad):
        return grad
    if grad.layout is not torch.strided:
        grad = grad.to_sparse_coo().coalesce().values()
    if grad.is_complex():
        grad = grad.abs()
    if not grad.is_contiguous():
        grad = grad.permute(sorted(range(grad.dim()), key=grad.stride, reverse=True))
    return (grad.cpu() if grad.is_mps else grad).reshape(-1)


def _sums(flat: Tensor) -> Tensor | None:
    """The first element, then five figures for each chunk, taken while it is in the cache."""
    if private.has_no_data(flat) or not flat.numel():
        return None
    figures = []
    for chunk in _chunks(flat):
        chunk = chunk.float() if chunk.element_size() < 4 else chunk
        signs = chunk.sign()  # counts what is not zero, in half the time of `count_nonzero`
        # `sum` adds pairwise; `dot` and `norm` lose the fifth digit on a chunk of like values.
        figures += [*torch.aminmax(chunk), chunk.sum(), (chunk * chunk).sum(), signs.dot(signs)]
    return torch.stack([flat[0], *figures])


def _chunks(flat: Tensor) -> Sequence[Tensor]:
    size = CPU_CHUNK if flat.is_cpu else 1 << 24  # up to where float32 counts exactly
    return flat.split(size) if flat.numel() > size else [flat]


def _fetch(vectors: list[Tensor | None]) -> list[list[float]]:
    """Bring all figures to Python in one transfer per device."""
    result: list[list[float]] = [[] for _ in vectors]
    present = [(index, vector) for index, vector in enumerate(vectors) if vector is not None]
    for device in {vector.device for _, vector in present}:
        group = [(index, vector) for index, vector in present if vector.device == device]
        numbers = iter(torch.cat([vector for _, vector in group]).tolist())
        for index, vector in group:
            result[index] = list(islice(numbers, vector.numel()))
    return result


def _complete(grad: Tensor, flat: Tensor, figures: list[float]) -> GradStats:
    shape = list(grad.shape)
    if private.has_no_data(grad):
        return GradStats(shape)
    if not figures:
        return _zeros(shape)
    stats = _from_sums(flat, figures) or _careful(flat)
    if absent := grad.numel() - flat.numel():
        stats = pooled([stats, _zeros([absent])], shape)
    stats.shape = shape
    if grad.is_complex() and grad.layout is torch.strided:
        stats.first = grad[(0,) * grad.dim()].real.item()
    return stats


def _zeros(shape: list[int]) -> GradStats:
    return GradStats(shape, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, math.prod(shape), 0, 0, 0.0)


def _from_sums(flat: Tensor, figures: list[float]) -> GradStats | None:
    """None where float32 sums cannot be trusted."""
    first, size = figures[0], flat.numel()
    lows, highs, totals, squared, counts = (figures[start::5] for start in range(1, 6))
    if not all(map(math.isfinite, squared)):
        return None
    low, high, squares, nonzero = min(lows), max(highs), math.fsum(squared), sum(counts)
    if not nonzero:
        return _zeros([size])
    total, norm = math.fsum(totals), math.sqrt(squares)
    spread = squares - total * total / size
    if max(-low, high) < 1e-14 or spread < 0.2 * squares:  # squares vanish, or the variance cancels
        return None
    if abs(total) < 0.03 * norm:  # the mean cancels
        total = (
            torch.stack([chunk.sum(dtype=torch.float64) for chunk in _chunks(flat)]).sum().item()
        )
    rms, std = norm / math.sqrt(size), math.sqrt(spread / (size - 1))
    return GradStats(
        [size], norm, rms, total / size, std, low, high, size - int(nonzero), 0, 0, first
    )


def _careful(flat: Tensor) -> GradStats:
    return pooled([_in_float64(piece.double()) for piece in flat.split(PIECE)], [flat.numel()])


def _in_float64(piece: Tensor) -> GradStats:
    size = piece.numel()
    low, high = (end.item() for end in torch.aminmax(piece))
    zeros, first = size - int(torch.count_nonzero(piece)), piece[0].item()
    largest = max(-low, high)
    if not math.isfinite(largest):
        nans, infs = int(piece.isnan().sum()), int(piece.isinf().sum())
        mean = piece.mean().item()
        return GradStats(
            [size], largest, largest, mean, math.nan, low, high, zeros, nans, infs, first
        )
    unit = largest if largest and not 1e-100 < largest < 1e100 else 1.0
    piece = piece if unit == 1 else piece / unit
    mean = piece.mean().item()
    centred = piece - mean
    spread = centred.dot(centred).item()
    norm = math.sqrt(spread + size * mean * mean) * unit
    std = math.sqrt(spread / max(size - 1, 1)) * unit
    return GradStats(
        [size], norm, norm / math.sqrt(size), mean * unit, std, low, high, zeros, 0, 0, first
    )


def _unscaled(stats: GradStats, scale: float) -> GradStats:
    scaled = ("norm", "rms", "mean", "std", "min", "max", "first")
    if stats.norm is None or not scale:
        return stats
    return replace(stats, **{name: getattr(stats, name) / scale for name in scaled})
