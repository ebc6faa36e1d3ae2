"""Route a script's calls to handlers, in such a way that no handler can harm the script."""

from __future__ import annotations

import functools
import inspect
import mmap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gradcli.loop.machine import Phase, StepMachine
from gradcli.loop.threads import OneThread
from gradcli.runtime import accelerator, private
from gradcli.runtime.patching import patched
from gradcli.trace.recorder import Recorder

Handler = Callable[..., Any]
"""It is called with the original function, and then with the script's arguments."""


def _call(handler: Handler, /, *args: Any, **kwargs: Any) -> Any:
    return handler(*args, **kwargs)


class Dispatcher:
    """Installs the loop's patches, and knows what went on where they could not see it."""

    def __init__(self, machine: StepMachine, recorder: Recorder) -> None:
        self.machine, self.recorder = machine, recorder
        self.patches = ExitStack()
        self.trainer = OneThread(self._give_up)
        self.saw_device_graph = False  # a step was captured, and its replays run out of sight
        self._patched: set[tuple[object, str]] = set()
        self._wrappers: dict[tuple[Any, Handler], Callable[..., Any]] = {}
        self._dispatch = _call  # every handler runs through it, so the compiler can be kept out
        self._several_threads = self._forked = False
        self._child_trained = mmap.mmap(-1, 1)  # a byte that forked children share

    @property
    def active(self) -> bool:
        return self.machine.phase is not Phase.OFF

    def patch(self, owner: Any, name: str, handler: Handler) -> None:
        if (owner, name) not in self._patched:
            self._patched.add((owner, name))
            # A function with two names stays one function, or it could not be pickled.
            key = getattr(owner, name), handler
            if key not in self._wrappers:
                self._wrappers[key] = self._wrap(*key)
            self.patches.enter_context(patched(owner, name, self._wrappers[key]))

    def patch_overrides(self, owner: Any, name: str, handler: Handler) -> None:
        """Patch a method in every subclass that has its own, as FSDP's GradScaler has."""
        if name in vars(owner):
            self.patch(owner, name, handler)
        if inspect.isclass(owner):
            for subclass in owner.__subclasses__():
                self.patch_overrides(subclass, name, handler)

    def _wrap(self, original: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self.active:
                return original(*args, **kwargs)
            return self._dispatch(handler, original, *args, **kwargs)

        private.stand_in_for_builtin(wrapper, original)
        return wrapper

    def hook(self, handler: Handler) -> Callable[..., Any]:
        return lambda *args: self._dispatch(handler, *args)

    def hide_from_compiler(self, disable: Callable[[Any], Any]) -> None:
        if self._dispatch is _call:
            self._dispatch = disable(_call)

    def notify(self, action: Callable[..., object], *args: Any) -> None:
        """Run gradcli's own work. An error in it is noted, and never reaches the script."""
        machine = self.machine
        if accelerator.is_capturing():
            self.saw_device_graph = True
        elif machine.on_fast_path and machine.phase is not Phase.BACKWARD:
            try:  # such a step only counts, and touches no tensor
                action(*args)
            except Exception as error:
                self.recorder.tracer.guard.note(error)
        else:
            with self.trainer, self.recorder.tracer.guard:
                if self.active:
                    action(*args)

    def forked(self) -> None:
        self._forked = True
        self.machine.switch_off()

    def note_unseen_update(self) -> None:
        self._child_trained[0] |= self._forked

    def _give_up(self) -> None:
        self._several_threads = True
        self.machine.switch_off()

    @property
    def unseen_training(self) -> list[str]:
        notes = []
        if self._several_threads:
            notes.append("several threads train at once, and gradcli stopped observing")
        if self._child_trained[0]:
            notes.append("a forked child process trained too, and was not observed")
        return notes
