"""What `gradcli run` prints and saves, while the script runs and at its end."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, TextIO

from gradcli.cli.output import Destination, exit_status, show_error, standard_error, view_for, write
from gradcli.errors import GradcliError, count
from gradcli.render.view import View
from gradcli.report.model import Finding, Report

STILL_IN_SIGHT = 30  # seconds, within which the final report does not repeat a finding


class RunOutput:
    """Prints findings as they come, keeps the JSON report current, and writes the final one."""

    def __init__(self, destination: Destination, view: View) -> None:
        # The script may change folder, and replace `sys.stderr`.
        self.files = [path.absolute() for path in destination.out or ()]
        self.format, self.view, self._stream = destination.format, view, sys.stderr
        self._shown: list[tuple[Finding, float]] = []

    @property
    def stream(self) -> TextIO:
        return standard_error(self._stream)

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process has a stream of its own."""
        return RunOutput, (Destination(self.format, self.files), self.view)

    def show(self, found: Finding) -> None:
        # Not sooner: a script that imports rich must find its random numbers as under Python.
        from gradcli.render.table import add_finding
        from gradcli.render.terminal import Page

        page = Page(view_for(self.stream))
        add_finding(page, found)
        self._say(page.text())
        self._shown.append((found, time.monotonic()))

    def withdraw(self, number: int) -> None:
        self._say(f"withdrawn: {count(number, 'finding')} above, given the rest of the run")

    def progress(self, text: str) -> None:
        if self.format == "table":
            with suppress(GradcliError):
                write(self.stream, f"{text}\n")

    def _say(self, text: str) -> None:
        if self.format == "table":
            with suppress(GradcliError):
                write(self.stream, f"\n{text}\n")

    def save(self, report: Report) -> None:
        reports = [path for path in self.files if path.suffix.lower() == ".json"]
        Destination(self.format, reports).save(replace(report, complete=False), self.view)

    def finish(self, report: Report, error: GradcliError | None) -> int:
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
