"""`gradcli run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradcli.cli import working
from gradcli.cli.options import FailOn, WatchOptions, option, switch
from gradcli.cli.output import Destination, Rows
from gradcli.errors import GradcliError

SETTINGS = {"allow_interspersed_args": False}  # what follows the script is the script's


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCRIPT [ARGS]...",
            help="The script, and its own arguments.",
            show_default=False,
        ),
    ] = None,
    *,
    module: Annotated[bool, switch("-m", "SCRIPT names a module, as for `python -m`.")] = False,
    max_steps: Annotated[int | None, option("N", "Stop the script after N steps.", min=1)] = None,
    trace_step: Annotated[
        list[str] | None, option("N", "Trace this step too, or FIRST-LAST. Repeatable.")
    ] = None,
    fail_fast: Annotated[
        bool, switch("--fail-fast", "Stop the script at the first finding that fails it.")
    ] = False,
    save_fault: Annotated[
        Path | None, option("DIR", "Keep the first step with a NaN, an Inf or a spike there.")
    ] = None,
    probe: Annotated[
        bool, switch("--probe", "After the script, train copies of its model to see what fails.")
    ] = False,
    looking: WatchOptions,
    destination: Destination,
    rows: Rows,
    fail_on: FailOn = "error",
) -> None:
    """Watch an unedited training script.

    gradcli's own flags go before the script. The report goes to stderr.
    """
    from gradcli.cli.progress import RunOutput
    from gradcli.drive.schedule import Schedule, parse_steps
    from gradcli.launch.supervisor import Settings, Supervisor
    from gradcli.launch.targets import target_of
    from gradcli.report.fault import fault_folder
    from gradcli.spec.model import Spec
    from gradcli.spec.parse import parse_keywords

    if not words:
        raise GradcliError(
            "no script given", "write `gradcli run train.py`, or `gradcli run -m package.train`"
        )
    view = rows.view(fail_on)
    destination.check()
    spec = Spec(
        watch=looking.watch or [],
        activations=looking.activations,
        values=looking.values,
        verify=looking.verify,
        terms=looking.terms,
        expect=parse_keywords(expect=looking.expect).expect,
        allow=parse_keywords(allow=looking.allow).allow,
    )
    schedule = Schedule(list(map(parse_steps, trace_step or ())), max_steps)
    words[1:1] = working.launcher_arguments
    script, output = target_of(words, module), RunOutput(destination, view)
    folder = save_fault and fault_folder(save_fault)
    stop_at = view.fail_on if fail_fast else "never"
    settings = Settings(script, spec, schedule, output, stop_at, folder, probe)
    supervisor = Supervisor(settings)
    status = supervisor.run(working.owns_process)
    working.interrupted = supervisor.interrupted
    raise typer.Exit(status)
