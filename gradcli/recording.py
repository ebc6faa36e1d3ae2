"""`gradcli.record`: observe a training loop inside a program that goes on afterwards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from gradcli.diagnose.advice import Advice
from gradcli.diagnose.endings import with_ending
from gradcli.drive.board import board_folder
from gradcli.drive.debugger import debug_first_error
from gradcli.drive.monitor import Monitor
from gradcli.drive.schedule import Schedule, StepLimit, parse_steps
from gradcli.drive.training import Training
from gradcli.errors import GradcliError
from gradcli.experiment.sandbox import Sandbox
from gradcli.facts.ending import Ending
from gradcli.report.fault import fault_folder
from gradcli.report.model import Finding
from gradcli.results import Allow, Expect, Report
from gradcli.spec.model import Spec
from gradcli.spec.parse import parse_keywords
from gradcli.trace.frames import FrameKeeper
from gradcli.trace.recorder import recorder_for


@dataclass
class Options:
    """How a recording is made, by `record` or by the cell magic."""

    spec: Spec
    schedule: Schedule
    advice: Advice
    not_replayed: str  # why a captured step was not run again; empty to run it
    save_fault: Path | None = None
    probe: bool = False
    tensorboard: Path | None = None
    stop_at: str = "never"
    pdb: bool = False
    show: Callable[[Finding], None] | None = None  # a finding, as soon as it is known


class Recording:
    """What `record` yields. In a notebook it displays as its report."""

    def __init__(self, model: nn.Module | None, options: Options) -> None:
        self._options, self._model = options, model
        self._source = {"command": "record"}
        if model is not None:
            self._source["model"] = type(model).__name__
        self._notes: list[str] = []
        self._keeper = FrameKeeper() if options.pdb else None

    @contextmanager
    def observing(self) -> Iterator[Recording]:
        with ExitStack() as stack:
            if self._keeper:
                stack.enter_context(self._keeper.keeping())
            training, monitor = self._begin()
            ending = Ending()
            try:
                with training.observing():
                    yield self
            except StepLimit:
                ending = Ending(stopped=True)
            except KeyboardInterrupt:
                ending = Ending(interruption="it was interrupted")
                raise
            except BaseException as error:
                ending = Ending(interruption=f"the block raised {type(error).__name__}")
                raise
            finally:
                self._end(ending, monitor)
        if training.timeline.passes:
            training.require_matches()

    def _begin(self) -> tuple[Training, Monitor | None]:
        given = self._options
        training = self._training = Training(
            recorder_for(given.spec),
            given.schedule,
            given.spec.expect,
            self._model,
            given.save_fault,
            given.probe,
        )
        if self._model is None:
            training.meter.registry.adopt_existing(optimizers=False)
        if not (given.show or given.tensorboard):
            return training, None
        show = given.show or (lambda found: None)
        return training, Monitor(
            training,
            self._findings,
            show,
            lambda: None,
            given.stop_at,
            given.tensorboard,
            self._keeper,
        )

    def _end(self, ending: Ending, monitor: Monitor | None) -> None:
        training, given = self._training, self._options
        training.end(ending)
        is_spoilt = bool(training.timeline.end and training.timeline.end.with_nan)
        if given.not_replayed and not is_spoilt:
            training.replays.give_up(given.not_replayed)
        if training.has_replays:
            with Sandbox(owns_process=False) as sandbox:
                training.replay(sandbox)
        self._notes += monitor.close() if monitor else []
        keeper, self._keeper = self._keeper, None
        if (
            keeper
            and given.show
            and (note := debug_first_error(self._findings(), keeper, given.show))
        ):
            self._notes.append(note)
        training.meter.release()

    def _findings(self) -> list[Finding]:
        return self._training.findings(self._options.spec.allow, self._options.advice)

    @property
    def report(self) -> Report:
        """The report so far; after the block, the final one."""
        report = self._training.report(self._source, self._options.spec.allow, self._options.advice)
        report.skipped += self._notes
        return Report(**vars(with_ending(report, [report])))

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def record(
    model: nn.Module | None = None,
    *,
    watch: Sequence[str] = (),
    allow: Allow = (),
    expect: Expect = (),
    values: bool = False,
    verify: bool = False,
    terms: bool = False,
    trace_step: int | str | Iterable[int] | None = None,
    save_fault: str | os.PathLike[str] | None = None,
    replay: bool = False,
    probe: bool = False,
    activations: bool = False,
    tensorboard: str | os.PathLike[str] | None = None,
) -> AbstractContextManager[Recording]:
    """Observe the training loop inside the `with` block, as `gradcli run` observes a script.

    Without a `model`, it finds those that the loop trains.

    A late NaN or spike is explained by calling a copy of the model again, when the block ends.
    Since the program goes on, that happens only with `replay=True`, or if the weights are already
    non-finite. `probe=True` also trains copies of the model then, as `--probe` does.
    `verify`, `terms` and some kinds of `expect` may run the model's code again too.
    """
    if not isinstance(model, nn.Module | None):
        raise GradcliError(
            f"the model is a {type(model).__name__}",
            "pass an `nn.Module`, or nothing to have every trained model found",
        )
    spec = parse_keywords(
        watch=watch,
        activations=activations,
        values=values,
        verify=verify,
        terms=terms,
        expect=expect,
        allow=allow,
    )
    options = Options(
        spec,
        Schedule(_steps_to_trace(trace_step), None),
        Advice("pass `trace_step={}` to `record`", "leave the `with` block"),
        "" if replay else "`record` calls the model again only if it is given `replay=True`",
        None if save_fault is None else fault_folder(Path(save_fault)),
        probe,
        None if tensorboard is None else board_folder(Path(tensorboard)),
    )
    return Recording(model, options).observing()


def _steps_to_trace(given: int | str | Iterable[int] | None) -> list[range]:
    if isinstance(given, range):
        return [given]
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [parse_steps(str(given))]
    return [parse_steps(f"{each}") for each in given]
