"""See a script through: show findings as they come, save as it goes, report however it ends."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gradcli.drive.schedule import Schedule, StepLimit
from gradcli.errors import GradcliError
from gradcli.launch.boards import Folder
from gradcli.launch.children import Children
from gradcli.launch.exchange import Exchange, gather, join_peers
from gradcli.launch.gathering import whole
from gradcli.launch.script import Script, exit_status, once_imported, wait_for_threads
from gradcli.launch.signals import surviving_signals
from gradcli.report.codec import to_data
from gradcli.report.findings import identity
from gradcli.report.model import Finding, Report
from gradcli.report.ranks import is_echo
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

    def finish(self, report: Report, error: GradcliError | None) -> int:
        """Returns the exit status."""


@dataclass
class Settings:
    """What the command line asks for. A child process is sent the same."""

    script: Script
    spec: Spec
    schedule: Schedule
    output: Output
    stop_at: str  # the level of finding that stops the script
    save_fault: Path | None

    def in_child(self, folder: Path) -> Supervisor:
        return Supervisor(self, folder)


class Supervisor:
    def __init__(self, settings: Settings, family: Path | None = None) -> None:
        """`family` is the folder in which a child process hands in its report."""
        self.settings, self.output, self.is_child = settings, settings.output, family is not None
        self.pid = os.getpid()
        slot = f"{time.time_ns()}-{self.pid}"
        self.exchange = Exchange(Folder(family), slot) if family else join_peers()
        self.children = Children(partial(bytes, pickle.dumps(settings)), family)
        self.training: Training | None = None
        self.shown: set[Hashable] = set()
        self.stopped = self._failed_fast = False
        self._advice: GradcliError | None = None
        self._observers = ExitStack()
        self._next_save = 0.0
        self._ending = threading.Lock()

    def run(self, script: Script) -> int:
        with ExitStack() as stack:
            stack.enter_context(self.supervising())
            stack.enter_context(self.children.followed(stack.close))
            status = self._execute(script)
            verdict = self.conclude(finished=status == 0) if os.getpid() == self.pid else 0
        return status or verdict

    @contextmanager
    def supervising(self) -> Iterator[None]:
        with surviving_signals(self._last_words, watchdog=bool(self.exchange)), self._observers:
            self._observers.enter_context(once_imported("torch", self._observe))
            yield

    def conclude(self, finished: bool) -> int:
        self._observers.close()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        return self._finish(finished) if self._ending.acquire(False) else 2

    def _execute(self, script: Script) -> int:
        status, threads = 0, threading.enumerate()
        try:
            outermost(script.execute)
        except StepLimit:
            self.stopped = True
            return 0
        except BaseException as error:
            status = exit_status(error)
            self._advice = script.advice(error)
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
        from gradcli.drive.training import Training
        from gradcli.runtime import sites
        from gradcli.trace.recorder import recorder_for

        given = self.settings
        sites.claim(given.script.file)
        recorder = recorder_for(given.spec)
        self.training = Training(
            recorder, given.schedule, given.spec.expect, None, given.save_fault
        )
        self.training.on_pass = self._progress
        if self.is_child:
            self.training.observer.registry.adopt_existing()
        self._observers.enter_context(self.training.observing())

    @property
    def _rerun(self) -> str:
        peers = self.exchange.peers if self.exchange else 0
        launcher = f"torchrun --nproc-per-node {peers} -m " * bool(peers)
        return f"run `{launcher}gradcli run --trace-step {{}} {self.settings.script.command}`"

    def _report(self) -> Report:
        command, exchange = self.settings.script.command, self.exchange
        source: dict[str, Any] = {
            "command": "run",
            "script": command,
            "max_steps": self.settings.schedule.max_steps,
        }
        if self.training is None:
            skipped = ["the script never imported torch, so nothing was checked"]
            return Report(source, [], [], skipped, complete=False)
        peers = exchange.peers if exchange else 0
        if rank := self.training.observer.replicas.rank:
            source["rank"], source["world"] = rank
        elif exchange and peers:  # they share a launcher and no process group
            source["rank"], source["world"] = int(exchange.slot), peers
        return self.training.report(source, self.settings.spec.allow, self._rerun)

    def _has_news(self) -> bool:
        assert self.training
        found = self.training.findings(self.settings.spec.allow, self._rerun)
        return any(each.severity != "info" and identity(each) not in self.shown for each in found)

    def _progress(self, measured: bool) -> None:
        due = time.monotonic() >= self._next_save
        if not due and not (measured and self._has_news()):
            return
        report = self._report()
        ranks = [report.source["rank"]] if "rank" in report.source else []
        fresh = [found for found in report.failures("warning") if identity(found) not in self.shown]
        for found in fresh:
            self.shown.add(identity(found))
            if not (ranks and is_echo(found)):
                self.output.show(replace(found, ranks=ranks))
        if fresh or due:
            started = time.monotonic()
            with suppress(GradcliError):  # the final save will say what is wrong
                if self.exchange:
                    self.exchange.hand_in([report], final=False)
                if not any(ranks):
                    self.output.save(report)
            now = time.monotonic()
            self._next_save = now + max(SAVE_SECONDS, 200 * (now - started))
        if report.failures(self.settings.stop_at):
            self._failed_fast = True
            raise StepLimit

    def _final_report(self, finished: bool) -> tuple[Report, GradcliError | None]:
        if self.training:
            self.training.end(finished, self.stopped)
        report, unmatched = self._report(), None
        if self.training and self.training.timeline.passes:
            if self.training.observer.replicas.rank:
                report.source["replica"] = to_data(self.training.timeline.replicas.result())
            try:
                self.training.require_matches()
            except GradcliError as error:
                unmatched, report.complete = error, False
                report.skipped.append(error.message)
        if withdrawn := self.shown - set(map(identity, report.findings)):
            self.output.withdraw(len(withdrawn))
        return report, unmatched

    def _finish(self, finished: bool) -> int:
        report, unmatched = self._final_report(finished)
        reports, exchange = [report], self.exchange
        patience = WAIT_FOR_RANKS if finished and not self.stopped else WAIT_AFTER_FAILURE
        if (board := self.children.board) and not self.is_child:
            self.children.end(all_of_them=False)
            gather(board, board.slots(), patience)
            self.children.end(all_of_them=self.stopped)  # one may wait in a collective for good
            reports += gather(board, board.slots(), WAIT_AFTER_FAILURE * self.stopped)
            board.close()
        if exchange:
            exchange.hand_in(reports, final=True)
            if self.is_child:
                return 0
            if not exchange.is_to_report(finished):
                return int(self._failed_fast)  # torchrun ends the other ranks when one fails
            reports = exchange.gather(reports, patience)
        report = whole(reports, self.settings.spec.allow)
        return self.output.finish(report, unmatched or self._advice)
