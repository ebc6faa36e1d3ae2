"""`gradcli jacobian`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from gradcli.cli.options import Model, ModelOptions, option
from gradcli.cli.output import Destination, choice, view_for, write
from gradcli.cli.working import preload, working
from gradcli.errors import GradcliError
from gradcli.render.view import View
from gradcli.report.disk import replacing, write_text

SUFFIXES = {".npy": "npy", ".json": "json", ".csv": "csv"}


def jacobian(
    model: Model = None,
    *,
    wrt: Annotated[
        list[str],
        option(
            "NAME",
            "An input, a parameter, or any name that --watch takes. NAME@N picks an occurrence.",
        ),
    ],
    of: Annotated[
        list[str] | None, option("NAME", "What to differentiate. Default: the output.")
    ] = None,
    format: Annotated[str, option("FORMAT", "table, json or csv.")] = "table",
    out: Annotated[
        list[Path] | None, option("FILE", "Also write a .npy, .json or .csv file. Repeatable.")
    ] = None,
    loading: ModelOptions,
) -> None:
    """Compute a full Jacobian.

    It may have up to 100,000,000 elements and 100,000 rows; each row takes a backward pass.
    """
    from gradcli.render.jacobian import FORMATS, render_jacobian

    Destination(choice("--format", format, FORMATS), out).check((*FORMATS, "npy"), SUFFIXES)
    for flag, names in (("--of", of or []), ("--wrt", wrt)):
        if len(set(names)) > 1:
            raise GradcliError(
                f"{flag} is given {len(names)} times", "ask for one Jacobian at a time"
            )
    spec = loading.build(model)
    with working() as progress:
        preload("torch")
        from gradcli.drive.jacobian import jacobian as compute

        result = compute(spec, wrt[0], of[0] if of else None, progress)
    for path in out or ():
        if (kind := SUFFIXES[path.suffix.lower()]) == "npy":
            import numpy

            with replacing(path) as file:
                numpy.save(file, result.values)
        else:
            write_text(path, render_jacobian(result, kind, View()))
    write(sys.stdout, render_jacobian(result, format, view_for(sys.stdout)))
