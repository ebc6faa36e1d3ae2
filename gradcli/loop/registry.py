"""Find a script's models, optimizers and learnable tensors, and name them as the user would."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.facts import ops
from gradcli.facts.events import OptimizerInfo, ParamInfo
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Value, reach
from gradcli.loop.models import Model, relevant, root_models
from gradcli.loop.variables import attribute_names, variable_names
from gradcli.report.names import joined
from gradcli.runtime import callsites, inventory, private
from gradcli.runtime.identity import IdentityMap
from gradcli.runtime.inventory import NamedTensor
from gradcli.trace.freezes import false_flags
from gradcli.trace.recorder import Recorder


@dataclass(eq=False)
class TrackedParam:
    """A live tensor that may be trained, with the `ParamInfo` that events know it by."""

    entry: NamedTensor
    param: ParamInfo
    is_unregistered: bool = False
    unsharded_param: Tensor | None = None  # what FSDP puts in its place during forward

    @property
    def tensor(self) -> Tensor:
        return self.entry.tensor


class Registry:
    """The tensors that the running model trains. Those of models before it are parked."""

    def __init__(self, recorder: Recorder, given: nn.Module | None = None) -> None:
        self.recorder = recorder
        self._copied_to: IdentityMap[Tensor, ParamInfo] = IdentityMap()
        self.given = given
        self.optimizers: IdentityMap[Optimizer, OptimizerInfo] = IdentityMap()
        self.params: IdentityMap[Tensor, ParamInfo] = IdentityMap()
        self.probed: IdentityMap[Tensor, bool] = IdentityMap()  # by `autograd.grad`, as inputs
        self._bare_names: set[str] = set()
        self._active: IdentityMap[Tensor, bool] = IdentityMap()  # in some graph of this segment
        self.paths: IdentityMap[nn.Module, list[str]] = IdentityMap()
        self.seen_changes, self.optimizers_made = -1, 0
        self._parked: IdentityMap[Tensor, ParamInfo] = IdentityMap()
        self._ever_active: IdentityMap[Tensor, bool] = IdentityMap()
        self._prefixes: IdentityMap[nn.Module, str] = IdentityMap()
        self._variables: dict[int, str] | None = None
        self._given_names: dict[str, weakref.ref[nn.Module]] = {}
        if given is not None:
            for module in given.modules():
                recorder.origins.add(module)

    def adopt_existing(self, optimizers: bool = True) -> None:
        """Take in what was made before observing began, as in a child process or a notebook."""
        for each in gc.get_objects():
            if issubclass(type(each), nn.Module):
                self.recorder.origins.adopt(each)
            elif (
                optimizers and issubclass(type(each), Optimizer) and vars(each).get("param_groups")
            ):
                self.info_of(each).created = ()

    def info_of(self, optimizer: Optimizer, is_being_made: bool = False) -> OptimizerInfo:
        info = self.optimizers.get(optimizer)
        if info is None:
            info = self._info_of_wrapper(optimizer)
            if info is None:
                info = OptimizerInfo(callsites.here(), self.recorder.tracer.time)
                info.number, info.creation_seen = self.optimizers_made, is_being_made
                self.optimizers_made += 1
            self.optimizers[optimizer], self.seen_changes = info, -1
        return info

    def _info_of_wrapper(self, optimizer: Optimizer) -> OptimizerInfo | None:
        groups = set(map(id, optimizer.param_groups))
        for other, info in self.optimizers.items():
            if groups.intersection(map(id, other.param_groups)):
                return info
        return None

    def holdings(self, optimizer: Optimizer) -> dict[ParamInfo, tuple[Tensor, int]]:
        """What an optimizer holds, with the number of each one's group."""
        info, held = self.info_of(optimizer), {}
        for number, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                if param := self.params.get(tensor):
                    held[param], param.groups[info] = (tensor, number), number
                    if info not in param.optimizers:
                        param.optimizers.append(info)
        return held

    @property
    def outdated(self) -> bool:
        return self.seen_changes != self.recorder.origins.changes

    def release(self) -> None:
        self._copied_to.clear()
        for each in (self.params, self.probed, self._active, self._parked, self._ever_active):
            each.clear()

    def has_trained(self, tensor: Tensor) -> bool:
        """Whether a tensor has been in the graph of a backward pass that was looked at."""
        return bool(self._ever_active.get(tensor))

    def park(self) -> None:
        """Leave every known tensor out, until a graph or an optimizer's step has it again."""
        for tensor, param in self.params.items():
            self._parked[tensor] = param
        self.params.clear()
        self._active.clear()
        self.seen_changes = -1

    def parked_in(self, optimizer: Optimizer) -> list[Tensor]:
        """The optimizer's tensors, if they all belong to an earlier model."""
        if (first := next(iter(held_by(optimizer)), None)) is None or not self._parked.get(first):
            return []
        return [] if any(map(self.params.get, held_by(optimizer))) else list(held_by(optimizer))

    def name_of(self, tensor: Tensor) -> str | None:
        param = self.params.get(tensor)
        return param.name if param else None

    def paths_of(self, module: nn.Module) -> list[str]:
        if self.paths.get(module) is None and self.outdated:
            self.take(())
        return self.paths.get(module) or []

    def classify_inputs(self, tensors: list[Tensor]) -> bool:
        """Return whether `autograd.grad` is asked about parameters. If not, note them as inputs."""
        are_parameters = self._any_is_parameter(tensors)
        for tensor in () if are_parameters else tensors:
            self.probed[tensor] = True
        return are_parameters

    def _any_is_parameter(self, tensors: list[Tensor]) -> bool:
        """Any is a parameter: by its type, by an optimizer, or for want of any other."""
        if any(isinstance(tensor, nn.Parameter) for tensor in tensors):
            return True
        held = {id(t) for optimizer, _ in self.optimizers.items() for t in held_by(optimizer)}
        layers = any(private.registries(module)[0] for module in self._built_modules())
        return any(t.is_leaf and (id(t) in held or not (held or layers)) for t in tensors)

    def _built_modules(self) -> list[nn.Module]:
        return [module for module in self.recorder.origins.modules() if private.is_built(module)]

    def root_models(self) -> list[Model]:
        return root_models(self.recorder.origins, lambda m: m is self.given or self.variable(m))

    def variable(self, *candidates: object) -> str | None:
        if self._variables is None:
            self._variables = variable_names()
        return next((self._variables[id(c)] for c in candidates if id(c) in self._variables), None)

    def take(self, leaves: Iterable[Tensor]) -> list[TrackedParam]:
        """Everything that is trained, or that these leaves of a graph belong with."""
        self.seen_changes, self._variables = self.recorder.origins.changes, None
        holders: dict[int, list[OptimizerInfo]] = {}
        active = {id(leaf): leaf for leaf in leaves}
        for leaf in active.values():
            self._active[leaf] = self._ever_active[leaf] = True
        for optimizer, info in self.optimizers.items():
            info.shapes = tuple(private.shape_of(tensor) for tensor in held_by(optimizer))
            for tensor in held_by(optimizer):
                holders.setdefault(id(tensor), []).append(info)
                if not self._parked.get(tensor):
                    active[id(tensor)] = tensor
        everything = self.root_models()
        unsharded_params = {
            key: unsharded_param
            for model in everything
            for key, unsharded_param in model.unsharded_params.items()
        }
        members: dict[int, TrackedParam] = {}
        trained = {id(tensor) for tensor, _ in self._active.items()}
        in_use = trained | active.keys() | self._behind_masters()
        models = relevant(everything, in_use, self.given, self.variable)
        for model in models:
            prefix = self._prefix(model.root, several=len(models) > 1)
            for path, module, _ in inventory.modules(model.root, prefix):
                self.paths[module] = [path]
            unregistered = set(model.unregistered)
            for entry in (*model.parameters, *model.unregistered):
                if id(entry.tensor) not in members:
                    member = self._member(
                        _prefixed(entry, prefix), prefix, unsharded_params.get(id(entry.tensor))
                    )
                    member.is_unregistered, member.param.sharded = (
                        entry in unregistered,
                        entry.sharded,
                    )
                    member.param.is_registered = not member.is_unregistered
                    member.param.training = model.root.training
                    member.param.given = model.root is self.given
                    member.param.awaited = private.waits_for_every_gradient(model.root)
                    members[id(entry.tensor)] = member
        known = {*members, *map(id, unsharded_params.values())}
        copies: dict[Value, ParamInfo] = {}
        for key, tensor in active.items():
            if key in known or private.is_flat(tensor):
                continue
            if name := self._bare_name(tensor, key in holders, models):
                is_new = key in holders and self.params.get(tensor) is None
                members[key] = self._member(NamedTensor(name, tensor), None, None)
                if is_new and (value := self.recorder.tracer.known.get(tensor)):
                    copies[value] = members[key].param
        self._note_copies(copies)
        for key, member in members.items():
            member.param.optimizers = holders.get(key, [])
            flags = false_flags(member.entry, self.recorder.origins)
            member.param.false_flags = tuple(dict.fromkeys([*member.param.false_flags, *flags]))
            member.param.probed = bool(self.probed.get(member.tensor))
        for optimizer, _ in self.optimizers.items():
            self.holdings(optimizer)  # which notes each parameter's group
        return list(members.values())

    def _behind_masters(self) -> set[int]:
        """The `id` of each parameter that an optimizer's master weights were copied from."""
        return {id(tensor) for tensor, copy in self._copied_to.items() if copy.is_master}

    def _note_copies(self, copies: dict[Value, ParamInfo]) -> None:
        """When such tensors are first seen, the trace still shows what they were made of."""
        made_from = {
            source: param
            for value, param in copies.items()
            for source in reach([value], lambda v: () if v.parameter else v.sources)
        }
        if copies:
            for tensor, value in self.recorder.tracer.known.items():
                if value.parameter and value in made_from:
                    self._copied_to[tensor] = made_from[value]

    def _prefix(self, root: nn.Module, several: bool) -> str:
        """Fixed once given, so that a parameter keeps its name from step to step."""
        prefix = self._prefixes.get(root)
        if prefix is None:
            unwrapped = [module for path, module, _ in inventory.modules(root) if not path]
            prefix = name = ""
            if several and root is not self.given:
                name = self.variable(*unwrapped) or attribute_names().get(id(root), "")
                prefix = name = name or type(unwrapped[-1]).__name__
            number = 1
            while name and (other := self._given_names.get(prefix)) and self._is_current(other()):
                number += 1
                prefix = f"{name}{number}"
            self._prefixes[root], self._given_names[prefix] = prefix, weakref.ref(root)
        return prefix

    def _is_current(self, root: nn.Module | None) -> bool:
        return root is not None and not any(map(self._parked.get, root.parameters()))

    def _bare_name(self, tensor: Tensor, optimized: bool, models: list[Model]) -> str | None:
        if param := self.params.get(tensor) or self._parked.get(tensor):
            return param.name if param.model is None else None
        if name := self.variable(tensor):
            return name
        known = self.recorder.tracer.known
        value, parameter = known.get(tensor), isinstance(tensor, nn.Parameter)
        if not (parameter or optimized) or (value and value.in_call):
            return None
        if parameter and models and not (value or self._active.get(tensor)):
            return None  # the optimizer holds it, and its model is gone
        if parameter and value and models:
            # No module holds it: it was replaced, or an attribute holds only a result of it.
            users = [
                v for v in self.recorder.tracer.values if v.requires_grad and value in v.sources
            ]
            attributes = {
                known.get(entry.tensor) for model in models for entry in model.unregistered
            }
            if (optimized and not users) or _made_with(value, attributes):
                return None
        return attribute_names().get(id(tensor)) or f"tensor{len(self._bare_names)}"

    def _member(
        self, entry: NamedTensor, model: str | None, unsharded_param: Tensor | None
    ) -> TrackedParam:
        tensor, tracer = entry.tensor, self.recorder.tracer
        param = self.params.get(tensor)
        if param is None and (param := self._parked.get(tensor)):
            self._parked.discard(tensor)
            self.params[tensor] = param
        if param is None:
            value = tracer.known.get(tensor)
            made = value.stack if value and value.op else ()
            origins = self.recorder.origins
            param = self.params[tensor] = ParamInfo(
                entry.name,
                model,
                entry.classes,
                _assignment([stack for _, stack in origins.homes(entry)], made),
                value.time if value else tracer.time,
                origins.built_in_forward(entry),
            )
            writes = value.memory.writes if value and value.memory else []
            param.drawn_at_random = bool(writes) and ops.fills_at_random(writes[-1].op)
            if model is None:
                self._bare_names.add(entry.name)
        entry.name = param.name
        return TrackedParam(entry, param, unsharded_param=unsharded_param)


def _made_with(leaf: Value, attributes: set[Value | None]) -> bool:
    """As in `self.w = nn.Parameter(...).to(device)`."""
    computed = (held for held in attributes if held and not held.leaf and not held.in_call)
    return leaf in reach(computed, lambda value: () if value.leaf else value.sources)


def held_by(optimizer: Optimizer) -> Iterable[Tensor]:
    return (tensor for group in optimizer.param_groups for tensor in group["params"])


def _prefixed(entry: NamedTensor, prefix: str) -> NamedTensor:
    lineage = tuple((joined(prefix, path), owner, name) for path, owner, name in entry.lineage)
    aliases = [joined(prefix, each) for each in entry.aliases]
    return replace(entry, name=joined(prefix, entry.name), lineage=lineage, aliases=aliases)


def _assignment(homes: list[Stack], made: Stack) -> Stack:
    """The outermost assignment that is part of making it, as in `model.fc = nn.Linear(...)`."""
    return next(
        (home for home in homes if home and made[-len(home) :] == home), made or (homes or [()])[-1]
    )
