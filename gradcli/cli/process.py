"""The process around a command: start-up, streams, errors and exit."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from typing import NoReturn

from gradcli.errors import GradcliError

_teardown_needed = True


def main(argv: Sequence[str] | None = None) -> int:
    from gradcli.cli.app import app

    try:
        app(args=argv, prog_name="gradcli")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except GradcliError as error:
        show_error(error)
        return 2
    except Exception:
        sys.excepthook(*sys.exc_info())
        show_error(GradcliError("gradcli itself failed", "please report the traceback above"))
        return 2
    return 0


def entry() -> NoReturn:
    runs_a_script = sys.argv[1:2] == ["run"]
    status = main()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
        if not runs_a_script:
            os.dup2(2, 1)  # a model's exit handlers must not print into the result
    if not _teardown_needed:
        atexit._run_exitfuncs()
        os._exit(status)
    sys.exit(status)


def skip_teardown() -> None:
    """For a process that ran none of the user's code, and so holds none of their open files."""
    global _teardown_needed
    _teardown_needed = False


def preload(*modules: str) -> None:
    """Import big libraries with the garbage collector out of the way, now and at exit."""
    if all(name in sys.modules for name in modules):
        return
    gc.disable()
    try:
        for name in modules:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def show_error(error: GradcliError) -> None:
    from gradcli.cli.output import view_for, write
    from gradcli.render.terminal import Page

    page = Page(view_for(sys.stderr))
    page.paragraph(("error: ", "bold red"), error.message, indent=2)
    for line in error.details:
        page.paragraph("  ", line) if line.startswith("note") else page.line("  ", line)
    if error.help:
        page.paragraph(("  help: ", "bold green"), error.help)
    write(sys.stderr, page.text())


@contextmanager
def working() -> Iterator[Callable[[str], None]]:
    """Send whatever the user's code prints to stderr, and yield a way to show progress there."""
    terminal, shown = sys.stderr.isatty(), ""

    def progress(text: str) -> None:
        nonlocal shown
        if terminal and text != shown:
            # The cursor goes back to the margin, so other output overwrites this line.
            print(f"\r\x1b[K{text[:70]}\r", end="", file=sys.stderr, flush=True)
            shown = text

    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield progress
    finally:
        progress("")
        _flush_c_streams()
        os.dup2(saved, 1)
        os.close(saved)


def _flush_c_streams() -> None:
    import ctypes

    with suppress(OSError, TypeError, AttributeError, ValueError):
        if sys.__stdout__:
            sys.__stdout__.flush()
        ctypes.CDLL(None).fflush(None)
