"""Reports and comparisons for the terminal."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcli.errors import count, shape_text
from gradcli.render import (
    curve,
    learning,
    outline,
    parameters,
    runs,
    segments,
    terms,
    words,
)
from gradcli.render.terminal import STYLES, Cell, Page, sparkline
from gradcli.render.view import View
from gradcli.report.comparison import Change, Comparison
from gradcli.report.model import Finding, Report, TensorRow


def report(result: Report, view: View) -> str:
    page = Page(view)
    if not view.brief:
        header = words.header(result)
        for key, text in header.items():
            label = key.ljust(max(map(len, header)) + 2), "dim"
            if key == words.REPLAY_COMMAND:  # it is copied, so it must not be wrapped
                page.line(label, text)
            else:
                page.paragraph(label, text)
        if result.steps:
            curve.add_to(page, result)
            segments.add_to(page, result)
            outline.add_to(page, result)
            parameters.add_to(page, result)
            _watched(page, result)
            learning.add_data_to(page, result)
            _values(page, result)
            terms.add_to(page, result)
    is_healthy_run = result.is_of_a_run and words.passed(result)
    page.gap()
    for found in result.findings:
        if is_healthy_run and found.code != "spike" and not view.every_row:
            _add_briefly(page, found)
            continue
        page.gap()
        if found in view.already_shown:
            places = "".join(f" at {place}" for place in words.places(found)[:1])
            text = f"the `{found.code}` {found.severity}{places}: {found.message}"
            page.paragraph(("see above: ", STYLES[found.severity]), text, indent=2)
        else:
            add_finding(page, found)
    page.gap()
    for note in result.skipped:
        page.paragraph(("note: ", "dim"), note)
    learning.add_to(page, result)
    for part in result.source.get("parts", ()):
        page.line(_part_verdict(result, part, view), "  ", part["name"])
    style = "bold green" if words.passed(result) else STYLES[words.outcome(result)]
    page.paragraph("", words.verdict(result, view), style, indent=2)
    return page.text()


def _add_briefly(page: Page, found: Finding) -> None:
    """An info finding as one sentence: its headline, its place and its last note."""
    text = words.headline(found)
    for place in words.places(found)[:1]:
        text += f", at {words.short_place(place)}"
    for note in found.notes[-1:]:
        text += f"; {note}"
    page.paragraph((f"info[{found.code}]: ", STYLES["info"]), text, indent=2)


def _part_verdict(result: Report, part: dict[str, Any], view: View) -> Cell:
    """One word for a spec, where a report covers several."""
    if "error" in part:
        return "broken", STYLES["error"]
    has_failure = any(found.spec == part["name"] for found in result.failures(view.fail_on))
    if has_failure or part.get("backward_raised"):
        return "failed", STYLES["error"]
    if any(found.spec == part["name"] for found in result.failures("warning")):
        return "warned", STYLES["warning"]
    return "passed", STYLES["ok"]


def finding_text(found: Finding, view: View) -> str:
    page = Page(view)
    add_finding(page, found)
    return page.text()


def add_finding(page: Page, found: Finding) -> None:
    label = f"{found.severity}[{found.code}]: ", STYLES[found.severity]
    page.paragraph(label, words.headline(found), "bold", indent=2)
    for place in words.places(found):
        page.excerpt(place)
    for index, line in enumerate(words.subject_lines(found)):
        page.paragraph(("  affects: " if index == 0 else " " * 11, "bold"), line)
    for note in found.notes:
        page.paragraph(("  note: ", "bold"), note)
    if found.help:
        page.paragraph(("  help: ", "bold green"), found.help)


def _watched(page: Page, result: Report) -> None:
    step = result.last_watched_step
    if step is None:
        return
    groups = words.watched_groups(step.tensors)
    body: list[list[Cell]] = []
    for group in groups:
        last = group[-1]
        status = last.status if len({row.status for row in group}) == 1 else "mixed"
        place = words.short_place(last.location) if last.location else last.kind
        body.append(
            [
                last.name + (f" (x{len(group)})" if len(group) > 1 else ""),
                place,
                shape_text(last.shape),
                "yes" if last.is_leaf else "no",
                words.number(last.norm),
                words.number(last.grad.rms if last.grad else None),
                (status, STYLES.get(status, "yellow")),
            ]
        )
    page.gap()
    if len(result.steps) > 1:
        page.line((words.at_step(result, "Watched tensors", step), "dim"))
    page.table(
        ["tensor", "place", "shape", "leaf", "grad norm", "grad rms", "status"], body, right=(4, 5)
    )
    if any(group[-1].value for group in groups):
        page.gap()
        figures = ([cells[0], *words.value_cells(group[-1])] for cells, group in zip(body, groups))
        page.table(["values of", *words.VALUE_COLUMNS], figures, right=range(1, 7))
    for group in groups:
        if lines := _about_tensor(result, group, alone=len(groups) <= 2):
            page.gap()
            page.line((group[0].name, "bold"))
            for line in lines:
                page.paragraph("  ", line)


def _about_tensor(result: Report, group: list[TensorRow], alone: bool) -> list[str]:
    def series(title: str, norms: list[float | None]) -> str:
        return (
            f"{title} {sparkline(norms, 24)} {words.number(norms[0])} to {words.number(norms[-1])}"
        )

    last = group[-1]
    lines = (
        [series("grad norm by occurrence", [row.norm for row in group])] if len(group) > 1 else []
    )
    if last.kind == "module" and last.grad:  # `--activations` would repeat these for every layer
        return lines
    if len(result.steps) > 1:
        key = last.name, last.kind, last.occurrence
        steps = [step for step in result.applied_steps if step.tensors]
        found = [{(r.name, r.kind, r.occurrence): r.norm for r in step.tensors} for step in steps]
        title = f"grad norm by step ({steps[0].step} to {steps[-1].step})"
        lines.append(series(title, [norms.get(key) for norms in found]))
    if not (alone or last.is_leaf or last.kind == "output"):  # the `leaf` column says as much
        group = [replace(row, notes=row.notes[1:]) for row in group]
    return lines + words.remarks(group)


def _values(page: Page, result: Report) -> None:
    """The elements of small gradients, from the last step that has recorded any."""
    for step in reversed(result.applied_steps):
        named = [(row.name, row.grad) for row in page.view.rows(step.parameters)]
        for row in step.tensors:
            named.append((row.label, row.grad))
        shown = [(name, grad.values) for name, grad in named if grad and grad.values is not None]
        if shown:
            page.gap()
            if len(result.steps) > 1:
                page.line((words.at_step(result, "Gradient values", step), "dim"))
            for name, values in shown:
                page.paragraph((f"{name}: ", "bold"), _nested(values), indent=2)
            return


def _nested(values: Any) -> str:
    return (
        f"[{', '.join(map(_nested, values))}]"
        if isinstance(values, list)
        else f"{float(values):.6g}"
    )


def comparison(result: Comparison, view: View) -> str:
    page = Page(view)
    if result.of_models:
        word = ("differ", "bold red") if result.differs else ("agree", "bold green")
        page.line((f"the two models {word[0]}", word[1]))
    runs.add_to(page, result)
    for difference in result.differences:
        page.paragraph(("note: ", STYLES["warning"]), difference)
    page.line(("A  ", "dim"), result.a)
    page.line(("B  ", "dim"), result.b)
    pairs = [f"{a} = {b}" for a, b in result.pairs.items()]
    if pairs:
        page.paragraph(("paired by order and shape: ", "dim"), ", ".join(pairs), indent=3)
    _changes(page, result, "parameter", view.changes(result.parameters))
    _changes(page, result, "tensor", result.tensors)
    for title, findings in (
        ("new in B", result.new_findings),
        ("resolved in B", result.resolved_findings),
    ):
        for found in findings:
            page.gap()
            page.line((f"{title}:", "bold"))
            add_finding(page, found)
    if result.divergence:
        page.gap()
        page.paragraph("", words.first_divergence(result), "bold", indent=2)
        for label, place in words.parting_places(result):
            page.paragraph("  ", label)
            if place:
                page.excerpt(place)
    page.gap()
    page.paragraph("", result.verdict, "bold", indent=2)
    return page.text()


def _changes(page: Page, result: Comparison, title: str, rows: list[Change]) -> None:
    """Rows that agree are only counted, unless they are asked for."""
    columns = range(7) if result.with_tensors and title == "parameter" else (0, 1, 2, 3, 6)
    asked = page.view.globs or page.view.top
    body: list[list[Cell]] = []
    for row in (row for row in rows if asked or row.change != "same"):
        *figures, change = words.change_cells(row)
        body.append([*(figures[i] for i in columns[:-1]), (change, STYLES.get(row.change, ""))])
    if body:
        page.gap()
        page.line(
            ("Gradients that differ, the largest change first" if not asked else "Gradients", "dim")
        )
        titles = [title, *(words.CHANGE_COLUMNS[i] for i in columns[1:])]
        page.table(titles, body, right=range(1, len(columns) - 1))
        if same := len(rows) - len(body):
            page.line((f"and {count(same, title)} with the same gradient", "dim"))
