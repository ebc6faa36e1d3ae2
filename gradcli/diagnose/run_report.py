"""The report of a run: its figures, and whether enough of it was seen for a verdict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gradcli.diagnose.judge import findings
from gradcli.diagnose.learning import learning_of
from gradcli.diagnose.probes import add_probes
from gradcli.diagnose.thresholds import PATIENCE
from gradcli.diagnose.timeline import Timeline
from gradcli.errors import count
from gradcli.report.model import Finding, Report, Step


class Coverage(NamedTuple):
    """What the observers say of their own work."""

    gaps: list[str]  # each makes the report incomplete
    notes: list[str]


def run_report(
    timeline: Timeline,
    source: dict[str, Any],
    found: list[Finding],
    coverage: Coverage,
    must_learn: bool,
) -> Report:
    steps = timeline.steps()
    counts = {
        "steps": timeline.step_count,
        "backward_passes": timeline.passes,
        "scaler_skips": timeline.scaler_skips,
    }
    if not timeline.end:
        counts["running"] = True
    learning, gaps = learning_of(timeline), list(coverage.gaps)
    if learning and timeline.probes:
        add_probes(learning, timeline.probes)
    if must_learn and timeline.end and (learning is None or learning.verdict == "unknown"):
        reason = learning.reason if learning else "no backward pass was seen"
        gaps.append(f"--expect learns cannot be judged: {reason}")
    return Report(
        source | counts,
        steps,
        found,
        [*gaps, *coverage.notes, *_not_seen(timeline)],
        complete=_checked_something(timeline, steps) and not gaps,
        backward_raised=timeline.faults.raised and not timeline.finished,
        loop=timeline.outline.rows(),
        curve=timeline.curve(),
        segments=timeline.segments.kept if timeline.segments.number else [],
        learning=learning,
    )


def _checked_something(timeline: Timeline, steps: list[Step]) -> bool:
    if any(row.grad for step in steps for row in step.parameters):
        return True
    if not timeline.passes and any(row.grad for row in timeline.inputs.rows.values()):
        return True
    return any(each.severity == "error" for each in findings(timeline, ()))


def _not_seen(timeline: Timeline) -> Iterator[str]:
    if timeline.inputs.rows and not timeline.passes:
        yield "only gradients of inputs were taken, so no parameter was checked"
    elif not timeline.passes:
        yield "no backward pass was seen in this process, so nothing was checked"
    elif not any(history.reached for history in timeline.histories):
        yield "no backward pass gave a gradient to any parameter"
    traced, steps = timeline.traced_steps, timeline.step_count
    if timeline.passes and traced + (timeline.step.traced and not timeline.end) < steps:
        yield _traced_steps(timeline)
    last, earlier = timeline.step.passes, timeline.passes - timeline.step.passes
    is_unusual = last * timeline.step.number > 2 * earlier and last >= PATIENCE
    if timeline.end and timeline.updates and is_unusual and not timeline.step.stepped:
        yield f"no optimizer step followed the last {last:,} backward passes"
    if skips := timeline.scaler_skips:
        who = "the script" if timeline.has_own_scale else "the GradScaler"
        yield f"{who} skipped {count(skips, 'step')} after an overflow"
    if timeline.has_own_scale:
        yield "the script scales its loss for float16; all figures are shown without that scale"
    if timeline.compiled:
        yield "ops inside compiled code were not traced; set TORCHDYNAMO_DISABLE=1 to trace them"
    if not timeline.end:
        yield "this report was saved while the script was still running"


def _traced_steps(timeline: Timeline) -> str:
    """The note that says which steps were traced, and what was recorded in the others."""
    spans, others = timeline.traced_spans, timeline.step_count - timeline.traced_steps
    recorded = "the loss and the gradient norms were recorded"
    if not spans:
        return f"no step was traced op by op; {recorded}"
    text = ", ".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in spans)
    if more := timeline.traced_steps - sum(map(len, spans)):
        text += f" and {more:,} more"
    noun = "step" if timeline.traced_steps == 1 else "steps"
    return f"traced {noun} {text} op by op; in the other {count(others, 'step')}, {recorded}"
