"""Faults of the training loop, from what became of each parameter's gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import dropwhile

from gradcli.diagnose.flow import Flow
from gradcli.diagnose.source import found_at, op_text, site
from gradcli.diagnose.watched import why_none
from gradcli.facts.loop import Career, GradRead, Loop, OptimizerRecord
from gradcli.facts.passes import Stack, in_forward
from gradcli.report.model import Finding
from gradcli.report.names import say

PATIENCE = 10
"""Passes or updates to wait, while a script still runs, before saying that one never happens."""
HALF_PRECISION = ("float16", "bfloat16")


def check(loop: Loop) -> list[Finding]:
    findings = [found for rule in RULES for found in rule(loop)]
    if any(found.code == "non-leaf" for found in findings):  # the update has nothing to read
        findings = [found for found in findings if found.code != "no-update"]
    return findings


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


def _not_in_optimizer(loop: Loop) -> Iterator[Finding]:
    if not any(career.moved for career in loop.careers) and not any(
        o.steps for o in loop.optimizers
    ):
        return
    left_out = [
        c for c in _unmoved(loop) if not c.optimizers and (c.passes > 1 or _built_in_forward(c))
    ]
    trained = {career.model for career in loop.careers if career.optimizers or career.moved}

    def fixed_function(career: Career) -> bool:
        return career.model not in trained and not career.training

    for group, names in _grouped(
        left_out, lambda c: (fixed_function(c), site(_omission(loop, c)[0]))
    ):
        first = group[0]
        stack, note = _omission(loop, first)
        code = "unregistered" if _built_in_forward(first) else "not-in-optimizer"
        message = (
            say(names, "gets", "get")
            + " gradients, and nothing updates "
            + ("them" if names[1:] else "it")
        )
        found = found_at(
            stack, code, message, subjects=names, notes=[note], step=_first_step(group)
        )
        if code == "unregistered":
            found.help = (
                "create it in `__init__`; a lazy module such as `nn.LazyLinear` finds its own size"
            )
        elif fixed_function(first):
            found.severity, found.help = "info", "`requires_grad_(False)` would save the work"
            found.notes = ["its model is in eval mode, and seems to serve as a fixed function"]
        yield found


def _built_in_forward(career: Career) -> bool:
    return career.model is not None and in_forward(career.assigned)


def _omission(loop: Loop, career: Career) -> tuple[Stack, str]:
    """The likeliest line at which a parameter was left out."""
    if _built_in_forward(career):
        return career.assigned, "it is created in the forward pass, after the optimizer was"
    if not loop.optimizers:
        return career.assigned, "the script updates other parameters by hand, and not these"
    if career.assigned and all(career.order > optimizer.order for optimizer in loop.optimizers):
        built = tuple(dropwhile(lambda frame: frame.function == "__init__", career.assigned))
        note = "it was created here, after the optimizer had taken its parameters"
        return built or career.assigned, note

    def suspicion(optimizer: OptimizerRecord) -> tuple[bool, ...]:
        held = [other for other in loop.careers if optimizer in other.optimizers]
        repeats = bool(held) and all(other.optimizers[0] is not optimizer for other in held)
        idle = not any(other.reached for other in held)
        return repeats, idle, any(other.model == career.model for other in held)

    optimizer = max(reversed(loop.optimizers), key=suspicion)
    if suspicion(optimizer)[0]:
        return optimizer.created, "this optimizer holds only parameters that an earlier one has too"
    return optimizer.created, "no optimizer holds them; this is the likeliest to have been meant to"


def _stale(loop: Loop) -> Iterator[Finding]:
    stale = [career for career in loop.careers if career.stale]
    for group, names in _grouped(stale, lambda c: c.stale and site(c.stale.stack)):
        step, stack, _ = min(career.stale for career in group if career.stale)
        message = say(names, "is", "are") + " updated with gradients that were already applied"
        note = "this backward adds to a `.grad` that has not been cleared since the last update"
        also = {"applied here": next((each.stepped for each in group[0].optimizers), ())}
        yield found_at(
            stack, "stale-gradient", message, also, subjects=names, notes=[note], step=step
        )


def _cleared(loop: Loop) -> Iterator[Finding]:
    reported = set()
    emptied = [
        c for c in loop.careers if len(c.emptied) >= (1 if loop.finished else 2) and not c.updates
    ]
    for group, names in _grouped(emptied, lambda c: site(c.emptied[0].stack)):
        step, stack, by_hand = group[0].emptied[0]
        optimizer = group[0].optimizers[0] if group[0].optimizers else OptimizerRecord((), 0)
        if any(c.updates and optimizer in c.optimizers for c in loop.careers) and by_hand:
            continue  # a few gradients set aside by hand, as to hold a last layer still at first
        reported.add(site(stack))
        message = say(names, "loses its gradient", "lose their gradients") + " before the update"
        note = "the gradients are cleared after `backward()`, so `step()` has nothing to apply"
        also = {"the update": optimizer.stepped}
        yield found_at(
            stack or optimizer.stepped,
            "cleared-before-step",
            message,
            also,
            subjects=names,
            notes=[note],
            step=step,
        )

    wasted = defaultdict(list)
    for waste in loop.wasted if any(career.updates for career in loop.careers) else ():
        wasted[site(waste.cleared)].append(waste)
    for place, wastes in wasted.items():
        # Leftovers at the end of an epoch, or a warm-up pass, are not a habit of the loop.
        habitual = 2 * len({waste.step for waste in wastes}) > loop.traced_steps
        if place not in reported and habitual and len(wastes) > (1 if loop.finished else PATIENCE):
            step, cleared, backward, names = wastes[0]
            message = say(names, "loses", "lose") + " the gradients of a whole backward pass"
            note = (
                f"{len(wastes)} backward passes were cleared here before any update had used them"
            )
            also = {"computed here": backward}
            yield found_at(
                cleared or backward,
                "cleared-before-step",
                message,
                also,
                subjects=names,
                notes=[note],
                step=step,
            )


def _no_update(loop: Loop) -> Iterator[Finding]:
    def reason(career: Career) -> tuple[Stack, str, str] | None:
        if not career.optimizers:
            trains = any(c.moved for c in loop.careers) or any(o.steps for o in loop.optimizers)
            if (
                trains
                or career.passes < 3
                or not career.training
                or not loop.finished
                or not career.first
            ):
                return None
            return (
                career.first.stack,
                "nothing changes the weights after this backward",
                "update them in place, under `torch.no_grad()`",
            )
        optimizer = career.optimizers[0]
        if not any(each.steps for each in career.optimizers):
            long_enough = loop.finished or career.passes >= 50 * PATIENCE  # it may be accumulating
            return (
                (optimizer.created, "this optimizer's `step()` is never called", "")
                if long_enough
                else None
            )
        if not career.rates or career.updates < (2 if loop.finished else PATIENCE):
            return None
        first, last = career.rates
        if last > first:  # a warm-up that has yet to get going
            return None
        if last == 0:
            scheduled = (
                optimizer.scheduler
                and "the learning rate is 0, and this scheduler has not raised it"
            )
            if scheduled:
                return (
                    optimizer.scheduler,
                    scheduled,
                    "call `scheduler.step()` after `optimizer.step()`",
                )
            return (
                optimizer.created,
                "the learning rate is 0",
                "raise it, or freeze these parameters",
            )
        if career.dtype in HALF_PRECISION:
            note = f"at a learning rate of {last:g}, {career.dtype} rounds each update away"
            return (
                optimizer.created,
                note,
                "keep the weights in float32, and use autocast for speed",
            )
        if not any(other.moved for other in loop.careers if optimizer in other.optimizers):
            return (
                optimizer.created,
                f"at a learning rate of {last:g}, no update changes any weight",
                "raise the learning rate",
            )
        return None

    reasons = {career: why for career in _unmoved(loop) if (why := reason(career))}
    for group, names in _grouped(reasons, lambda c: (site(reasons[c][0]), reasons[c][2])):
        stack, note, help = reasons[group[0]]
        message = say(names, "gets gradients and never moves", "get gradients and never move")
        found = found_at(
            stack, "no-update", message, subjects=names, notes=[note], step=_first_step(group)
        )
        found.help = help or found.help
        yield found


def _unfilled_grads(loop: Loop) -> Iterator[Finding]:
    for read in loop.reads:
        if read.after or not read.retained or loop.finished:
            yield _unfilled(read)


def _unfilled(read: GradRead) -> Finding:
    value, name = read.value, f"`{read.name}`" if read.name else "a computed tensor"
    notes, help = [], "call `.retain_grad()` on it before `backward()`, or see it with `--watch`"
    if not read.retained:
        notes.append(
            f"it is the result of {op_text(value.op)}, and PyTorch keeps `.grad` only for leaves"
        )
    if read.after is None:
        notes.append("no backward pass had run through it when it was needed")
        help = "read it after `backward()`" if read.retained else help
    elif value.spent or any(node.value is value for node in read.after.nodes):
        notes.append(
            "a gradient did flow through it" + ", before `retain_grad()` was called" * read.retained
        )
    else:
        notes.append(f"no gradient flowed through it: {why_none(Flow(read.after), value)}")
        help = "read the gradient of a tensor that the loss is computed from"
    message = f"`.grad` of {name} is None" + (
        " despite `retain_grad()`" if read.retained else ": it is not a leaf"
    )
    found = found_at(
        value.stack or read.stack,
        "non-leaf",
        message,
        {"needed here": read.stack},
        notes=notes,
        step=read.step,
    )
    found.subjects, found.severity = [read.name] * bool(read.name), "warning"
    if not read.retained and any(
        source.leaf and source.live and source.stack == value.stack for source in value.sources
    ):
        found.severity = (
            "error"  # made from a leaf on the same line, so it was meant to be that leaf
        )
    else:
        found.help = help
    return found


def _bypassed(loop: Loop) -> Iterator[Finding]:
    for step, module, stack in loop.bypasses:
        yield found_at(
            stack,
            "hook-bypassed",
            f"calling `.forward()` skips the hooks of this {module}",
            step=step,
        )


RULES = (_not_in_optimizer, _stale, _cleared, _no_update, _unfilled_grads, _bypassed)
