"""Read the loss and the norms, which show a NaN or Inf: all that an ordinary step pays for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import chain, compress

from torch import Tensor

from gradcli.facts.events import Gap, Learnable, OptimizerInfo
from gradcli.loop.intercept import BackwardCall
from gradcli.loop.registry import Registry
from gradcli.runtime import private
from gradcli.runtime.contents import read_norms, read_total


class FiniteCheck:
    """Gradients add up, and a NaN stays in them. So under accumulation, only the pass that is
    expected to be the last before an update reads the device."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.readings = registry, registry.recorder.tracer.readings
        self.fed: set[Learnable] = set()  # by the last measured backward pass, or by one since
        self._ever_fed: set[Learnable] = set()
        self.unchecked = False
        self._losses: list[float] = []
        self._norms: list[list[float]] = []
        self._passes = 0  # since the last update
        self._after: object = None  # the optimizer that made it
        self._usual: dict[object, int] = {}  # passes between each optimizer's update and the next

    def note_fed(self, fed: set[Learnable]) -> None:
        """After a measured backward pass."""
        alive = {learnable for _, learnable in self.registry.learnables.items()}
        self.fed, self._ever_fed = fed, (self._ever_fed | fed) & alive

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
        self._norms.append([])
        read_norms(self.readings, list(grads), self._norms[-1])

    def check(self, call: BackwardCall, may_wait: bool = True) -> Gap:
        readings, kept = self.readings, call.returned is None
        for root in call.roots:
            read_total(readings, root.detach(), self._losses.extend)
        self.unchecked = may_wait and kept and self._passes < self._usual.get(self._after, 0)
        if self.unchecked:
            return Gap(finite=False)
        if call.returned:
            self.include(grad for grad in call.returned.values() if grad is not None)
        having, grads, norms, scales = [], [], list[float](), [1.0]
        for tensor, learnable in self.registry.learnables.items() if kept else ():
            if tensor.is_leaf and (grad := tensor.grad) is not None:
                having.append(learnable)
                grads.append(grad)
        read_norms(readings, grads, norms)
        if call.scaler and isinstance(scale := private.loss_scale(call.scaler), Tensor):
            readings.add(scale, scales.extend)
        readings.fetch()
        loss, loose, self._losses[:], self._norms = sum(self._losses), self._norms, (), []
        call.earlier_loss = None if math.isfinite(loss) else loss
        gap = Gap(math.isfinite(loss + sum(map(sum, loose)) + sum(norms)), kept)
        fed = set(compress(having, norms))
        if revived := fed - self.fed:
            gap.revived = revived
            self.fed |= revived
            self._ever_fed |= revived
        gap.idle = self._ever_fed - fed if kept else None
        if factor := scales[-1]:
            squares: dict[OptimizerInfo | None, float] = {}
            if loose:
                squares[None] = sum(n / factor * n / factor for n in chain(*loose))
            for learnable, norm in zip(having, norms):
                owner = learnable.optimizers[0] if learnable.optimizers else None
                if owner or not learnable.probed:
                    squares[owner] = squares.get(owner, 0.0) + norm / factor * norm / factor
            gap.squares = squares or {None: 0.0}
            gap.loss = loss / factor if call.roots and call.roots[0].numel() == 1 else None
        return gap
