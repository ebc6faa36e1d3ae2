"""Follow a script into the processes that it starts.

A child runs as it would until it joins a process group, makes an optimizer or computes a gradient.
One of `multiprocessing` is reached through its `run`, and any other through `startup/`.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from gradcli.drive.schedule import StepLimit
from gradcli.launch.report_store import FolderStore
from gradcli.launch.script import once_imported
from gradcli.runtime.boundary import outermost
from gradcli.runtime.patching import patched

SETTINGS, UNOBSERVED, DISMISSED = "settings", "unobserved", "dismissed"
RANKS = ("RANK", "LOCAL_RANK")
POSITION_OF_ENV = 10  # among the arguments of `Popen` after the first
STARTUP = str(Path(__file__).with_name("startup"))

STOP_SIGNAL: int | None = getattr(signal, "SIGURG", None)
"""A child that gradcli has stopped sends it to the first process, which may be waiting for it."""

_inherited: list[Callable[[], object]] = []
"""These undo what the parent has installed, which a forked child finds in place."""


class Family(NamedTuple):
    """What all the processes of one script share."""

    folder: Path  # where they leave their reports
    settings: bytes  # pickled
    first_pid: int

    def has_dismissed(self, pid: int) -> bool:
        """Whether its parent has terminated a process, as a pool does its workers."""
        return FolderStore(self.folder).has(f"{pid}.{DISMISSED}")

    def supervisor(self) -> Any:
        return pickle.loads(self.settings).in_child(self)


class Children:
    """The processes that one process has started."""

    def __init__(self, settings: bytes, family: Family | None = None) -> None:
        """The first process has no `family`, and founds one when it first starts a child."""
        self._settings, self.family = settings, family
        self._started: list[BaseProcess | subprocess.Popen[Any]] = []
        self._failure = ""

    def _join_family(self) -> Family | None:
        """None if there is no room on the disk, which must not keep the child from starting."""
        with suppress(OSError):
            if not self.family:
                folder = Path(tempfile.mkdtemp(prefix="gradcli-"))
                self.family = Family(folder, self._settings, os.getpid())
        return self.family

    @contextmanager
    def followed(self, undo: Callable[[], object]) -> Iterator[None]:
        """`undo` takes away all of gradcli's patches, in a forked child."""
        terminate = BaseProcess.terminate
        start, popen, system = BaseProcess.start, subprocess.Popen.__init__, os.system

        def starts(process: Any) -> None:
            home = getattr(getattr(process, "_target", None), "__module__", None) or ""
            if home.startswith("torch.utils.data") or "run" in vars(process):
                return start(process)
            if family := self._join_family():
                with patched(process, "run", partial(_run_child, family, process)):
                    start(process)
            else:
                self._failure = "no temporary folder could be made"
                start(process)
            return self._note(process)

        def terminates(process: Any) -> None:
            if self.family:
                with suppress(ValueError):  # it has been closed, as the original will say
                    FolderStore(self.family.folder).claim(f"{process.pid}.{DISMISSED}")
            terminate(process)

        def opens(process: Any, args: Any, *rest: Any, **options: Any) -> None:
            env = options.get("env")
            if len(rest) < POSITION_OF_ENV and all(isinstance(key, str) for key in env or ()):
                env = os.environ if env is None else env
                options["env"] = {**env, **self._marking_variables(env)}
            popen(process, args, *rest, **options)
            if env and any(env.get(name) not in (None, os.environ.get(name)) for name in RANKS):
                self._note(process)

        def runs(command: Any) -> int:
            variables = self._marking_variables(os.environ)
            for name, value in variables.items():
                os.putenv(name, value)  # which leaves `os.environ` as it is
            try:
                return system(command)
            finally:
                for name in variables:
                    if name in os.environ:
                        os.putenv(name, os.environ[name])
                    else:
                        os.unsetenv(name)

        with (
            patched(BaseProcess, "start", wraps(start)(starts)),
            patched(BaseProcess, "terminate", wraps(terminate)(terminates)),
            patched(subprocess.Popen, "__init__", wraps(popen)(opens)),
            patched(os, "system", wraps(system)(runs)),
        ):
            _inherited.append(undo)
            try:
                yield
            finally:
                _inherited.remove(undo)

    def _write_family(self) -> Path | None:
        if family := self._join_family():
            with suppress(OSError):
                if not (file := family.folder / SETTINGS).exists():
                    file.write_bytes(pickle.dumps(family))
                return file
        return None

    def _marking_variables(self, env: Mapping[str, Any]) -> dict[str, str]:
        """The environment variables under which Python runs `startup/sitecustomize.py`."""
        if not (file := self._write_family()):
            self._failure = "its settings could not be written"
            return {}
        path = os.pathsep.join(filter(None, [STARTUP, os.fsdecode(env.get("PYTHONPATH", ""))]))
        return {"PYTHONPATH": path, "GRADCLI_FAMILY": str(file)}

    def dismiss_daemons(self) -> None:
        """Python terminates them at exit, without going through `Process.terminate`."""
        if self.family:
            for process in self._started:
                if getattr(process, "daemon", False) and _is_running(process) and self.family:
                    FolderStore(self.family.folder).claim(f"{process.pid}.{DISMISSED}")

    def _note(self, process: Any) -> None:
        self._started = [*filter(_is_running, self._started), process]

    def terminate(self, all_of_them: bool) -> None:
        """End the daemons, as Python does at exit, or all. Each then hands in its report."""
        for process in filter(_is_running, self._started):
            if all_of_them or getattr(process, "daemon", False):
                with suppress(OSError):
                    process.terminate()

    def unobserved(self) -> list[str]:
        """A note for each way in which a child has trained, or may have, out of sight."""
        notes = []
        if self._failure:
            notes.append(f"a child process was not observed, since {self._failure}")
        if self.family and (name := FolderStore(self.family.folder).get(UNOBSERVED)) is not None:
            notes.append(
                f"a subprocess ({name}) computed gradients and was not observed; "
                "install gradcli in the Python that it runs in"
            )
        return notes


def _is_running(process: Any) -> bool:
    """Asking `multiprocessing` for an exit code leaves it there for the script."""
    with suppress(ValueError, AssertionError):  # it has been closed, or is another process's child
        return process.is_alive() if isinstance(process, BaseProcess) else process.poll() is None
    return False


def unmark_environment() -> None:
    """Give this process the environment that it would have had. Its children are marked anew."""
    os.environ.pop("GRADCLI_FAMILY", None)
    rest = [each for each in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if each != STARTUP]
    if any(rest):
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)


class Follower:
    """gradcli in a child process. It only waits, until the process begins to train."""

    def __init__(self, family: Family) -> None:
        self.family, self.stack = family, ExitStack()
        self.on_wake: Callable[[], None] = lambda: None
        self._supervisor: Any = None
        self._waiting = ExitStack()

    def begin(self, at_once: bool = False) -> None:
        self.stack.enter_context(
            Children(self.family.settings, self.family).followed(self.stack.close)
        )
        self.stack.enter_context(self._waiting)
        if at_once:
            self._wake()
        else:
            self.stack.enter_context(
                once_imported("torch", lambda: _lay_wires(self._waiting, self._wake))
            )

    def _wake(self) -> None:
        self._waiting.close()
        try:
            self._supervisor = self.family.supervisor()
        except ImportError:  # this Python has gradcli without all that it needs
            FolderStore(self.family.folder).put(UNOBSERVED, os.path.basename(sys.argv[0]))
            return
        self.on_wake()
        self.stack.enter_context(self._supervisor.supervising())

    @property
    def has_failed_fast(self) -> bool:
        return bool(self._supervisor and self._supervisor.failed_fast)

    def conclude(self, error: BaseException | None, at_exit: bool = False) -> None:
        with self.stack:
            if self._supervisor:
                self._supervisor.conclude(error, owns_process=at_exit, handlers_have_run=at_exit)

    def stop_first_process(self) -> None:
        if STOP_SIGNAL:
            with suppress(OSError):
                os.kill(self.family.first_pid, STOP_SIGNAL)


def _run_child(family: Family, process: BaseProcess) -> None:
    """Take the place of `Process.run` in the child."""
    vars(process).pop("run", None)
    while _inherited:
        _inherited[-1]()
    follower, error = Follower(family), None
    follower.begin()
    try:
        outermost(process.run)
    except BaseException as raised:
        error = raised
        if not isinstance(error, StepLimit):
            raise
    finally:
        follower.conclude(error)
    if error:
        follower.stop_first_process()


def _lay_wires(wires: ExitStack, wake: Callable[[], None]) -> None:
    """Call `wake` when the process first does anything that only training does."""
    import torch

    places: list[tuple[Any, str]] = [(torch.optim.Optimizer, "add_param_group")]
    places += [(torch.autograd, "backward"), (torch.autograd, "grad")]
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
