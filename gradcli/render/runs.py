"""Two compared training runs, as every format shows them."""

from __future__ import annotations

from dataclasses import replace

from gradcli.render import curve
from gradcli.render.terminal import Page
from gradcli.report.comparison import Comparison, RunSummary
from gradcli.report.model import Location

COLUMNS = ("run", "steps", "first loss", "last loss", "last norm", "optimizer", "lr")


def agreement(result: Comparison) -> list[str]:
    """How far the runs agree, and what differs first."""
    found, through = result.first_difference, result.agree_through
    lines = [] if through is None else [f"the runs agree through step {through}"]
    if found:
        in_b = f" (step {found.step_b} of B)" if found.step_b != found.step else ""
        lines.append(f"step {found.step}{in_b}: {found.message}")
    elif result.undecided_from is not None:
        lines.append(f"step {result.undecided_from}: rounding has grown too large to tell")
    return lines


def _advice(result: Comparison) -> list[tuple[str, str]]:
    """The notes and the help, each with its label."""
    if found := result.first_difference:
        notes = [("note", note) for note in found.notes]
        return [*notes, ("help", found.help)] if found.help else notes
    if result.undecided_from is None:
        return []
    gap = f"the gradients are {result.gradient_gap:.1%} apart, which rounding alone can cause"
    return [("note", gap), ("help", "add --lockstep, under which rounding cannot build up")]


def _places(result: Comparison) -> list[tuple[str, Location]]:
    found = result.first_difference
    if found and found.a and found.a == found.b:
        return [("both", found.a)]
    sides = [("A", found.a), ("B", found.b)] if found else []
    return [(side, place) for side, place in sides if place]


def remarks(result: Comparison) -> list[str]:
    places = [f"in {side}, at {at}: {at.source.strip()}" for side, at in _places(result)]
    return [*agreement(result), *places, *(f"{label}: {text}" for label, text in _advice(result))]


def rows(result: Comparison) -> list[list[str]]:
    return [_cells(name, run) for name, run in zip("AB", result.runs) if run.curve]


def _cells(name: str, run: RunSummary) -> list[str]:
    first, last = run.curve[0], run.curve[-1]
    figures = first.loss, last.loss, last.grad_norm
    return [
        name,
        f"{first.step}..{last.step}",
        *("-" if each is None else f"{each:.4g}" for each in figures),
        run.settings.get("optimizer", "-"),
        run.settings.get("learning rate", "-"),
    ]


def add_to(page: Page, result: Comparison) -> None:
    for line in agreement(result):
        page.paragraph("", line, "bold", indent=2)
    for side, place in _places(result):
        page.excerpt(replace(place, label=", ".join(filter(None, [f"in {side}", place.label]))))
    for label, text in _advice(result):
        page.paragraph((f"  {label}: ", "bold green" if label == "help" else "bold"), text)
    if body := rows(result):
        _add_curves(page, result)
        page.gap()
        page.table(COLUMNS, body, right=range(1, 5))
        page.gap()


def _add_curves(page: Page, result: Comparison) -> None:
    """Both losses on one scale and on A's steps, with a mark under the step that differs."""
    curves = [{step: p.loss for step, p in run.aligned_curve.items()} for run in result.runs]
    steps = range(min(map(min, curves)), max(map(max, curves)) + 1)
    pictures, low, high = curve.pictures(curves, steps)
    if len(steps) < 2 or low is None:
        return
    page.gap()
    page.line((f"loss in steps {steps[0]} to {steps[-1]} (min {low:.3g}, max {high:.3g})", "dim"))
    for name, picture in zip("AB", pictures):
        page.line((f"{name}  ", "dim"), (picture.replace("·", " "), "cyan"))
    if (step := result.marked_step) is not None:
        column = (step - steps[0]) * len(pictures[0]) // len(steps)
        page.line(" " * (3 + column), (f"^ step {step}", "bold"))
