"""Choose the device, and know what fits on it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from gradcli.errors import GradcliError, count
from gradcli.runtime import private


def resolve(name: str) -> torch.device:
    gpus = (
        torch.cuda.device_count()
        if name not in ("cpu", "meta") and torch.cuda.is_available()
        else 0
    )
    if name == "auto":
        name = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind == "cuda" and not gpus:
        why = "no GPU is visible" if torch.version.cuda else "this torch was built without it"
        raise GradcliError(f"CUDA is not available: {why}", "use --device cpu, or --device auto")
    if kind == "cuda" and int(index or 0) >= gpus:
        raise GradcliError(f"there is no {name}, only {count(gpus, 'GPU')}", "count from cuda:0")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise GradcliError("MPS is not available here", "use --device cpu, or --device auto")
    return torch.device(name)


def memory() -> int:
    """Bytes of main memory, within a container's limit if there is one."""
    limits = [1 << 40]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def strip(model: nn.Module) -> None:
    """Move a model to the meta device. Unlike `.to("meta")`, this keeps tied weights tied."""
    stripped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        for table in private.registries(module)[:2]:
            for name, tensor in list(table.items()):
                if tensor is None or tensor.is_meta or nn.parameter.is_lazy(tensor):
                    continue
                if id(tensor) not in stripped:
                    empty = torch.empty_like(tensor, device="meta")
                    if isinstance(tensor, nn.Parameter):
                        empty = nn.Parameter(empty, tensor.requires_grad)
                    stripped[id(tensor)] = tensor, empty
                table[name] = stripped[id(tensor)][1]
