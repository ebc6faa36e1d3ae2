"""A script reads a `.grad` that is None, or calls `.forward()` past a module's hooks."""

from __future__ import annotations

from collections.abc import Iterator

from gradcli.diagnose.passes.flow import Flow
from gradcli.diagnose.passes.watched import why_none
from gradcli.diagnose.source import found_at, op_text
from gradcli.facts.events import GradRead, Loop
from gradcli.report.model import Finding


def unfilled_grads(loop: Loop) -> Iterator[Finding]:
    for read in loop.reads:
        if read.after or not read.retained or loop.finished:
            yield _unfilled(read, {career.name for career in loop.careers if career.first})


def _unfilled(read: GradRead, learnt: set[str]) -> Finding:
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
        found.severity = "error"  # made from a leaf on the same line, so meant to be that leaf
    elif read.name in learnt:  # it has taken the place of a leaf
        found.severity, found.help = "error", "update it in place, under `torch.no_grad()`"
    else:
        found.help = help
    return found


def bypassed_hooks(loop: Loop) -> Iterator[Finding]:
    for step, module, stack in loop.bypasses:
        yield found_at(
            stack,
            "hook-bypassed",
            f"calling `.forward()` skips the hooks of this {module}",
            step=step,
        )
