"""Cheap questions about what a tensor holds, each answered through `Readings`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.facts.trace import TensorSummary
from gradcli.runtime import private, pytree
from gradcli.runtime.guard import raise_if_signalled
from gradcli.runtime.readings import Readings
from gradcli.runtime.stats import CPU_CHUNK, PIECE, count_nonzero, flattened, pieces, stored

SERIAL = (1 << 15) - 1  # elements; torch runs an op on no more than these in the calling thread
SKETCH_WIDTH, FINGERPRINT_WIDTH = 251, 1021  # primes, so that no row of a weight lines up


def readable(tensor: Tensor) -> bool:
    """Whether ops on it are harmless. Those on a DTensor, for one, would communicate."""
    if type(tensor) not in (Tensor, nn.Parameter):
        is_plain = private.has_plain_ops(tensor) and private.subclasses_are_off()
        if not is_plain or nn.parameter.is_lazy(tensor):
            return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    has_data = (
        tensor.layout is not torch.strided or not tensor.numel() or private.has_memory(tensor)
    )
    return has_data and not private.ops_are_recorded()


def read_summary(
    readings: Readings,
    tensor: Tensor | None,
    then: Callable[[TensorSummary], object],
    closely: bool = False,
    in_one_thread: bool = False,
) -> None:
    """`then` is not called for a tensor that cannot be read. `closely` always gives `peaks`.

    Reading `in_one_thread` never starts torch's thread pool. A script that has not started it may
    still fork, and the child would hang in its first parallel op.
    """
    if tensor is not None and readable(tensor):
        readings.with_tensors(
            [tensor], partial(_read_summary, readings, then, closely, in_one_thread)
        )


def _read_summary(
    readings: Readings,
    then: Callable[[TensorSummary], object],
    closely: bool,
    in_one_thread: bool,
    tensor: Tensor,
) -> None:
    size, peaks = tensor.numel(), list[list[float]]()

    def pool(figures: list[float]) -> None:
        nonzero, nans, infs, lows, highs = (figures[start::5] for start in range(5))
        ends = (math.nan, math.nan) if any(nans) else (min(lows), max(highs))
        then(
            TensorSummary(
                size, size - int(sum(nonzero)), int(sum(nans)), int(sum(infs)), *ends, peaks
            )
        )

    try:
        data = stored(tensor.detach())
        if data.is_cpu and in_one_thread and data.numel() > SERIAL:
            then(_summary_in_pieces(data, size))
        elif data.is_cpu or not data.numel():
            summary = _summary(data, size)
            if closely or not summary.finite:
                _read_peaks(readings, tensor, peaks, 1 << 16)
            then(summary._replace(peaks=peaks) if peaks else summary)
        else:  # whether they matter is not known before the read
            _read_peaks(readings, tensor, peaks, 1 << 16 if closely else 1 << 10)
            readings.add(
                torch.cat([_counts(flattened(part)) for part in pieces(data, PIECE)]), pool
            )
    except RuntimeError as error:  # a dtype without these ops
        raise_if_signalled(error)


def _read_peaks(readings: Readings, tensor: Tensor, peaks: list[list[float]], most: int) -> None:
    if tensor.layout is torch.strided and tensor.is_floating_point() and tensor.numel():
        data = tensor.detach()[..., None]
        for dim in range(min(tensor.dim(), 2)):
            if data.shape[dim] > most:
                peaks.append([0.0])
                continue
            others = [other for other in range(data.dim()) if other != dim]
            peaks.append([])
            readings.add(torch.linalg.vector_norm(data, math.inf, others), peaks[-1].extend)


def _summary(data: Tensor, size: int) -> TensorSummary:
    """On the CPU a read costs nothing, so most tensors need only two ops."""
    zeros = size - count_nonzero(data)
    data = data.abs() if data.is_complex() else data
    if zeros == size or not data.is_floating_point():
        return TensorSummary(size, zeros)
    low, high = (end.item() for end in torch.aminmax(data))
    if math.isfinite(low) and math.isfinite(high):
        return TensorSummary(size, zeros, 0, 0, low, high)
    return TensorSummary(size, zeros, int(data.isnan().sum()), int(data.isinf().sum()), low, high)


def _summary_in_pieces(data: Tensor, size: int) -> TensorSummary:
    parts = [_summary(piece, piece.numel()) for piece in pieces(data, SERIAL)]
    zeros = size - sum(part.size - part.zeros for part in parts)
    nans, infs = sum(part.nans for part in parts), sum(part.infs for part in parts)
    if nans or zeros == size or not pytree.is_floating(data):
        return TensorSummary(size, zeros, nans, infs)
    ends = [end for part in parts for end in ((0.0,) if part.zero else (part.low, part.high))]
    return TensorSummary(size, zeros, nans, infs, min(ends), max(ends))


def _counts(part: Tensor) -> Tensor:
    counts = torch.stack([part != 0, part.isnan(), part.isinf()]).sum(1, dtype=torch.float32)
    if not part.is_floating_point():
        return torch.cat([counts, counts.new_full((2,), math.nan)])
    return torch.cat([counts, torch.stack(torch.aminmax(part))])


def read_total(readings: Readings, tensor: Tensor, then: Callable[[list[Any]], object]) -> None:
    """The sum: the cheapest figure that no NaN or Inf escapes."""
    total = tensor if type(tensor) is Tensor else private.local_part(tensor)
    if total.ndim:
        total = total.sum() if total.itemsize > 2 else total.sum(dtype=torch.float32)
    readings.add(total.abs() if total.is_complex() else total, then)


def read_norms(readings: Readings, tensors: list[Tensor], norms: list[float]) -> None:
    """Fills `norms`: to about 1e-4, in one reading that no NaN or Inf escapes. One may overflow."""
    norms[:] = [0.0] * len(tensors)
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            tensor = stored(private.local_part(tensor))
        if not tensor.is_cpu or tensor.dtype is not torch.float32:
            groups.setdefault((tensor.device, tensor.dtype), {})[index] = tensor
        elif tensor.numel() <= CPU_CHUNK:
            norms[index] = torch.linalg.vector_norm(tensor).item()
        else:  # `dot` takes a third of the time
            parts = flattened(tensor).split(1 << 20)
            norms[index] = math.sqrt(sum(part.dot(part).item() for part in parts))
    for (_, dtype), group in groups.items():  # one launch for all of them
        wide = torch.float32 if dtype.itemsize <= 2 else None
        found = private.foreach_norm(list(group.values()), wide)
        readings.add(torch.stack(found), partial(_fill, norms, list(group)))


def _fill(norms: list[float], places: list[int], found: list[float]) -> None:
    for index, norm in zip(places, found):
        norms[index] = norm


def read_checksums(readings: Readings, tensor: Tensor, then: Callable[[list[Any]], object]) -> None:
    """The norm, and two sums that move by about the norm of any change."""
    readings.with_tensors(
        [tensor], lambda data: readings.add(_checksums(data.detach()), then), always=True
    )


def _checksums(tensor: Tensor) -> Tensor:
    flat, wide = flattened(tensor), torch.promote_types(tensor.dtype, torch.float32).to_real()
    rows = len(flat) // SKETCH_WIDTH
    sums = flat[: rows * SKETCH_WIDTH].view(rows, SKETCH_WIDTH).sum(0, dtype=wide)
    sums[: len(flat) % SKETCH_WIDTH] += flat[rows * SKETCH_WIDTH :]
    norm = torch.linalg.vector_norm(flat, dim=0, keepdim=True, dtype=wide)
    with private.autocast_off():
        return torch.cat([norm, _directions(flat.device, wide) @ sums])


@cache
def _directions(device: torch.device, dtype: torch.dtype) -> Tensor:
    angles = torch.arange(SKETCH_WIDTH, device=device, dtype=dtype).square_()
    return torch.stack([angles.cos(), angles.sin()])


def read_has_nan(readings: Readings, tensor: Tensor, then: Callable[[list[Any]], object]) -> None:
    parts = [stored(part.detach()) for part in private.stored_parts(tensor)]
    parts = [p for p in parts if private.has_memory(p) and not private.has_no_data(p)]
    found = [piece.isnan().any() for part in parts for piece in flattened(part).split(PIECE)]
    if found:
        readings.add(torch.stack(found).any(), then)


def read_fingerprint(
    readings: Readings, tensor: Tensor | None, then: Callable[[int | None], object]
) -> None:
    """A number that changes when any bit does. None for no tensor, and for one of zeros."""
    parts = [] if tensor is None else private.stored_parts(tensor)
    data = stored(max(parts, key=Tensor.numel).detach()) if parts else None
    if data is None or private.has_no_data(data):
        then(None)
    else:  # a tensor must get the same kind of fingerprint each time, however much is waiting
        readings.with_tensors([data], partial(_read_fingerprint, readings, then), always=True)


def _read_fingerprint(
    readings: Readings, then: Callable[[int | None], object], data: Tensor
) -> None:
    flat = data.resolve_conj() if data.is_complex() else flattened(data)
    flat = flat.contiguous().view(-1)
    if flat.is_cpu and not (flat[:256].any() or flat.any()):
        then(None)
    elif not flat.is_cpu:
        sums = torch.stack(list(map(_weighted_sum, flat.split(PIECE)))).sum(dtype=torch.int32)
        figures = torch.cat([flat.any()[None], sums[None].view(torch.int16)])  # halves fit float32
        readings.add(figures, lambda found: then(hash(tuple(found)) if found[0] else None))
    else:
        then(_hash_of_bytes(flat.view(torch.uint8)))


def _hash_of_bytes(data: Tensor) -> int:
    """Hashing is slow, so most of a large tensor is first summed by columns of 64-bit words."""
    if len(data) <= CPU_CHUNK:
        return hash(data.clone().numpy().tobytes())
    data = data.clone() if data.storage_offset() % 8 else data
    rows = len(data) // (8 * FINGERPRINT_WIDTH)
    words, rest = data.tensor_split([rows * 8 * FINGERPRINT_WIDTH])
    sums = words.view(torch.int64).view(rows, FINGERPRINT_WIDTH).sum(0)
    return hash(torch.cat([sums.view(torch.uint8), rest]).numpy().tobytes())


def _weighted_sum(part: Tensor) -> Tensor:
    halves = part.view(torch.int16 if part.itemsize > 1 else torch.int8)
    ramp = torch.arange(len(halves), dtype=torch.int32, device=part.device)
    return ramp.mul_(ramp * 81006).add_(1).mul_(halves).sum(dtype=torch.int32)
