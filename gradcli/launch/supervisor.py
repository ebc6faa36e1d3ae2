"""See a script through: print findings as they come, save as it goes, report however it ends."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gradcli.cli.options import WatchOptions
from gradcli.cli.output import Destination, exit_status, view_for, write
from gradcli.cli.process import show_error
from gradcli.errors import GradcliError, count
from gradcli.launch import script as scripts
from gradcli.launch.exchange import join_exchange
from gradcli.render.table import add_finding
from gradcli.render.terminal import Page
from gradcli.render.view import View
from gradcli.report.allow import Allowance
from gradcli.report.findings import identity
from gradcli.report.model import Report
from gradcli.runtime.boundary import outermost

if TYPE_CHECKING:
    from gradcli.drive.training import Training

SAVE_SECONDS = 5.0
WAIT_FOR_RANKS = 60.0
WAIT_AFTER_FAILURE = 5.0


class Supervisor:
    def __init__(
        self,
        script: scripts.Script,
        command: str,
        looking: WatchOptions,
        destination: Destination,
        view: View,
        max_steps: int | None,
        trace_step: int | None,
    ) -> None:
        self.script, self.command, self.looking, self.view = script, command, looking, view
        self.max_steps, self.trace_step = max_steps, trace_step
        # The script may change folder, and replace `sys.stderr`.
        self.destination = replace(
            destination, out=[path.absolute() for path in destination.out or ()]
        )
        self.stream, self.pid = sys.stderr, os.getpid()
        self.exchange = join_exchange()
        self.training: Training | None = None
        self.printed: set[Hashable] = set()
        self._observers = ExitStack()
        self._next_save = 0.0
        self._ending = threading.Lock()
        self._status = 2

    def run(self) -> int:
        status, finished = 0, False
        with self._surviving_sigterm():
            try:
                with (
                    self._observers,
                    scripts.once_imported("torch", self._observe),
                ):
                    outermost(self.script.execute)
                finished = True
            except scripts.StepLimit:
                finished = True
            except BaseException as error:
                status = scripts.exit_status(error)
                finished = status == 0
            if os.getpid() == self.pid:
                with suppress(OSError, ValueError):
                    sys.stdout.flush()
                self._finish(finished)
                return status or self._status
        return status

    def _observe(self) -> None:
        from gradcli.drive.schedule import Schedule
        from gradcli.drive.summary import training_report
        from gradcli.drive.training import Training
        from gradcli.trace.recorder import Recorder

        looking, self._report_of = self.looking, training_report
        recorder = Recorder(
            looking.watch or (), looking.activations, looking.values, looking.verify
        )
        self.training = Training(recorder, Schedule(self.trace_step, self.max_steps))
        self.training.on_pass = self._progress
        self._observers.enter_context(self.training.observing())

    def _report(self, final: bool, finished: bool = False) -> Report:
        source: dict[str, Any] = {
            "command": "run",
            "script": self.command,
            "max_steps": self.max_steps,
        }
        if self.training is None:
            return Report(
                source, [], [], ["the script never imported torch, so nothing was checked"], False
            )
        launcher = f"torchrun --nproc-per-node {self.exchange.size} -m " if self.exchange else ""
        rerun = f"run `{launcher}gradcli run --trace-step {{}} {self.command}`"
        allow = [Allowance(parameters=(glob,)) for glob in self.looking.allow or ()]
        return self._report_of(self.training, source, allow, rerun, final, finished)

    def _progress(self, audited: bool) -> None:
        due = time.monotonic() >= self._next_save
        if not audited and not due:
            return
        report = self._report(final=False)
        fresh = [
            found for found in report.failures("warning") if identity(found) not in self.printed
        ]
        for found in fresh:
            self.printed.add(identity(found))
            if self.destination.format == "table":
                page = Page(view_for(self.stream))
                add_finding(
                    page, replace(found, ranks=[self.exchange.rank] if self.exchange else [])
                )
                write(self.stream, f"\n{page.text()}\n")
        if fresh or due:
            started = time.monotonic()
            with suppress(GradcliError):  # the final save will say what is wrong
                self._save(report)
            self._next_save = time.monotonic() + max(
                SAVE_SECONDS, 200 * (time.monotonic() - started)
            )

    def _save(self, report: Report) -> None:
        if self.exchange:
            self.exchange.hand_in(report, final=False)
        if not self.exchange or self.exchange.rank == 0:
            saved = [path for path in self.destination.out or () if path.suffix.lower() == ".json"]
            replace(self.destination, out=saved).save(report, self.view)

    def _finish(self, finished: bool) -> None:
        if not self._ending.acquire(blocking=False):
            return
        report = self._report(final=True, finished=finished)
        unmatched = None
        if self.training and self.training.passes:
            try:
                self.training.recorder.watcher.require_matches()
            except GradcliError as error:
                unmatched, report.complete = error, False
                report.skipped.append(error.message)
        withdrawn = self.printed - set(map(identity, report.findings))
        if withdrawn and self.destination.format == "table":
            earlier = count(len(withdrawn), "finding")
            write(self.stream, f"\nwithdrawn: {earlier} above, given the rest of the run\n")
        if exchange := self.exchange:
            report.source["printed"] = [str(each) for each in self.printed]
            exchange.hand_in(report, final=True)
            if not exchange.is_to_report(finished):
                # No verdict of its own: torchrun would take that for a crash, and kill the rest.
                self._status = 0
                return
            report = exchange.gather(report, WAIT_FOR_RANKS if finished else WAIT_AFTER_FAILURE)
            shown = report.source.pop("printed")
            self.printed |= {
                identity(found) for found in report.findings if str(identity(found)) in shown
            }
        self.destination.emit(report, replace(self.view, printed=self.printed), self.stream)
        if unmatched:
            show_error(unmatched)
        self._status = exit_status(report, self.view.fail_on)

    @contextmanager
    def _surviving_sigterm(self) -> Iterator[None]:
        """Report, then die of the signal as the script would have."""
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            yield
            return

        def terminated(*_: object) -> None:
            if signal.getsignal(signal.SIGTERM) is not terminated:
                return  # the script's own handler has called this one, and decides what happens
            if os.getpid() == self.pid:
                if self._ending.locked():
                    return  # it is about to exit
                with suppress(Exception):
                    self._observers.close()
                    self._finish(finished=False)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

        signal.signal(signal.SIGTERM, terminated)
        if self.exchange:
            self._start_watchdog(terminated)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) is terminated:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _start_watchdog(self, handler: object) -> None:
        """Python cannot run a handler while the script is stuck in a collective. A thread can."""
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

        def watch() -> None:
            while signal.SIGTERM not in os.read(reading, 64):
                pass
            time.sleep(1)
            if signal.getsignal(signal.SIGTERM) is handler and not self._ending.locked():
                with suppress(Exception):
                    self._finish(finished=False)
                os._exit(128 + signal.SIGTERM)

        threading.Thread(target=watch, name="gradcli-watchdog", daemon=True).start()
