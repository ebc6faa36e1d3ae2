"""A row per gradient and step."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from gradcli.errors import shape_text
from gradcli.render.view import View
from gradcli.render.words import VALUE_COLUMNS, on_one_line
from gradcli.report.comparison import Comparison
from gradcli.report.model import ParameterRow, Report, TensorRow

FIGURES = ("norm", "rms", "mean", "std", "min", "max", "zeros", "nans", "infs")
COLUMNS = ("name", "shape", "status", *FIGURES, "step", "kind", "occurrence")
UPDATE_COLUMNS = ("lr", "update_ratio")
TERM_COLUMNS = ("weight", "value", "cosine", "formula")
CHANGES = (
    "name",
    "change",
    "norm_a",
    "norm_b",
    "ratio",
    "cosine",
    "max_abs_diff",
    "status_a",
    "status_b",
)


def report(result: Report, view: View) -> str:
    def cells(step: int, row: ParameterRow | TensorRow) -> dict[str, Any]:
        figures = [getattr(row.grad, name, None) for name in FIGURES]
        kind, occurrence = getattr(row, "kind", "parameter"), getattr(row, "occurrence", None)
        values = row.name, shape_text(row.shape), row.status, *figures, step, kind, occurrence
        return dict(zip(COLUMNS, values)) | {n: getattr(row, n, None) for n in UPDATE_COLUMNS}

    rows: list[dict[str, Any]] = []
    for step in result.steps:
        own = [cells(step.step, row) for row in view.rows(step.parameters)]
        own += [cells(step.step, row) | _value_cells(row) for row in step.tensors]
        own += [
            vars(term) | {"norm": term.grad_norm, "step": step.step, "kind": "term"}
            for term in step.terms
        ]
        rows += [row | {"segment": step.segment} for row in own]
    columns = [*COLUMNS, *UPDATE_COLUMNS]
    if any(step.terms for step in result.steps):
        columns += TERM_COLUMNS
    if result.last_watched_step:
        columns += [f"value_{name}" for name in VALUE_COLUMNS]
    if result.segments:
        columns.append("segment")
    return _csv([columns, *([row.get(name) for name in columns] for row in rows)])


def _value_cells(row: TensorRow) -> dict[str, float | None]:
    return {f"value_{name}": getattr(row.value, name, None) for name in VALUE_COLUMNS}


def comparison(result: Comparison, view: View) -> str:
    rows = view.changes(result.parameters) + result.tensors
    return _csv([CHANGES, *([getattr(row, name) for name in CHANGES] for row in rows)])


def _csv(rows: Iterable[Sequence[Any]]) -> str:
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    return file.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    return ("'" if cell.startswith(("=", "+", "-", "@", "\t")) else "") + on_one_line(cell)
