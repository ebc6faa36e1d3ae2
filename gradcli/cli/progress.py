"""What `gradcli run` prints and saves, while the script runs and at its end."""

from __future__ import annotations

import _thread
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from gradcli.cli.output import (
    Destination,
    exit_status,
    for_a_file,
    show_error,
    standard_error,
    view_for,
    write,
)
from gradcli.errors import GradcliError, count
from gradcli.render import SUFFIXES, render
from gradcli.render.view import View
from gradcli.report.disk import is_stream, write_text
from gradcli.report.model import Finding, Report

WAIT_FOR_SAVE = 30.0  # seconds
STILL_IN_SIGHT = 30  # seconds, within which the final report does not repeat a finding


class RunOutput:
    """Prints findings as they come, refreshes the saved reports, and writes the final one."""

    def __init__(self, destination: Destination, view: View) -> None:
        # The script may change folder, and replace `sys.stderr`.
        self.files = [path.absolute() for path in destination.out or ()]
        self.format, self.view, self._stream = destination.format, view, sys.stderr
        self._shown: list[tuple[Finding, float]] = []
        self._saving = _thread.allocate_lock()
        self._refreshed = [
            path
            for path in self.files
            if SUFFIXES[path.suffix.lower()] in ("json", "html") and not is_stream(path)
        ]

    @property
    def saves(self) -> bool:
        return bool(self._refreshed)

    @property
    def stream(self) -> TextIO:
        return standard_error(self._stream)

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process has a stream of its own."""
        return RunOutput, (Destination(self.format, self.files), self.view)

    def show(self, found: Finding) -> None:
        # Not sooner: a script that imports rich must find its random numbers as under Python.
        from gradcli.render.table import finding_text

        self._say(finding_text(found, view_for(self.stream)))
        self._shown.append((found, time.monotonic()))

    def withdraw(self, number: int) -> None:
        self._say(
            f"update: the rest of the run has ruled out {count(number, 'finding')} printed above"
        )

    def progress(self, text: str) -> None:
        if self.format == "table":
            with suppress(GradcliError):
                write(self.stream, f"{text}\n")

    def _say(self, text: str) -> None:
        if self.format == "table":
            with suppress(GradcliError):
                write(self.stream, f"\n{text}\n")

    def save(self, report: Report) -> None:
        """The files are written by a thread, so that a slow disk does not hold the job up."""
        if not self._saving.acquire(blocking=False):
            return
        try:
            report, view = replace(report, complete=False), for_a_file(self.view)
            texts = {p: render(report, SUFFIXES[p.suffix.lower()], view) for p in self._refreshed}
            _thread.start_new_thread(self._write, (texts,))
        except BaseException:
            self._saving.release()
            raise

    def _write(self, texts: dict[Path, str]) -> None:
        try:
            for path, text in texts.items():
                with suppress(GradcliError):  # the final save will say what is wrong
                    write_text(path, text)
        finally:
            self._saving.release()

    def wait(self) -> None:
        """Until the last save is on disk, or has taken too long."""
        if self._saving.acquire(timeout=WAIT_FOR_SAVE):
            self._saving.release()

    def finish(self, report: Report, error: GradcliError | None) -> int:
        self.wait()
        recent = [found for found, at in self._shown if time.monotonic() - at < STILL_IN_SIGHT]
        view = replace(self.view, already_shown=recent)
        kept = [] if report.steps or report.findings else [p for p in self.files if p.is_file()]
        report.skipped += [
            f"{path.name} was left as it is, since there is nothing to report" for path in kept
        ]
        try:
            files = [path for path in self.files if path not in kept]
            Destination(self.format, files).emit(report, view, self.stream)
        except GradcliError as failure:
            error = failure
        if error:
            show_error(error)
        return 2 if error else exit_status(report, view.fail_on)
