"""Keep a fault in gradcli's own observers from ending the user's training."""

from __future__ import annotations

import threading
import traceback
from itertools import pairwise
from typing import Any

from gradcli.runtime import accelerator, callsites, private

MOST = 5


class _Open(threading.local):
    """Each thread's own stack, since torch's switch is per thread."""

    def __init__(self) -> None:
        self.switches: list[Any] = []


class Guard:
    """For gradcli's work amid the user's: unseen by the trace, and noted instead of raised."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self._open = _Open()

    def __enter__(self) -> None:
        switch = private.unobserved()
        switch.__enter__()
        self._open.switches.append(switch)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._open.switches.pop().__exit__(None, None, None)
        if isinstance(error, Exception):
            self.note(error)
        return isinstance(error, Exception)

    def note(self, error: Exception) -> None:
        raise_if_signalled(error)
        if trouble := accelerator.trouble(error):
            self.faults[:] = [f"{trouble.message}; {trouble.help}"]
            return
        where = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__}: {error} (in {where.name}, line {where.lineno})"
        if text not in self.faults and len(self.faults) < MOST:
            self.faults.append(text)


def raise_if_signalled(error: Exception) -> None:
    """An error from the script's signal handler is the script's own, wherever it interrupts.

    A handler is known by its arguments, one of which is the frame that it has interrupted.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for interrupted, frame in pairwise(frames):
        if not frame.f_code.co_filename.startswith(callsites.GRADCLI):
            for given in frame.f_locals.values():
                if any(
                    each is interrupted for each in (given if type(given) is tuple else [given])
                ):
                    raise error
