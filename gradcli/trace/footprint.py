"""How much of the script's memory the tape would hold on to, by keeping one of its objects."""

from __future__ import annotations

import gc
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from gradcli.runtime import private
from gradcli.runtime.contents import readable

TOO_MUCH = 1 << 40  # bytes, which is more than any budget
LARGEST_COPY = 2 << 20  # bytes
MOST_OBJECTS = 300  # that are looked at, behind one
UNSEEN_BYTES = 4 << 20  # that the rest is taken to hold


def pins_more(tensor: Tensor) -> bool:
    """Whether holding a tensor holds more than its own numbers.

    That may be the rest of a large storage, the file descriptor of a DataLoader worker's batch, or
    a buffer that the script is about to close.
    """
    if not readable(tensor) or tensor.layout is not torch.strided:
        return False
    storage = tensor.untyped_storage()
    is_borrowed = tensor.is_cpu and (storage.is_shared() or not storage.resizable())
    return is_borrowed or storage.nbytes() > 2 * tensor.nbytes


def of_tensor(tensor: Tensor) -> int:
    """In bytes. One that pins more is copied, unless it is too large to copy in every step."""
    size = tensor.numel() * tensor.element_size()
    return TOO_MUCH if size > LARGEST_COPY and pins_more(tensor) else size


def without_base(part: Any) -> Any:
    """A copy in the place of a small view of a NumPy array; anything else as it is."""
    is_view = type(part) is numpy.ndarray and part.base is not None
    return part.copy() if is_view and part.nbytes <= LARGEST_COPY else part


def of_object(root: Any) -> int:
    """In bytes, for one that is kept as it is, such as a batch of the script's own class."""
    found, size = {id(root): root}, 0
    pending = [root]
    with private.unobserved():
        while pending and len(found) <= MOST_OBJECTS:
            each = pending.pop()
            if issubclass(type(each), Tensor):
                size += TOO_MUCH if pins_more(each) else of_tensor(each)
            elif issubclass(type(each), numpy.ndarray):
                size += each.nbytes if each.base is None else TOO_MUCH
            else:
                fresh = {id(part): part for part in _parts(each) if id(part) not in found}
                found |= fresh
                pending += fresh.values()
    return size + UNSEEN_BYTES * bool(pending)


def _parts(holder: Any) -> list[Any]:
    """What an object refers to, without what would outlive it anyway. None of its code runs."""
    if issubclass(type(holder), type | ModuleType | nn.Module):
        return []
    if type(holder) is FunctionType:
        return [holder.__closure__, holder.__defaults__]
    return gc.get_referents(holder)[: MOST_OBJECTS + 1]
