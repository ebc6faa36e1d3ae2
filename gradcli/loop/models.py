"""Among all the modules that a script has made, find the models that it trains."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from gradcli.report.names import joined
from gradcli.runtime import callsites, inventory, private
from gradcli.runtime.inventory import NamedTensor
from gradcli.trace.origins import Origins


@dataclass
class Model:
    """An outermost module, with its parameters and the learnable tensors that it misses."""

    root: nn.Module
    parameters: list[NamedTensor]
    unregistered: list[NamedTensor]
    unsharded_params: dict[int, Tensor]

    @classmethod
    def of(cls, root: nn.Module) -> Model:
        pairs = [pair for module in root.modules() for pair in private.unsharded_params(module)]
        sharded = {id(whole): shard for shard, whole in pairs}
        entries = inventory.parameters(root)
        for entry in entries:  # between forward and backward, FSDP has swapped some
            entry.tensor = sharded.get(id(entry.tensor), entry.tensor)
        unsharded_params = {id(shard): whole for shard, whole in pairs}
        if any(map(private.is_fsdp1, root.modules())):
            return cls(
                root, _with_flat_shards(root, entries, unsharded_params), [], unsharded_params
            )
        return cls(root, entries, inventory.unregistered(root), unsharded_params)

    @property
    def tensors(self) -> list[Tensor]:
        return [entry.tensor for entry in (*self.parameters, *self.unregistered)]


def _with_flat_shards(
    root: nn.Module, entries: list[NamedTensor], unsharded_params: dict[int, Tensor]
) -> list[NamedTensor]:
    """FSDP1 registers a flat parameter, and views of it, for as long as a pass needs them."""
    homes = {id(module): (path, lineage) for path, module, lineage in inventory.modules(root)}
    shards = {}
    for wrapper in root.modules():
        for owner, key, part, shape, flat in private.flat_shards(wrapper):
            path, lineage = homes[id(owner)]
            name, unsharded_params[id(part)] = joined(path, key), flat
            shards[name] = NamedTensor(name, part, (*lineage, (name, owner, key)), [], shape)
    plain = (e for e in entries if e.tensor.is_leaf and not private.is_flat(e.tensor))
    return [*shards.values(), *(each for each in plain if each.name not in shards)]


def root_models(origins: Origins, is_named: Callable[[nn.Module], object]) -> list[Model]:
    """The outermost modules, less their wrappers. `is_named` tells those that the script holds."""
    modules = list(filter(private.is_built, origins.modules()))
    inner = {id(child) for module in modules for child in private.registries(module)[2].values()}
    roots = (_unwrapped(each, origins, is_named) for each in modules if id(each) not in inner)
    return [Model.of(root) for root in {id(root): root for root in roots}.values()]


def _unwrapped(
    root: nn.Module, origins: Origins, is_named: Callable[[nn.Module], object]
) -> nn.Module:
    """The model as the user knows it, inside a library's wrappers and any that has no name."""
    chain = [root]
    while (inner := _wrapped_by(chain[-1], origins)) is not None and inner not in chain:
        chain.append(inner)
    while len(chain) > 1 and _is_of_a_library(type(chain[0])):
        del chain[0]
    return next(filter(is_named, chain), chain[0]) if len(chain) > 1 else chain[0]


def _wrapped_by(module: nn.Module, origins: Origins) -> nn.Module | None:
    """The child that has all of a module's parameters, if the module was made around it."""
    is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    kind: type = type(module)
    if is_container or private.wrapped_attribute(kind):
        return None
    number = origins.number_of(module)
    older = [child for child in module.children() if origins.number_of(child) < number]
    own = set(map(id, module.parameters())) if older else None
    return next((child for child in older if own and own == set(map(id, child.parameters()))), None)


def _is_of_a_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is not None and callsites.owner(file) == "library"


def relevant(
    models: list[Model],
    active: set[int],
    given: nn.Module | None,
    is_named: Callable[[nn.Module], object],
) -> list[Model]:
    """Not an averaged copy, nor a module that only shares or is held by another.

    `active` has the `id` of each tensor that is in an optimizer or gets gradients.
    """

    def share(model: Model) -> float:
        used = sum(id(tensor) in active for tensor in model.tensors)
        trainable = sum(tensor.requires_grad for tensor in model.tensors)
        return 2.0 if model.root is given else min(used / max(trainable, 1), 1.0)

    chosen = list(filter(share, models)) or models
    wholes = [
        {id(entry.tensor) for entry in model.parameters}
        for model in chosen
        if next(model.root.children(), None) is not None
    ]
    chosen = [m for m in chosen if m.root is given or not _points_at(m, wholes)]
    held = {id(entry.tensor) for model in chosen for entry in model.unregistered}

    def claim(model: Model) -> tuple[bool, bool, float, int]:
        is_held = any(id(entry.tensor) in held for entry in model.parameters)
        is_unnamed = len(chosen) > 1 and model.root is not given and not is_named(model.root)
        return is_held, is_unnamed, -share(model), -len(model.tensors)

    result, claimed = [], set[int]()
    for model in sorted(chosen, key=claim):
        own = set(map(id, model.tensors))
        if own - claimed and (not own & claimed or (own - claimed) & active):
            result.append(model)
            claimed |= own
    return result


def _points_at(model: Model, wholes: list[set[int]]) -> bool:
    """Whether it is a part of a whole model, and reaches the rest only through helper objects."""
    through_objects = {entry.through_object for entry in model.unregistered} == {True}
    return through_objects and set(map(id, model.tensors)) in wholes
