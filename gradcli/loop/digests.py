"""Read the little that `diff --run` keeps of weights, gradients, batches and optimizers."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.facts.digests import Array, DataDigest, PassDigest
from gradcli.report.names import joined
from gradcli.runtime import private, pytree
from gradcli.runtime.contents import readable
from gradcli.runtime.randomness import RandomState
from gradcli.trace.entries import TapedPass, calls_behind

K = TypeVar("K", bound=Hashable)

MOST_ROWS = 4096
RESIDUES = 251
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples fall in no one row or column of a matrix
IMPLEMENTATION = ("params", "foreach", "fused", "capturable", "differentiable")
"""The keys of a parameter group that do not change what an optimizer computes."""


@lru_cache(maxsize=1024)
def _places(size: int, count: int, device: torch.device) -> Tensor:
    if size <= count:
        return torch.arange(size, device=device)
    spread = (numpy.arange(1, count + 1) * GOLDEN % 1 * size).astype("int64")
    return torch.from_numpy(numpy.sort(spread)).to(device)


def samples(tensors: Mapping[K, Tensor], count: int) -> dict[K, Array]:
    """Up to `count` elements of each plain tensor, in one read for each device."""
    taken: dict[torch.device, dict[K, Tensor]] = {}
    with torch.no_grad():
        for key, tensor in tensors.items():
            if readable(tensor) and tensor.layout is torch.strided:
                real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
                device = real.device
                taken.setdefault(device, {})[key] = real.take(_places(real.numel(), count, device))
    found = {}
    for parts in taken.values():
        joint = torch.cat(list(parts.values()))
        numbers, start = joint.to("cpu", torch.promote_types(joint.dtype, torch.float32)).numpy(), 0
        for key, part in parts.items():
            found[key] = numbers[start : (start := start + len(part))]
    return found


def pass_digest(taped: TapedPass, paths_of: Callable[[nn.Module], list[str]]) -> PassDigest:
    """Before the pass's backward. Its batch is every tensor that the tape holds as given."""
    digest, now = PassDigest(loss_at=taped.stack), None
    seen: set[int] = set()
    for call in calls_behind(taped.roots):
        if call.random and not digest.random_states:
            now = now or RandomState()
            before, after = _hashes(call.random), _hashes(now)
            digest.random_states = {k: each for k, each in before.items() if after.get(k) != each}
        for target in (held.get() for held in call.held):
            if id(target) in seen:
                continue
            seen.add(id(target))
            if isinstance(target, nn.Module):
                digest.called_at = digest.called_at or call.stack
                path = next(iter(paths_of(target)), "")
                for name, module in target.named_modules():
                    if not module.training:
                        digest.in_eval_mode[joined(path, name)] = type(module).__name__
            elif _is_data(target):
                digest.data.append(_data_digest(target.detach()))
    return digest


def _hashes(state: RandomState) -> dict[str, int]:
    streams = dict(state.streams)
    _, words, position, *_ = streams.pop("numpy")
    found = {"numpy": zlib.crc32(words, position), "python": hash(streams.pop("python")[1])}
    return found | {name: zlib.crc32(each.numpy()) for name, each in streams.items()}


def _is_data(target: Any) -> bool:
    if not isinstance(target, Tensor) or isinstance(target, nn.Parameter):
        return False
    is_plain = readable(target) and target.layout is torch.strided and not target.is_complex()
    return is_plain and target.dim() > 0 and target.numel() > 0 and not target.requires_grad


@lru_cache(maxsize=16)
def _weights(width: int, device: torch.device) -> Tensor:
    return torch.from_numpy(numpy.cos(numpy.arange(width) ** 2 * GOLDEN)).float().to(device)


def _data_digest(data: Tensor) -> DataDigest:
    with private.autocast_off():
        matrix = data.reshape(len(data), -1).float()
        rows = matrix[:MOST_ROWS] @ _weights(matrix.shape[1], data.device)
        if data.is_floating_point():
            summary = torch.stack([matrix.sum(), torch.linalg.vector_norm(matrix).square()])
        else:
            residues = data.reshape(-1).long().remainder(RESIDUES)
            summary = matrix.new_zeros(RESIDUES).index_add_(
                0, residues, torch.ones_like(matrix).view(-1)
            )
    numbers = torch.cat([rows, summary]).cpu().numpy()
    shape, floating = tuple(data.shape), data.is_floating_point()
    return DataDigest(shape, floating, numbers[: len(rows)], numbers[len(rows) :])


def dtypes_of(taped: TapedPass | None, weights: Mapping[str, Tensor]) -> set[str]:
    """Those that a pass has computed in."""
    found = {pytree.dtype_name(each) for each in weights.values()}
    if taped:
        for call in calls_behind(taped.roots):
            found.update(
                str(each).removeprefix("torch.") for each in (call.autocast or {}).values()
            )
    return found


def held_names(optimizer: Optimizer, name_of: Callable[[Tensor], str | None]) -> dict[str, Tensor]:
    """What an optimizer holds. A tensor without a name goes by its position."""
    held = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return {name_of(tensor) or f"#{number}": tensor for number, tensor in enumerate(held)}


def settings_of(optimizer: Optimizer, held: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """By parameter, those of its group."""
    by_id = {}
    for group in optimizer.param_groups:
        keys = (key for key in optimizer.defaults if key in group and key not in IMPLEMENTATION)
        settings = {key: _plain(group[key]) for key in keys}
        by_id.update(dict.fromkeys(map(id, group["params"]), settings))
    return {name: by_id[id(tensor)] for name, tensor in held.items()}


def _plain(setting: Any) -> Any:
    if isinstance(setting, list | tuple):
        return tuple(map(_plain, setting))
    if isinstance(setting, Tensor | numpy.generic):
        return setting.tolist()
    return setting if isinstance(setting, int | float | str | None) else type(setting).__name__


def state_of(
    optimizer: Optimizer, held: Mapping[str, Tensor], count: int
) -> dict[tuple[str, str], Array]:
    tensors, numbers = {}, {}
    for name, tensor in held.items():
        state = optimizer.state.get(tensor)
        if isinstance(state, dict):
            for key, value in state.items():
                if isinstance(value, Tensor):
                    tensors[name, str(key)] = value
                elif isinstance(value, int | float):
                    numbers[name, str(key)] = numpy.array([value], "float32")
    return samples(tensors, count) | numbers
