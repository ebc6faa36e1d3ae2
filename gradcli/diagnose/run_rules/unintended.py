"""Weights that move though the script means them not to, or by a loss that is not theirs."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher

from gradcli.diagnose.cause import Cause, cause, merged
from gradcli.diagnose.state.history import ParamHistory
from gradcli.diagnose.thresholds import HABIT, MASKED_STEPS, MISSPELT_LIKENESS, PATIENCE
from gradcli.diagnose.timeline import Timeline
from gradcli.facts.events import FalseFlag

CODE = "unintended-update"


def check(timeline: Timeline) -> list[Cause]:
    found = ((history.name, _why(timeline, history)) for history in timeline.named.values())
    return [*merged((name, each) for name, each in found if each), *_leftovers(timeline)]


def _why(timeline: Timeline, history: ParamHistory) -> Cause | None:
    if history.drifted:
        step, update, _ = history.drifted
        frozen = next((s.cause for s in history.spans if s.status == "frozen" and s.cause), None)
        stack = frozen.stack if frozen else ()
        return cause(CODE, "unintended.frozen", at=stack or update, step=step, update=update)
    if (masked := history.masked) and history.masked_steps >= MASKED_STEPS:
        return cause(CODE, "unintended.masked", at=masked.stack, elements=masked.moved)
    if len(history.zeroed) >= MASKED_STEPS and not history.updates and _others_train(timeline):
        return cause(CODE, "unintended.zeroed", at=history.zeroed[0].stack)
    trains = history.moved or (history.reached and not timeline.updates)
    if trains and (freeze := next(filter(_is_meant_to_freeze, history.of.false_flags), None)):
        reason = "unintended.module" if freeze.on_module else "unintended.misspelt"
        return cause(CODE, reason, at=freeze.stack, attribute=freeze.attribute)
    return None


def _is_meant_to_freeze(flag: FalseFlag) -> bool:
    """torch reads `requires_grad` only of a tensor, and only when it is spelt exactly so."""
    is_own_option = flag.on_module and bool(flag.stack) and flag.stack[0].function == "__init__"
    shortened = flag.attribute.replace("gradient", "grad")
    likeness = SequenceMatcher(None, shortened, "requires_grad").ratio()
    return likeness >= MISSPELT_LIKENESS and not is_own_option


def _others_train(timeline: Timeline) -> bool:
    return any(history.updates for history in timeline.named.values())


def _leftovers(timeline: Timeline) -> Iterator[Cause]:
    handling, seen = timeline.handling, set()
    for key, times in handling.leftovers.items():
        # A pass that serves several optimizers is a shared loss, as of tasks on one encoder.
        alone = handling.served[key.own] == {key.optimizer} and key.own != key.foreign
        step, names = handling.leftover_in[key]
        stale = all(h.stale for h in timeline.histories if h.name in names)  # never cleared at all
        habitual = times >= (HABIT if timeline.end else PATIENCE)
        if alone and habitual and not stale and key.foreign not in seen:
            seen.add(key.foreign)
            yield cause(
                CODE, "unintended.leftover", at=key.foreign, of=names, step=step, own=key.own
            )
