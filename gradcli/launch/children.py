"""Follow a script into the processes that it starts.

A child of `multiprocessing` runs as it would until it joins a process group, makes an optimizer or
calls backward. Of other subprocesses, only Python that is given a rank of its own is followed.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from gradcli.drive.schedule import StepLimit
from gradcli.launch.boards import Folder
from gradcli.launch.script import once_imported
from gradcli.runtime.boundary import outermost
from gradcli.runtime.patching import patched

SETTINGS, STOPPED = "settings", "stopped"
RANKS = ("RANK", "LOCAL_RANK")
_inherited: list[Callable[[], object]] = []
"""These undo what the parent has installed, which a forked child finds in place."""


class Children:
    def __init__(self, settings: Callable[[], bytes], folder: Path | None = None) -> None:
        """`folder` is the one that the whole family shares. Its head makes it when it is needed."""
        self._settings, self.board = settings, Folder(folder) if folder else None
        self._started: dict[int, BaseProcess | subprocess.Popen[Any]] = {}

    def _folder(self) -> Path:
        if not self.board:
            self.board = Folder(Path(tempfile.mkdtemp(prefix="gradcli-")))
            (self.board.path / SETTINGS).write_bytes(self._settings())
        return self.board.path

    @contextmanager
    def followed(self, undo: Callable[[], object]) -> Iterator[None]:
        start, join, popen = BaseProcess.start, BaseProcess.join, subprocess.Popen.__init__

        def starts(process: Any) -> None:
            home = getattr(getattr(process, "_target", None), "__module__", None) or ""
            if home.startswith("torch.utils.data") or "run" in vars(process):
                return start(process)
            with patched(process, "run", partial(_run_child, self._folder(), process)):
                start(process)
            self._note(process)

        def joins(process: BaseProcess, timeout: float | None = None) -> None:
            join(process, timeout)
            if self._has_stopped(process.pid):  # what follows would wait for its results in vain
                del self._started[process.pid or 0]
                raise StepLimit

        def opens(process: Any, args: Any, *rest: Any, **options: Any) -> None:
            if not (split := _as_a_rank(args, options.get("env"))):
                return popen(process, args, *rest, **options)
            ours = ["-m", "gradcli.launch.child", str(self._folder())]
            popen(process, [*args[:split], *ours, *args[split:]], *rest, **options)
            self._note(process)

        with (
            patched(BaseProcess, "start", wraps(start)(starts)),
            patched(BaseProcess, "join", wraps(join)(joins)),
            patched(subprocess.Popen, "__init__", wraps(popen)(opens)),
        ):
            _inherited.append(undo)
            try:
                yield
            finally:
                _inherited.remove(undo)

    def _note(self, process: Any) -> None:
        with suppress(ValueError):  # one that has been closed
            self._started = {pid: each for pid, each in self._started.items() if self._runs(pid)}
        self._started[process.pid] = process

    def _runs(self, pid: int) -> bool:
        process = self._started[pid]
        runs = process.is_alive() if isinstance(process, BaseProcess) else process.poll() is None
        return runs or self._has_stopped(pid)

    def _has_stopped(self, pid: int | None) -> bool:
        return bool(pid in self._started and self.board and self.board.has(f"{pid}.{STOPPED}"))

    def end(self, all_of_them: bool) -> None:
        """End those that train and that nobody would wait for. Each then hands in its report."""
        for slot in self.board.slots() if self.board else ():
            process = self._started.get(int(slot.partition("-")[2]))
            if process and (all_of_them or getattr(process, "daemon", False)):
                with suppress(OSError, ValueError):
                    process.terminate()


def _as_a_rank(args: Any, env: Any) -> int:
    """Where the script stands in a command that starts another rank; 0 in any other."""
    own_rank = env and any(
        env.get(name, None) not in (None, os.environ.get(name)) for name in RANKS
    )
    if not (own_rank and isinstance(args, list | tuple) and args[:1] and args[0] == sys.executable):
        return 0
    split = 1 + (list(args[1:2]) == ["-u"])
    first, second, *_ = *map(str, args[split:]), "-", ""
    return split * (second != "gradcli" if first == "-m" else not first.startswith("-"))


def _run_child(folder: Path, process: BaseProcess) -> None:
    vars(process).pop("run", None)
    while _inherited:
        _inherited[-1]()
    awake: list[Any] = []
    finished = False
    with ExitStack() as stack:
        stack.enter_context(Children(bytes, folder).followed(stack.close))
        wires = stack.enter_context(ExitStack())

        def wake() -> None:
            wires.close()
            awake.append(supervisor_in(folder))
            stack.enter_context(awake[0].supervising())

        stack.enter_context(once_imported("torch", lambda: _lay_wires(wires, wake)))
        try:
            outermost(process.run)
            finished = True
        except StepLimit:
            awake[0].stopped = finished = True
            Folder(folder).put(f"{os.getpid()}.{STOPPED}", "")
        except SystemExit as stop:
            finished = not stop.code
            raise
        finally:
            for supervisor in awake:
                supervisor.conclude(finished)


def supervisor_in(folder: Path) -> Any:
    return pickle.loads((folder / SETTINGS).read_bytes()).in_child(folder)


def _lay_wires(wires: ExitStack, wake: Callable[[], None]) -> None:
    import torch

    places = [(torch.optim.Optimizer, "add_param_group"), (torch.autograd, "backward")]
    if torch.distributed.is_available():
        places.append((torch.distributed.distributed_c10d, "_new_process_group_helper"))
    laid = [True]

    def wire(owner: Any, name: str) -> Callable[..., Any]:
        def tripped(*args: Any, **kwargs: Any) -> Any:
            if laid and laid.pop():
                wake()
            return getattr(owner, name)(*args, **kwargs)

        return tripped

    for owner, name in places:
        wires.enter_context(patched(owner, name, wire(owner, name)))
