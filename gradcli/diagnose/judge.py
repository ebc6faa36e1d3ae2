"""The one judge: from a timeline to causes, and from those to findings."""

from __future__ import annotations

import copy
import linecache
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile

from gradcli.diagnose.advice import Advice
from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.expectations import held_to
from gradcli.diagnose.pass_rules.missing import CUTS
from gradcli.diagnose.run_rules import (
    asked,
    cleared,
    collapse,
    frozen,
    hooks,
    labels,
    missing_grad,
    nonfinite,
    not_learning,
    omitted,
    order,
    reads,
    repeated_data,
    retained,
    scale,
    settled,
    spike,
    stale,
    unintended,
    unmoved,
    unused_loss,
    wrong_mode,
    zero,
)
from gradcli.diagnose.run_rules.failure.causes import explain_failure
from gradcli.diagnose.state.history import ParamHistory
from gradcli.diagnose.timeline import Timeline
from gradcli.diagnose.wording import word
from gradcli.facts.events import RunEnd
from gradcli.facts.stacks import site
from gradcli.report.allow import Allowance, Expectation
from gradcli.report.findings import CAUSES_OF_FAILURE, by_severity
from gradcli.report.model import Finding

FIRST = (settled, nonfinite, asked, order)
THEN = (
    *(omitted, stale, cleared, unmoved, collapse, unintended, retained),
    *(reads, hooks, frozen, missing_grad, zero, scale, spike),
    *(labels, wrong_mode, repeated_data, unused_loss, not_learning),
)
"""These say nothing new of parameters that one of the first rules has named."""

OF_ONE_MODEL = (unintended, frozen, missing_grad, zero, scale)
"""These see only the model that is being trained."""
MOST_EARLIER_CAUSES = 100

CAUSED_BY = {
    "exploding": "non-finite",
    "spike": "exploding",
    "frozen.later": "unintended.frozen",
    "graph-reused": "non-leaf",
    "no-update": "non-leaf",
    "stale.twice": "omitted.duplicate",
    "zero-gradient": "labels.ignored",
    "labels.unused": "dead-end",
}
"""Codes and reasons: the first is left out where the second is reported."""

COMMENT = re.compile(r"#\s*gradcli:\s*allow\s+([\w-]+(?:\s*,\s*[\w-]+)*)([^#]*)", re.IGNORECASE)

PARTIAL = ("cut-path", "dead-term")
"""These give way to a finding that says more of the same line."""

VAGUE_IF_COMPILED = ("no-gradient", "zero-gradient")

OF_THE_USERS_CHOICES = (
    *CAUSES_OF_FAILURE,
    "not-learning",
    "wrong-mode",
    "loss-argument",
    "unused-loss",
    "uneven-accumulation",
    "repeated-data",
)

OF_A_CUT = (*PARTIAL, *CUTS, "zero-gradient")


def judge(timeline: Timeline) -> list[Cause]:
    found = [each for rule in FIRST for each in rule.check(timeline)]
    alarms = (each for each in found if each.severity != "info" and each.code not in PARTIAL)
    explained = {name for each in alarms for name in each.subjects}
    for rule in THEN:
        independent = rule in (stale, cleared, unintended, spike)
        found += [
            each
            for each in rule.check(timeline)
            if independent or not (each.subjects and explained.issuperset(each.subjects))
        ]
    found = _with_earlier_models(timeline, found)
    kinds = {kind for each in found for kind in (each.code, *each.reasons)}
    found = [
        each
        for each in found
        if not any(CAUSED_BY.get(kind) in kinds for kind in (each.code, *each.reasons))
    ]
    for code in PARTIAL:
        lines = {
            site(each.stack)
            for each in found
            if each.code != code and each.severity != "info" and each.code in OF_A_CUT
        }
        found = [each for each in found if each.code != code or site(each.stack) not in lines]
    return list(map(_at_own_line, explain_failure(timeline, found)))


def _at_own_line(found: Cause) -> Cause:
    """A library that computes the loss or makes the optimizer only does what it is told."""
    own = tuple(dropwhile(lambda frame: frame.library, found.stack))
    return replace(found, stack=own) if own and found.code in OF_THE_USERS_CHOICES else found


def settle_model(timeline: Timeline) -> None:
    """Judge the parameters of a model whose training is over, before the next one begins."""
    ended = copy.copy(timeline)
    ended.end = RunEnd(cut_short=True)
    known = {each.key for each, _ in timeline.earlier_causes}
    for found in (each for rule in OF_ONE_MODEL for each in rule.check(ended)):
        if found.key not in known and len(known) < MOST_EARLIER_CAUSES:
            histories = [timeline.named[name] for name in found.subjects if name in timeline.named]
            timeline.earlier_causes.append((found, histories))


def suspicions(timeline: Timeline) -> set[Hashable]:
    """All that would be a fault if the run ended now, or that may grow into one."""
    ended = copy.copy(timeline)
    ended.end = RunEnd()
    causes = (each for rule in (*FIRST, *THEN) for each in rule.check(ended))
    found = {each.key for each in causes if each.severity != "info"}
    if timeline.retention.is_growing:
        found.add("graph-retained")
    if any(each.masked_steps > 0 for each in timeline.named.values()):
        found.add("mask")
    return found


def _with_earlier_models(timeline: Timeline, found: list[Cause]) -> list[Cause]:
    """A cause that several models share stands once, at its first step."""
    resumed = set(timeline.named.values())
    earlier = {
        c.key: c for c, histories in timeline.earlier_causes if resumed.isdisjoint(histories)
    }
    return [*earlier.values(), *(each for each in found if each.key not in earlier)]


def findings(
    timeline: Timeline,
    allow: Sequence[Allowance],
    advice: Advice | None = None,
    expect: Sequence[Expectation] = (),
) -> list[Finding]:
    causes = held_to(timeline, judge(timeline), expect)
    if timeline.compiled and not timeline.end:  # the eager replay will say more
        causes = [each for each in causes if each.code not in VAGUE_IF_COMPILED]
    causes, used = allowed(causes, allow, timeline.named)
    if timeline.end:
        unmatched = (each for each in allow if each not in used)
        causes += [cause("unmatched-allow", "run.unmatched-allow", allowance=a) for a in unmatched]
    return by_severity(word(_with_advice(each, advice or Advice())) for each in causes)


def needs_eager_replay(timeline: Timeline) -> bool:
    """Whether compiled code may hide the cause of an error or a warning."""
    alarms = (each for each in judge(timeline) if each.severity != "info")
    return timeline.compiled and any(each.code in VAGUE_IF_COMPILED for each in alarms)


def _with_advice(found: Cause, advice: Advice) -> Cause:
    rerun = advice.trace_step.replace("{}", str(found.step), 1)
    return replace(found, evidence={**found.evidence, "rerun": rerun, "now": advice.replay_now})


def allowed(
    causes: list[Cause], allow: Sequence[Allowance], named: Mapping[str, ParamHistory]
) -> tuple[list[Cause], set[Allowance]]:
    """The causes with what is allowed as info, and the allowances that matched."""
    used: set[Allowance] = set()
    return [part for whole in causes for part in _split(whole, allow, named, used)], used


def _comment_on(found: Cause) -> str:
    """The reason in a `# gradcli: allow CODE` on its line, or on the user's that calls it."""
    own = [frame for frame in found.stack if not frame.library]
    for frame in (*found.stack[:1], *own[:1]):
        for match in COMMENT.finditer(linecache.getline(frame.file, frame.line)):
            if found.code in re.split(r"\s*,\s*", match[1].lower().replace("_", "-")):
                return match[2].strip(" :-\r\n") or "by a comment on this line"
    return ""


def _split(
    whole: Cause,
    allow: Sequence[Allowance],
    named: Mapping[str, ParamHistory],
    used: set[Allowance],
) -> Iterator[Cause]:
    """The part of a cause that each allowance turns into info, and the rest."""

    def names(subject: str) -> list[str]:
        history = named.get(subject)
        return [subject, *(history.row.aliases if history else ())]

    if comment := _comment_on(whole):
        yield whole.plus("run.allowed", "info", allowance=comment)
        return
    left = dict.fromkeys(whole.subjects or [""])
    for allowance in allow:
        if taken := [name for name in left if allowance.covers(whole.code, names(name))]:
            used.add(allowance)
            for name in taken:
                del left[name]
            reason = allowance.reason or allowance
            yield whole.of(filter(None, taken)).plus("run.allowed", "info", allowance=reason)
    if left:
        yield whole.of(filter(None, left))
