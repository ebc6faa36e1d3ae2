"""One recorder for both drivers: `inspect` runs the pass itself, `run` lets a script run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from gradcli.facts.trace import Disagreement, Failure, Parameter, Stray, Trace
from gradcli.replay.verify import Call, verify
from gradcli.report.model import GradStats
from gradcli.runtime import private, sites
from gradcli.runtime.inventory import Entry
from gradcli.trace import blindspots
from gradcli.trace.origins import Origins
from gradcli.trace.tracer import Tracer
from gradcli.trace.watch import Watcher


class Recorder:
    def __init__(
        self,
        watch: Sequence[str] = (),
        activations: bool = False,
        values: bool = False,
        verify: bool = False,
    ) -> None:
        self.tracer = Tracer()
        self.origins = Origins()
        self.watcher = Watcher(self.tracer, watch, activations, values)
        self.verifying = verify
        self.custom_functions = False  # the pass went through an `autograd.Function`
        self.skipped: list[str] = []
        self._calls: dict[Any, Call | None] = {}
        self._observers: ExitStack | None = None
        self._watching = False

    def begin(self, probed: bool, keep_leaves: bool = False) -> None:
        earlier = self.tracer.probes
        self.tracer.begin(probed)
        if earlier and self.tracer.probes:
            self.tracer.probes.succeed(earlier)
        self.watcher.begin(keep_leaves)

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
    def backward(self) -> Iterator[None]:
        """Around the backward pass whose gradients count."""
        if probes := self.tracer.probes:
            for node in probes.fired:
                node.value.spent = True
            probes.fired.clear()
            probes.running.clear()
        self.watcher.listening = True
        try:
            with self.mode_off():
                yield
        finally:
            self.watcher.listening = False

    @contextmanager
    def checkpointed(self, memo: list[Any], args: Sequence[Any]) -> Iterator[None]:
        """Around the first run of a reentrant checkpoint; `memo` goes on to `recomputing`."""
        first = len(self.watcher.rows)
        with private.unobserved():
            sources = [self.tracer.value_of(arg) for arg in args if isinstance(arg, Tensor)]
        yield
        memo[:] = sources, self.watcher.rows[first:]

    @contextmanager
    def recomputing(self, memo: list[Any], args: Sequence[Any]) -> Iterator[None]:
        sources, rows = memo
        if not self.tracer.probes and not rows:
            yield
            return
        with self.tracer.guard:
            for tensor, source in zip((arg for arg in args if isinstance(arg, Tensor)), sources):
                self.tracer.known[tensor] = source
        self.watcher.waiting = list(rows)
        private.place_mode(self.tracer, True)
        try:
            yield
        finally:
            private.place_mode(self.tracer, False)
            self.watcher.waiting = None

    def function_called(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.custom_functions = True
        if not self.verifying or function.__module__.startswith("torch."):
            return
        key = (function, sites.here()[:1])
        needing = {
            i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad
        }
        if needing and key not in self._calls:
            copies = [arg.detach().clone() if isinstance(arg, Tensor) else arg for arg in args]
            sources = {index: self.tracer.value_of(arg) for index, arg in needing.items()}
            self._calls[key] = Call(function, copies, kwargs, sources)

    def disagreements(self) -> list[Disagreement]:
        """Verify the custom functions that have been called since the last time."""
        found = []
        for key, call in self._calls.items():
            self._calls[key] = None
            try:
                found += verify(call) if call else []
            except Exception as error:
                self.skipped.append(f"`{key[0].__name__}` was not verified: {error}")
        return found

    def parameter(
        self, entry: Entry, grad: GradStats | None, twin: Tensor | None = None
    ) -> Parameter:
        """`twin` is the tensor that stood in for it in forward, if another did."""
        row = entry.row(grad)
        value = self.tracer.known.get(entry.tensor if twin is None else twin)
        if row.status == "ok":
            return Parameter(row, value)
        return Parameter(row, value, entry.homes(self.origins), entry.hidden)

    def stray(self, entry: Entry) -> Stray | None:
        value = self.tracer.known.get(entry.tensor)
        if value is None:
            return None
        ((holder, assigned),) = entry.homes(self.origins)[-1:]
        _, module, attribute = entry.lineage[-1]
        held = type(getattr(module, attribute, None)).__name__
        if not entry.tensor.is_leaf:
            return Stray(entry.name, value, holder, held, assigned, "computed")
        layer = isinstance(entry.tensor, nn.Parameter)
        return Stray(entry.name, value, holder, held, assigned, "layer" if layer else "tensor")

    def failure(self, error: BaseException) -> Failure:
        probes = self.tracer.probes
        node = probes.running[-1] if probes and probes.running else None
        message = (
            str(error) if isinstance(error, RuntimeError) else f"{type(error).__name__}: {error}"
        )
        return Failure(message, sites.loop_call(), node)

    def facts(
        self, roots: Sequence[Tensor], loss: float | None, parameters: list[Parameter]
    ) -> Trace:
        tracer = self.tracer
        with private.unobserved():
            values = [tracer.value_of(root) for root in roots]
        return Trace(
            tracer.values,
            tracer.start,
            values,
            loss,
            parameters,
            escapes=tracer.escapes,
            nodes=list(tracer.probes.fired) if tracer.probes else [],
            watched=self.watcher.finish(),
        )
