"""`gradcli inspect` and `gradcli check`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcli.cli.options import (
    MODEL_HELP,
    FailOn,
    Live,
    LossOptions,
    Model,
    ModelOptions,
    Pdb,
    WatchOptions,
    option,
    switch,
)
from gradcli.cli.output import Destination, Rows, exit_status, show_error, view_for, write
from gradcli.cli.working import preload, skip_teardown, working
from gradcli.errors import GradcliError
from gradcli.report.combine import combine
from gradcli.report.disk import require_writable
from gradcli.report.dump import DumpWriter, dump_path, require_replaceable
from gradcli.report.model import Finding, Report

if TYPE_CHECKING:
    from gradcli.spec.model import Spec

Steps = Annotated[str | None, option("N", "Train N steps, and record steps 0 to N.")]
SaveGrads = Annotated[
    bool, switch("--save-grads", "Store the gradients as X.safetensors beside --out X.json.")
]


def inspect(
    model: Model = None,
    *,
    loading: ModelOptions,
    loss: LossOptions,
    steps: Steps = None,
    looking: WatchOptions,
    destination: Destination,
    rows: Rows,
    save_grads: SaveGrads = False,
    fail_on: FailOn = "never",
    pdb: Pdb = False,
    live: Live = False,
) -> None:
    """Like check, and also show every parameter's gradient."""
    view = rows.view(fail_on)
    destination.check()

    def once() -> int:
        spec = loading.build(model, loss, looking, steps=steps)
        report, dump = _saving(spec, destination, save_grads, pdb)
        destination.emit(report, view, sys.stdout, dump)
        return exit_status(report, fail_on)

    raise typer.Exit(_live(once, [model, loading.spec]) if live else once())


def check(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL...", help=MODEL_HELP, show_default=False)
    ] = None,
    *,
    loading: ModelOptions,
    loss: LossOptions,
    steps: Steps = None,
    looking: WatchOptions,
    destination: Destination,
    save_grads: SaveGrads = False,
    fail_on: FailOn = "error",
    pdb: Pdb = False,
    live: Live = False,
) -> None:
    """Run one forward and backward pass, and report what is wrong."""
    view = replace(Rows().view(fail_on), brief=True)
    destination.check()
    names = list(dict.fromkeys(models or ()))
    if (save_grads or pdb) and len(names) > 1:
        raise GradcliError(
            f"{'--pdb' if pdb else '--save-grads'} takes one model", "check them one at a time"
        )

    def attempt(model: str) -> Report | GradcliError:
        try:
            return run_spec(loading.build(model, loss, looking, steps=steps), alone=False)
        except GradcliError as error:
            show_error(error if model in error.message else error.at(model))
            return error

    def once() -> int:
        if len(names) > 1:
            report, dump = combine({name: attempt(name) for name in names}), None
        else:
            spec = loading.build(names[0] if names else None, loss, looking, steps=steps)
            report, dump = _saving(spec, destination, save_grads, pdb)
        destination.emit(report, view, sys.stdout, dump)
        return exit_status(report, fail_on)

    raise typer.Exit(_live(once, [*names, loading.spec]) if live else once())


def _live(once: Callable[[], int], named: list[str | Path | None]) -> int:
    from gradcli.cli.live import keep_running

    return keep_running(once, [str(name) for name in named if name])


def run_spec(
    spec: Spec,
    dump: DumpWriter | None = None,
    dump_steps: Collection[int] | None = None,
    alone: bool = True,
    pdb: bool = False,
) -> Report:
    with working() as progress:
        progress("starting torch")
        preload("torch", *(["torchvision"] if spec.source == "vision" else []))
        from gradcli.drive.debugger import debug_first_error
        from gradcli.drive.inspection import inspect_spec
        from gradcli.trace.frames import FrameKeeper

        keeper = FrameKeeper()
        with keeper.keeping() if pdb else nullcontext():
            report = inspect_spec(spec, progress, dump, dump_steps)
        if pdb:
            progress("")
            report.skipped += filter(None, [debug_first_error(report.findings, keeper, _show)])
    if alone and spec.source == "vision" and not spec.batch and ":" not in spec.loss:
        skip_teardown()
    return report


def _show(found: Finding) -> None:
    from gradcli.render.table import finding_text

    write(sys.stderr, finding_text(found, view_for(sys.stderr)))


def _saving(
    spec: Spec, destination: Destination, save_grads: bool, pdb: bool
) -> tuple[Report, DumpWriter | None]:
    if not save_grads:
        return run_spec(spec, pdb=pdb), None
    paths = [dump_path(path) for path in destination.out or () if path.suffix.lower() == ".json"]
    if not paths:
        raise GradcliError("--save-grads needs a report to stand beside", "add --out report.json")
    for path in paths:
        require_writable(path)
        require_replaceable(path)
    dump = DumpWriter(paths[0].parent)
    report = run_spec(spec, dump, pdb=pdb)
    report.source["gradients"] = dump.digest
    return report, dump
