"""Parameters that get gradients, and that no optimizer holds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import dropwhile

from gradcli.diagnose.cause import Cause, cause, merged
from gradcli.diagnose.run_rules.unmoved import anything_trains, unmoved
from gradcli.diagnose.state.history import ParamHistory
from gradcli.diagnose.thresholds import REBUILT_STEPS
from gradcli.diagnose.timeline import Timeline
from gradcli.facts.events import OptimizerInfo
from gradcli.facts.stacks import cell_of


def check(timeline: Timeline) -> list[Cause]:
    unheld = [h for h in unmoved(timeline) if not h.of.optimizers]
    if not unheld or not anything_trains(timeline):
        return []
    names, everyone = {history.name for history in unheld}, timeline.histories
    # The models of which some other part is trained.
    trained = {h.of.model for h in everyone if (h.of.optimizers or h.moved) and h.name not in names}
    suspects = {model: _suspect(timeline, model) for model in {h.of.model for h in unheld}}
    found = []
    for history in unheld:
        param = history.of
        whole = param.model not in trained
        if history.passes > 1 or _is_rebuilt(history) or (history.supplants and not whole):
            omission = _omission(timeline, history, whole, suspects[param.model])
            if whole and not (param.training or _is_rebuilt(history)):
                omission = cause(omission.code, "omitted.fixed", at=omission.stack, severity="info")
            in_notebook = any(cell_of(frame.file) for frame in omission.stack)
            if in_notebook and "omitted.earlier-model" in omission.reasons:
                omission = omission.plus("notebook.rerun")
            step = history.first.step if history.first else 0
            if _is_rebuilt(history) and history.first_built is not None:
                step = history.first_built
            found.append((history.name, replace(omission, step=step)))
    return merged(found)


def _is_rebuilt(history: ParamHistory) -> bool:
    """Whether its layer is built in a module's call, or with new random weights in every step."""
    anew = history.rebuilt >= REBUILT_STEPS and history.of.drawn_at_random
    return history.of.built_in_forward or (anew and history.of.model is not None)


def _omission(
    timeline: Timeline, history: ParamHistory, whole: bool, suspect: Cause | None
) -> Cause:
    """The likeliest line at which a parameter, or its `whole` model, was left out."""
    assigned = history.of.assigned
    if _is_rebuilt(history):
        return cause("unregistered", "omitted.in-forward", at=assigned)
    if suspect is None:
        return cause("not-in-optimizer", "omitted.by-hand", at=assigned)
    if not assigned or any(history.of.order <= each.order for each in timeline.optimizers):
        return suspect
    outer = {frame.function for frame in timeline.optimizers[-1].created}
    built = dropwhile(
        lambda f: f.function not in outer if whole else f.function == "__init__", assigned
    )
    found = cause(
        "not-in-optimizer", "omitted.too-late", at=tuple(built) or assigned, assigned=assigned
    )
    return (
        found.plus("omitted.earlier-model") if "omitted.earlier-model" in suspect.reasons else found
    )


def _holds_only_frozen(held: list[ParamHistory]) -> bool:
    return bool(held) and all(not each.reached and each.ends("frozen") for each in held)


def _suspect(timeline: Timeline, model: str | None) -> Cause | None:
    """The optimizer that should most likely have held a model's parameters."""
    held = defaultdict(list)
    for history in timeline.histories:
        for optimizer in history.of.optimizers:
            held[optimizer].append(history)

    def suspicion(optimizer: OptimizerInfo) -> tuple[bool, ...]:
        own = held[optimizer]
        repeats = bool(own) and all(h.of.optimizers[0] is not optimizer for h in own)
        return repeats, not any(h.reached for h in own), any(h.of.model == model for h in own)

    if not timeline.optimizers:
        return None
    optimizer = max(reversed(timeline.optimizers), key=suspicion)
    shapes = [tuple(h.row.shape) for h in timeline.named.values() if h.of.model == model]
    reason = "omitted.left-out"
    if suspicion(optimizer)[0]:
        reason = "omitted.duplicate"
    elif _holds_only_frozen(held[optimizer]):
        reason = "omitted.only-frozen"
    elif suspicion(optimizer)[1:] == (True, False) and sorted(optimizer.shapes) == sorted(shapes):
        reason = "omitted.earlier-model"
    return cause("not-in-optimizer", reason, at=optimizer.created, optimizers=timeline.optimizers)
