"""The choice of one cause for a failed run.

None of these is a fault by itself. Each is named only for a run whose loss has blown up, whose
network has died or that has not learned, and only the first that the evidence supports.
"""

from __future__ import annotations

from gradcli.diagnose import thresholds
from gradcli.diagnose.cause import Cause
from gradcli.diagnose.learning import assess
from gradcli.diagnose.run_rules.failure.data import data_scale
from gradcli.diagnose.run_rules.failure.initialization import first_activations, identical_units
from gradcli.diagnose.run_rules.failure.learning_rate import (
    blow_up_steps,
    diverging_rate,
    harmful_rate,
    probed_rate,
)
from gradcli.diagnose.run_rules.not_learning import with_values
from gradcli.diagnose.timeline import Timeline

EFFECTS = ("zero-gradient", "non-finite", "exploding", "vanishing", "spike", "not-learning")
"""The findings that one of these causes can bring about."""


def explain_failure(timeline: Timeline, found: list[Cause]) -> list[Cause]:
    """Put the cause of a failed run before its effects, unless another finding explains them."""
    if others := [
        each.code for each in found if each.severity != "info" and each.code not in EFFECTS
    ]:
        return [
            each.plus("learning.possible-effect", because=others[0])
            if each.code == "not-learning"
            else each
            for each in found
        ]
    reason = _cause_of_failure(timeline, found)
    if reason is None:
        return found
    effects = (
        each.plus("learning.effect", because=reason.code)
        if each.code in EFFECTS and (each.step or reason.code != "learning-rate")
        else each
        for each in found
    )
    if not any(each.code == "not-learning" for each in found):
        reason = with_values(reason, timeline)
    return [reason, *effects]


def _cause_of_failure(timeline: Timeline, found: list[Cause]) -> Cause | None:
    if blow_up := blow_up_steps(timeline):
        return data_scale(timeline) or diverging_rate(timeline, blow_up)
    if not timeline.end or not timeline.model_curve:
        return None
    verdict = assess(timeline)
    died = any(each.code == "zero-gradient" and each.severity != "info" for each in found)
    failed = died or (verdict.verdict == "not-learned" and verdict.trend is not None)
    is_poor = verdict.is_poor and len(timeline.model_curve) >= thresholds.SHORT_RUN
    if scale := data_scale(timeline):
        # Large targets alone make any loss slow to fall.
        return scale if failed or (is_poor and "learning.inputs" in scale.reasons) else None
    reason = identical_units(timeline, verdict, failed)
    if failed or is_poor:
        reason = reason or first_activations(timeline, verdict)
    if failed or verdict.is_poor:
        reason = reason or harmful_rate(timeline, verdict, died)
    return reason or probed_rate(timeline, verdict)
