"""Where processes leave their reports: a folder, or torchrun's store.

Neither is a collective, so a process that dies cannot block the others.
"""

from __future__ import annotations

import os
import shutil
import sys
import zlib
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from gradcli.errors import GradcliError
from gradcli.report.disk import write_text


class FolderStore:
    """A store of reports in a folder, which can also tell whether a process is alive."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sign_of_life: IO[str] | None = None

    def check_in(self, slot: str) -> None:
        """Take a lock, which the system releases however this process ends."""
        with suppress(OSError):  # a full disk must not end the script
            self.path.mkdir(mode=0o700, exist_ok=True)
            for kind in ("final", "partial"):  # of an earlier attempt
                (self.path / f"{slot}.{kind}").unlink(missing_ok=True)
            (self.path / f"{slot}.lock").touch()
            # Only for reading: a replay redirects files that are open for writing.
            self._sign_of_life = (self.path / f"{slot}.lock").open()
            _try_lock(self._sign_of_life, exclusive=False)

    def check_out(self, slot: str) -> None:
        """Remove a slot's files, and the folder with the last of them."""
        with suppress(OSError):
            for path in self.path.glob(f"{slot}.*"):
                path.unlink()
            self.path.rmdir()

    def slots(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob("*.lock"))

    def is_alive(self, slot: str) -> bool:
        with suppress(OSError), (self.path / f"{slot}.lock").open("r+") as file:
            return not _try_lock(file, exclusive=True)
        return False

    def put(self, key: str, text: str) -> None:
        with suppress(GradcliError):  # the exchange may be over
            write_text(self.path / key, text)

    def has(self, key: str) -> bool:
        return (self.path / key).exists()

    def get(self, key: str) -> str | None:
        with suppress(OSError):
            return (self.path / key).read_text("utf-8")
        return None

    def claim(self, key: str) -> bool:
        """True for the first process to ask."""
        with suppress(OSError):
            (self.path / key).touch(exist_ok=False)
            return True
        return False

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class TcpStore:
    """torchrun's agent serves it, so it outlasts the ranks. It cannot tell that one has died."""

    def __init__(self, job: str) -> None:
        self.prefix, self.host = f"gradcli/{job}/", os.environ["MASTER_ADDR"]
        self.port = int(os.environ["MASTER_PORT"])
        self._stale: list[str] = []

    @cached_property
    def _store(self) -> Any:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        with suppress(RuntimeError):
            return TCPStore(self.host, self.port, timeout=timedelta(seconds=10))
        return None

    def _ask(self, method: str, *args: Any) -> Any:
        with suppress(RuntimeError):  # its agent has gone
            return self._store and getattr(self._store, method)(*args)
        return None

    def check_in(self, slot: str) -> None:
        """Have the report of an earlier attempt removed, once the script has imported torch."""
        self._stale = [f"{slot}.final"]

    def is_alive(self, slot: str) -> bool:
        return True

    def put(self, key: str, text: str) -> None:
        while self._stale:
            self._ask("delete_key", self.prefix + self._stale.pop())
        self._ask("set", self.prefix + key, zlib.compress(text.encode(), 1))

    def has(self, key: str) -> bool:
        return bool(self._ask("check", [self.prefix + key]))

    def get(self, key: str) -> str | None:
        data = self.has(key) and self._ask("get", self.prefix + key)
        return zlib.decompress(data).decode() if data else None

    def claim(self, key: str) -> bool:
        return False

    def close(self) -> None:
        pass


def _try_lock(file: IO[str], exclusive: bool) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    with suppress(OSError):
        fcntl.lockf(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        return True
    return False
