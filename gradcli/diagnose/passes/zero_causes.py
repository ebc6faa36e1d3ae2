"""The causes of a zero gradient, in words."""

from __future__ import annotations

from typing import NamedTuple

from gradcli.diagnose.passes.flow import Flow
from gradcli.diagnose.source import found_at, op_text, value_text
from gradcli.errors import listing, shape_text
from gradcli.facts.trace import Value
from gradcli.report.model import Finding
from gradcli.report.names import say

STEPS = frozenset(
    "round floor ceil trunc fix sign sgn heaviside bernoulli normal floor_divide floordiv".split()
)
"""Ops whose derivative is zero everywhere."""

SATURATING = frozenset(
    "relu relu6 clamp clip clamp_min clamp_max hardtanh hardsigmoid hardswish threshold sigmoid "
    "tanh softmax softplus gelu silu elu exp hardshrink softshrink maximum minimum max min".split()
)


class Cause(NamedTuple):
    kind: str  # op, zeros, cancels or chance
    value: Value  # the op's result
    zeros: frozenset[Value] = frozenset()  # where its all-zero factors come from


def zero_finding(flow: Flow, cause: Cause | None, names: list[str], passes: bool) -> Finding:
    message = say(names, "gets a gradient", "get gradients") + " of exactly zero"
    if cause is None:
        notes = ["the graph is whole; the op that zeroes the gradient was not seen"]
        return found_at((), "zero-gradient", message, subjects=names, notes=notes, help="")
    also = {}
    if passes:
        note, help = _why_harmless(flow, cause), ""
    elif cause.kind == "zeros":
        origin = min(cause.zeros, key=lambda zero: zero.time)
        also = {"the zeros come from here": origin.stack if origin.op else ()}
        note, help = _zero_factor(flow, cause, origin)
    else:
        note, help = _flat_op(cause)
    found = found_at(
        cause.value.stack, "zero-gradient", message, also, subjects=names, notes=[note], help=help
    )
    found.severity = "info" if passes else found.severity
    return found


def _weights(flow: Flow, cause: Cause) -> list[str]:
    return [
        parameter.name for value, parameter in flow.parameter_of.items() if value in cause.zeros
    ]


def _why_harmless(flow: Flow, cause: Cause) -> str:
    if cause.kind == "chance":
        return "a random mask, as in stochastic depth, dropped this branch in this pass"
    if not cause.zeros:
        return "a shift that a later softmax, normalisation or difference removes has no gradient"
    names = _weights(flow, cause)
    zeros = say(names, "starts", "start") if names else "a parameter starts"
    return f"{zeros} at zero, which blocks the gradient only until the first updates"


def _zero_factor(flow: Flow, cause: Cause, origin: Value) -> tuple[str, str]:
    op, weights = value_text(cause.value), _weights(flow, cause)
    if len(weights) > 1:
        note = f"{listing(weights)} are all zero, and each one's gradient is a multiple of another"
        return note, "start all but one of the factors with random values"
    if origin.health and not origin.health.size:
        return f"{op} works on an empty tensor", "use a batch that exercises this branch"
    inputs = [name for value, name in flow.facts.inputs.items() if value in cause.zeros]
    zero = listing(weights or inputs) or "its other operand"
    note = f"at {op}, {zero} is all zeros, and so is the gradient that passes through"
    return note, "give that operand values other than zero"


def _flat_op(cause: Cause) -> tuple[str, str]:
    value, name, op = cause.value, cause.value.op.strip("_"), value_text(cause.value)
    source = value.sources[0] if value.sources else value
    operand, result = source.health, value.health
    constant = result is not None and (result.zero or result.low == result.high)
    if name in ("softmax", "log_softmax", "cross_entropy") and constant and 1 in source.shape:
        note = f"{op} over a dimension of size 1 (in {shape_text(source.shape)}) is constant"
        return note, "check `dim`, and that there is more than one class or key"
    if cause.kind == "cancels" or len(set(value.sources)) < len(value.sources):
        help = "check for a value that is subtracted from itself, or normalised over one element"
        return f"the gradients that {op} passes back cancel out exactly", help
    if name in STEPS:
        help = "use a straight-through estimator, `x + (f(x) - x).detach()`, as the last op"
        return f"the derivative of {op} is zero everywhere", help
    if name in SATURATING and operand and operand.low <= operand.high:
        span = f"lies between {operand.low:.3g} and {operand.high:.3g}"
        span = f"is {operand.low:.3g}" if operand.low == operand.high else span
        help = (
            f"bring the input to where {op_text(value.op)} has a slope, or use an op that keeps one"
        )
        return f"{op} is flat here: its input {span}", help
    if name == "mul" and len(value.sources) == 1:
        return f"{op} multiplies by the number 0", "check how that factor is computed"
    if "dropout" in name:
        return f"{op} drops every element", "`p` is the share to drop, and must be below 1"
    note = f"{op} receives a gradient, and passes only zeros on to these parameters"
    return note, "check that the result of this op changes with what they produce"
