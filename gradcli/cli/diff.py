"""`gradcli diff`."""

from __future__ import annotations

import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcli.cli.inspect import run_spec
from gradcli.cli.options import LossOptions, ModelOptions, WatchOptions, option, switch
from gradcli.cli.output import Destination, write
from gradcli.cli.working import preload, working
from gradcli.diagnose.compare.gradients import Side, compare, dtypes_of, pick_step
from gradcli.diagnose.compare.saved_runs import compare_runs
from gradcli.diagnose.compare.tolerance import Tolerance
from gradcli.errors import GradcliError
from gradcli.render import COMPARISON_FORMATS
from gradcli.render.view import View
from gradcli.report.codec import load_report
from gradcli.report.comparison import Comparison
from gradcli.report.dump import Dump, DumpWriter, dump_beside

if TYPE_CHECKING:
    from gradcli.spec.model import Spec

USAGE = (
    "write `gradcli diff --run A.py --run B.py`, `gradcli diff MODEL_A MODEL_B`, "
    "`gradcli diff MODEL --vs KEY=VALUE`, `gradcli diff MODEL --steps I J` "
    "or `gradcli diff A.json B.json`"
)


def diff(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="A B | MODEL",
            help="Two models; two reports, each FILE[@STEP]; or a model with --vs or --steps.",
            show_default=False,
        ),
    ] = None,
    *,
    run: Annotated[
        list[str] | None,
        option("COMMAND", "Run this training command. Give two, or one to compare with itself."),
    ] = None,
    max_steps: Annotated[
        int | None, option("N", "With --run: stop both runs after N steps. Default: 100.", min=1)
    ] = None,
    lockstep: Annotated[
        bool, switch("--lockstep", "With --run: give B the weights of A after every step.")
    ] = False,
    vs: Annotated[
        list[str] | None,
        option(
            "KEY=VALUE",
            "Compare the model with itself under another setting: args.NAME, autocast, dtype, "
            "device, compile or accumulate.",
        ),
    ] = None,
    steps: Annotated[
        tuple[int, int] | None, option("I J", "Train the model, and compare these steps.")
    ] = None,
    check: Annotated[bool, switch("--check", "Exit 1 if anything differs.")] = False,
    rtol: Annotated[
        float | None,
        option("X", "Tolerance, relative to the largest element. Default: by dtype.", min=0),
    ] = None,
    atol: Annotated[
        float | None,
        option("X", "Absolute tolerance. Default: each gradient's rounding error.", min=0),
    ] = None,
    destination: Destination,
    filter: Annotated[
        list[str] | None, option("GLOB", "Show only these parameters. Repeatable.")
    ] = None,
    top: Annotated[int | None, option("N", "Show the N biggest changes.", min=1)] = None,
    loading: ModelOptions,
    loss: LossOptions,
    looking: WatchOptions,
) -> None:
    """Find where two runs, models or saved reports first differ."""
    destination.check(COMPARISON_FORMATS)
    names = names or []
    reports = [name for name in names if _is_a_report(name)]
    describes_a_model = (loading, loss, looking) != (ModelOptions(), LossOptions(), WatchOptions())
    if run:
        from gradcli.launch.run_pair import diff_runs

        if names or vs or steps or describes_a_model or (rtol, atol) != (None, None):
            raise GradcliError(
                "--run takes no model, report or tolerance",
                "put a script's own arguments inside the quotes: --run 'train.py --lr 0.1'",
            )
        result = diff_runs(run, max_steps, lockstep, _say)
    elif max_steps or lockstep:
        raise GradcliError("--max-steps and --lockstep need --run", USAGE)
    elif steps and len(names) <= 1 and not vs:
        if reports:
            saved = " ".join(f"{names[0]}@{step}" for step in steps)
            raise GradcliError(
                "--steps trains a model, and takes no report", f"write `gradcli diff {saved}`"
            )
        if min(steps) < 0:
            raise GradcliError("--steps: steps count from 0", USAGE)
        if looking.expect or looking.verify:
            raise GradcliError(
                "diff does not judge --expect or --verify", "use `gradcli check` with --steps"
            )
        spec = loading.build(names[0] if names else None, loss, looking, steps=max(steps))
        result = _trained(spec, steps, rtol, atol)
    elif len(names) == 2 and reports and not (steps or vs):
        if describes_a_model:
            raise GradcliError("flags that describe a model do not apply to saved reports", USAGE)
        result = _of_reports(names, rtol, atol)
    elif (len(names) == 2 or (vs and len(names) < 2)) and not (steps or reports):
        if looking != WatchOptions():
            raise GradcliError("flags that watch or judge one model do not apply to two", USAGE)
        if loss.passes:
            raise GradcliError("two models are compared on one pass", "leave out --passes")
        specs = [loading.build(name, loss) for name in (*names, *names, None, None)[:2]]
        result = _of_models(specs[0], specs[1], vs or [], rtol, atol)
    else:
        raise GradcliError("diff takes two models, two reports, or one model and a flag", USAGE)
    destination.emit(result, View(filter or (), top=top), sys.stdout)
    if check and not result.agrees:
        raise typer.Exit(1 if result.differs else 2)


def _say(text: str) -> None:
    write(sys.stderr, f"gradcli: {text}\n")


def _is_a_report(name: str) -> bool:
    path = split_step(name)[0]
    suffix = path.suffix.lower()
    return (suffix == ".json" and not name.startswith("step:")) or (
        path.is_file() and suffix not in (".py", ".yaml", ".yml")
    )


def _compared(a: Side, b: Side, rtol: float | None, atol: float | None) -> Comparison:
    return compare(a, b, Tolerance.of(rtol, atol, dtypes_of(a, b)))


def _of_reports(names: list[str], rtol: float | None, atol: float | None) -> Comparison:
    """Two runs are compared whole, unless a step of either is named."""
    a, b = map(_saved, names)
    names_a_step = any(split_step(name)[1] is not None for name in names)
    if names_a_step:
        return _compared(a, b, rtol, atol)
    if lone := next((side for side in (a, b) if len(side.report.steps) == 1), None):
        number = lone.step.step
        if all(any(step.step == number for step in side.report.steps) for side in (a, b)):
            a, b = (_saved(f"{name}@{number}") for name in names)
        return _compared(a, b, rtol, atol)
    return compare_runs(a, b, Tolerance.of(rtol, atol, dtypes_of(a, b)))


def _of_models(
    a: Spec, b: Spec, vs: list[str], rtol: float | None, atol: float | None
) -> Comparison:
    from gradcli.spec.versus import parse_versus

    versus = parse_versus(vs)
    # B is given A's inputs, so it needs none of its own.
    b = replace(versus.applied_to(b), inputs=a.inputs, batch=a.batch, seed=a.seed)
    with working() as progress:
        preload("torch", *(["torchvision"] if "vision" in (a.source, b.source) else []))
        from gradcli.drive.comparing import Request, diff_specs

        return diff_specs(a, b, Request(versus, rtol, atol), progress)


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


def _trained(
    spec: Spec, steps: tuple[int, int], rtol: float | None, atol: float | None
) -> Comparison:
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
        with writer.saving(path):
            pass
        dump = Dump(path, writer.digest)
        a, b = (
            Side(f"{report.source['model']}, step {n}", report, report.steps[n], dump)
            for n in steps
        )
        return _compared(a, b, rtol, atol)
