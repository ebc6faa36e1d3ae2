"""Read the loss and the gradient norms, which is all that an ordinary step pays for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import chain, compress

from torch import Tensor

from gradcli.facts.events import BackwardSummary, ParamInfo
from gradcli.loop.call import BackwardCall
from gradcli.loop.fast_path import FastReading
from gradcli.loop.registry import Registry
from gradcli.loop.taken_gradients import TakenGradients
from gradcli.runtime.contents import read_norms, read_total
from gradcli.runtime.identity import Reference


class NormReader:
    """Reads the passes that are not measured."""

    def __init__(self, registry: Registry, taken: TakenGradients) -> None:
        self._taken = taken
        self.registry, self.readings = registry, registry.recorder.tracer.readings
        self.nonfinite_loss: float | None = None  # of the passes that the last summary covered
        self._with_grad: set[ParamInfo] = set()  # in the last measured pass, or in one since
        self._ever_with_grad: set[ParamInfo] = set()
        self._losses: list[float] = []  # of the passes since the last read
        self._loss_is_scalar = False
        self._loose_norms: list[list[float]] = []  # of gradients that are in no `.grad`
        self._fast_params: list[ParamInfo] = []
        self._fast_tensors: list[Reference[Tensor]] = []  # theirs, and then all the others

    def note_measured(self, with_grad: set[ParamInfo]) -> None:
        alive = {param for _, param in self.registry.params.items()}
        self._with_grad = with_grad
        self._ever_with_grad = (self._ever_with_grad | with_grad) & alive
        self.nonfinite_loss = None

    def forget_model(self) -> None:
        self._with_grad, self._ever_with_grad = set(), set()

    def include(self, grads: Iterable[Tensor]) -> None:
        """Read gradients that will be gone when backward returns."""
        self._loose_norms.append([])
        read_norms(self.readings, list(grads), self._loose_norms[-1])

    def summarize(self, call: BackwardCall, defer: bool) -> BackwardSummary:
        """Gradients add up, and a NaN stays in them, so the read can wait for a later pass."""
        readings, kept = self.readings, call.returned is None
        for root in () if call.is_auxiliary else call.roots:
            read_total(readings, root.detach(), self._losses.extend)
            self._loss_is_scalar = root.numel() == 1
        if defer and kept:
            return BackwardSummary(finite=False)
        if call.returned:
            self.include(grad for grad in call.returned.values() if grad is not None)
        params, grads, norms, scales = [], [], list[float](), [1.0]
        if kept:
            for tensor, param in self.registry.params.items():
                if tensor.is_leaf and (grad := tensor.grad) is not None and not param.is_taken:
                    params.append(param)
                    grads.append(grad)
        read_norms(readings, grads, norms)
        if isinstance(scale := call.loss_scale, Tensor):
            readings.add(scale, scales.extend)
        readings.fetch()
        taken = self._taken
        taken.stop()
        for param, stats in taken.stats.items():
            if param.is_taken:
                params.append(param)
                norms.append(stats.norm or 0.0)
        is_partial = taken.any_taken and not taken.figures_are_exact
        taken.any_unmeasured |= is_partial

        loss = sum(self._losses) if self._losses else None
        loose = list(chain(*self._loose_norms))
        self._losses[:], self._loose_norms = (), []
        self.nonfinite_loss = None if math.isfinite(loss or 0.0) else loss
        with_grad = set(compress(params, norms))
        revived = with_grad - self._with_grad
        self._with_grad |= revived
        self._ever_with_grad |= revived
        factor = scales[-1] or math.nan  # a scale of zero leaves nothing to divide
        return BackwardSummary(
            finite=math.isfinite((loss or 0.0) + sum(loose) + sum(norms)),
            kept=kept,
            revived=revived,
            idle=self._ever_with_grad - with_grad if kept else None,
            loss=loss / factor if loss is not None and self._loss_is_scalar else None,
            norms={
                param: norm / factor
                for param, norm in zip(params, norms)
                if not (is_partial and param.is_taken)
            },
            is_partial=is_partial,
            loose_norm=math.hypot(*loose) / factor,
        )

    def begin_fast_path(self) -> None:
        """After an ordinary pass, which the next ones are to resemble."""
        known = sorted(self.registry.params.items(), key=lambda p: p[1] not in self._with_grad)
        self._fast_tensors = [Reference(tensor) for tensor, _ in known]
        self._fast_params = [param for _, param in known if param in self._with_grad]

    def read_fast(self, call: BackwardCall) -> FastReading | None:
        """None if other parameters have gradients than in that ordinary pass."""
        if self.registry.outdated or call.roots[0].ndim:
            return None
        given: list[Tensor] = []
        for index, reference in enumerate(self._fast_tensors):
            tensor = reference()
            grad = tensor.grad if tensor is not None and tensor.is_leaf else None
            if (grad is None) == (index < len(self._fast_params)):
                return None
            if grad is not None:
                given.append(grad)
        loss: list[float] = []
        norms: list[float] = []
        read_norms(self.readings, given, norms)
        self.readings.add(call.roots[0], loss.extend)
        self.readings.fetch()
        return FastReading(loss[0], self._fast_params, norms)

    def release(self) -> None:
        self._fast_tensors = []
