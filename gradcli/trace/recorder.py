"""One recorder for both drivers: `inspect` runs the pass itself, `run` lets a script run it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from gradcli.facts.trace import Failure, Parameter, Tampering, Trace, UnregisteredTensor
from gradcli.report.model import GradStats
from gradcli.runtime import callsites, private
from gradcli.runtime.inventory import NamedTensor
from gradcli.runtime.stats import read_stats, unscaled
from gradcli.spec.model import Spec
from gradcli.trace import blindspots
from gradcli.trace.annotations import Annotator
from gradcli.trace.functions import CustomFunctions
from gradcli.trace.origins import Origins
from gradcli.trace.tampering import TamperWatch
from gradcli.trace.tracer import Tracer
from gradcli.trace.watch import Watcher


class Figures(NamedTuple):
    """What is read from the device after a backward pass."""

    loss: float | None  # as backward was given it
    scale: float
    stats: dict[int, GradStats]  # unscaled


class Recorder:
    """The tracer and all that goes with it, which can be switched on and off as one."""

    def __init__(
        self,
        watch: Sequence[str] = (),
        activations: bool = False,
        values: bool = False,
        verify: bool = False,
        terms: bool = False,
    ) -> None:
        self.tracer = Tracer()
        self.origins = Origins()
        self.watcher = Watcher(self.tracer, watch, activations, values)
        self.tampering = TamperWatch(self.tracer) if verify else None
        self.functions = CustomFunctions(self.tracer, self.watcher, self.tampering)
        self.annotator = (
            Annotator(self.tracer, lambda m: self.watcher.module_names(m)) if terms else None
        )
        self._observers: ExitStack | None = None
        self._watching = False
        self._caught: list[Tampering] = []
        self._stats: dict[int, GradStats] = {}

    def begin(self, probed: bool, keep_leaves: bool = False, closely: bool = False) -> None:
        """`closely` probes each sample of every tensor, and not only of one with NaN or Inf."""
        earlier = self.tracer.probes
        self.tracer.begin(probed, closely)
        if earlier and self.tracer.probes:
            self.tracer.probes.succeed(earlier)
        self.watcher.begin(keep_leaves)
        if self.annotator:
            self.annotator.begin()

    @property
    def on(self) -> bool:
        return self._observers is not None

    def switch(self, on: bool, watching: bool | None = None) -> None:
        """Put the observers of the forward pass in place, or take them away."""
        self._watching = self._watching if watching is None else watching
        if on and self._observers is None:
            self._observers = ExitStack()
            self._observers.enter_context(blindspots.covered(self))
            if self._watching:
                self._observers.enter_context(self.watcher.observing())
            if self.tampering:
                self._observers.enter_context(self.tampering.observing())
            if self.annotator and self._watching:
                hook = nn.modules.module.register_module_forward_hook(
                    self.annotator.module_returned
                )
                self._observers.callback(hook.remove)
            private.place_mode(self.tracer, True)
        elif not on and self._observers is not None:
            private.place_mode(self.tracer, False)
            self._observers.close()
            self._observers = None

    @contextmanager
    def tracing(self, watching: bool = True) -> Iterator[None]:
        with self.origins.observing():
            self.switch(True, watching)
            try:
                yield
            finally:
                self.switch(False)

    @contextmanager
    def mode_off(self) -> Iterator[None]:
        present = self.tracer in private.modes()
        private.place_mode(self.tracer, False)
        try:
            yield
        finally:
            private.place_mode(self.tracer, present and self.on)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around a backward pass of gradcli's own."""
        self.tracer.readings.paused = True
        try:
            with self.mode_off():
                yield
        finally:
            self.tracer.readings.paused = False

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Around the backward pass whose gradients count."""
        if probes := self.tracer.probes:
            for node in probes.fired:
                node.value.spent = True
            probes.fired.clear()
            probes.running.clear()
        self._listen(True)
        try:
            with self.mode_off():
                yield
        finally:
            self._listen(False)
            self.tracer.on_backward = self.watcher.waiting = None  # in case backward raised

    def _listen(self, on: bool) -> None:
        self.watcher.listening = on
        if self.tampering:
            self.tampering.listening = on

    def parameter(
        self, entry: NamedTensor, grad: GradStats | None, unsharded_param: Tensor | None = None
    ) -> Parameter:
        """`twin` is the tensor that stood in for it in forward, if another did."""
        row = entry.row(grad)
        value = self.tracer.known.get(entry.tensor if unsharded_param is None else unsharded_param)
        if row.status == "ok":
            return Parameter(row, value)
        return Parameter(row, value, self.origins.homes(entry), entry.hidden)

    def unregistered_tensor(self, entry: NamedTensor) -> UnregisteredTensor | None:
        value = self.tracer.known.get(entry.tensor)
        if value is None:
            return None
        ((holder, assigned),) = self.origins.homes(entry)[-1:]
        _, module, attribute = entry.lineage[-1]
        held = type(getattr(module, attribute, None)).__name__
        if not entry.tensor.is_leaf:
            return UnregisteredTensor(entry.name, value, holder, held, assigned, "computed")
        layer = isinstance(entry.tensor, nn.Parameter)
        return UnregisteredTensor(
            entry.name, value, holder, held, assigned, "layer" if layer else "tensor"
        )

    def failure(self, error: BaseException) -> Failure:
        probes = self.tracer.probes
        node = (
            next((each[-1] for each in probes.running.values() if each), None) if probes else None
        )
        message = (
            str(error) if isinstance(error, RuntimeError) else f"{type(error).__name__}: {error}"
        )
        return Failure(message, callsites.loop_call(), node)

    def read(
        self,
        roots: Sequence[Tensor],
        grads: Mapping[int, Tensor],
        scale: Tensor | float | None = None,
    ) -> Figures:
        """Once backward has run: all that waits on the device, in one read.

        `scale` is the factor that a GradScaler has multiplied the loss by.
        """
        readings, losses, scales = self.tracer.readings, list[float](), list[float]()
        with private.unobserved():
            parts = [private.local_part(root).detach() for root in roots]
            if all(
                p.numel() == 1 and not (p.is_complex() or private.has_no_data(p)) for p in parts
            ):
                for part in parts:
                    readings.add(part.view(()), losses.extend)
            if isinstance(scale, Tensor):
                readings.add(scale.view(()), scales.extend)
            self.read_stats(grads)
            self.watcher.finish()
            if self.tampering and self.tracer.probes:
                self._caught = self.tampering.take(self.tracer.probes.fired)
        readings.fetch()
        factor = scales[0] if isinstance(scale, Tensor) else scale or 1.0
        for row in self.watcher.rows:
            row.grad = row.grad and unscaled(row.grad, factor if row in self.watcher.scaled else 1)
        self.watcher.scaled.clear()
        stats, self._stats = {key: unscaled(each, factor) for key, each in self._stats.items()}, {}
        return Figures(sum(losses) if losses else None, factor, stats)

    def read_stats(self, grads: Mapping[int, Tensor]) -> None:
        """By the `id` of their tensors. Those that will be gone by `read` can be given early."""
        read_stats(self.tracer.readings, grads, self._stats.__setitem__, self.watcher.values)

    def trace(
        self, roots: Sequence[Tensor], loss: float | None, parameters: list[Parameter]
    ) -> Trace:
        tracer = self.tracer
        with private.unobserved():
            values = [tracer.value_of(root) for root in roots]
        tracer.readings.fetch()  # only if a root was made out of sight
        caught, self._caught = self._caught, []
        return Trace(
            tracer.values,
            tracer.start,
            values,
            loss,
            parameters,
            since=tracer.start,
            escapes=tracer.escapes.values,
            nodes=list(tracer.probes.fired) if tracer.probes else [],
            watched=self.watcher.rows,
            tamperings=caught,
            shows_stops=bool(self.tampering or self.annotator),
        )


def recorder_for(spec: Spec) -> Recorder:
    numbers = spec.device != "meta"
    return Recorder(
        spec.watch, spec.activations, spec.values, spec.verify and numbers, spec.terms and numbers
    )
