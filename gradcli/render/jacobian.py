"""A Jacobian as a matrix in the terminal, or as a file."""

from __future__ import annotations

import csv
import io
import math
from itertools import product

from gradcli.render.terminal import Page
from gradcli.render.view import View
from gradcli.render.words import percent
from gradcli.report.codec import dumps
from gradcli.report.jacobian import Jacobian

FORMATS = ("table", "json", "csv")
MOST_ROWS = 64
MOST_COLUMNS = 16


def render_jacobian(result: Jacobian, format: str, view: View) -> str:
    if format == "json":
        return dumps(
            {
                "of": result.of,
                "wrt": result.wrt,
                "shape": result.shape,
                "values": result.values.tolist(),
            }
        )
    matrix = result.values.reshape(math.prod(result.of_shape), math.prod(result.wrt_shape))
    if format == "csv":
        file = io.StringIO()
        csv.writer(file, lineterminator="\n").writerows(row.tolist() for row in matrix)
        return file.getvalue()

    page = Page(view)
    page.line((f"d {result.of} / d {result.wrt}", "bold"), f", of shape {tuple(result.shape)}")
    if result.note:
        page.paragraph("note: ", result.note)
    page.gap()
    if matrix.shape[0] > MOST_ROWS or matrix.shape[1] > MOST_COLUMNS:
        zeros = percent(float((matrix == 0).mean()))
        page.line(f"from {matrix.min():.4g} to {matrix.max():.4g}, with {zeros} zeros")
        page.line("too large to print; --out FILE.npy saves it")
        return page.text()
    rows, columns = _labels(result.of, result.of_shape), _labels(result.wrt, result.wrt_shape)
    step = max(
        1,
        ((view.width or 1000) - max(map(len, rows), default=0))
        // (2 + max([10, *map(len, columns)])),
    )
    for start in range(0, len(columns), step):
        body = [
            [label, *(f"{v:.4g}" for v in values[start : start + step])]
            for label, values in zip(rows, matrix)
        ]
        page.gap()
        page.table(["", *columns[start : start + step]], body, right=range(1, step + 1))
    return page.text()


def _labels(name: str, shape: list[int]) -> list[str]:
    return [
        name + (f"[{','.join(map(str, index))}]" if index else "")
        for index in product(*map(range, shape))
    ]
