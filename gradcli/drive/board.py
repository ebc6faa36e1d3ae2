"""`--tensorboard`: hand each step's figures to a process that writes them.

The job only appends to a local file. So a slow disk never holds it up, and it never imports
TensorBoard, which may bring TensorFlow along.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradcli.errors import GradcliError, require_package
from gradcli.facts.events import ParamInfo
from gradcli.facts.records import StepRecord
from gradcli.render import words
from gradcli.report.model import Finding, joint_norm
from gradcli.report.names import parent

MODULES_EVERY, FIRST_STEPS = 50, 10
FLUSH_SECONDS, WAIT_SECONDS = 0.5, 30.0


def board_folder(folder: Path) -> Path:
    """Refuse before the job starts what could not be written."""
    require_package("tensorboard", "tensorboard", "--tensorboard")
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise GradcliError(f"--tensorboard: cannot write in {folder}", "name another folder")
    return folder.absolute()


class Board:
    """A sink of step records and findings. Of several ranks, only the first writes."""

    def __init__(self, folder: Path, is_first_rank: Callable[[], bool]) -> None:
        self._folder, self._is_first_rank = folder, is_first_rank
        self._lines: list[list[Any]] = []
        self._next_flush = 0.0
        self._spool: Path | None = None
        self._writer: subprocess.Popen[bytes] | None = None
        self._failure = ""

    def add_step(self, record: StepRecord) -> None:
        figures = {"loss": record.loss, "grad_norm": record.grad_norm, "lr": record.highest_rate}
        if record.skipped:
            figures["grad_norm"] = None
        elif record.step < FIRST_STEPS or not record.step % MODULES_EVERY:
            norms = _by_module(record.grad_norms)
            figures |= {f"grad_norm/{name}": joint_norm(each) for name, each in norms.items()}
        ratios = _by_module(record.update_ratios)
        figures |= {f"update_ratio/{name}": max(each) for name, each in ratios.items()}
        self._lines.append([record.step, figures])
        if time.monotonic() >= self._next_flush:
            self._flush()

    def add_finding(self, found: Finding) -> None:
        place = found.location
        lines = [f"{found.severity}[{found.code}]: {words.headline(found)}"]
        lines += [f"{place}: {place.source.strip()}"] if place else []
        text = "\n".join([*lines, *words.details(found)])
        # Indented, it is a block of code, and nothing in it is read as Markdown.
        block = "".join(f"    {line}\n" for line in words.printable(text).split("\n"))
        self._lines.append([found.step, {f"findings/{found.code}": block}])
        self._flush()

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        self._next_flush = time.monotonic() + FLUSH_SECONDS
        if self._failure or not self._is_first_rank():
            return
        try:
            spool = self._spool = self._spool or Path(tempfile.mkdtemp(prefix="gradcli-"))
            with (spool / "figures").open("a", encoding="utf-8") as file:
                file.write(json.dumps(lines) + "\n")
            if self._writer is None:
                self._writer = self._start_writer(spool)
        except OSError as error:
            self._failure = str(error)

    def _start_writer(self, spool: Path) -> subprocess.Popen[bytes]:
        with (spool / "errors").open("wb") as errors:
            return subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "gradcli.drive.board_writer",
                    spool / "figures",
                    self._folder,
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,  # so that Ctrl-C loses no figures
            )

    def close(self, patience: float = WAIT_SECONDS) -> str | None:
        """Wait for the writer, and return a note if not all was written."""
        if self._lines or self._writer:
            self._lines.append([])  # which tells the writer that this is all
            self._flush()
        if self._writer and self._spool:
            with suppress(subprocess.TimeoutExpired):
                self._writer.wait(patience)
            if self._writer.poll() != 0:
                self._writer.kill()
                errors = (self._spool / "errors").read_text("utf-8", "replace").splitlines()
                timed_out = self._writer.returncode is None or not errors
                self._failure = self._failure or ("it took too long" if timed_out else errors[-1])
            shutil.rmtree(self._spool, ignore_errors=True)
        return (
            f"not all figures were written for TensorBoard: {self._failure}"
            if self._failure
            else None
        )


def _by_module(figures: Mapping[ParamInfo, float]) -> dict[str, list[float]]:
    modules = defaultdict(list)
    for param, figure in figures.items():
        modules[parent(param.name) or param.name].append(figure)
    return modules
