"""A model's parameters by name, and the learnable tensors that `parameters()` misses."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.report.model import GradStats, ParameterRow, Status
from gradcli.report.names import joined, parent
from gradcli.runtime import private, pytree

Lineage = tuple[tuple[str, nn.Module, str], ...]
"""From the root down: a dotted path, and the module and attribute that hold it."""

MAX_ITEMS = 1000
OBJECT_DEPTH = 6  # what a helper object counts for, in levels of containers
_PLAIN = frozenset((int, float, bool, str, type(None), *weakref.ProxyTypes))
_OPAQUE = (type, ModuleType, FunctionType, MethodType, torch.optim.Optimizer)
_BOOKKEEPING = frozenset(vars(nn.Module()))


@dataclass(eq=False)
class NamedTensor:
    """A learnable tensor and its place in a model."""

    name: str
    tensor: Tensor
    lineage: Lineage = ()
    aliases: list[str] = field(default_factory=list)
    whole_shape: Sequence[int] | None = None  # of the parameter that the tensor is a flat part of
    through_object: bool = False  # it hangs from an object that is no module and no container

    @property
    def classes(self) -> tuple[tuple[str, str], ...]:
        """The path and class of each module above it."""
        paths = [parent(path) for path, _, _ in self.lineage[:1]]
        paths += [path for path, _, _ in self.lineage]
        return tuple(zip(paths, (type(owner).__name__ for _, owner, _ in self.lineage)))

    @property
    def hidden(self) -> bool:
        return any(isinstance(owner, torch.jit.ScriptModule) for _, owner, _ in self.lineage)

    @property
    def sharded(self) -> bool:
        places = getattr(self.tensor, "placements", ())
        return self.whole_shape is not None or any(place.is_shard() for place in places)

    def row(self, grad: GradStats | None) -> ParameterRow:
        tensor = self.tensor
        status: Status = grad.status if grad else "none" if tensor.requires_grad else "frozen"
        shape = [] if nn.parameter.is_lazy(tensor) else list(tensor.shape)
        shape = shape if self.whole_shape is None else list(self.whole_shape)
        dtype = pytree.dtype_name(tensor)
        return ParameterRow(self.name, shape, dtype, status, grad, self.aliases, self.sharded)


def modules(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Lineage]]:
    """Every module under each of its names, which leave out wrappers such as DDP's."""
    pending: list[tuple[str, nn.Module, Lineage]] = [(prefix, root, ())]
    while pending:
        path, module, lineage = pending.pop()
        yield path, module, lineage
        kind: type = type(module)
        for name, child in reversed(list(private.registries(module)[2].items())):
            if child is None or any(child is owner for _, owner, _ in lineage):
                continue
            below = path if name == private.wrapped_attribute(kind) else joined(path, name)
            pending.append((below, child, (*lineage, (below, module, name))))


def parameters(root: nn.Module, prefix: str = "") -> list[NamedTensor]:
    """Tied parameters come once, with their other names as aliases."""
    entries: dict[int, NamedTensor] = {}
    for path, module, lineage in modules(root, prefix):
        for key, tensor in private.registries(module)[0].items():
            name = joined(path, key)
            if id(tensor) in entries:
                entries[id(tensor)].aliases.append(name)
            elif tensor is not None:
                entries[id(tensor)] = NamedTensor(name, tensor, (*lineage, (name, module, key)))
    return list(entries.values())


def attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides its parameters and children."""
    fields = vars(module)
    own = {name: fields[name] for name in sorted(fields.keys() - _BOOKKEEPING)}
    return own | dict(private.registries(module)[1].items())


def unregistered(root: nn.Module) -> list[NamedTensor]:
    """Tensors that require a gradient and hang from a module's plain attributes."""
    found: list[NamedTensor] = []
    seen: set[int] = set()
    for path, module, _ in modules(root):
        for attribute, value in attributes(module).items():
            if _is_inert(value):
                continue
            seen = seen or {id(each) for each in (*root.parameters(), *root.modules())}
            holder = joined(path, attribute)
            for name, tensor, depth in _learnable(value, holder, seen, depth=0):
                lineage = ((holder, module, attribute),)
                found.append(
                    NamedTensor(name, tensor, lineage, through_object=depth > OBJECT_DEPTH)
                )
    return found


def _is_inert(value: Any) -> bool:
    if type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
        return True
    return not value.requires_grad if isinstance(value, Tensor) else isinstance(value, _OPAQUE)


def _learnable(
    value: Any, path: str, seen: set[int], depth: int
) -> Iterator[tuple[str, Tensor, int]]:
    if _is_inert(value) or id(value) in seen or depth > 2 * OBJECT_DEPTH:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield path, value, depth
        return
    if isinstance(value, nn.Module):
        own, _, children = private.registries(value)
        inside = {**dict(own.items()), **dict(children.items()), **attributes(value)}
    elif isinstance(value, dict):
        inside = dict(islice(value.items(), MAX_ITEMS))
    elif isinstance(value, list | tuple | set):
        inside = {str(index): item for index, item in enumerate(islice(value, MAX_ITEMS))}
    else:  # a helper object counts for more, so that a trainer's whole world is not searched
        inside, depth = dict(getattr(value, "__dict__", {})), depth + OBJECT_DEPTH
    for name, item in inside.items():
        yield from _learnable(item, joined(path, str(name)), seen, depth + 1)
