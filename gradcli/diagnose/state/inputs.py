"""Gradients that `autograd.grad` was asked for, of tensors that are no parameters."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.pass_rules import missing
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts.events import InputGradient
from gradcli.facts.stacks import Stack, location
from gradcli.report.model import TensorRow

MOST_KEPT = 20


class InputGradients:
    """The log of the gradients that `autograd.grad` was asked for at inputs."""

    def __init__(self) -> None:
        self.rows: dict[Hashable, TensorRow] = {}  # the latest from each call
        self.causes: dict[Hashable, Cause] = {}
        self.fatal: set[Hashable] = set()  # of those, the ones for which the latest call raised
        self.asked_at: Stack = ()

    def on_event(self, event: InputGradient, step: int) -> None:
        self.asked_at, self.fatal = event.stack, set()
        if len(self.rows) < MOST_KEPT:
            for each in event.trace.parameters:
                row, leaf = each.row, not each.value or each.value.leaf
                self.rows[event.stack, row.name] = TensorRow(
                    name=row.name,
                    occurrence=0,
                    location=location(event.stack),
                    shape=row.shape,
                    is_leaf=leaf,
                    status=row.grad.status if row.grad else "none",
                    grad=row.grad,
                    kind="input",
                )
        if len(self.causes) < MOST_KEPT:
            for found in _causes(event):
                self.causes.setdefault(found.key, replace(found, step=step))
                if event.raised:
                    self.fatal.add(found.key)


def _causes(event: InputGradient) -> Iterator[Cause]:
    flow = Flow(event.trace)
    for each in event.trace.parameters:
        if each.row.status == "non-finite":
            yield cause("non-finite", "input.non-finite", at=event.stack, of=[each.name])
        elif each.row.grad or not each.value or (event.raised and each.value in flow.reached):
            continue
        elif not each.value.requires_grad:
            found = cause("no-gradient", "input.unwanted", at=each.value.stack or event.stack)
            yield found.of([each.name]).plus("input.asked", asked=event.stack)
        else:
            for found in missing.explain(flow, [replace(each, homes=[])]):
                if found.code not in missing.CUTS:
                    found = cause(found.code, "input.unused", at=event.stack, of=found.subjects)
                else:
                    found = found.plus("input.cut")
                yield found.plus("input.asked", asked=event.stack)
