"""Fingerprint every value of a pass and its gradient, so that two passes can be matched."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from gradcli.facts.trace import Fingerprint, Fingerprints, Value
from gradcli.runtime import callsites, private
from gradcli.runtime.contents import readable
from gradcli.trace.tracer import Tracer


class Fingerprinter:
    """A listener of the tracer that fills in `fingerprints`."""

    def __init__(
        self, tracer: Tracer, paths_of: Callable[[nn.Module], list[str]], scale: float
    ) -> None:
        """`scale` is the factor on the loss that float16 needs."""
        self.tracer, self.paths_of, self.scale, self.fingerprints = (
            tracer,
            paths_of,
            scale,
            Fingerprints(),
        )

    def inside(self, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            self._read(self.fingerprints.insides.append, tensor)

    def made(self, value: Value, tensor: Tensor) -> None:
        self._read(partial(self.fingerprints.values.__setitem__, value), tensor)
        call = next((f for f in callsites.frames() if f.f_code is private.MODULE_CALL), None)
        if call and (paths := self.paths_of(call.f_locals["self"])):
            self.fingerprints.modules[value] = paths[0]
        if tensor.requires_grad and not private.is_leaf(tensor) and not private.in_transform():
            tensor.register_hook(partial(self._arrived, value))

    def _arrived(self, value: Value, grad: Tensor | None) -> None:
        if grad is not None:
            with self.tracer.guard:
                then = partial(self.fingerprints.gradients.__setitem__, value)
                self._read(then, grad if self.scale == 1 else grad.float() / self.scale)

    def _read(self, then: Callable[[Fingerprint], object], tensor: Tensor) -> None:
        if not (readable(tensor) and tensor.layout is torch.strided and tensor.numel()):
            return
        data = tensor.detach()
        data = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data
        flat = data.reshape(-1).to(torch.float32 if data.is_mps else torch.float64)
        flat, size = flat.nan_to_num(0, 0, 0), len(flat)
        squares, ramp = flat * flat, torch.arange(len(flat), device=flat.device).remainder_(251)
        sums = [squares.mean(), flat.abs().mean(), flat.mean(), (squares * flat).mean()]
        figures = torch.stack([*sums, *torch.aminmax(flat), (flat * (ramp - 125)).sum()])
        self.tracer.readings.add(figures, lambda numbers: then(Fingerprint.of(size, *numbers)))
