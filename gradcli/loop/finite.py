"""Read the loss and the norms, which show a NaN or Inf: all that an ordinary step pays for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial

from torch import Tensor

from gradcli.facts.events import Gap, Learnable, OptimizerInfo
from gradcli.loop.intercept import BackwardCall
from gradcli.loop.registry import Registry
from gradcli.runtime import private
from gradcli.runtime.contents import read_norm, read_total


class FiniteCheck:
    """Gradients add up, and a NaN stays in them. So under accumulation, only the pass that is
    expected to be the last before an update reads the device."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.readings = registry, registry.recorder.tracer.readings
        self.fed: set[Learnable] = set()  # by the last measured backward pass, or by one since
        self.unchecked = False
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._passes = 0  # since the last update
        self._after: object = None  # the optimizer that made it
        self._usual: dict[object, int] = {}  # passes between each optimizer's update and the next

    def count_pass(self) -> None:
        self._passes += 1

    def count_update(self, optimizer: object) -> None:
        if self._passes:
            if len(self._usual) > 100:
                self._usual.clear()
            self._usual[self._after] = self._passes
        self._after, self._passes = optimizer, 0

    def include(self, grads: Iterable[Tensor]) -> None:
        """Gradients that will be gone when backward returns."""
        for grad in grads:
            read_norm(self.readings, grad, self._norms.extend)

    def check(self, call: BackwardCall, may_wait: bool = True) -> Gap:
        readings, kept = self.readings, call.returned is None
        for root in call.roots:
            read_total(readings, root.detach(), self._losses.extend)
        self.unchecked = may_wait and kept and self._passes < self._usual.get(self._after, 0)
        if self.unchecked:
            return Gap(finite=False)
        loose, self._norms = self._norms, []
        norms: dict[Learnable, list[float]] = {}
        for grad in (call.returned or {}).values():
            if grad is not None:
                read_norm(readings, grad, loose.extend)
        for tensor, learnable in self.registry.learnables.items() if kept else ():
            if tensor.is_leaf and (grad := tensor.grad) is not None:
                read_norm(readings, grad, partial(norms.__setitem__, learnable))
        scales = [1.0]
        if call.scaler and isinstance(scale := private.loss_scale(call.scaler), Tensor):
            readings.add(scale, scales.extend)
        readings.fetch()
        loss, self._losses[:] = sum(self._losses), ()
        call.earlier_loss = None if math.isfinite(loss) else loss
        gap = Gap(kept=kept, revived=[e for e, (n,) in norms.items() if n and e not in self.fed])
        self.fed.update(gap.revived)
        squares: dict[OptimizerInfo | None, float] = {None: sum(norm * norm for norm in loose)}
        for learnable, (norm,) in norms.items():
            owner = learnable.optimizers[0] if learnable.optimizers else None
            if owner or not learnable.probed:
                squares[owner] = squares.get(owner, 0.0) + norm * norm
        gap.finite = math.isfinite(loss + sum(loose) + sum(norm for (norm,) in norms.values()))
        if factor := scales[-1]:
            gap.squares = {owner: square / factor / factor for owner, square in squares.items()}
            gap.loss = loss / factor if call.roots and call.roots[0].numel() == 1 else None
        return gap
