"""The training step, written out, as every format shows it."""

from __future__ import annotations

from gradcli.errors import count
from gradcli.render import words
from gradcli.render.terminal import Page
from gradcli.report.model import LoopCall, Report

COLUMNS = ("one step", "calls", "place", "what it does")


def cells(call: LoopCall) -> list[str]:
    place = call.location and words.short_place(call.location)
    rare = 0 < call.per_step < 0.5
    often = f"1/{1 / call.per_step:.3g}" if rare else f"{call.per_step:.3g}"
    return [call.kind, often, place or "-", _effect(call)]


def _effect(call: LoopCall) -> str:
    parts = [call.name] if call.kind != "clip" else []
    if call.parameters is not None:
        parts.append(
            ("moves " if call.kind == "update" else "") + count(call.parameters, "parameter")
        )
    if call.weight is not None:
        parts.append(f"weight {call.weight:.3g}")
    if call.limit is not None:
        parts.append(f"{call.name} {call.limit:g}")
    if call.active is not None:
        parts.append(f"active {call.active:.0%}")
    if call.lr:
        parts += _rates(call.lr, call.lr_range or [])
    return ", ".join(filter(None, parts))


def _rates(ends: list[float], extremes: list[float]) -> list[str]:
    """The first and the last rate, and the lowest and the highest where they lie between."""
    shown = dict.fromkeys(f"{rate:.3g}" for rate in ends)
    parts = ["lr " + " to ".join(shown)]
    for word, rate in zip(("lowest", "highest"), extremes):
        if f"{rate:.3g}" not in shown:
            parts.append(f"{word} {rate:.3g}")
    return parts


def add_to(page: Page, report: Report) -> None:
    if report.loop:
        page.gap()
        page.table(COLUMNS, map(cells, report.loop), right=(1,))
