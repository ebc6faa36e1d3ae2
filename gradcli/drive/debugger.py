"""`--pdb`: open a debugger at the line of the first error, with the variables that it had."""

from __future__ import annotations

import bdb
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from gradcli.report.model import Finding
from gradcli.trace.frames import FrameKeeper, KeptFrame

STOP = "for __again in (0, 1): __again or __enter()"
"""The statement that opens the debugger.

Older debuggers stop at the next line event. The loop's second round gives one on the same line.
"""


def debug_first_error(
    findings: Sequence[Finding], keeper: FrameKeeper, show: Callable[[Finding], None]
) -> str | None:
    """Return a note if there is an error, and no debugger was opened for it."""
    errors = [each for each in findings if each.severity == "error"]
    if not errors:
        return None
    first = min(errors, key=lambda each: each.step)
    places = filter(None, (first.caller, first.location, *first.related))
    frames = next(filter(None, map(keeper.frames_at, places)), None)
    if os.environ.get("PYTHONBREAKPOINT") == "0":
        return "--pdb opened no debugger, since PYTHONBREAKPOINT is 0"
    if not frames:
        return f"--pdb opened no debugger: the `{first.code}` error has no line to stop at"
    show(first)
    try:
        with suppress(bdb.BdbQuit, SystemExit):
            _stop_in(frames)()
    finally:
        sys.settrace(None)
    return None


def _stop_in(frames: list[KeptFrame]) -> Callable[[], object]:
    """A function that builds the frames anew, and calls `breakpoint` from the innermost.

    Neither `partial` nor `exec` has a frame of its own, so `up` meets only the user's.
    """
    action: Callable[[], object] = breakpoint
    for kept in frames:
        file, line, function, _ = kept.frame
        statement = STOP if action is breakpoint else "__enter()"
        code = compile("\n" * (line - 1) + statement, file, "exec")
        # A comprehension that is typed at the prompt sees only globals.
        scope = kept.globals | kept.variables | {"__enter": action}
        action = partial(
            exec, code.replace(co_name=function or "<module>"), scope, dict(kept.variables)
        )
    return action
