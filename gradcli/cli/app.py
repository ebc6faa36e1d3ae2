"""The `gradcli` program: its commands, in the order that `--help` lists them."""

from __future__ import annotations

from typing import Annotated

import typer

from gradcli.cli import diff, inspect, jacobian, reference, run
from gradcli.cli.options import with_groups
from gradcli.version import __version__

app = typer.Typer(
    help="A gradient debugger for PyTorch. It says why a model does not learn, a gradient is "
    "None or NaN, or two runs differ, and at which line, with no edit to your code.",
    epilog="Start with: gradcli run train.py",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command(context_settings=run.SETTINGS)(with_groups(run.run))
app.command()(with_groups(inspect.check))
app.command()(with_groups(inspect.inspect))
app.command()(with_groups(diff.diff))
app.command()(with_groups(jacobian.jacobian))
app.command()(with_groups(reference.show))
app.command()(reference.explain)
app.command()(with_groups(reference.init))


def _version(asked: bool) -> None:
    if asked:
        print(f"gradcli {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass
