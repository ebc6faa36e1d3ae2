"""Parameters that get gradients and never move."""

from __future__ import annotations

from dataclasses import replace

from gradcli.diagnose.cause import Cause, cause, merged
from gradcli.diagnose.state.history import ParamHistory
from gradcli.diagnose.thresholds import HABIT, PATIENCE, UNSTEPPED_PASSES, UNWRITTEN_PASSES
from gradcli.diagnose.timeline import Timeline
from gradcli.facts.events import OptimizerInfo

HALF_PRECISION = ("float16", "bfloat16")


def unmoved(timeline: Timeline) -> list[ParamHistory]:
    """Those that have had gradients for long enough, and are as they were."""
    enough = HABIT if timeline.finished else PATIENCE
    learnt = (h for h in timeline.histories if not (h.moved or h.data or h.like_input))
    return [h for h in learnt if h.first and h.passes + h.rebuilt >= enough]


def anything_trains(timeline: Timeline) -> bool:
    return bool(timeline.updates) or any(history.moved for history in timeline.histories)


def check(timeline: Timeline) -> list[Cause]:
    still = unmoved(timeline)
    if not still:
        return []
    trains = anything_trains(timeline)
    working = {each for h in timeline.histories if h.moved for each in h.of.optimizers}
    return merged(
        (history.name, replace(found, step=history.first.step))
        for history in still
        if history.first and (found := _why(timeline, history, trains, working))
    )


def _why(
    timeline: Timeline, history: ParamHistory, trains: bool, working: set[OptimizerInfo]
) -> Cause | None:
    """None where standing still may be right."""
    if not history.of.optimizers:
        meant_to_train = history.passes >= UNWRITTEN_PASSES and history.of.training and not trains
        if meant_to_train and timeline.finished and history.first:
            return cause("no-update", "unmoved.nothing-writes", at=history.first.stack)
        return None
    optimizer = history.of.optimizers[0]
    found = cause("no-update", at=optimizer.created, dtype=history.row.dtype)
    if not any(timeline.updates[each] for each in history.of.optimizers):
        # It may be accumulating, or waiting for its turn.
        waits = PATIENCE if trains and timeline.end and timeline.end.cut_short else 0
        needed = waits if timeline.finished else UNSTEPPED_PASSES
        return found.plus("unmoved.never-stepped") if history.passes >= needed else None
    if not history.rates or history.updates < (HABIT if timeline.finished else PATIENCE):
        return None
    first, rate = history.rates
    if rate > first:  # a warm-up that has yet to get going
        return None
    if rate == 0 and optimizer.scheduler:
        return cause("no-update", "unmoved.scheduler", at=optimizer.scheduler)
    if rate == 0:
        return found.plus("unmoved.rate-zero")
    if history.row.dtype in HALF_PRECISION:
        return found.plus("unmoved.rounded", rate=rate)
    return None if optimizer in working else found.plus("unmoved.rate-low", rate=rate)
