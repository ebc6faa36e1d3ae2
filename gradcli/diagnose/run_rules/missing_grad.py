"""Parameters that never get a gradient, or that lose it for good."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from gradcli.diagnose.cause import Cause, cause, merged
from gradcli.diagnose.pass_rules.missing import CUTS
from gradcli.diagnose.run_rules import omitted
from gradcli.diagnose.state.history import ParamHistory, StatusSpan
from gradcli.diagnose.thresholds import PATIENCE, SHORT_RUN, STREAK
from gradcli.diagnose.timeline import Timeline
from gradcli.report.names import parent


def check(timeline: Timeline) -> list[Cause]:
    everyone = timeline.named.values()
    missing_grad = [(h, span) for h in everyone if not h.data and (span := h.ends("none"))]
    if not missing_grad:
        return []
    blamed = {name for each in timeline.faults.settled.values() for name in each.subjects}
    running = {h.of.model for h in everyone if h.reached or h.of.given or h.name in blamed}
    # Until the end, an idle model may yet turn out to be the wrong one.
    wrong_model = not timeline.end or any(
        each.code == "not-in-optimizer" and each.severity == "error"
        for each in omitted.check(timeline)
    )
    rare = _taking_turns(timeline) if timeline.step_count < SHORT_RUN else set()
    found = []
    for history, span in missing_grad:
        assert span.cause
        fault = replace(span.cause, step=span.first)
        runs = history.of.model in running
        if not (timeline.end or span.steps >= PATIENCE) or not _is_expected(
            timeline, history, fault, runs
        ):
            continue
        if fault.code == "unused" and wrong_model and not runs:
            continue  # the optimizer holds another model than the one that runs
        by_chance = fault.code == "unused" and not rare.isdisjoint(_places(history))
        if verdict := _verdict(history, span, fault, by_chance):
            found.append((history.name, verdict))
    return merged(found)


def _is_expected(timeline: Timeline, history: ParamHistory, fault: Cause, model_runs: bool) -> bool:
    """Whether the script means this parameter to get a gradient."""
    if history.of.is_master:
        return False
    if optimizers := history.of.optimizers:
        return model_runs or any(timeline.updates[each] for each in optimizers)
    in_a_model = history.of.model is not None and model_runs
    by_other_means = any(_is_trained_indirectly(each, history) for each in timeline.named.values())
    return (by_other_means or not timeline.optimizers) and (fault.code in CUTS or in_a_model)


def _is_trained_indirectly(other: ParamHistory, history: ParamHistory) -> bool:
    """Whether `other` shows that this model's weights are updated through master weights."""
    is_sibling = other.of.model == history.of.model and not other.of.optimizers
    return other.of.is_master or (is_sibling and other.moved and other.passes > 0)


def _verdict(
    history: ParamHistory, span: StatusSpan, fault: Cause, by_chance: bool
) -> Cause | None:
    if not history.reached:
        if history.needs_more_data:
            return cause("unused", "missing.larger-batch", severity="info", step=span.first)
        if history.skipped_at_random or by_chance:
            reason = "missing.retried" if history.skipped_at_random else "missing.rare"
            return cause(
                "unused",
                reason,
                of=fault.subjects[:1] if by_chance else (),
                severity="info",
                step=span.first,
            )
        return fault
    earlier = [each for each in history.spans[:-1] if each.status != "frozen"]
    if by_chance or history.skipped_at_random or any(each.status == "none" for each in earlier):
        return None  # it comes and goes
    if not earlier:  # its gradients come after its update, as a generator's loss leaves them
        return None if history.updates or history.moved else fault
    if sum(each.steps for each in earlier) == 1 and (fault.code in CUTS or span.steps > 2):
        return fault.plus("missing.after-one-step")
    return fault.plus("missing.later", "info") if span.steps >= STREAK and fault.stack else None


def _places(history: ParamHistory) -> Iterator[Hashable]:
    """Its place in each module above it, which its peers in like sibling modules share."""
    for path, kind in (*history.of.modules, (history.name, "")):
        yield parent(path), kind, history.name[len(path) :]


def _taking_turns(timeline: Timeline) -> set[Hashable]:
    """Where like modules come and go, as experts and dropped layers do; not one optional layer."""
    peers = defaultdict(list)
    for history in timeline.named.values():
        if history.reached:
            for place in _places(history):
                peers[place].append(history)

    def take_turns(group: list[ParamHistory]) -> bool:
        fickle = [history for history in group if history.statuses["none"]]
        lines = Counter(history.used_at for history in group if history.used_at)
        return len(fickle) > 1 or any(lines[history.used_at] > 1 for history in fickle)

    return {place for place, group in peers.items() if take_turns(group)}
