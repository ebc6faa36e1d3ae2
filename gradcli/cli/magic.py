"""`%%gradcli`: watch one cell of a notebook, and show the report below it."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer
from IPython.core.error import UsageError
from IPython.display import display

from gradcli.cli.options import FailOn, WatchOptions, switch, with_groups
from gradcli.cli.output import Destination, Rows
from gradcli.cli.run import LoopOptions
from gradcli.diagnose.advice import Advice
from gradcli.errors import GradcliError
from gradcli.launch.cells import run_cell
from gradcli.render import render
from gradcli.render.view import View
from gradcli.report.model import Finding, Report

ADVICE = Advice("run the cell under `%%gradcli --trace-step {}`", "interrupt the cell")
NOT_REPLAYED = "in a notebook, the model is called again only under `%%gradcli --replay`"
WIDTH = 80

_app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_chosen: list[Callable[[Callable[[], Any]], Any]] = []  # typer hands back no result of a command


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext gradcli`."""

    def gradcli(line: str, cell: str) -> Any:
        """Watch the training in this cell. `%%gradcli --help` lists the flags."""
        source = f"\n{cell}"  # the magic itself is the first line
        number = len(shell.history_manager.input_hist_raw) - 1
        file = shell.compile.cache(source, number, raw_code=f"%%gradcli {line}{source}")
        try:
            watch = _parse(line)
            return watch(partial(run_cell, shell, source, file)) if watch else None
        except GradcliError as error:
            raise UsageError(str(error)) from None

    shell.register_magic_function(gradcli, "cell")


def _parse(line: str) -> Callable[[Callable[[], Any]], Any] | None:
    """The function that watches a cell under these flags. None after `--help`."""
    try:
        _app(args=shlex.split(line, comments=True), prog_name="%%gradcli")
    except ValueError as error:
        raise GradcliError(str(error).lower(), "quote the flags as for a shell") from None
    except SystemExit as stop:
        if stop.code:
            raise GradcliError("the cell was not run") from None
    return _chosen.pop() if _chosen else None


@_app.command()
@with_groups
def _flags(
    *,
    loop: LoopOptions,
    replay: Annotated[
        bool, switch("--replay", "Afterwards, call a copy of the model to explain a late NaN.")
    ] = False,
    looking: WatchOptions,
    destination: Destination,
    rows: Rows,
    fail_on: FailOn = "error",
) -> None:
    """Watch the training in this cell, and show the report below it."""
    from gradcli.recording import Options

    destination.check()
    save_fault, tensorboard = loop.folders()
    view = rows.view(fail_on)
    options = Options(
        looking.spec(),
        loop.schedule(),
        ADVICE,
        "" if replay or loop.pdb or loop.fail_fast else NOT_REPLAYED,
        save_fault,
        loop.probe,
        tensorboard,
        view.fail_on if loop.fail_fast else "never",
        loop.pdb,
    )
    _chosen.append(partial(_watch, options, destination, view))


def _watch(options: Any, destination: Destination, view: View, cell: Callable[[], Any]) -> Any:
    """The cell's own error or interrupt comes after the report."""
    from gradcli.recording import Recording

    early: list[Any] = []  # the displays of findings, which the report then replaces
    options.show = lambda found: early.append(_show_early(found))
    recording = Recording(None, options)
    try:
        with recording.observing():
            return cell()
    finally:
        for handle in filter(None, early):
            handle.update({"text/plain": "", "text/html": ""}, raw=True)
        report = recording.report
        _show(report, destination.format, view)
        destination.save(report, view)


def _show_early(found: Finding) -> Any:
    from gradcli.render.table import finding_text

    return display(
        {"text/plain": finding_text(found, View(width=WIDTH))}, raw=True, display_id=True
    )


def _show(report: Report, format: str, view: View) -> None:
    from gradcli.render.html import fragment

    forms = {"text/plain": render(report, format, replace(view, width=WIDTH))}
    if format in ("table", "html"):
        forms["text/html"] = fragment(report, view)
    display(forms, raw=True)
