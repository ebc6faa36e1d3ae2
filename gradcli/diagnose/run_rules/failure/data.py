"""Inputs or targets that are far from unit scale, as the cause of a failed run."""

from __future__ import annotations

import math
import statistics

from gradcli.diagnose import thresholds
from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.timeline import Timeline


def data_scale(timeline: Timeline) -> Cause | None:
    for each in timeline.forward.inputs.values():
        is_large = each.usual_peak > thresholds.LARGE_INPUT
        is_small = 0 < each.high - each.low < thresholds.SMALL_INPUT_RANGE
        if (is_large or is_small) and not each.normalized:
            found = cause(
                "data-scale", "learning.inputs", at=each.stack, low=each.low, high=each.high
            )
            return _with_targets(found, timeline) or found
    return _with_targets(None, timeline)


def _with_targets(found: Cause | None, timeline: Timeline) -> Cause | None:
    for series in timeline.losses.series.values():
        ends = {"least": series.lowest_target, "most": series.highest_target}
        usual = statistics.median(point.largest_target for point in series.points)
        is_large = thresholds.LARGE_TARGET < usual < math.inf
        if is_large and not series.first.classes and not timeline.forward.teaches_itself:
            reason = "learning.targets-too" if found else "learning.targets"
            return (found or cause("data-scale", at=series.first.stack)).plus(reason, None, **ends)
    return None
