"""For an issue, a pull request comment or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from gradcli.render import learning, outline, runs, segments, terms, updates, words
from gradcli.render.view import View
from gradcli.report.comparison import Comparison
from gradcli.report.model import Finding, Report


def report(result: Report, view: View) -> str:
    blocks = [f"**{_prose(words.verdict(result, view))}**"]
    blocks.append(_bullets(f"{key}: {text}" for key, text in words.header(result).items()))
    blocks.append(_bullets(learning.sentences(result)))
    blocks += map(_finding, result.findings)
    if result.steps and not view.brief:
        blocks += _tables(result, view)
    blocks.append(_bullets(f"note: {note}" for note in result.skipped))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _tables(result: Report, view: View) -> Iterator[str]:
    yield _table(segments.COLUMNS, segments.rows(result, view.every_row))
    yield _table(outline.COLUMNS, map(outline.cells, result.loop))
    paces, watched = updates.paces(result), result.last_watched_step
    parameters = view.rows(result.applied_steps[-1].parameters)
    tensors = watched.tensors if watched else []
    tables = {
        updates.title(result, paces): _table(
            words.COLUMNS + updates.columns(paces),
            (words.cells(row) + updates.wide_cells(paces, row) for row in parameters),
        ),
        words.at_step(result, "Watched tensors", watched): _table(
            (*words.TENSOR_COLUMNS, *words.VALUE_COLUMNS),
            (
                [*words.tensor_cells(row), row.reason or row.status, *words.value_cells(row)]
                for row in tensors
            ),
        ),
        terms.title(result): _table(terms.WIDE_COLUMNS, terms.wide_cells(result)),
    }
    for title, table in tables.items():
        if table and len(result.steps) > 1:
            yield f"{title}:"
        yield table
    yield _table(learning.DATA_COLUMNS, learning.data_rows(result))


def comparison(result: Comparison, view: View) -> str:
    blocks = [
        _bullets(runs.remarks(result)),
        _table(runs.COLUMNS, runs.rows(result)),
        _bullets([*words.remarks_on(result), f"A: {result.a}", f"B: {result.b}"]),
        f"**{_prose(result.verdict)}**",
    ]
    for rows in (view.changes(result.parameters), result.tensors):
        blocks.append(_table(words.CHANGE_COLUMNS, map(words.change_cells, rows)))
    for title, findings in (("New", result.new_findings), ("Resolved", result.resolved_findings)):
        blocks += [f"## {title} findings", *map(_finding, findings)] if findings else []
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    text = words.printable(text).replace("\n", " ").replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _prose(text: str) -> str:
    """Backticks mark code in messages. Anything unusual inside them is escaped as text."""
    parts = re.split(r"(`[\w .()=*,:/-]+`)", text)
    return "".join(part if index % 2 else _escaped(part) for index, part in enumerate(parts))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_prose(line)}" for line in lines)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[_escaped(cell) for cell in row] for row in rows]
    lines = [titles, ["---"] * len(titles), *body] if body else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _finding(found: Finding) -> str:
    blocks = [f"### {_escaped(f'{found.severity}[{found.code}]')}: {_prose(words.headline(found))}"]
    if place := found.location:
        blocks.append(_escaped(str(place)))
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", place.source)))
        if place.source:
            blocks.append(f"{fence}python\n{words.printable(place.source.strip())}\n{fence}")
    return "\n\n".join(filter(None, [*blocks, _bullets(words.details(found))]))
