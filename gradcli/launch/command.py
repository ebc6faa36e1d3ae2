"""Run any command, so that the Python processes below it can be followed."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gradcli.errors import GradcliError

SHELLS = {".sh": "sh", ".bash": "bash"}
FORWARDED = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP", "SIGINT") if hasattr(signal, n)]


class Command:
    """A program with its arguments. It takes the place of a `Script`."""

    file = ""

    def __init__(self, words: Sequence[str]) -> None:
        self.command = shlex.join(["--", *words])
        self.words = [*_interpreter(Path(words[0])), *words]

    def advice(self, error: BaseException) -> GradcliError | None:
        return error if isinstance(error, GradcliError) else None

    def execute(self) -> None:
        """Raise `SystemExit` with the command's status, which is as a shell would give it."""
        process: subprocess.Popen[bytes] | None = None
        early: list[int] = []  # signals that came while the command was being started

        def forward(number: int, _: object) -> None:
            if process is None:
                early.append(number)
            elif number != signal.SIGINT or not _is_in_foreground():  # Ctrl-C reaches it by itself
                process.send_signal(number)

        # An ignored signal, as under nohup, must stay ignored in the command.
        handled = [each for each in FORWARDED if signal.getsignal(each) is not signal.SIG_IGN]
        earlier = {number: signal.signal(number, forward) for number in handled}
        try:
            process = subprocess.Popen(self.words, close_fds=False)
            for number in early:
                process.send_signal(number)
            status = process.wait()
        except OSError as error:
            raise GradcliError(f"cannot start {self.words[0]}: {error.strerror}") from None
        finally:
            if process:
                process.terminate()  # if gradcli has stopped the job, so that it does not go on
            for number, handler in earlier.items():
                signal.signal(number, handler)
        raise SystemExit(status if status >= 0 else 128 - status)


def is_a_program(name: str) -> bool:
    """Whether the first word after `gradcli run` is anything but a Python script."""
    path = Path(name)
    if path.suffix.lower() in (".py", ".pyw", ".ipynb"):
        return False
    if not path.is_file():
        return shutil.which(name) is not None
    if interpreter := _interpreter(path):
        return not any("python" in Path(word).name for word in interpreter)
    return os.access(path, os.X_OK) and _head(path).startswith((b"\x7fELF", b"\xcf\xfa", b"MZ"))


def _head(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.readline(256)
    return b""


def _interpreter(path: Path) -> list[str]:
    """What runs a script that is not on the PATH, or that is not marked as executable."""
    if not path.is_file():
        return []
    if (line := _head(path)).startswith(b"#!"):
        return os.fsdecode(line[2:]).strip().split(maxsplit=1)
    shell = SHELLS.get(path.suffix.lower())
    return [shutil.which("bash") or shell] if shell else []


def _is_in_foreground() -> bool:
    with suppress(OSError, AttributeError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
