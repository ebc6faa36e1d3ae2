"""Gradients that are zero from the start, or that become zero and stay so."""

from __future__ import annotations

from dataclasses import replace

from gradcli.diagnose.cause import Cause, Op, merged
from gradcli.diagnose.state.history import ParamHistory
from gradcli.diagnose.thresholds import MANY_DRAWS, PATIENCE, STREAK, STREAK_OVER_EARLIER_ZEROS
from gradcli.diagnose.timeline import Timeline
from gradcli.facts import ops


def check(timeline: Timeline) -> list[Cause]:
    trained = [
        history for history in timeline.named.values() if history.reached and not history.data
    ]
    all_zero = all(history.spans and history.spans[-1].status == "zero" for history in trained)
    return merged(
        (history.name, found)
        for history in timeline.named.values()
        if history.statuses["zero"]
        and not history.data
        and (found := _verdict(timeline, history, all_zero))
    )


def _verdict(timeline: Timeline, history: ParamHistory, all_zero: bool) -> Cause | None:
    """With `all_zero`, no parameter at all has a gradient other than zero at the end."""
    spans = [span for span in history.spans if span.status in ("zero", "ok")]
    zeros = [span for span in spans if span.status == "zero" and span.cause]
    if not zeros or (found := zeros[-1].cause) is None:
        return None
    span, draws = zeros[-1], found.evidence.get("draws", 0)
    found = replace(found, step=span.first)
    fitted = found.evidence.get("fitted")  # a loss of zero has no gradient left to give
    if fitted and not (all_zero and span is spans[-1]):
        return None
    if span is not spans[-1]:
        passed = spans == [span, spans[-1]] and not draws and timeline.end
        gone = found.plus("run.gone", "info", gone=spans[-1].first)
        return replace(gone, last_step=span.last) if passed else None
    saturates = found.evidence.get("op", Op("")).name.strip("_") in ops.FADING
    if history.statuses["ok"]:
        # Earlier zeros make these less telling, unless the whole model is saturated.
        longest = 0 if all_zero and saturates else max((z.steps for z in zeros[:-1]), default=0)
        steps, needed = (
            span.steps,
            max(STREAK, STREAK_OVER_EARLIER_ZEROS * longest) if timeline.end else None,
        )
    else:  # a crash leaves a zero gradient no time to pass by itself
        found = replace(found, step=zeros[0].first)
        steps, needed = history.statuses["zero"], PATIENCE
        if timeline.end:
            needed = 1 if timeline.finished else 2
    if needed is None or steps < needed:
        return None
    if history.needs_more_data and found.severity != "info":
        return found.plus("zero.larger-batch", "info")
    if history.skipped_at_random and found.severity != "info":
        return replace(found, reasons=()).plus("zero.chance", "info")
    if fitted and not saturates:
        return found.plus("zero.fitted", "info")
    if all_zero and history.statuses["ok"] and not draws:
        return found.plus("zero.all", "warning")
    if history.statuses["ok"] > 1 and not found.evidence.get("unit_is_dead"):
        return found.plus("zero.later", "info")
    if draws * steps >= MANY_DRAWS and not history.statuses["ok"]:
        return replace(found, reasons=()).plus("zero.never-drawn", "warning", draws=draws * steps)
    return found
