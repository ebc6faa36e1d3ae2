"""Where a harmful NaN or Inf is born."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gradcli.diagnose.passes import gradients
from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.source import found_at, op_text, site, value_text
from gradcli.errors import shape_text
from gradcli.facts.trace import Health, Node, Trace, Value
from gradcli.report.model import Finding
from gradcli.report.names import say

PLACEHOLDERS = frozenset(
    "masked_fill masked_fill_ where full full_like new_full fill_ fill_diagonal_ index_fill "
    "index_fill_ index_put_ scatter scatter_ __setitem__ tensor as_tensor new_tensor pad triu "
    "triu_ tril empty empty_like new_empty".split()
)
"""Ops that compute nothing. A non-finite value that starts in one is a mask, or unwritten."""

SPREADS = ("std", "var", "std_mean", "var_mean")
NORMS = ("norm", "linalg_norm", "linalg_vector_norm", "cdist", "hypot", "atan2", "angle", *SPREADS)
SPECTRA = ("linalg_eigh", "linalg_eig", "linalg_svd", "svd")


class Birth(NamedTuple):
    value: Value
    node: Node | None = None  # set for a birth in backward


def present(facts: Trace) -> bool:
    return _loss_is_bad(facts) or bool(facts.with_status("non-finite"))


def _loss_is_bad(facts: Trace) -> bool:
    return facts.loss is not None and not math.isfinite(facts.loss)


def _bad(value: Value) -> bool:
    return value.health is not None and not value.health.finite


def check(flow: Flow) -> Iterator[Finding]:
    facts = flow.facts
    if not present(facts):
        return
    forward = _Forward(flow)
    of_loss = next((Birth(forward.birth(root)) for root in facts.roots if _bad(root)), None)
    causes = gradients.origins(
        facts,
        gradients.arrivals(facts),
        lambda health: not health.finite,
        forward.blame,
        lambda value, _: Birth(value),
    )
    groups: dict[Any, tuple[Birth | None, list[str]]] = {}
    if _loss_is_bad(facts):
        groups[of_loss and site(of_loss.value.stack)] = of_loss, []
    for parameter in facts.with_status("non-finite"):
        births = causes.get(parameter.value, []) if parameter.value else []
        # Once the loss is spoilt, what backward makes of it is a consequence.
        in_forward = [birth for birth in births if birth.node is None and _bad(birth.value)]
        blamed: Sequence[Birth | None] = in_forward or ([of_loss] if of_loss else births)
        for birth in blamed or [None]:
            names = groups.setdefault(birth and site(birth.value.stack), (birth, []))[1]
            if names[-1:] != [parameter.name]:
                names.append(parameter.name)
    for birth, names in groups.values():
        yield _finding(flow, birth, names, _loss_is_bad(facts) and birth == of_loss)


class _Forward:
    """Follows non-finite values up the forward pass. One that an op discards ends there."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.births: dict[Value, Value] = {}

    def operands(self, value: Value) -> list[Value]:
        sources = [deeper for s in value.sources for deeper in ([s] if s.health else s.sources)]
        return [source for source in sources if _bad(source)]

    def innocent(self, value: Value) -> bool:
        if value in self.flow.facts.inputs or value.parameter or not value.health:
            return False
        unseen_mask = not value.op and not value.health.nans and value.health.high < math.inf
        return value.op in PLACEHOLDERS or unseen_mask

    def birth(self, start: Value) -> Value:
        unknown = reach([start], lambda v: [] if v in self.births else self.operands(v))
        for value in sorted(unknown, key=lambda v: v.time):
            operands = self.operands(value)
            with_nan = [operand for operand in operands if operand.health and operand.health.nans]
            births = [self.births.get(operand, operand) for operand in with_nan or operands]
            guilty = [birth for birth in births if not self.innocent(birth)]
            makes_nan = value.health and value.health.nans and not with_nan
            chosen = guilty or ([] if makes_nan else births) or [value]
            self.births.setdefault(value, min(chosen, key=lambda birth: birth.time))
        return self.births[start]

    def blame(self, node: Node) -> Birth:
        """A node made a non-finite gradient: from its own slope, or from what forward saved."""
        value = node.value
        for suspect in [value] if _bad(value) else self.operands(value):
            if not self.innocent(birth := self.birth(suspect)):
                return Birth(birth)
        return Birth(value, node)


def _kind(health: Health | None) -> str:
    return "NaN" if health and health.nans else "Inf" if health else "NaN or Inf"


def _share(health: Health) -> str:
    return f"{_kind(health)} in {health.nans or health.infs:,} of {health.size:,} elements"


def _finding(flow: Flow, birth: Birth | None, names: list[str], spoils_loss: bool) -> Finding:
    parts = [f"the loss is {flow.facts.loss}"] * spoils_loss
    parts += [say(names, "gets a non-finite gradient", "get non-finite gradients")] if names else []
    message = ", and ".join(parts)
    if birth is None:
        note = "where the value is born was not seen"
        return found_at((), "non-finite", message, subjects=names, notes=[note], help="")
    value = birth.value
    stack, also = value.stack, {}
    if birth.node:
        notes, help = _in_backward(value, birth.node)
    elif not _bad(value):
        notes, help = (
            ["finite gradients overflow where they add up"],
            "scale the loss or weights down",
        )
    elif name := _given(flow, value):
        assert value.health
        notes, help = [f"{name} already holds {_share(value.health)}"], "clean it before it is used"
        reader = next((user.stack for user in flow.consumers[value] if user.stack), ())
        writes = value.memory.writes if value.memory else []
        stack = next((write.stack for write in reversed(writes) if write.stack), stack) or reader
        also = {"first read here": reader}
        if writes and writes[-1].op == "optimizer.step" and value in flow.parameter_of:
            help = (
                "keep the weights in float32; in float16, an `eps` such as Adam's rounds to 0"
                if flow.parameter_of[value].row.dtype == "float16"
                else "check this optimizer's learning rate and `eps`"
            )
    else:
        notes, help = _in_forward(value)
        if flow.facts.loss is not None and not _loss_is_bad(flow.facts):
            notes.append(
                "a later op, such as `torch.where`, hides it from the loss but not from backward"
            )
            help = "keep this op's operand in range, even where its result is discarded"
    found = found_at(stack, "non-finite", message, also, subjects=names, notes=notes)
    found.help = help or found.help
    return found


def _given(flow: Flow, value: Value) -> str:
    """Name a tensor that was non-finite before the pass touched it."""
    if value in flow.facts.inputs:
        return f"the input `{flow.facts.inputs[value]}`"
    if value in flow.parameter_of:
        return f"the weight `{flow.parameter_of[value].name}`"
    unseen = not value.op or (value.time < flow.facts.start and not value.hazard)
    return "this tensor" if unseen else ""


def _in_forward(value: Value) -> tuple[list[str], str]:
    assert value.health
    notes = [f"born in forward: {value_text(value)} gives {_share(value.health)}"]
    operands = [source.health for source in value.sources if source.health]
    first = operands[0] if operands else None
    if value.hazard:
        return [*notes, value.hazard], ""
    if value.op in PLACEHOLDERS:
        return (
            notes,
            "keep masked and unwritten entries out of the loss, or fill them with a finite number",
        )
    if any(not operand.finite for operand in operands):
        if "softmax" in value.op or "attention" in value.op:
            return [*notes, "a whole row is masked with -inf"], "leave each row one unmasked entry"
        notes.append("its operand holds Inf from a mask, and 0 * Inf and Inf - Inf are NaN")
        return notes, "mask with a large finite number, or leave the masked entries out of this op"
    if first and first.size == 0:
        return [*notes, "its operand is empty"], "handle the case in which nothing is selected"
    if first and value.op in SPREADS and first.size == value.health.size:
        notes.append(
            f"it is taken over one element (of a {shape_text(value.sources[0].shape)} tensor)"
        )
        return notes, "pass `correction=0`, or make sure that there are at least two elements"
    if value.health.nans and value.op in ("cross_entropy", "nll_loss"):
        return notes, "check that some targets differ from `ignore_index`"
    if value.health.infs and (reached := _largest(operands)):
        notes.append(f"its operands are finite, and reach {reached:.3g} in magnitude")
        return (
            notes,
            "scale the operands down or use a wider dtype; if they grew, lower the learning rate",
        )
    return notes, ""


def _largest(operands: list[Health]) -> float:
    ends = [abs(end) for operand in operands for end in (operand.low, operand.high)]
    return max(filter(math.isfinite, ends), default=0.0)


def _in_backward(value: Value, node: Node) -> tuple[list[str], str]:
    damage = next((health for health in node.outgoing if health and not health.finite), None)
    outcome = _share(damage) if damage else "NaN or Inf"
    notes = [f"born in backward: the derivative of {value_text(value)} gives {outcome}"]
    if value.hazard:
        return [*notes, value.hazard], ""
    if any(source.health and source.health.nans for source in value.sources):
        notes.append("its operand holds NaN, and masking the result is too late: 0 * NaN is NaN")
        return notes, "replace or drop the NaN entries before this op"
    if any(_bad(source) for source in value.sources):
        notes.append("its operand holds Inf from a mask, and 0 * Inf is NaN")
        return notes, "apply the mask after this op, or mask with a large finite number"
    if value.op in NORMS and value.health and value.health.zeros:
        zeros = f"{value.health.zeros:,} of {value.health.size:,}"
        return [*notes, f"{op_text(value.op)} is 0 in {zeros} elements, where it has no slope"], ""
    if value.op in SPECTRA:
        notes.append("this derivative divides by the gaps between eigenvalues or singular values")
        return notes, "make those values distinct, or use the values without the vectors"
    if node.incoming and (reached := _largest([node.incoming])):
        notes.append(
            f"the gradient that it received is finite, and reaches {reached:.3g} in magnitude"
        )
    return notes, ""
