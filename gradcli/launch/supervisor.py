"""See a script through: show findings as they come, save as it goes, report however it ends."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Collection, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gradcli.drive.schedule import Schedule, StepLimit
from gradcli.errors import GradcliError
from gradcli.launch.exchange import join_exchange
from gradcli.launch.script import Script, exit_status, once_imported, wait_for_threads
from gradcli.launch.signals import surviving_sigterm
from gradcli.report.findings import identity
from gradcli.report.model import Finding, Report
from gradcli.runtime.boundary import outermost
from gradcli.spec.model import Spec

if TYPE_CHECKING:
    from gradcli.drive.training import Training

SAVE_SECONDS = 5.0
WAIT_FOR_RANKS = 60.0
WAIT_AFTER_FAILURE = 5.0


class Output(Protocol):
    def show(self, found: Finding) -> None: ...
    def withdraw(self, number: int) -> None: ...
    def save(self, report: Report) -> None: ...

    def finish(
        self, report: Report, shown: Collection[Hashable], error: GradcliError | None
    ) -> int:
        """Returns the exit status."""


class Supervisor:
    def __init__(
        self,
        script: Script,
        spec: Spec,
        schedule: Schedule,
        output: Output,
        stop_at: str,
        save_fault: Path | None,
    ) -> None:
        """`stop_at` is the level of finding that stops the script."""
        self.script, self.spec, self.schedule, self.output = script, spec, schedule, output
        self.stop_at, self.save_fault, self._stopped = stop_at, save_fault, False
        self.pid = os.getpid()
        self.exchange = join_exchange()
        self.training: Training | None = None
        self.shown: set[Hashable] = set()
        self._observers = ExitStack()
        self._next_save = 0.0
        self._ending = threading.Lock()

    def run(self) -> int:
        with surviving_sigterm(self._last_words, watchdog=bool(self.exchange)):
            with self._observers, once_imported("torch", self._observe):
                status = self._execute()
            if os.getpid() != self.pid:
                return status
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            verdict = self._finish(finished=status == 0) if self._ending.acquire(False) else 2
            return status or verdict

    def _execute(self) -> int:
        status, threads = 0, threading.enumerate()
        try:
            outermost(self.script.execute)
        except StepLimit:
            self._stopped = True
            return 0
        except BaseException as error:
            status = exit_status(error)
        try:
            wait_for_threads(threads)
        except KeyboardInterrupt as error:
            return exit_status(error)
        return status

    def _last_words(self, in_main_thread: bool) -> bool:
        if os.getpid() == self.pid:
            if not self._ending.acquire(False):
                return False
            with suppress(Exception):
                if in_main_thread:
                    self._observers.close()
                self._finish(finished=False)
        return True

    def _observe(self) -> None:
        from gradcli.drive.inspection import recorder_for
        from gradcli.drive.training import Training
        from gradcli.runtime import sites

        sites.claim(self.script.file)
        self.training = Training(
            recorder_for(self.spec), self.schedule, self.spec.expect, None, self.save_fault
        )
        self.training.on_pass = self._progress
        self._observers.enter_context(self.training.observing())

    def _report(self) -> Report:
        command = self.script.command
        source: dict[str, Any] = {
            "command": "run",
            "script": command,
            "max_steps": self.schedule.max_steps,
        }
        if self.training is None:
            skipped = ["the script never imported torch, so nothing was checked"]
            return Report(source, [], [], skipped, complete=False)
        launcher = f"torchrun --nproc-per-node {self.exchange.size} -m " if self.exchange else ""
        rerun = f"run `{launcher}gradcli run --trace-step {{}} {command}`"
        return self.training.report(source, self.spec.allow, rerun)

    def _progress(self, measured: bool) -> None:
        due = time.monotonic() >= self._next_save
        if not measured and not due:
            return
        report, exchange = self._report(), self.exchange
        fresh = [found for found in report.failures("warning") if identity(found) not in self.shown]
        for found in fresh:
            self.shown.add(identity(found))
            self.output.show(replace(found, ranks=[exchange.rank] if exchange else []))
        if fresh or due:
            started = time.monotonic()
            with suppress(GradcliError):  # the final save will say what is wrong
                if exchange:
                    exchange.hand_in(report, final=False)
                if not exchange or exchange.rank == 0:
                    self.output.save(report)
            now = time.monotonic()
            self._next_save = now + max(SAVE_SECONDS, 200 * (now - started))
        if report.failures(self.stop_at):
            raise StepLimit

    def _finish(self, finished: bool) -> int:
        if self.training:
            self.training.end(finished, self._stopped)
        report, unmatched = self._report(), None
        if self.training and self.training.timeline.passes:
            try:
                self.training.require_matches()
            except GradcliError as error:
                unmatched, report.complete = error, False
                report.skipped.append(error.message)
        if withdrawn := self.shown - set(map(identity, report.findings)):
            self.output.withdraw(len(withdrawn))
        if exchange := self.exchange:
            report.source["printed"] = [str(each) for each in self.shown]
            exchange.hand_in(report, final=True)
            if not exchange.is_to_report(finished):
                return 0  # torchrun would take a verdict for a crash, and kill the rest
            report = exchange.gather(report, WAIT_FOR_RANKS if finished else WAIT_AFTER_FAILURE)
            printed = report.source.pop("printed")
            self.shown.update(key for key in map(identity, report.findings) if str(key) in printed)
        return self.output.finish(report, self.shown, unmatched)
