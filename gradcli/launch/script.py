"""Run a script as `python` would. torch is left for the script to import, after its own set-up."""

from __future__ import annotations

import builtins
import importlib.util
import os
import runpy
import shlex
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from gradcli.errors import GradcliError
from gradcli.report.disk import require_file
from gradcli.runtime.collector import collector_paused

GRADCLI = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Script:
    """A Python file or module with its arguments, which runs in gradcli's own process."""

    def __init__(self, words: Sequence[str], as_module: bool) -> None:
        self.words, self.as_module = list(words), as_module
        self.folder = os.getcwd() if as_module else str(Path(words[0]).resolve().parent)
        self.command = shlex.join(["-m", *self.words] if as_module else self.words)
        self.file = _top_module(words[0]) if as_module else os.path.abspath(words[0])
        if not as_module:
            require_file(Path(words[0]))

    def advice(self, error: BaseException) -> GradcliError | None:
        """Where the script has failed because it is a module of a package."""
        path = Path(os.path.relpath(self.file)).with_suffix("")
        relative = isinstance(error, ImportError) and "relative import" in str(error)
        own = isinstance(error, ModuleNotFoundError) and error.name in path.parts[:-1]
        if self.as_module or not (relative or own) or not all(map(str.isidentifier, path.parts)):
            return None
        command = shlex.join(["gradcli", "run", "-m", ".".join(path.parts), *self.words[1:]])
        return GradcliError(f"{self.words[0]} is a module of a package", f"run `{command}`")

    def execute(self) -> None:
        """The process stays the script's afterwards, for the sake of its exit handlers."""
        sys.argv = list(self.words)
        sys.path[: int(not getattr(sys.flags, "safe_path", False))] = [self.folder]
        main = sys.modules["__main__"] = ModuleType("__main__")
        if self.as_module:  # `run_module` would take `__main__` away again when it returns
            runpy._run_module_as_main(self.words[0])  # type: ignore[attr-defined]
            return
        file = self.file
        vars(main).update(__file__=file, __cached__=None, __builtins__=builtins)
        main.__loader__ = SourceFileLoader("__main__", file)
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def _top_module(name: str) -> str:
    """A file of the package that holds a module, without importing anything."""
    top = name.partition(".")[0]
    if top:
        for path in (Path(top, "__init__.py"), Path(f"{top}.py")):
            if path.parent.is_dir() if path.parent.name else path.exists():
                return os.path.abspath(path)
    if spec := top and importlib.util.find_spec(top):
        return spec.origin or os.path.join(
            next(iter(spec.submodule_search_locations or ""), ""), ""
        )
    raise GradcliError(f"no module named `{name}`", "name it as you would for `python -m`")


def wait_for_threads(earlier: list[threading.Thread]) -> None:
    """As Python does before it exits, since a thread may still be training."""
    if any(not thread.daemon and thread not in earlier for thread in threading.enumerate()):
        threading._shutdown()  # type: ignore[attr-defined]  # also tells idle pools to end


def exit_status(error: BaseException) -> int:
    """Print what Python would for an uncaught exception, and return the status that it would."""
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    kept: TracebackType | None = None
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_code.co_filename.startswith((GRADCLI, "<frozen runpy")):
            kept = TracebackType(kept, frame, _instruction(error, frame), line)
    sys.excepthook(type(error), error.with_traceback(kept), kept)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _instruction(error: BaseException, frame: Any) -> int:
    entry = error.__traceback__
    while entry and entry.tb_frame is not frame:
        entry = entry.tb_next
    return entry.tb_lasti if entry else -1


class _AfterImport:
    """An import hook that calls a function once a module has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with collector_paused():
                    execute(module)
                    self.action()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def once_imported(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Scripts set `OMP_NUM_THREADS` and the like before importing torch, and those must count."""
    finder = _AfterImport(name, action)
    sys.meta_path.insert(0, finder)
    try:
        if name in sys.modules:
            action()
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]
