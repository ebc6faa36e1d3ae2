"""Check a backward pass for NaN and Inf: all that an ordinary step pays for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial

from torch import Tensor

from gradcli.facts.events import Gap, Learnable
from gradcli.loop.intercept import BackwardCall
from gradcli.loop.registry import Registry
from gradcli.runtime.contents import read_total


class FiniteCheck:
    """Gradients add up, and a NaN stays in them. So under accumulation, only the pass that is
    expected to be the last before an update reads the device."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.readings = registry, registry.recorder.tracer.readings
        self.fed: set[Learnable] = set()  # by the last measured backward pass, or by one since
        self.unchecked = False
        self._losses: list[float] = []
        self._sums: list[float] = []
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
            read_total(self.readings, grad, self._sums.extend)

    def check(self, call: BackwardCall, may_wait: bool = True) -> Gap:
        readings, kept = self.readings, call.returned is None
        for root in call.roots:
            read_total(readings, root.detach(), self._losses.extend)
        self.unchecked = may_wait and kept and self._passes < self._usual.get(self._after, 0)
        if self.unchecked:
            return Gap(finite=False)
        sums = self._sums
        hungry: dict[Learnable, list[float]] = {}
        self.include(grad for grad in (call.returned or {}).values() if grad is not None)
        for tensor, learnable in self.registry.learnables.items() if kept else ():
            if tensor.is_leaf and (grad := tensor.grad) is not None:
                then = (
                    sums.extend if learnable in self.fed else partial(hungry.__setitem__, learnable)
                )
                read_total(readings, grad, then)
        readings.fetch()
        loss, self._losses[:] = sum(self._losses), ()
        call.earlier_loss = None if math.isfinite(loss) else loss
        revived = [learnable for learnable, (total,) in hungry.items() if total]
        self.fed.update(revived)
        total = loss + sum(sums) + sum(total for (total,) in hungry.values())
        sums.clear()
        return Gap(math.isfinite(total), kept, revived)
