"""Put the tracer and the tape in place, or take them away.

Compiled code must not meet either: it would compile differently, or not at all.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from gradcli.loop.dispatch import Dispatcher
from gradcli.loop.measure import Measurer
from gradcli.trace.blindspots import record_opaque
from gradcli.trace.tape import Tape


class Modes:
    """The two torch function modes of a loop, which live in the thread that began observing."""

    def __init__(self, dispatcher: Dispatcher, tape: Tape, measurer: Measurer) -> None:
        self.dispatcher, self.tape, self.measurer = dispatcher, tape, measurer
        self.machine, self.recorder = dispatcher.machine, dispatcher.recorder
        self.taping = ExitStack()
        self.tape_may_rest = True
        self._compiled_calls = 0  # that are running
        self._thread = threading.get_ident()

    def follow_machine(self) -> None:
        """Switch the tracer on or off, as the machine has chosen for the next forward pass."""
        wanted = self.machine.traces_next and self.dispatcher.active and not self._compiled_calls
        if wanted != self.recorder.on and self._is_own_thread:
            self.recorder.switch(wanted)

    def start_tape(self) -> None:
        """Not before it is needed: a script's set-up would only be slowed, and its data kept."""
        wanted = not (self.tape.running or self._compiled_calls) and self.dispatcher.active
        if wanted and self._is_own_thread:
            self.taping.enter_context(self.tape.recording())

    def after_backward(self, is_ordinary: bool) -> None:
        """In ordinary steps, the tape rests if the loop makes too many calls for it to be cheap."""
        self.follow_machine()
        if is_ordinary and self.tape_may_rest and self.tape.is_costly and self._is_own_thread:
            self.taping.close()
        else:
            self.start_tape()

    @property
    def _is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def compile(self, original: Any, /, model: Any = None, **options: Any) -> Any:
        """Stand in for `torch.compile`."""
        if model is None or os.environ.get("TORCHDYNAMO_DISABLE") == "1" or options.get("disable"):
            return original(model, **options)
        with self._tracer_off():
            self.dispatcher.hide_from_compiler(torch.compiler.disable)
            compiled = self.tape.paused(original, model, **options)
        target = compiled.forward if isinstance(compiled, nn.Module) else compiled

        @functools.wraps(target)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.dispatcher.active or self._compiled_calls:
                return target(*args, **kwargs)
            self.dispatcher.notify(self._compiled_code_runs)
            with self._tracer_off():
                result = self.tape.whole(model, target, args, kwargs)
            if self.recorder.on:
                record_opaque(self.recorder.tracer, "torch.compile", (args, kwargs), result)
            return result

        if isinstance(compiled, nn.Module):
            compiled.forward = call
            return compiled
        return compiled if isinstance(compiled, type) else call

    def _compiled_code_runs(self) -> None:
        self.measurer.note_compiled_code()
        if torch.is_grad_enabled():  # even the first step may have to be replayed eagerly
            self.start_tape()

    @contextmanager
    def _tracer_off(self) -> Iterator[None]:
        self._compiled_calls += 1
        self.follow_machine()
        try:
            yield
        finally:
            self._compiled_calls -= 1
            self.follow_machine()
