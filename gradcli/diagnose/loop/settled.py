"""The causes that a single pass settled, less those that the run has shown to be harmless."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.loop import PATIENCE
from gradcli.diagnose.timeline import Timeline


def check(timeline: Timeline) -> Iterator[Cause]:
    for found in timeline.faults.settled.values():
        if found.code == "backward-error" and (timeline.finished or not timeline.end):
            continue  # the script has dealt with it, or may yet
        if found.code == "dead-term":  # it may yet come alive, as after a warm-up
            waits = not timeline.end and timeline.step.number < PATIENCE
            if waits or (found.evidence["term"] or ()) in timeline.faults.live_terms:
                continue
        if found.code == "unregistered" and found.subjects:
            found = found.of(name for name in found.subjects if not _trains(timeline, name))
            if not found.subjects:
                continue
        lasts = (found.last_step or 0) >= timeline.faults.last_traced
        yield replace(found, last_step=None) if lasts or found.code == "wrong-backward" else found


def _trains(timeline: Timeline, name: str) -> bool:
    history = timeline.named.get(name)
    return bool(history and (history.moved or history.of.optimizers))
