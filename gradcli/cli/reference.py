"""The commands that run no model: `show`, `explain` and `init`."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gradcli.cli.diff import split_step
from gradcli.cli.options import MODEL_HELP, FailOn, ModelOptions, option
from gradcli.cli.output import Destination, Rows, exit_status, view_for, write
from gradcli.diagnose.compare.gradients import pick_step
from gradcli.errors import GradcliError, count, suggest
from gradcli.report.codec import load_report
from gradcli.report.disk import require_writable, write_text
from gradcli.report.model import Report, Step


def show(
    report: Annotated[
        str, typer.Argument(metavar="REPORT", help="A saved report: FILE, or FILE@STEP.")
    ],
    *,
    destination: Destination,
    rows: Rows,
    fail_on: FailOn = "never",
) -> None:
    """Print a saved report, or convert it to another format."""
    view = rows.view(fail_on)
    destination.check()
    path, number = split_step(report)
    loaded = load_report(path)
    if number is not None:
        loaded = _as_of(loaded, pick_step(loaded, number, str(path)))
    destination.emit(loaded, view, sys.stdout)
    raise typer.Exit(0 if fail_on == "never" else exit_status(loaded, fail_on))


def _as_of(report: Report, step: Step) -> Report:
    """The report without what is known only from later steps."""
    earlier = replace(
        report,
        steps=[step],
        findings=[found for found in report.findings if found.step <= step.step],
        curve=[point for point in report.curve if point.step <= step.step],
    )
    if step.step == report.steps[-1].step:
        return earlier
    note = f"this shows step {step.step}; the report goes on to step {report.steps[-1].step}"
    if later := len(report.findings) - len(earlier.findings):
        note += f", and has {count(later, 'later finding')}"
    return replace(earlier, learning=None, skipped=[*report.skipped, note])


def explain(
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="CODE", help="A finding's code. Without one, list them.", show_default=False
        ),
    ] = None,
) -> None:
    """Say what a finding means, with an example."""
    from gradcli.render.explain import explanation, overview
    from gradcli.report.catalogue import catalogue

    view = view_for(sys.stdout)
    view = replace(view, width=view.width or 80)
    if code is None:
        return write(sys.stdout, overview(view))
    if (entry := catalogue().get(code.lower().replace("_", "-"))) is None:
        raise GradcliError(f"unknown finding `{code}`", suggest(code, catalogue()))
    return write(sys.stdout, explanation(entry, view))


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    *,
    out: Annotated[Path | None, option("FILE", "Write it to this new file, not to stdout.")] = None,
    loading: ModelOptions,
) -> None:
    """Write a YAML spec that names a model, its inputs and its loss."""
    from gradcli.spec.starter import starter

    text = starter(loading.build(model), out.parent if out else Path())
    if out is None:
        return write(sys.stdout, text)
    if out.exists():
        raise GradcliError(f"{out} already exists", "choose another name with --out")
    require_writable(out)
    write_text(out, text)
    return write(sys.stderr, f"wrote {out}; edit it, then run: gradcli inspect {out}\n")
