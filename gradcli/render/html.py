"""One offline HTML file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from gradcli.errors import count
from gradcli.render import charts, learning, outline, runs, segments, terms, updates, words
from gradcli.render.folding import frozen_apart
from gradcli.render.view import View, zero_share
from gradcli.report.comparison import Comparison
from gradcli.report.model import ParameterRow, Report, TensorRow

_templates = Environment(
    loader=PackageLoader("gradcli.render"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: words.printable(value) if type(value) is str else value,
)


def report(result: Report, view: View) -> str:
    is_running = bool(result.source.get("running"))
    return _page(_figures(result, view), is_running=is_running, **_report_parts(result, view))


def fragment(result: Report, view: View) -> str:
    """For a notebook: no script, and the figures and tables are folded away."""
    return _templates.get_template("body.html").render(
        words=words, figures=_figures(result, view), standalone=False, **_report_parts(result, view)
    )


def _figures(result: Report, view: View) -> dict[str, Any]:
    def points(rows: list[ParameterRow]) -> list[charts.Point]:
        shown = view.grouped([row for row in rows if row.name not in frozen])
        return [(row.name, row.status, row.grad.rms if row.grad else None) for row in shown]

    frozen = _always_frozen(result)
    steps = {step.step: points(step.parameters) for step in result.steps}
    figures = {}
    if len(result.curve) > 1:
        figures["The whole run"] = charts.curve(result.curve, result.findings)
    if any(steps.values()):
        ends = dict.fromkeys([result.applied_steps[-1].step, result.last_model_steps[0].step])
        figures["Gradient flow by layer"] = charts.flow(
            {f"step {number}": steps[number] for number in ends}
        )
        if len(steps) > 1:
            figures["Gradient RMS by layer and step"] = charts.heat_map(steps)
    if rows := terms.latest(result):
        title = words.at_step(result, "Gradient of each term by module", terms.measured(result)[-1])
        figures[title] = charts.shares(rows)
        if len(terms.measured(result)) > 1:
            figures["Gradient of each term, by step"] = charts.over_steps(
                [(row.name, terms.history(result, row)) for row in rows]
            )
    return figures


def _always_frozen(result: Report) -> set[str]:
    """The parameters to leave out of the figures, where there are many and these never trained."""
    names = [{row.name for row in frozen_apart(step.parameters)[1]} for step in result.steps]
    return set.intersection(*names) if names else set()


def comparison(result: Comparison, view: View) -> str:
    def points(side: str) -> list[Any]:
        found = []
        for row in sorted(view.changes(result.parameters), key=lambda row: row.position):
            norm, shape = getattr(row, f"norm_{side}"), getattr(row, f"shape_{side}")
            rms = norm and norm / math.sqrt(math.prod(shape))
            found.append((row.name, getattr(row, f"status_{side}"), rms))
        return found

    tables = {
        title: _table(
            words.CHANGE_COLUMNS,
            [
                (
                    words.change_cells(r),
                    [None, r.norm_a, r.norm_b, r.ratio, r.cosine, r.max_abs_diff, None],
                )
                for r in rows
            ],
        )
        for title, rows in (
            ("Parameters", view.changes(result.parameters)),
            ("Watched tensors", result.tensors),
        )
    }
    tables = {"Runs": _text_table(runs.COLUMNS, runs.rows(result)), **tables}
    figures = {}
    if result.runs:
        figures["Both runs"] = charts.two_curves(result)
    if result.parameters:
        figures["Gradient flow by layer"] = charts.flow({"B": points("b"), "A": points("a")})
    return _page(
        figures,
        is_running=False,
        title="gradcli diff",
        verdict=result.verdict,
        outcome="error" if result.differs else "ok" if result.agrees else "warning",
        header={"A": result.a, "B": result.b},
        notes=[*runs.remarks(result), *words.remarks_on(result)],
        findings={
            "New findings": result.new_findings,
            "Resolved findings": result.resolved_findings,
        },
        tables=tables,
    )


def _report_parts(result: Report, view: View) -> dict[str, Any]:
    def parameter(row: ParameterRow) -> tuple[list[str], list[Any]]:
        name, *rest = words.cells(row)
        keys = [
            None,
            math.prod(row.shape),
            row.norm,
            row.grad and row.grad.rms,
            zero_share(row),
            None,
        ]
        cells = [" = ".join([name, *row.aliases]), *rest, *updates.wide_cells(paces, row)]
        return cells, [*keys, *paces.get(row.name, updates.Pace())[:2]]

    def tensor(row: TensorRow) -> tuple[list[str], list[Any]]:
        cells = [*words.tensor_cells(row), row.status, *words.value_cells(row)]
        keys = [None, row.occurrence, None, math.prod(row.shape), row.norm, None]
        keys += [getattr(row.value, name, None) for name in words.VALUE_COLUMNS]
        return [*cells, " ".join(words.remarks([row]))], [*keys, None]

    paces = updates.paces(result)
    step = result.applied_steps[-1] if result.steps else None
    trainable, frozen = frozen_apart(view.rows(step.parameters if step else []))
    watched = result.last_watched_step
    columns = (*words.TENSOR_COLUMNS, *words.VALUE_COLUMNS, "notes")
    return {
        "title": f"gradcli: {words.subject(result)}",
        "verdict": words.verdict(result, view),
        "outcome": words.outcome(result),
        "header": words.header(result),
        "notes": [*learning.sentences(result), *(f"note: {note}" for note in result.skipped)],
        "findings": {"Findings": result.findings},
        "tables": {
            segments.TITLE: _text_table(segments.COLUMNS, segments.rows(result, every_row=True)),
            outline.TITLE: _table(
                outline.COLUMNS,
                [(outline.cells(call), [None, call.per_step, None, None]) for call in result.loop],
            ),
            "Inputs and targets": _text_table(learning.DATA_COLUMNS, learning.data_rows(result)),
            terms.title(result): _table(
                terms.WIDE_COLUMNS,
                [
                    (cells, [None, r.weight, r.value, r.grad_norm, r.cosine, None, None, None])
                    for cells, r in zip(terms.wide_cells(result), terms.latest(result))
                ],
            ),
            updates.title(result, paces) if step else "": _table(
                words.COLUMNS + updates.columns(paces),
                [parameter(row) for row in trainable],
            ),
            count(len(frozen), "frozen parameter"): _table(
                words.COLUMNS[:2],
                [(cells[:2], keys[:2]) for cells, keys in map(parameter, frozen)],
                is_open=False,
            ),
            words.at_step(result, "Watched tensors", watched): _table(
                columns, [tensor(row) for row in (watched.tensors if watched else [])]
            ),
        },
    }


def _table(
    titles: Sequence[str], rows: list[tuple[list[str], list[Any]]], is_open: bool = True
) -> dict[str, Any]:
    """Each cell has its text and, if it is a number, the value to sort by."""

    def key(value: Any) -> Any:
        return value if value is None or math.isfinite(value) else "Infinity"

    body = [list(zip(cells, map(key, keys))) for cells, keys in rows]
    return {"titles": titles, "rows": body, "is_open": is_open}


def _text_table(titles: Sequence[str], rows: list[list[str]]) -> dict[str, Any]:
    return _table(titles, [(cells, [None] * len(cells)) for cells in rows])


def _page(figures: dict[str, Any], **parts: Any) -> str:
    page = _templates.get_template("page.html")
    return page.render(words=words, figures=figures, standalone=True, **parts)
