"""How much of the script's memory the tape would hold on to, by keeping one of its objects."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from itertools import islice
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


def can_be_kept(tensor: Tensor) -> bool:
    """Whether a tensor can be held after its pass, as it is or as a copy."""
    return _size(tensor) <= LARGEST_COPY or not _pins_more(tensor)


def is_to_be_copied(tensor: Tensor) -> bool:
    return _size(tensor) <= LARGEST_COPY and _pins_more(tensor)


def without_base(part: Any) -> Any:
    """A copy in the place of a small view of a NumPy array; anything else as it is."""
    is_view = type(part) is numpy.ndarray and part.base is not None
    return part.copy() if is_view and part.nbytes <= LARGEST_COPY else part


class Objects:
    """Weighs what is kept as it is, such as a batch of the script's own class.

    An object or a storage that the last pass had too, such as a config or a data set, adds nothing.
    """

    def __init__(self) -> None:
        self._last_pass: set[int] = set()
        self._this_pass: set[int] = set()

    def next_pass(self) -> None:
        self._last_pass, self._this_pass = self._this_pass, set()

    def _is_new(self, address: int) -> bool:
        """Only the last pass counts, since an address that is freed comes back for another."""
        if len(self._this_pass) < MOST_OBJECTS:
            self._this_pass.add(address)
        return address not in self._last_pass

    def weigh(self, root: Any) -> int:
        """In bytes."""
        if not self._is_new(id(root)):
            return 0
        found, pending, size = {id(root): root}, [root], 0
        with private.unobserved():
            while pending and len(found) <= MOST_OBJECTS:
                each = pending.pop()
                if issubclass(type(each), Tensor):
                    size += self._weigh_tensor(each)
                elif issubclass(type(each), numpy.ndarray):
                    size += each.nbytes if each.base is None else TOO_MUCH
                else:
                    fresh = {id(part): part for part in _parts(each) if id(part) not in found}
                    found |= fresh
                    pending += fresh.values()
        return size + UNSEEN_BYTES * bool(pending)

    def _weigh_tensor(self, tensor: Tensor) -> int:
        if not _is_plain(tensor):
            return _size(tensor)
        if _is_borrowed(tensor):
            return TOO_MUCH
        storage = tensor.untyped_storage()
        return storage.nbytes() if self._is_new(storage.data_ptr()) else 0


def _parts(holder: Any) -> Iterable[Any]:
    """What an object refers to, without what would outlive it anyway. None of its code runs."""
    kind = type(holder)
    if issubclass(kind, type | ModuleType | nn.Module):
        return []
    if kind is FunctionType:
        return [holder.__closure__, holder.__defaults__]
    if kind is dict:
        return islice(holder.values(), MOST_OBJECTS + 1)
    is_collection = kind in (list, tuple, set, frozenset, deque)
    return islice(holder if is_collection else gc.get_referents(holder), MOST_OBJECTS + 1)


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_plain(tensor: Tensor) -> bool:
    return readable(tensor) and tensor.layout is torch.strided


def _is_borrowed(tensor: Tensor) -> bool:
    """Its memory holds a DataLoader worker's file descriptor, or is a buffer that may be closed."""
    storage = tensor.untyped_storage()
    return tensor.is_cpu and (storage.is_shared() or not storage.resizable())


def _pins_more(tensor: Tensor) -> bool:
    """Whether holding a tensor holds more than its own numbers."""
    if not _is_plain(tensor):
        return False
    return _is_borrowed(tensor) or tensor.untyped_storage().nbytes() > 2 * tensor.nbytes
