"""The causes that a single pass settled, less those that the run has shown to be harmless."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.thresholds import PATIENCE
from gradcli.diagnose.timeline import Timeline

SEEN_ONCE = ("wrong-backward", "batch-mixing", "future-leak", "stale-class")
"""Later passes are not checked for these, so their silence does not mean that it is gone."""


def check(timeline: Timeline) -> Iterator[Cause]:
    for found in _with_replays(timeline):
        if found.code == "backward-error" and (timeline.finished or not timeline.end):
            continue  # the script has dealt with it, or may yet
        if found.code == "dead-term":  # it may yet come alive, as after a warm-up
            waits = not timeline.end and timeline.step.number < PATIENCE
            if waits or (found.evidence["term"] or ()) in timeline.faults.live_terms:
                continue
        if found.code == "non-finite" and _trains_nothing(timeline):
            if not timeline.faults.has_nonfinite:
                found = found.plus("nonfinite.discarded", "info")
            elif not timeline.end and (found.last_step or 0) - found.step < PATIENCE:
                continue
        if found.code == "unregistered" and found.subjects:
            if not (timeline.end or timeline.step.number or timeline.optimizers):
                continue  # an update by hand may be about to train them
            found = found.of(name for name in found.subjects if not _trains(timeline, name))
            if not found.subjects:
                continue
        lasts = (found.last_step or 0) >= timeline.faults.last_traced
        yield replace(found, last_step=None) if lasts or found.code in SEEN_ONCE else found


def _with_replays(timeline: Timeline) -> list[Cause]:
    """The settled causes, with what replays have shown. Several steps may share one cause."""
    found: dict[Hashable, Cause] = {}
    for settled in timeline.faults.settled.values():
        for each in timeline.replays.explained(settled):
            key = each.key if each.stack else (each.code, each.severity, each.subjects[:1])
            if first := found.get(key):
                each = replace(
                    first.of((*first.subjects, *each.subjects)), last_step=each.last_step
                )
            found[key] = each
    return list(found.values())


def _trains_nothing(timeline: Timeline) -> bool:
    """Whether each pass differentiates at a tensor of its own, as a sampler's proposals do."""
    kept = (h for h in timeline.histories if h.of.model is not None or h.moved or h.passes > 1)
    return not timeline.optimizers and next(kept, None) is None


def _trains(timeline: Timeline, name: str) -> bool:
    parked = (each for each in timeline.segments.parked.values() if each.name == name)
    history = timeline.named.get(name) or next(parked, None)
    return bool(history and (history.moved or history.of.optimizers))
