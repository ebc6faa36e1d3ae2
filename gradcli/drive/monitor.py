"""What is done for the user while a loop runs: show findings, save, and stop at a fault."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

from gradcli.diagnose.compare.merging import is_echo
from gradcli.drive.board import Board
from gradcli.drive.schedule import StepLimit
from gradcli.drive.training import Training
from gradcli.report.findings import identity
from gradcli.report.model import FAILING, Finding
from gradcli.trace.frames import FrameKeeper

SAVE_SECONDS = 5.0
SAVE_SHARE = 0.005  # of the job's time, at most, that saving takes


class Monitor:
    """Hears of each backward pass, under `run`, `record` and the cell magic."""

    def __init__(
        self,
        training: Training,
        findings: Callable[[], list[Finding]],
        show: Callable[[Finding], None],
        save: Callable[[], None],
        stop_at: str = "never",
        tensorboard: Path | None = None,
        keeper: FrameKeeper | None = None,
    ) -> None:
        """`stop_at` is the level of finding that stops the loop. `keeper` is for `--pdb`."""
        self._training, self._findings, self._show, self._save = training, findings, show, save
        self._stop_at, self._keeper = stop_at, keeper
        self.has_stopped = False
        self._shown: dict[Hashable, Finding] = {}
        self._next_save = 0.0
        self._board = tensorboard and Board(tensorboard, lambda: not self._rank)
        if self._board:
            training.timeline.sinks.append(self._board.add_step)
        training.on_pass = self._after_pass
        if keeper or stop_at != "never":  # the user is waiting for a fault
            training.hooks.modes.tape_may_rest = False

    @property
    def _rank(self) -> int:
        return self._training.rank[0] if self._training.rank else 0

    def _after_pass(self, may_have_news: bool) -> None:
        started = time.monotonic()
        is_due = started >= self._next_save
        if not (is_due or may_have_news):
            return
        if self._keeper:
            self._keeper.keep_loop()
        findings = self._findings()
        self._stop_if_failed(findings)
        urgent = (each for each in findings if each.severity != "info" or each.code == "spike")
        news = [each for each in urgent if identity(each) not in self._shown]
        for found in news:
            self._announce(found)
        if news or is_due:
            self._save()
            now = time.monotonic()
            self._next_save = now + max(SAVE_SECONDS, (now - started) / SAVE_SHARE)

    def _stop_if_failed(self, findings: list[Finding]) -> None:
        debugs = self._keeper and not self._training.rank
        levels = FAILING[self._stop_at] or FAILING["error" if debugs else "never"]
        if any(each.severity in levels for each in findings):
            self.has_stopped = True
            self._training.replays.pin()
            raise StepLimit

    def _announce(self, found: Finding) -> None:
        self._shown[identity(found)] = found
        if self._board:
            self._board.add_finding(found)
        if not (self._rank and (is_echo(found) or found.code == "spike")):  # rank 0 shows it
            self._show(replace(found, ranks=[self._rank] if self._training.rank else []))

    def count_withdrawn(self) -> int:
        """At the end: how many errors and warnings that were shown no longer stand."""
        alarms = {key for key, found in self._shown.items() if found.severity != "info"}
        return len(alarms - set(map(identity, self._findings())))

    def close(self, in_a_hurry: bool = False) -> list[str]:
        """Write the last findings for TensorBoard. Return a note on what could not be written."""
        board, self._board = self._board, None
        if not board:
            return []
        for found in self._findings():
            if self._shown.get(identity(found)) != found:
                board.add_finding(found)
        note = board.close(patience=3.0) if in_a_hurry else board.close()
        return [note] if note else []
