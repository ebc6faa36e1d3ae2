"""Follow a Python process that gradcli did not start itself, from `startup/sitecustomize.py`."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
import traceback
from pathlib import Path
from types import TracebackType

from gradcli.drive.schedule import StepLimit
from gradcli.launch.children import RANKS, Follower, unmark_environment
from gradcli.runtime.patching import patched


def attach(family_file: str) -> None:
    """Called once the process has imported torch. A rank is observed at once."""
    follower, pid = Follower(pickle.loads(Path(family_file).read_bytes())), os.getpid()
    unmark_environment()
    is_rank = any(name in os.environ for name in RANKS)
    follower.on_wake = lambda: _at_wake(follower)
    follower.begin(at_once=is_rank)

    def conclude() -> None:
        if os.getpid() == pid:
            error = getattr(sys, "last_value", None)
            follower.conclude(error, at_exit=True)
            # Ranks reach a step limit together, and their launcher then ends by itself.
            if isinstance(error, StepLimit) and (not is_rank or follower.has_failed_fast):
                follower.stop_first_process()

    atexit.register(conclude)


def _at_wake(follower: Follower) -> None:
    from gradcli.runtime import callsites

    original = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, StepLimit):
            raise SystemExit(0)
        original(kind, error, trace)

    follower.stack.enter_context(patched(sys, "excepthook", excepthook))
    if file := _program_file():
        callsites.claim(file)


def _program_file() -> str | None:
    """A file at the top of the package that this process runs, as a console script or by `-m`."""
    files = [frame.filename for frame in traceback.extract_stack()]
    files = [each for each in files if os.path.isfile(each) and not each.endswith("runpy.py")]
    if files and Path(files[0]).suffix != ".py":  # a console script only calls its package
        del files[0]
    if not files:
        return None
    path = Path(files[0])
    while (path.parent.parent / "__init__.py").exists():
        path = path.parent
    return str(path)
