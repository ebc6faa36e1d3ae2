"""Notice that a backward pass trains another model than the passes before it, as in k-fold."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from gradcli.facts.events import ModelSwitch
from gradcli.loop.registry import Registry, held_by
from gradcli.trace.tape import Tape


class ModelsInTurn:
    """Compares the weights in a pass's graph with those that have been trained so far."""

    def __init__(self, registry: Registry, tape: Tape) -> None:
        self.registry, self.origins, self.tape = registry, registry.recorder.origins, tape
        self._modules = self._optimizers = 0  # how many had been made by the last pass
        self._changes = -1

    def switch(self, leaves: Callable[[], list[Tensor]], always: bool) -> ModelSwitch | None:
        """Unless `always`, the graph is walked only if a model or an optimizer has been made."""
        registry = self.registry
        modules, optimizers = self._modules, self._optimizers
        is_news = self._changes != self.origins.changes or optimizers != registry.optimizers_made
        self._modules, self._optimizers = self.origins.modules_made, registry.optimizers_made
        self._changes = self.origins.changes
        if not (is_news or always):
            return None
        holders = {id(t): info for each, info in registry.optimizers.items() for t in held_by(each)}
        weights = [t for t in leaves() if isinstance(t, nn.Parameter) or id(t) in holders]
        if not weights:
            return None
        held = [holders[id(each)] for each in weights if id(each) in holders]
        has_new_optimizer = bool(held) and all(each.number >= optimizers for each in held)
        if any(map(registry.has_trained, weights)):
            rewritten = sum(id(each) in self.tape.last_rewritten for each in weights)
            return "reset" if has_new_optimizer and 2 * rewritten > len(weights) else None
        roots = self._roots_of(weights)
        if roots is None or not (roots or held):
            return None
        is_new = bool(roots) and all(self.origins.number_of(each) >= modules for each in roots)
        return "new" if is_new or has_new_optimizer else "waiting"

    def _roots_of(self, weights: list[Tensor]) -> list[nn.Module] | None:
        """The models that hold these weights. None if some other part of one has been trained."""
        wanted, roots = set(map(id, weights)), []
        for model in self.registry.root_models():
            tensors = [*model.tensors, *model.unsharded_params.values()]
            if not wanted.isdisjoint(map(id, tensors)):
                if any(map(self.registry.has_trained, tensors)):
                    return None
                roots.append(model.root)
        return roots
