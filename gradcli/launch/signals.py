"""Report before dying of a signal."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def surviving_signals(last_words: Callable[[bool], bool], watchdog: bool) -> Iterator[None]:
    """Call `last_words`, then die of the signal as the script would have.

    It is told whether this is the main thread, and returns False if the process is ending anyway.
    """
    main = threading.current_thread() is threading.main_thread()
    ours = [number for number in ENDINGS if main and signal.getsignal(number) is signal.SIG_DFL]

    def ended(number: int, _: object) -> None:
        # If the script's own handler has called this one, it decides what happens.
        if signal.getsignal(number) is ended and last_words(True):
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    for number in ours:
        signal.signal(number, ended)
    if watchdog and signal.SIGTERM in ours:
        _start_watchdog(lambda: signal.getsignal(signal.SIGTERM) is ended and last_words(False))
    try:
        yield
    finally:
        for number in ours:
            if signal.getsignal(number) is ended:
                signal.signal(number, signal.SIG_DFL)


def _start_watchdog(last_words: Callable[[], bool]) -> None:
    """Python cannot run a handler while the script is stuck in a collective. A thread can."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def watch() -> None:
        while signal.SIGTERM not in os.read(reading, 64):
            pass
        time.sleep(1)
        if last_words():
            os._exit(128 + signal.SIGTERM)

    threading.Thread(target=watch, name="gradcli-watchdog", daemon=True).start()
