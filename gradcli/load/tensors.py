"""Turn the spec's descriptions of inputs into tensors."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradcli.errors import GradcliError, listing, shape_text, suggest
from gradcli.load import devices
from gradcli.load.files import read_tensors
from gradcli.runtime import pytree
from gradcli.spec.model import Input, Plain, TensorSpec

STREAMS = {"inputs": 1, "target": 2, "grad_output": 3, "projection": 4}
DEFAULT_INTEGERS = (0, 2)  # valid as indices, labels and masks alike


def generator(seed: int, purpose: str) -> torch.Generator:
    """A stream of its own, so that inputs depend on neither the model nor the device."""
    return torch.Generator().manual_seed((seed + 0x9E3779B1 * STREAMS[purpose]) % 2**32)


class Maker:
    """The maker of the tensors that a spec describes, from one seeded generator."""

    def __init__(self, seed: int, purpose: str, device: torch.device) -> None:
        self.generator = generator(seed, purpose)
        self.device = device
        self.room = devices.memory() // 4

    def make(self, node: Input) -> Any:
        if isinstance(node, Plain):
            return node.value
        if isinstance(node, list):
            return [self.make(item) for item in node]
        if isinstance(node, dict):
            return {key: self.make(item) for key, item in node.items()}
        dtype = getattr(torch, node.dtype) if node.dtype else None
        if node.file:
            tensor = _from_file(node, dtype)
        elif node.shape is not None:
            tensor = self._random(node, node.shape, dtype or torch.float32)
        else:
            tensor = _literal(node.values, dtype)
        if node.requires_grad and not pytree.is_floating(tensor):
            raise GradcliError(
                f"a tensor of {pytree.dtype_name(tensor)} cannot require a gradient",
                "add `dtype: float32`",
            )
        moved: Tensor = devices.moved(tensor.detach(), self.device)
        return moved.requires_grad_(node.requires_grad)

    def _random(self, node: TensorSpec, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(max(side, 1) for side in shape) * dtype.itemsize
        if self.device.type == "meta" and size < 2**62:
            return torch.empty(shape, dtype=dtype, device="meta")
        self.room -= size
        if self.room < 0:
            raise GradcliError(
                f"an input of {shape_text(shape)} needs {size / 2**30:,.1f} GiB, and inputs "
                f"may take a quarter of the {devices.memory() / 2**30:.0f} GiB of memory",
                "use a smaller shape, or --device meta to check the structure alone",
            )
        if dtype is torch.bool:
            return self._mask(shape)
        if not (dtype.is_floating_point or dtype.is_complex):
            low, high = node.range or DEFAULT_INTEGERS
            return torch.randint(
                int(low), int(high), shape, generator=self.generator, dtype=dtype, device="cpu"
            )
        if node.range is None:
            return torch.randn(shape, generator=self.generator, dtype=dtype, device="cpu")
        return torch.empty(shape, dtype=dtype, device="cpu").uniform_(
            *node.range, generator=self.generator
        )

    def _mask(self, shape: tuple[int, ...]) -> Tensor:
        """Random, with both values in every row: a row masked whole would fake a NaN."""
        mask = torch.rand(shape, generator=self.generator, device="cpu") < 0.5
        if shape and shape[-1] > 1:
            mask[..., -1] ^= mask.all(-1) | ~mask.any(-1)
        return mask


def _literal(values: Any, dtype: torch.dtype | None) -> Tensor:
    try:
        booleans = dtype is None and torch.tensor(values).dtype is torch.bool
        return torch.tensor(values, dtype=torch.bool if booleans else dtype or torch.float32)
    except (RuntimeError, ValueError, OverflowError) as error:
        raise GradcliError(
            f"`values` do not fit their dtype: {error}", "use a wider dtype"
        ) from None


def _from_file(node: TensorSpec, dtype: torch.dtype | None) -> Tensor:
    found = dict(pytree.tensors(read_tensors(Path(node.file or ""))))
    if node.key is not None and node.key not in found:
        raise GradcliError(f"{node.file} has no tensor `{node.key}`", suggest(node.key, found))
    if node.key is None and len(found) != 1:
        raise GradcliError(
            f"{node.file} holds {listing(list(found), most=8) or 'no tensor'}",
            "choose one tensor, as in {file: ..., key: NAME}",
        )
    tensor = found[node.key] if node.key is not None else next(iter(found.values()))
    return tensor.to(dtype or tensor.dtype, copy=True)
