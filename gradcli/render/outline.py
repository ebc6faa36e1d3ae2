"""The training step, written out, as every format shows it."""

from __future__ import annotations

from collections.abc import Iterator

from gradcli.errors import count
from gradcli.render import words
from gradcli.render.terminal import Page
from gradcli.report.model import LoopCall, Report

TITLE = "The calls in one training step"
COLUMNS = ("call", "per step", "place", "details")
CALLS = {"update": "step", "clear": "zero_grad", "schedule": "scheduler"}
"""The name to print for each kind of call that PyTorch calls something else."""
CLIP_ARGUMENTS = {"norm": "max_norm", "value": "clip_value"}


def cells(call: LoopCall) -> list[str]:
    place = words.short_place(call.location) if call.location else "-"
    is_rare = 0 < call.per_step < 0.5
    often = f"1/{1 / call.per_step:.3g}" if is_rare else f"{call.per_step:.3g}"
    return [CALLS.get(call.kind, call.kind), often, place, "; ".join(_details(call))]


def _details(call: LoopCall) -> Iterator[str]:
    if call.weight is not None:
        yield f"loss multiplied by {call.weight:.3g}"
    if call.limit is not None:
        yield f"{CLIP_ARGUMENTS.get(call.name, 'limit')}={call.limit:g}"
    if call.active is not None:
        yield f"clipped in {call.active:.0%} of calls"
    if call.parameters is None:
        yield call.name
        return
    parameters = count(call.parameters, "parameter")
    if call.kind == "backward":
        yield f"gradients for {parameters}"
    elif call.name == "by hand":
        yield f"{parameters}, by hand"
    elif call.kind == "update":
        yield f"{call.name} updates {parameters}"
    else:
        yield parameters
    if call.lr:
        yield _rates(call.lr, call.lr_range or [])


def _rates(ends: list[float], extremes: list[float]) -> str:
    """The first and the last rate, and the lowest and the highest where they lie between."""
    shown = dict.fromkeys(f"{rate:.3g}" for rate in ends)
    parts = [("lr=" if len(shown) == 1 else "lr from ") + " to ".join(shown)]
    for word, rate in zip(("lowest", "highest"), extremes):
        if f"{rate:.3g}" not in shown:
            parts.append(f"{word} {rate:.3g}")
    return ", ".join(parts)


def add_to(page: Page, report: Report) -> None:
    if report.loop:
        page.gap()
        page.line((TITLE, "dim"))
        page.table(COLUMNS, map(cells, report.loop), right=(1,), wraps_last=True)
