"""See a script through: show findings as they come, save as it goes, report however it ends."""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from gradcli.diagnose.advice import Advice
from gradcli.diagnose.compare.jobs import whole, without_bystanders
from gradcli.drive.debug import DebugLog
from gradcli.drive.schedule import Schedule, StepLimit
from gradcli.errors import GradcliError
from gradcli.facts.ending import Ending
from gradcli.facts.requests import DigestRequest
from gradcli.facts.stacks import paths_relative_to
from gradcli.launch.children import STOP_SIGNAL, Children, Family
from gradcli.launch.exchange import Exchange, gather, join_peers
from gradcli.launch.report_store import FolderStore
from gradcli.launch.script import Script, exit_status, once_imported, wait_for_threads
from gradcli.launch.seeding import sources_fixed
from gradcli.launch.shadows import Shadows
from gradcli.launch.signals import default_handlers, surviving_signals
from gradcli.launch.targets import Target
from gradcli.report.codec import to_data
from gradcli.report.model import Finding, Report
from gradcli.runtime.boundary import outermost
from gradcli.runtime.patching import patched
from gradcli.spec.model import Spec

if TYPE_CHECKING:
    from gradcli.drive.monitor import Monitor
    from gradcli.drive.training import Training
    from gradcli.experiment.sandbox import Sandbox
    from gradcli.trace.frames import FrameKeeper

NO_TRAINING = "no Python process of the command computed a gradient"
WAIT_FOR_RANKS = 60.0
WAIT_AFTER_FAILURE = 5.0
REPLAY_AFTER_SIGNAL = 5.0  # seconds; whoever sent it will not wait long


class Output(Protocol):
    """Where the findings and the report of a run go."""

    @property
    def saves(self) -> bool:
        """Whether it wants reports while the script runs."""

    def show(self, found: Finding) -> None: ...
    def withdraw(self, number: int) -> None: ...
    def progress(self, text: str) -> None: ...
    def save(self, report: Report) -> None: ...
    def wait(self) -> None: ...

    def finish(self, report: Report, error: GradcliError | None) -> int:
        """Returns the exit status."""


@dataclass
class Settings:
    """What the command line asks for. A child process is sent the same."""

    script: Target
    spec: Spec
    schedule: Schedule
    output: Output
    stop_at: str = "never"  # the level of finding that stops the script
    save_fault: Path | None = None
    probe: bool = False
    pdb: bool = False
    tensorboard: Path | None = None
    digests: DigestRequest | None = None  # under `diff --run`
    folder: str = field(default_factory=os.getcwd)  # that paths in the report are relative to

    def in_child(self, family: Family) -> Supervisor:
        return Supervisor(self, family)


def _ending_by(error: BaseException | None) -> Ending:
    if isinstance(error, StepLimit):
        return Ending(stopped=True)
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return Ending()
    if isinstance(error, KeyboardInterrupt):
        return Ending(interruption="it was interrupted")
    if isinstance(error, SystemExit):
        return Ending(interruption="the script exited with an error")
    return Ending(interruption=f"the script raised {type(error).__name__}")


class Supervisor:
    """Runs one process of a script, and writes or hands in that process's report."""

    def __init__(self, settings: Settings, family: Family | None = None) -> None:
        """`family` is given in a child process."""
        self.settings, self.output, self.is_child = settings, settings.output, family is not None
        self.pid = os.getpid()
        DebugLog()  # which refuses a bad setting before the script starts
        slot = f"{time.time_ns()}-{self.pid}"
        self.exchange = Exchange(FolderStore(family.folder), slot) if family else join_peers()
        self.children = Children(pickle.dumps(settings), family)
        self.training: Training | None = None
        self._monitor: Monitor | None = None
        self._keeper: FrameKeeper | None = None
        self._notes: list[str] = []
        self.ending: Ending | None = None
        self.interrupted = self._stopping = False
        self._advice: GradcliError | None = None
        self._observers = ExitStack()
        self._sandbox = ExitStack()
        self._keeping = ExitStack()  # which outlasts the observers, for the sake of replays
        self._reporting = threading.Lock()
        self._shadows = Shadows()

    @property
    def failed_fast(self) -> bool:
        return bool(self._monitor and self._monitor.has_stopped)

    def run(self, owns_process: bool) -> int:
        """Return the exit status. With `owns_process`, the exit handlers are run here too."""
        with ExitStack() as stack:
            stack.enter_context(self.supervising())
            stack.enter_context(self.children.followed(stack.close))
            status, error = self._execute(self.settings.script)
            verdict = self.conclude(error, owns_process) if os.getpid() == self.pid else 0
        self.interrupted = isinstance(error, KeyboardInterrupt)
        return status or verdict

    @contextmanager
    def supervising(self) -> Iterator[None]:
        with (
            paths_relative_to(self.settings.folder),
            surviving_signals(self._last_words),
            patched(os, "_exit", self._reporting_first(os._exit)),
            self._keeping,
            self._observers,
        ):
            given = self.settings
            may_stop = given.schedule.max_steps or given.stop_at != "never" or given.pdb
            if may_stop and STOP_SIGNAL and not self.is_child:
                self._observers.enter_context(default_handlers({STOP_SIGNAL: self._child_stopped}))
            if self.settings.digests:
                self._observers.enter_context(sources_fixed(self.settings.digests))
            self._observers.enter_context(once_imported("torch", self._torch_imported))
            yield

    def _child_stopped(self, *_: object) -> None:
        """The script would wait in vain for that child's results, so it is stopped too."""
        if self.children.family and not (self._stopping or self.failed_fast):
            self._stopping = True
            raise StepLimit

    def _execute(self, script: Target) -> tuple[int, BaseException | None]:
        """Return the status that Python would, and the exception that ended the script."""
        status, ended_by, threads = 0, None, threading.enumerate()
        if isinstance(script, Script):
            self._shadows.cast_by(script.folder)
        try:
            try:
                outermost(script.execute)
            except StepLimit:
                raise
            except BaseException as error:
                self._advice, ended_by = script.advice(error), error
                status = 2 if self._advice is error else exit_status(error)
            wait_for_threads(threads)
            self._stopping = True
        except StepLimit as stop:
            self._stopping = True
            return 0, stop.with_traceback(None)
        except KeyboardInterrupt as error:
            return exit_status(error), error
        return status, ended_by

    def conclude(
        self, error: BaseException | None, owns_process: bool, handlers_have_run: bool = False
    ) -> int:
        """Once the script's own code has returned or raised: see it out, replay and report."""
        ending = self._end(_ending_by(error))
        if ending.stopped and (family := self.children.family) and not self.is_child:
            store = FolderStore(family.folder)
            gather(store, store.slots(), WAIT_AFTER_FAILURE)
            self.children.terminate(all_of_them=True)  # one may wait in a collective for good
        if owns_process and not handlers_have_run:
            self.children.dismiss_daemons()
            if self.training and self.training.has_replays:
                self.training.prepare_for_exit_handlers()
            atexit._run_exitfuncs()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        self._replay(owns_process)
        if self._keeper and not isinstance(error, KeyboardInterrupt):
            self._notes += self._debug()
        return self._finish(ending) if self._reporting.acquire(False) else 2

    def _end(self, ending: Ending, in_main_thread: bool = True) -> Ending:
        """Stop observing, unless that has happened, and return how the run has ended."""
        if self.ending is None:
            self.ending = ending
            if in_main_thread:
                self._observers.close()
            if self.training:
                self.ending = self.training.end(ending)
            if self._monitor and (withdrawn := self._monitor.count_withdrawn()):
                self.output.withdraw(withdrawn)
        return self.ending

    def _replay(self, owns_process: bool, most_seconds: float | None = None) -> None:
        if self.training and self.training.has_replays:
            from gradcli.experiment.sandbox import Sandbox

            self.output.wait()
            self._save()  # in case the process does not outlast the replay
            self.output.wait()
            with self._sandbox:
                sandbox = self._sandbox.enter_context(Sandbox(owns_process, most_seconds))
                self.training.replay(sandbox, partial(self._show_progress, sandbox))

    def _show_progress(self, sandbox: Sandbox, text: str) -> None:
        with sandbox.lifted():
            self.output.progress(text)

    def _last_words(self, number: int, in_main_thread: bool) -> bool:
        ending = Ending(
            interruption=f"it was ended by {signal.Signals(number).name}", by_signal=True
        )
        if self.is_child and self.children.family and self.children.family.has_dismissed(self.pid):
            ending = Ending(terminated=True, by_signal=True)
        return self._report_at_once(ending, in_main_thread) is not None

    def _reporting_first(self, exit_now: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        """Stand in for `os._exit`, after which no code of gradcli's would run."""

        def report_and_exit(status: int) -> NoReturn:
            if os.getpid() == self.pid:
                in_main_thread = threading.current_thread() is threading.main_thread()
                verdict = self._report_at_once(_ending_by(SystemExit(status)), in_main_thread)
                status = status or verdict or 0
            exit_now(status)

        return report_and_exit

    def _report_at_once(self, ending: Ending, in_main_thread: bool) -> int | None:
        """The process is about to end. Return the verdict, or None if a report is under way."""
        if not self._reporting.acquire(False):
            return None
        with suppress(Exception):
            self._sandbox.close()
            ending = self._end(ending, in_main_thread)
            self._replay(owns_process=False, most_seconds=REPLAY_AFTER_SIGNAL)
            return self._finish(ending)
        return 2

    def _torch_imported(self) -> None:
        with self._shadows.lifted():
            self._observe()

    def _observe(self) -> None:
        from gradcli.drive.monitor import Monitor
        from gradcli.drive.training import Training
        from gradcli.runtime import callsites
        from gradcli.trace.frames import FrameKeeper
        from gradcli.trace.recorder import recorder_for

        given = self.settings
        if given.script.file:
            callsites.claim(given.script.file)
        if given.pdb:
            self._keeper = FrameKeeper()
            self._keeping.enter_context(self._keeper.keeping())
        recorder = recorder_for(given.spec)
        self.training = Training(
            recorder, given.schedule, given.spec.expect, None, given.save_fault, given.probe
        )
        if given.digests:
            self.training.write_digests(given.digests)
        else:
            self._monitor = Monitor(
                self.training,
                self._findings,
                self._show,
                self._save,
                given.stop_at,
                given.tensorboard,
                self._keeper,
            )
        if self.is_child:
            self.training.meter.registry.adopt_existing()
        self._observers.enter_context(self.training.observing())

    @property
    def _advice_texts(self) -> Advice:
        peers = self.exchange.peers if self.exchange else 0
        is_torchrun = peers and self.exchange and not self.exchange.may_be_apart
        launcher = f"torchrun --nproc-per-node {peers} -m " if is_torchrun else ""
        command = self.settings.script.command
        return Advice(
            trace_step=f"run `{launcher}gradcli run --trace-step {{}} {command}`",
            replay_now="press Ctrl-C, or run with --fail-fast",
        )

    def _report(self) -> Report:
        command, exchange = self.settings.script.command, self.exchange
        source: dict[str, Any] = {
            "command": "run",
            "script": command,
            "max_steps": self.settings.schedule.max_steps,
        }
        if self.training is None:
            source |= self.ending.marks if self.ending else {}
            why = "the script never imported torch" if self.settings.script.file else NO_TRAINING
            skipped = [f"{why}, so nothing was checked"]
            return Report(source, [], [], skipped, complete=False)
        peers = exchange.peers if exchange else 0
        if rank := self.training.rank:
            source["rank"], source["world"] = rank
        elif exchange and peers and not exchange.may_be_apart:
            # They share a launcher and no process group
            source["rank"], source["world"] = int(exchange.slot), peers
        return self.training.report(source, self.settings.spec.allow, self._advice_texts)

    def _findings(self) -> list[Finding]:
        assert self.training
        return self.training.findings(self.settings.spec.allow, self._advice_texts)

    def _show(self, found: Finding) -> None:
        with self._shadows.lifted():
            self.output.show(found)

    def _save(self) -> None:
        """Leave a report that stands if the process is killed."""
        if self.exchange or self.output.saves:
            report = self._report()
            if self.exchange:
                self.exchange.hand_in([report], final=False)
            if not report.source.get("rank"):
                with self._shadows.lifted():
                    self.output.save(report)

    def _debug(self) -> list[str]:
        """Open the debugger for `--pdb`, or return a note that says why not."""
        from gradcli.drive.debugger import debug_first_error

        assert self.training and self._keeper
        if self.training.rank or (self.exchange and self.exchange.peers):
            return ["--pdb opened no debugger, since the job has several ranks"]
        note = debug_first_error(self._findings(), self._keeper, self._show)
        return [note] if note else []

    def _final_report(self) -> tuple[Report, GradcliError | None]:
        report, unmatched = self._report(), None
        if self.training and self.training.timeline.passes:
            if self.training.rank:
                timeline = self.training.timeline
                replica = timeline.replicas.result(timeline.fetches, timeline.losses)
                report.source["replica"] = to_data(replica)
            try:
                self.training.require_matches()
            except GradcliError as error:
                unmatched, report.complete = error, False
                report.skipped.append(error.message)
        return report, unmatched

    def _finish(self, ending: Ending) -> int:
        self.output.wait()
        report, unmatched = self._final_report()
        report.skipped += self._notes + (
            self._monitor.close(ending.by_signal) if self._monitor else []
        )
        reports, exchange = [report], self.exchange
        if exchange and exchange.may_be_apart and "rank" not in report.source:
            exchange.leave()
            exchange = None
        patience = WAIT_FOR_RANKS if ending == Ending() else WAIT_AFTER_FAILURE
        unobserved = self.children.unobserved()
        if (family := self.children.family) and not self.is_child:
            store = FolderStore(family.folder)
            if not ending.by_signal:  # under plain Python, children outlive a signal
                self.children.terminate(all_of_them=False)
            handed_in = gather(store, store.slots(), patience)
            reports += without_bystanders(handed_in) if ending.stopped else handed_in
            store.close()
        if exchange:
            if unobserved:
                report.skipped, report.complete = report.skipped + unobserved, False
            exchange.hand_in(reports, final=True)
            if self.is_child:
                return 0
            if not exchange.is_to_report(ending.finished):
                return int(self.failed_fast)  # torchrun ends the other ranks when one fails
            reports = exchange.gather(reports, patience)
        report = whole(reports, self.settings.spec.allow)
        if unobserved:
            report.skipped = list(dict.fromkeys(report.skipped + unobserved))
            report.complete = False
        with self._shadows.lifted():
            return self.output.finish(report, unmatched or self._advice)
