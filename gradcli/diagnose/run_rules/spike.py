"""The gradient norm jumps. However often it does, that is one finding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.thresholds import SPIKE_NEW_LEVEL_STEPS
from gradcli.diagnose.timeline import Timeline


def check(timeline: Timeline) -> Iterator[Cause]:
    spikes = timeline.spikes
    if spike := spikes.main:
        found = spike.cause or timeline.replays.with_status(
            cause("spike", "spike.unseen"), spike.step
        )
        found = replace(found, step=spike.step)
        found = found.plus("spike.jump", norm=spike.norm, level=spike.level, ratio=spike.ratio)
        if spike.length >= SPIKE_NEW_LEVEL_STEPS:
            found = found.plus("spike.stays")
        if spikes.count > 1:
            steps = ", ".join(map(str, spikes.steps)) + (
                ", ..." if spikes.count > len(spikes.steps) else ""
            )
            found = found.plus("spike.many", times=spikes.count, steps=steps, high=spikes.highest)
        yield found
