"""Faults of the training loop, from what became of each parameter's gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import dropwhile

from gradcli.diagnose.loop import misuse as habits
from gradcli.diagnose.source import found_at, site
from gradcli.facts.events import Career, Loop, OptimizerRecord
from gradcli.facts.trace import Stack, in_forward
from gradcli.report.model import Finding
from gradcli.report.names import say

PATIENCE = 10
"""Passes or updates to wait, while a script still runs, before saying that one never happens."""
HALF_PRECISION = ("float16", "bfloat16")


def check(loop: Loop) -> list[Finding]:
    return [found for rule in RULES for found in rule(loop)]


def _grouped(
    careers: Iterable[Career], key: Callable[[Career], Hashable]
) -> Iterator[tuple[list[Career], list[str]]]:
    groups = defaultdict(list)
    for career in careers:
        groups[key(career)].append(career)
    for group in groups.values():
        yield group, list(dict.fromkeys(career.name for career in group))


def _unmoved(loop: Loop) -> list[Career]:
    """Parameters that have had gradients for long enough, and are as they were."""
    enough = 2 if loop.finished else PATIENCE
    return [
        c
        for c in loop.careers
        if not c.moved and not c.data and c.passes + c.rebuilt >= enough and c.first
    ]


def _first_step(careers: list[Career]) -> int:
    return min(career.first.step for career in careers if career.first)


def _anything_trains(loop: Loop) -> bool:
    return any(c.moved for c in loop.careers) or any(o.steps for o in loop.optimizers)


def _not_in_optimizer(loop: Loop) -> Iterator[Finding]:
    unheld = [c for c in _unmoved(loop) if not c.optimizers] if _anything_trains(loop) else []
    names = {career.name for career in unheld}
    # The models of which some other part is trained.
    trained = {c.model for c in loop.careers if (c.optimizers or c.moved) and c.name not in names}
    left_out = [
        career
        for career in unheld
        if career.passes > 1
        or _built_in_forward(career)
        or (career.supplants and career.model in trained)
    ]

    def is_fixed(career: Career) -> bool:
        return career.model not in trained and not career.training

    omissions = {c: _omission(loop, c, whole=c.model not in trained) for c in left_out}
    for group, subjects in _grouped(left_out, lambda c: (is_fixed(c), site(omissions[c][0]))):
        stack, note = omissions[group[0]]
        code = "unregistered" if _built_in_forward(group[0]) else "not-in-optimizer"
        message = say(
            subjects, "gets gradients and is never updated", "get gradients and are never updated"
        )
        late = stack != group[0].assigned and stack == group[0].assigned[-len(stack) :]
        also = {"assigned here": group[0].assigned if late else ()}
        found = found_at(
            stack, code, message, also, subjects=subjects, notes=[note], step=_first_step(group)
        )
        if code == "unregistered":
            found.help = "create it in `__init__`; `nn.LazyLinear` and its kin find their own size"
        elif is_fixed(group[0]):
            found.severity, found.help = "info", "`requires_grad_(False)` would save the work"
            found.notes = ["its model is in eval mode, and seems to serve as a fixed function"]
        yield found


def _built_in_forward(career: Career) -> bool:
    return career.model is not None and in_forward(career.assigned)


def _omission(loop: Loop, career: Career, whole: bool) -> tuple[Stack, str]:
    """The likeliest line at which a parameter, or its `whole` model, was left out."""
    if _built_in_forward(career):
        return career.assigned, "it is created in the forward pass, after the optimizer was"
    if not loop.optimizers:
        return career.assigned, "the script updates other parameters by hand, and not these"
    if career.assigned and all(career.order > optimizer.order for optimizer in loop.optimizers):
        outer = {frame.function for frame in loop.optimizers[-1].created}
        built = dropwhile(
            lambda f: f.function not in outer if whole else f.function == "__init__",
            career.assigned,
        )
        note = "it was created here, after the optimizer had taken its parameters"
        return tuple(built) or career.assigned, note

    def suspicion(optimizer: OptimizerRecord) -> tuple[bool, ...]:
        held = [other for other in loop.careers if optimizer in other.optimizers]
        repeats = bool(held) and all(other.optimizers[0] is not optimizer for other in held)
        idle = not any(other.reached for other in held)
        return repeats, idle, any(other.model == career.model for other in held)

    optimizer = max(reversed(loop.optimizers), key=suspicion)
    if suspicion(optimizer)[0]:
        return optimizer.created, "this optimizer holds only parameters that an earlier one has too"
    return optimizer.created, "left out of this optimizer" + ", and of every other" * (
        len(loop.optimizers) > 1
    )


def _stale(loop: Loop) -> Iterator[Finding]:
    stale = [career for career in loop.careers if career.stale]
    for group, names in _grouped(stale, lambda c: c.stale and site(c.stale.stack)):
        step, stack, _ = min(career.stale for career in group if career.stale)
        message = say(names, "is", "are") + " updated with gradients that were already applied"
        note = "this backward adds to a `.grad` that has not been cleared since the last update"
        also = {"applied here": next((each.stepped for each in group[0].optimizers), ())}
        found = found_at(
            stack, "stale-gradient", message, also, subjects=names, notes=[note], step=step
        )
        if not group[0].optimizers:
            found.help = "set each `.grad` to None, or call `.grad.zero_()`, after the update"
        yield found


def _cleared(loop: Loop) -> Iterator[Finding]:
    """One finding for each line that clears, whichever way its harm shows."""
    findings: dict[object, Finding] = {}
    for found in (*_empty_updates(loop), *_wasted_passes(loop)):
        findings.setdefault(found.location, found)
    yield from findings.values()


def _empty_updates(loop: Loop) -> Iterator[Finding]:
    enough = 1 if loop.finished else 2
    emptied = [
        c for c in loop.careers if len(c.emptied) >= enough and c.optimizers and not c.updates
    ]
    for group, names in _grouped(emptied, lambda c: site(c.emptied[0].stack)):
        (step, stack, by_hand), optimizer = group[0].emptied[0], group[0].optimizers[0]
        if by_hand and any(c.updates and optimizer in c.optimizers for c in loop.careers):
            continue  # a few gradients set aside, as to hold a last layer still at first
        message = say(names, "loses its gradient", "lose their gradients") + " before the update"
        note = "the gradients are cleared after `backward()`, so `step()` has nothing to apply"
        also = {"the update": optimizer.stepped}
        found = found_at(
            stack or optimizer.stepped, "cleared-before-step", message, also, notes=[note]
        )
        yield replace(found, subjects=names, step=step)


def _wasted_passes(loop: Loop) -> Iterator[Finding]:
    groups = defaultdict(list)
    for waste in loop.wasted if any(career.updates for career in loop.careers) else ():
        groups[site(waste.cleared)].append(waste)
    for wastes in groups.values():
        # Leftovers at the end of an epoch, or a warm-up pass, are not a habit of the loop.
        habitual = 2 * len({waste.step for waste in wastes}) > loop.traced_steps
        if habitual and len(wastes) > (1 if loop.finished else PATIENCE):
            step, cleared, backward, names = wastes[0]
            message = say(names, "loses", "lose") + " the gradients of a whole backward pass"
            note = "pass after pass, gradients are cleared here before any update has used them"
            also = {"computed here": backward}
            found = found_at(
                cleared or backward, "cleared-before-step", message, also, notes=[note]
            )
            yield replace(found, subjects=names, step=step)


def _no_update(loop: Loop) -> Iterator[Finding]:
    reasons = {career: why for career in _unmoved(loop) if (why := _why_unmoved(loop, career))}
    for group, names in _grouped(reasons, lambda c: (site(reasons[c][0]), reasons[c][2])):
        stack, note, help = reasons[group[0]]
        message = say(names, "gets gradients and never moves", "get gradients and never move")
        step = _first_step(group)
        yield found_at(
            stack, "no-update", message, subjects=names, notes=[note], step=step, help=help
        )


def _why_unmoved(loop: Loop, career: Career) -> tuple[Stack, str, str] | None:
    """A place, a note and help; None where standing still may be right."""
    if not career.optimizers:
        meant_to_train = career.passes >= 3 and career.training and not _anything_trains(loop)
        if not (meant_to_train and loop.finished and career.first):
            return None
        note = "nothing changes the weights after this backward"
        return career.first.stack, note, "update them in place, under `torch.no_grad()`"
    optimizer = career.optimizers[0]
    if not any(each.steps for each in career.optimizers):
        # It may be accumulating, or waiting for its turn.
        needed = (
            50 * PATIENCE
            if not loop.finished
            else PATIENCE
            if loop.cut_short and _anything_trains(loop)
            else 0
        )
        note, help = "this optimizer's `step()` is never called", "call it after `backward()`"
        return (optimizer.created, note, help) if career.passes >= needed else None
    if not career.rates or career.updates < (2 if loop.finished else PATIENCE):
        return None
    first, rate = career.rates
    if rate > first:  # a warm-up that has yet to get going
        return None
    if rate == 0 and optimizer.scheduler:
        note = "the learning rate is 0, and this scheduler has not raised it"
        return optimizer.scheduler, note, "call `scheduler.step()` after `optimizer.step()`"
    if rate == 0:
        note = "at each update, this optimizer's learning rate is 0"
        return optimizer.created, note, "check its `lr`, and any code that writes to `param_groups`"
    if career.dtype in HALF_PRECISION:
        note = f"at a learning rate of {rate:g}, {career.dtype} rounds each update away"
        return optimizer.created, note, "keep the weights in float32, and use autocast for speed"
    if not any(other.moved for other in loop.careers if optimizer in other.optimizers):
        note = f"at a learning rate of {rate:g}, no update changes any weight"
        return optimizer.created, note, "raise the learning rate"
    return None


RULES = (
    _not_in_optimizer,
    _stale,
    _cleared,
    _no_update,
    habits.unfilled_grads,
    habits.bypassed_hooks,
)
