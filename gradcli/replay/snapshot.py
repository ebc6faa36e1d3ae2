"""What a forward pass changes, kept so that it can be run again: streams, buffers, attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torch import Tensor, nn

from gradcli.errors import GradcliError
from gradcli.runtime import inventory, private
from gradcli.runtime.randomness import RandomState

T = TypeVar("T")


class Snapshot:
    """All but the parameters' values, which would double the memory."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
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
        self.random = RandomState(
            value for module in model.modules() for value in vars(module).values()
        )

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
    state = Snapshot(model)
    try:
        with gradients_aside([*model.parameters(), *(e.tensor for e in inventory.strays(model))]):
            yield
    finally:
        state.restore()


@contextmanager
def gradients_aside(tensors: list[Tensor]) -> Iterator[None]:
    grads = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    for tensor, _ in grads:
        tensor.grad = None  # or backward would add to the caller's tensor
    try:
        yield
    finally:
        for tensor, grad in grads:
            tensor.grad = grad


def rerun(snapshot: Snapshot, run: Callable[[], T]) -> T | None:
    """Run from the snapshot, and come back. None if it raised, as a model with hidden state may."""
    with left_as_found(snapshot.model), suppress(GradcliError, RuntimeError):
        snapshot.restore()
        return run()
    return None
