"""Save and restore what a forward pass changes: random streams, buffers and attributes."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from gradcli.runtime import inventory, private


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


class RandomState:
    def __init__(self) -> None:
        self.python = random.getstate()
        self.numpy: Any = numpy.random.get_state()
        self.cpu = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cuda:
            torch.cuda.set_rng_state_all(self.cuda)

    def python_drew(self) -> bool:
        """`random` or NumPy has been drawn from since."""
        now: Any = numpy.random.get_state()
        same_numpy = now[2] == self.numpy[2] and (now[1] == self.numpy[1]).all()
        return random.getstate() != self.python or not same_numpy


@contextmanager
def random_state_kept() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


class ModelState:
    """All but the parameters' values, which would double the memory."""

    def __init__(self, model: nn.Module) -> None:
        self.random = RandomState()
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.buffers: list[tuple[Tensor, Tensor]] = []
        for module in model.modules():
            own, buffers, children = private.registries(module)
            if any(map(nn.parameter.is_lazy, [*own.values(), *buffers.values()])):
                continue  # a lazy module cannot be made lazy again
            tables = [vars(module), own, buffers, children]
            self.tables += [(table, dict(table)) for table in tables if isinstance(table, dict)]
            for buffer in buffers.values():
                if buffer is not None and not private.has_no_data(buffer):
                    self.buffers.append((buffer, buffer.detach().clone()))

    def restore(self) -> None:
        self.random.restore()
        for table, contents in self.tables:
            table.clear()
            table.update(contents)
        for buffer, saved in self.buffers:
            # Through `.data`, so that a graph which has saved the buffer stays valid.
            if buffer.shape == saved.shape and all(buffer.stride()):
                buffer.data.copy_(saved)
            else:
                buffer.data = saved.clone()


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    state = ModelState(model)
    tensors = [*model.parameters(), *(entry.tensor for entry in inventory.strays(model))]
    grads = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    for tensor, _ in grads:
        tensor.grad = None  # or backward would add to the caller's tensor
    try:
        yield
    finally:
        state.restore()
        for tensor, grad in grads:
            tensor.grad = grad
