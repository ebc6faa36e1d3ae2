"""Diagnose one backward pass as a part of its step, and hand each cause to what keeps it.

In one pass, a parameter without a gradient is a bug. In a run it may be a skipped branch or the
other half of a GAN, so such a cause goes into the parameter's history, and is judged from there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.pass_rules import diagnose, missing, nograph, nonfinite, roles
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.watched import tensor_rows
from gradcli.diagnose.state.faults import SettledFaults
from gradcli.diagnose.state.history import ParamHistory
from gradcli.diagnose.state.steps import GradOutcome, OpenStep
from gradcli.diagnose.thresholds import FITTED_LOSS
from gradcli.facts.events import Backward
from gradcli.facts.trace import Trace
from gradcli.report.model import ParameterRow, Point

OF_A_PARAMETER = (*missing.CODES, "zero-gradient", "frozen")
OF_SCALE = ("vanishing", "exploding")
FROM_TORCH = ("in-place", "graph-reused", "backward-error")


def analyze_backward(
    event: Backward,
    rows: Mapping[ParamHistory, ParameterRow],
    step: OpenStep,
    faults: SettledFaults,
    before: Sequence[Point],
    captured: bool,
) -> None:
    """`before` are the latest steps. A `captured` step will be replayed for its NaN."""
    trace, named = event.trace, {history.name: history for history in rows}
    _note_roles(trace, named)
    excused = {each.name for each in event.unasked} | {history.name for history in step.applied}
    flow = Flow(_within_step(trace, named, step), excused)
    has_nonfinite, consequence = (
        nonfinite.present(flow.trace),
        faults.has_nonfinite and event.scale is None,
    )
    found = [] if has_nonfinite and consequence and not trace.failure else diagnose(flow)
    if not trace.has_graph:
        trained = {history.name for history in rows if history.passes}
        blamed = nograph.causes(flow, found, trained)
    else:  # DDP is about to crash on a gradient that it waits for
        running = {history.of.model for history, row in rows.items() if row.grad}
        awaited = {
            h.name for h in rows if h.of.awaited and h.of.model in running and not trace.failure
        }
        blamed = [c for c in found if c.code in missing.CODES and awaited.intersection(c.subjects)]
    blamed += [c for c in found if c.code not in OF_SCALE and not _is_per_parameter(c)]
    if not trace.values:
        blamed = [
            c.plus("run.untraced") if not c.stack or c.code in FROM_TORCH else c for c in blamed
        ]
    if captured:
        blamed = [_captured_at(c, step.number) if c.code == "non-finite" else c for c in blamed]
    if len(before) > 2:
        blamed = [_led_up_to(c, before) if c.code == "non-finite" else c for c in blamed]

    faults.live_terms |= flow.live_terms
    if not has_nonfinite:
        faults.stayed_finite(step.number)
    for fault in blamed:
        if fault.code == "non-finite" and event.scale is not None:
            step.overflowed = True
            faults.overflowed(fault, step.number, event.scale, math.isfinite(trace.loss or 0.0))
        else:
            faults.settle(fault, step.number)
            step.notable |= fault.code == "non-finite" or bool(trace.failure)
    if trace.values and (found or not has_nonfinite):
        faults.last_traced = step.number
    faults.has_nonfinite, faults.raised = has_nonfinite, bool(trace.failure)
    faults.other_leaves |= bool(trace.unregistered) or any(
        value.requires_grad for value in trace.inputs
    )
    if trace.has_graph and not (has_nonfinite or trace.failure):
        step.scale[len(step.stepped)] = next((c for c in found if c.code in OF_SCALE), None)

    causes = {name: c for c in found if _is_per_parameter(c) for name in c.subjects}
    fitted = trace.loss is not None and abs(trace.loss) < FITTED_LOSS
    outcomes = {}
    for history, row in rows.items():
        cause = causes.get(row.name)
        # Only a probed pass tells a faulty zero from one that passes by itself.
        if row.status == "zero" and (step.overflowed or not trace.values):
            cause = None
        elif cause and row.status == "zero" and fitted and history.passes:
            cause = replace(cause, evidence={**cause.evidence, "fitted": True})
        outcomes[history] = GradOutcome(row, cause, len(step.stepped))
    step.add(None if event.is_auxiliary else trace.loss, outcomes, tensor_rows(trace))
    step.traced |= bool(trace.values)
    step.untraced |= not trace.values


def _captured_at(cause: Cause, step: int) -> Cause:
    return replace(cause, evidence={**cause.evidence, "captured_step": step})


def _led_up_to(cause: Cause, before: Sequence[Point]) -> Cause:
    losses, norms = [p.loss for p in before], [p.grad_norm for p in before]
    return cause.plus("nonfinite.lead-up", number=len(before), losses=losses, norms=norms)


def _is_per_parameter(cause: Cause) -> bool:
    return cause.code in OF_A_PARAMETER and bool(cause.subjects)


def _note_roles(trace: Trace, named: Mapping[str, ParamHistory]) -> None:
    flow = Flow(trace)
    for unregistered_tensor in trace.unregistered:
        if (
            unregistered_tensor.kind == "tensor"
            and (held := named.get(unregistered_tensor.name))
            and not held.of.optimizers
        ):
            held.data |= roles.is_data(flow, unregistered_tensor.value)
    for parameter in trace.parameters:
        history, value = named[parameter.name], parameter.value
        if value and history.spans and not history.used_at and parameter.row.status == "ok":
            history.used_at = next(
                (user.stack for user in flow.consumers[value] if user.requires_grad), ()
            )
        if history.of.model is None and not history.of.optimizers:
            history.data |= history.of.probed
            if value and not value.parameter:
                history.data |= roles.is_data(flow, value)
                history.like_input |= roles.looks_like_input(flow, value)


def _within_step(trace: Trace, named: Mapping[str, ParamHistory], step: OpenStep) -> Trace:
    """The trace with the gradients that earlier passes of its step have left, and without data."""
    adds_up = trace.has_graph and not trace.failure
    parameters = []
    for parameter in trace.parameters:
        history = named[parameter.name]
        earlier = step.latest.get(history) if adds_up and history not in step.applied else None
        if (
            earlier
            and earlier.row.status == "ok"
            and not (parameter.row.grad or history.of.awaited)
        ):
            parameters.append(replace(parameter, row=earlier.row))
        elif not history.data or parameter.row.status == "non-finite":
            parameters.append(parameter)
    return replace(trace, parameters=parameters)


def explain_again(trace: Trace, named: Mapping[str, ParamHistory]) -> None:
    """Let a later, traced pass name the causes that were out of sight."""
    for cause in diagnose(Flow(trace)):
        if _is_per_parameter(cause) and cause.severity != "info":
            for name in cause.subjects:
                span = named[name].spans[-1] if name in named and named[name].spans else None
                if span and span.cause and span.cause.code in ("no-gradient", "zero-gradient"):
                    span.cause = cause
