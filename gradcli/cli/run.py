"""`gradcli run`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcli.cli import working
from gradcli.cli.options import FailOn, Pdb, WatchOptions, option, switch
from gradcli.cli.output import Destination, Rows
from gradcli.errors import GradcliError

if TYPE_CHECKING:
    from gradcli.drive.schedule import Schedule

SETTINGS = {"allow_interspersed_args": False}  # what follows the script is the script's


@dataclass
class LoopOptions:
    """The flags about a running loop, which `run` shares with the cell magic."""

    max_steps: Annotated[int | None, option("N", "Stop the training after N steps.", min=1)] = None
    trace_step: Annotated[
        list[str] | None,
        option("N", "Also trace every op of step N, or of FIRST-LAST. Repeatable."),
    ] = None
    fail_fast: Annotated[
        bool, switch("--fail-fast", "Stop the training at the first finding that fails the run.")
    ] = False
    pdb: Pdb = False
    save_fault: Annotated[
        Path | None, option("DIR", "Save the first step with a NaN, an Inf or a spike in DIR.")
    ] = None
    probe: Annotated[
        bool, switch("--probe", "Afterwards, train copies of the model to find out why it fails.")
    ] = False
    tensorboard: Annotated[
        Path | None, option("DIR", "Write curves and findings for TensorBoard while the job runs.")
    ] = None

    def schedule(self) -> Schedule:
        from gradcli.drive.schedule import Schedule, parse_steps

        return Schedule(list(map(parse_steps, self.trace_step or ())), self.max_steps)

    def folders(self) -> tuple[Path | None, Path | None]:
        """Check that the folders of `--save-fault` and `--tensorboard` can be written."""
        from gradcli.drive.board import board_folder
        from gradcli.report.fault import fault_folder

        return (
            self.save_fault and fault_folder(self.save_fault),
            self.tensorboard and board_folder(self.tensorboard),
        )


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCRIPT [ARGS]...",
            help="A script or a notebook with its own arguments, or any command after `--`.",
            show_default=False,
        ),
    ] = None,
    *,
    module: Annotated[bool, switch("-m", "SCRIPT names a module, as for `python -m`.")] = False,
    loop: LoopOptions,
    looking: WatchOptions,
    destination: Destination,
    rows: Rows,
    fail_on: FailOn = "error",
) -> None:
    """Run a training job unedited, and report what goes wrong.

    gradcli's own flags go before the script. The report goes to stderr.
    """
    from gradcli.cli.progress import RunOutput
    from gradcli.launch.supervisor import Settings, Supervisor
    from gradcli.launch.targets import target_of

    if not words:
        raise GradcliError(
            "no script given", "write `gradcli run train.py`, or `gradcli run -- bash job.sh`"
        )
    view = rows.view(fail_on)
    destination.check()
    spec, schedule = looking.spec(), loop.schedule()
    words[1:1] = working.launcher_arguments
    target = target_of(words, module)
    save_fault, tensorboard = loop.folders()
    settings = Settings(
        target,
        spec,
        schedule,
        RunOutput(destination, view),
        stop_at=view.fail_on if loop.fail_fast else "never",
        save_fault=save_fault,
        probe=loop.probe,
        pdb=loop.pdb,
        tensorboard=tensorboard,
    )
    supervisor = Supervisor(settings)
    status = supervisor.run(working.owns_process)
    working.interrupted = supervisor.interrupted
    raise typer.Exit(status)
