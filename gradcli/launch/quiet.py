"""The output of a run that is only compared: it shows nothing, and notes what it could not see."""

from __future__ import annotations

from pathlib import Path

from gradcli.errors import GradcliError
from gradcli.report.model import Finding, Report


class QuietOutput:
    """A supervisor's `Output` under `diff --run`."""

    saves = False

    def __init__(self, path: Path) -> None:
        self._path = path

    def show(self, found: Finding) -> None:
        pass

    def withdraw(self, number: int) -> None:
        pass

    def progress(self, text: str) -> None:
        pass

    def save(self, report: Report) -> None:
        pass

    def wait(self) -> None:
        pass

    def finish(self, report: Report, error: GradcliError | None) -> int:
        if not report.complete:
            self._path.write_text(next(iter(report.skipped), "it was not seen whole"), "utf-8")
        return 0

    def gaps(self) -> list[str]:
        """Afterwards, in the process that compares: why the run was not seen whole, if so."""
        return [self._path.read_text("utf-8")] if self._path.exists() else []
