"""Where the ranks of a torchrun job hand in their reports.

They meet through files, never through a collective, so a rank that dies cannot block the others.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from gradcli.errors import GradcliError
from gradcli.report.codec import dumps, load_report, report_data
from gradcli.report.disk import write_text
from gradcli.report.model import Report
from gradcli.report.ranks import merge

JOB = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
POLL_SECONDS = 0.05


def join_exchange() -> Exchange | None:
    """None outside torchrun, and for a single process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        return None
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    job = repr([*map(os.environ.get, JOB), os.getppid() * one_node])
    parent = Path(tempfile.gettempdir()) if one_node else Path.cwd()  # which nodes tend to share
    folder = parent / f".gradcli-{hashlib.sha256(job.encode()).hexdigest()[:16]}"
    return Exchange(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), folder)


class Exchange:
    def __init__(self, rank: int, size: int, folder: Path) -> None:
        self.rank, self.size, self.folder = rank, size, folder
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path(rank, "final.json").unlink(missing_ok=True)
        self._sign_of_life = self._path(rank, "lock").open("w")
        _try_lock(self._sign_of_life)  # the system releases it however this process ends

    def _path(self, rank: int, kind: str) -> Path:
        return self.folder / f"{rank}.{kind}"

    def hand_in(self, report: Report, final: bool) -> None:
        with suppress(GradcliError):  # the exchange may be over
            path = self._path(self.rank, "final.json" if final else "partial.json")
            write_text(path, dumps(report_data(report)))

    def _has_died(self, rank: int) -> bool:
        with suppress(OSError), self._path(rank, "lock").open("a") as file:
            return _try_lock(file)
        return False

    def _has_finished(self, rank: int) -> bool:
        return self._path(rank, "final.json").exists()

    def is_to_report(self, finished: bool) -> bool:
        """Rank 0 reports, or the next one if it has died."""
        if self.rank and not finished:
            time.sleep(10 * POLL_SECONDS)  # a dying rank drops its connections before its lock
        return all(map(self._has_died, range(self.rank)))

    def gather(self, own: Report, patience: float) -> Report:
        others = [rank for rank in range(self.size) if rank != self.rank]
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if all(self._has_finished(rank) or self._has_died(rank) for rank in others):
                break
            time.sleep(POLL_SECONDS)
        late = [rank for rank in others if not self._has_finished(rank)]
        reports = {self.rank: own}
        for rank in others:
            with suppress(GradcliError):
                reports[rank] = load_report(
                    self._path(rank, "partial.json" if rank in late else "final.json")
                )
        merged = merge(dict(sorted(reports.items())), self.size)
        for rank in late:
            known = "only its last periodic save is" if rank in reports else "nothing from it is"
            merged.skipped.append(f"rank {rank} did not finish; {known} included")
            merged.complete = False
        shutil.rmtree(self.folder, ignore_errors=True)
        return merged


def _try_lock(file: IO[str]) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    with suppress(OSError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
