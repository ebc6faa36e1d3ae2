"""`gradcli diff`."""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcli.cli.inspect import run_spec
from gradcli.cli.options import LossOptions, ModelOptions, WatchOptions, option, switch
from gradcli.cli.output import Destination
from gradcli.errors import GradcliError
from gradcli.render import COMPARISON_FORMATS
from gradcli.render.view import View
from gradcli.report.codec import load_report
from gradcli.report.compare import Comparison, Side, compare, pick_step
from gradcli.report.dump import Dump, DumpWriter, dump_beside

if TYPE_CHECKING:
    from gradcli.spec.model import Spec

USAGE = "write `gradcli diff A.json B.json`, or `gradcli diff MODEL --steps I J`"


def diff(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="A B | MODEL",
            help="Two saved reports, each FILE or FILE@STEP; or a model with --steps.",
            show_default=False,
        ),
    ] = None,
    *,
    steps: Annotated[
        tuple[int, int] | None, option("I J", "Train the model, and compare these steps.")
    ] = None,
    check: Annotated[bool, switch("--check", "Exit 1 if anything differs.")] = False,
    rtol: Annotated[
        float,
        typer.Option(
            metavar="X", min=0, help="Tolerance, relative to a gradient's largest element."
        ),
    ] = 1e-5,
    atol: Annotated[float, typer.Option(metavar="X", min=0, help="Absolute tolerance.")] = 0.0,
    destination: Destination,
    filter: Annotated[
        list[str] | None, option("GLOB", "Show only these parameters. Repeatable.")
    ] = None,
    top: Annotated[int | None, option("N", "Show the N biggest changes.", min=1)] = None,
    loading: ModelOptions,
    loss: LossOptions,
    looking: WatchOptions,
) -> None:
    """Compare the gradients of two steps or two reports."""
    destination.check(COMPARISON_FORMATS)
    names = names or []
    if steps and len(names) <= 1:
        if names and names[0].endswith(".json"):
            saved = " ".join(f"{names[0]}@{step}" for step in steps)
            raise GradcliError(
                "--steps trains a model, and takes no report", f"write `gradcli diff {saved}`"
            )
        if min(steps) < 0:
            raise GradcliError("--steps: steps count from 0", USAGE)
        spec = loading.build(names[0] if names else None, loss, looking, steps=max(steps))
        result = _trained(spec, steps, rtol, atol)
    elif len(names) == 2 and not steps:
        if (loading, loss, looking) != (ModelOptions(), LossOptions(), WatchOptions()):
            raise GradcliError("flags that describe a model do not apply to saved reports", USAGE)
        result = compare(_saved(names[0]), _saved(names[1]), rtol, atol)
    else:
        raise GradcliError("diff takes two reports, or one model and --steps", USAGE)
    destination.emit(result, View(filter or (), top=top), sys.stdout)
    raise typer.Exit(int(check and result.differs))


def split_step(name: str) -> tuple[Path, int | None]:
    match = re.fullmatch(r"(.+)@([0-9]+)", name)
    return (
        (Path(match[1]), int(match[2])) if match and not Path(name).exists() else (Path(name), None)
    )


def _saved(name: str) -> Side:
    path, number = split_step(name)
    report = load_report(path)
    step = pick_step(report, number, str(path))
    label = f"{path}@{step.step}" if len(report.steps) > 1 else str(path)
    return Side(label, report, step, dump_beside(path, report))


def _trained(spec: Spec, steps: tuple[int, int], rtol: float, atol: float) -> Comparison:
    writer = DumpWriter()
    report = run_spec(spec, writer, steps)
    if report.backward_raised:
        failure = report.findings[0]
        raise GradcliError(
            f"backward raised at step {report.steps[-1].step}: {failure.message}",
            "`gradcli check` with the same --steps shows the cause",
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gradients.safetensors")
        writer.save(path)
        dump = Dump(path, writer.digest)
        a, b = (
            Side(f"{report.source['model']}, step {n}", report, report.steps[n], dump)
            for n in steps
        )
        return compare(a, b, rtol, atol)
