"""The facts of one backward pass in a loop that someone else runs."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.capture import private
from gradcli.capture.census import Member
from gradcli.capture.identity import IdentityMap
from gradcli.capture.recorder import Recorder
from gradcli.capture.stats import measure
from gradcli.diagnose.flow import reach
from gradcli.facts import Parameter, Pass, Value
from gradcli.report.model import GradStats, ParameterRow

REMEMBERED = 3  # forward passes: a GAN's generator runs one backward before its own


@dataclass
class Audit:
    members: list[Member]
    before: dict[int, tuple[int, int]]  # each gradient's identity and version
    in_graph: set[int]
    traced: bool


def graph_leaves(roots: list[Tensor], recorder: Recorder) -> list[Tensor]:
    """The tensors that backward can reach; if there is no graph, those that the trace has seen."""
    pending = [node for root in roots if (node := root.grad_fn)]
    if not any(root.requires_grad for root in roots):
        return [
            t
            for t, value in recorder.tracer.known.items()
            if value.leaf and value.live and not value.parameter
        ]
    seen, leaves = set(pending), []
    while pending:
        for child, _ in pending.pop().next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
                leaves += [child.variable] if hasattr(child, "variable") else []
    return leaves


def _stamp(grad: Tensor) -> tuple[int, int]:
    return id(grad), private.version(grad)


class Auditor:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.compiled = False
        self.first_compiled_call: tuple[nn.Module, Any, Any] | None = None
        self._windows: deque[list[Value]] = deque(maxlen=REMEMBERED)
        self._first_window = True
        self._points: IdentityMap[Tensor, bool] = IdentityMap()

    def differentiated_at(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._points[tensor] = True

    def compiled_call(self, model: Any, args: Any, kwargs: Any) -> None:
        """Keep what it takes to run a compiled model again, eagerly, once the script is over."""
        self.compiled = True
        module = getattr(model, "__self__", model)
        if (
            self.first_compiled_call is None
            and isinstance(module, nn.Module)
            and torch.is_grad_enabled()
        ):
            copies = private.map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            self.first_compiled_call = (module, *copies)

    def before(self, members: list[Member], leaves: list[Tensor], traced: bool) -> Audit:
        leaf_members = [member for member in members if member.tensor.is_leaf]
        stamps = {
            id(m.tensor): _stamp(m.tensor.grad) for m in leaf_members if m.tensor.grad is not None
        }
        return Audit(members, stamps, set(map(id, leaves)), traced)

    def after(
        self,
        audit: Audit,
        roots: list[Tensor],
        scale: float,
        returned: dict[int, Tensor | None] | None,
        early: dict[int, GradStats],
        updated: set[str],
        no_graph: bool,
    ) -> tuple[Pass, dict[str, ParameterRow], list[Member]]:
        """The facts, a row for every parameter, and the members that got a gradient."""
        recorder = self.recorder
        members = [member for member in audit.members if member.tensor.is_leaf]
        grads = {id(m.tensor): m.tensor.grad for m in members} if returned is None else returned
        fresh = {
            key: grad
            for key, grad in grads.items()
            if grad is not None
            and not no_graph
            and (returned or audit.before.get(key) != _stamp(grad))
        }
        stats = early | dict(
            zip(fresh, measure(list(fresh.values()), recorder.watcher.values, scale))
        )

        rows, parameters, reached = {}, [], []
        for member in members:
            career, grad = member.career, stats.get(id(member.tensor))
            parameter = recorder.parameter(member.entry, grad, member.twin)
            parameter.hidden |= self.compiled
            rows[career.name] = parameter.row
            # FSDP holds gradients back while it accumulates.
            career.reached |= grad is not None or (
                member.twin is not None and id(member.twin) in audit.in_graph
            )
            career.data |= career.model is None and self._is_data(member, parameter)
            reached += [member] if grad else []
            excused = career.name in updated or (
                career.reached and not (no_graph or member.must_arrive)
            )
            if (
                member.stray
                or career.data
                or (parameter.row.status == "none" and (excused or returned))
            ):
                parameter = (
                    _beyond_doubt(parameter) if parameter.row.status != "non-finite" else parameter
                )
            elif not audit.traced:
                parameter = replace(parameter, value=None, hidden=True)
            if not member.stray or parameter.row.status == "non-finite":
                parameters.append(parameter)

        scalar = all(root.numel() == 1 and not root.is_complex() for root in roots) and roots
        loss = (
            sum(private.local_part(root).item() for root in roots) / (scale or 1.0)
            if scalar
            else None
        )
        facts = recorder.facts(roots, loss, parameters)
        if audit.traced:
            self._widen(facts)
            facts.strays = [s for m in audit.members if m.stray and (s := recorder.stray(m.entry))]
        else:
            facts.values, facts.nodes, facts.watched = [], [], []
        facts.training = any(member.career.training for member in members)
        return facts, rows, reached

    def _is_data(self, member: Member, parameter: Parameter) -> bool:
        """A bare tensor that requires a gradient may be an input, as in a physics loss."""
        if member.career.optimizers or isinstance(member.tensor, nn.Parameter):
            return False
        fed = (
            v for v in self.recorder.tracer.values if v.sources and v.sources[0] is parameter.value
        )
        return bool(self._points.get(member.tensor)) or any(
            value.module or any(frame.function == "forward" for frame in value.stack)
            for value in fed
        )

    def _widen(self, facts: Pass) -> None:
        """Take in the forward passes before this one, and leave out the script's set-up."""
        values = facts.values
        if self._first_window:
            self._first_window = False
            running = (
                i
                for i, v in enumerate(values)
                if v.module or any(f.function == "forward" for f in v.stack)
            )
            values = values[next(running, 0) :]
            facts.start = values[0].time if values else facts.start
        self._windows.append(values)
        facts.values = [value for window in self._windows for value in window]
        facts.forward_end = self.recorder.tracer.time
        # Validation passes bind the same variables, with gradients off and no loss to reach.
        feeding = (
            reach(facts.roots, lambda value: value.sources * (value.time >= facts.start))
            if facts.watched
            else {}
        )
        facts.watched = [row for row in facts.watched if row.value.live or row.value in feeding]


def _beyond_doubt(parameter: Parameter) -> Parameter:
    """Known to the diagnosis as a parameter, with nothing to be explained in this pass."""
    return replace(parameter, row=replace(parameter.row, status="ok", grad=None))
