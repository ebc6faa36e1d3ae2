"""Observe a training loop that someone else runs: a script's, or the body of `gradcli.record`."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.capture import private, sites
from gradcli.capture.census import Census, Member, held_by
from gradcli.capture.habits import Habits
from gradcli.capture.intercept import Interceptor, Run
from gradcli.capture.lifecycle import Lifecycle
from gradcli.capture.recorder import Recorder
from gradcli.capture.stats import all_finite, measure
from gradcli.diagnose import diagnose
from gradcli.diagnose.ledger import Ledger
from gradcli.diagnose.watched import tensor_rows
from gradcli.drive.audit import Audit, Auditor, graph_leaves
from gradcli.drive.schedule import History, Schedule
from gradcli.drive.script import StepLimit
from gradcli.facts import Event, Loop, OptimizerRecord, Pass
from gradcli.report.model import Finding, GradStats, ParameterRow, Step, TensorRow, total_norm


@dataclass
class _OpenStep:
    number: int
    stepped: set[OptimizerRecord] = field(default_factory=set)
    applied: dict[str, ParameterRow] = field(default_factory=dict)  # as the updates found them
    latest: dict[str, ParameterRow] = field(default_factory=dict)  # since the last update
    tensors: list[TensorRow] = field(default_factory=list)
    loss: float | None = None
    passes: int = 0
    ended: bool = False  # its gradients were applied by hand, or cleared
    traced: bool = False
    overflowed: bool = False
    notable: bool = False


class Training:
    def __init__(
        self, recorder: Recorder, schedule: Schedule, model: nn.Module | None = None
    ) -> None:
        self.recorder, self.schedule = recorder, schedule
        self.census = Census(recorder, model)
        self.lifecycle = Lifecycle()
        self.habits = Habits(self.census, self.lifecycle)
        self.auditor = Auditor(recorder)
        self.interceptor = Interceptor(self)
        self.ledger, self.history = Ledger(), History()
        self.on_progress: Callable[[bool], None] = lambda audited: None
        self.step = _OpenStep(0)
        self.passes = self.traced_steps = self.scaler_skips = 0
        self.untraced_faults: set[int] = set()  # steps whose findings lack a cause
        self._tracing = True
        self._thread = threading.get_ident()
        self._last_stepped: set[OptimizerRecord] = set()
        self._measured_early: dict[int, GradStats] = {}
        self._spoilt = False
        self.backward_raised = False
        for module in model.modules() if model else ():
            recorder.origins.add(module)
        recorder.watcher.module_names = lambda module: (
            self.census.paths.get(module) or self._unnamed(module)
        )

    @contextmanager
    def observing(self) -> Iterator[None]:
        if hasattr(os, "register_at_fork"):  # a DataLoader's workers are not observed
            os.register_at_fork(after_in_child=_weakly(self._abandon))
        self.recorder.begin(probed=True)
        with self.interceptor.installed(), self.recorder.tracing():
            yield

    def _abandon(self) -> None:
        self.interceptor.active = False
        self.recorder.switch(False)

    def _unnamed(self, module: nn.Module) -> list[str]:
        if self.census.outdated:
            self.census.take(())
        return self.census.paths.get(module) or []

    def retrace(self) -> None:
        if threading.get_ident() == self._thread and self.interceptor.active:
            self.recorder.switch(self._tracing and not self.interceptor.in_compiled)

    # Backward

    def is_training_call(self, wrt: list[Tensor]) -> bool:
        """`autograd.grad` trains when it is taken with respect to parameters, not to an input."""
        if any(isinstance(tensor, nn.Parameter) for tensor in wrt):
            return True
        held = {
            id(t) for optimizer, _ in self.census.optimizers.items() for t in held_by(optimizer)
        }
        no_models = not held and not any(
            list(m.parameters(False)) for m in self.recorder.origins.modules()
        )
        trains = any(tensor.is_leaf and (no_models or id(tensor) in held) for tensor in wrt)
        if not trains:
            self.auditor.differentiated_at(wrt)
        return trains

    def backward(self, roots: list[Tensor], run: Run, scaler: Any, wrt: list[Tensor] | None) -> Any:
        tracer, audit = self.recorder.tracer, None
        scale = 1.0
        with tracer.guarded():
            audit = self._before_backward(roots)
            if scaler is not None and (audit or self.recorder.on):
                scale = self.recorder.watcher.scale = private.loss_scale(scaler)
        result, error = None, None
        try:
            if self.recorder.on and threading.get_ident() == self._thread:
                with self.recorder.backward():
                    result = run()
            else:
                result = run()
            return result
        except Exception as raised:
            error = raised
            raise
        finally:
            with tracer.guarded():
                returned = None if wrt is None else dict(zip(map(id, wrt), result or ()))
                self._after_backward(roots, audit, scaler, scale, returned, error)
            del error
            self.retrace()

    def _before_backward(self, roots: list[Tensor]) -> Audit | None:
        step = self.step
        closely = self._audits(step.number) or self._audits(step.number + 1)
        leaves = graph_leaves(roots, self.recorder) if closely else []
        if self._audits(step.number):
            step.ended |= self.lifecycle.notice_updates() | self.lifecycle.sweep(step.number)
        elif not step.stepped and not self._any_optimizer_steps():
            step.ended |= self.lifecycle.sample_ended()
        if step.passes and self._step_is_over(leaves):
            self._next_step()
        elif step.ended and not step.stepped:  # as in a line search
            step.loss, step.ended = None, False
        if not self._audits(self.step.number):
            return None
        return self.auditor.before(self.census.take(leaves), leaves, self.recorder.on)

    def _audits(self, number: int) -> bool:
        accumulating_for_ever = number == self.step.number and self.step.passes > 1000
        return self.recorder.on or (self.schedule.audits(number) and not accumulating_for_ever)

    def _any_optimizer_steps(self) -> bool:
        return any(record.steps for record in self.census.records)

    def _step_is_over(self, leaves: list[Tensor]) -> bool:
        """With several optimizers, as in a GAN, a step is one round of them all."""
        if not self.step.stepped:
            return (
                self.step.ended
                and not self._any_optimizer_steps()
                and not self.interceptor.updating
            )
        if len(self.census.records) == 1:
            return True
        due = {
            o
            for leaf in leaves
            if (career := self.census.careers.get(leaf))
            for o in career.optimizers
        }
        return self.step.stepped >= (due or self._last_stepped)

    def _after_backward(
        self,
        roots: list[Tensor],
        audit: Audit | None,
        scaler: Any,
        scale: float,
        returned: dict[int, Tensor | None] | None,
        error: Exception | None,
    ) -> None:
        step = self.step
        step.passes += 1
        self.passes += 1
        self.backward_raised = error is not None
        step.ended |= (
            returned is not None and not self.census.records
        )  # `autograd.grad` never accumulates
        early, self._measured_early = self._measured_early, {}
        if audit is None and (error or not self._all_is_well(roots, returned, early)):
            if self._spoilt and scaler is None and not error:
                return
            audit = Audit(
                self.census.take(graph_leaves(roots, self.recorder)), {}, set(), traced=False
            )
            scale = 1.0 if scaler is None else private.loss_scale(scaler)
        if audit is None:
            self._spoilt = False
            self.ledger.stayed_finite(step.number)
        else:
            self._judge(audit, roots, scaler is not None, scale, returned, early, error)
        self._tracing = self.schedule.wants_tracing(step.number)
        if audit or self._tracing:
            self.recorder.begin(probed=self._tracing, keep_leaves=True)
        self.on_progress(audit is not None)

    def _all_is_well(
        self,
        roots: list[Tensor],
        returned: dict[int, Tensor | None] | None,
        early: dict[int, GradStats],
    ) -> bool:
        """All that an ordinary step pays for."""
        if self.census.outdated:
            self.census.take(graph_leaves(roots, self.recorder))
        grads = [grad for grad in returned.values() if grad is not None] if returned else []
        for tensor, career in self.census.careers.items() if returned is None else ():
            if tensor.is_leaf and (grad := tensor.grad) is not None:
                career.reached = True
                grads.append(grad)
        finite_early = all(stats.status != "non-finite" for stats in early.values())
        return finite_early and all_finite([*grads, *(root.detach() for root in roots)])

    def _judge(
        self,
        audit: Audit,
        roots: list[Tensor],
        scaled: bool,
        scale: float,
        returned: dict[int, Tensor | None] | None,
        early: dict[int, GradStats],
        error: Exception | None,
    ) -> None:
        step, tracer = self.step, self.recorder.tracer
        no_graph = error is not None and not all(root.requires_grad for root in roots)
        facts, rows, reached = self.auditor.after(
            audit, roots, scale, returned, early, set(step.applied), no_graph
        )
        facts.failure = self.recorder.failure(error) if error and not no_graph else None
        facts.disagreements = self._verified()
        findings = diagnose(facts)
        if no_graph:
            self.ledger.no_graph(
                facts,
                findings,
                step.number,
                None if torch.is_grad_enabled() else tracer.switched_off,
            )
        else:
            self._weigh(audit, facts, findings, scaled, scale)
        if not audit.traced and (error or self._spoilt) and len(self.untraced_faults) < 100:
            self.untraced_faults.add(step.number)
        live = [(m.tensor, m.career) for m in reached if rows[m.career.name].status == "ok"]
        judged = audit.traced and not self._spoilt
        self.lifecycle.backward_gave(
            live, Event(step.number, sites.here()), judged, held=returned is None and not early
        )
        self._record(facts, rows, reached)
        if audit.traced:
            step.traced = True
            self.schedule.spend(
                step.number, len(tracer.values), tracer.probes.elements if tracer.probes else 0
            )
        self.habits.backward_ended(facts if audit.traced else None, step.number)

    def _verified(self) -> list[Any]:
        with self.recorder.mode_off():
            return self.recorder.disagreements()

    def _weigh(
        self, audit: Audit, facts: Pass, findings: list[Finding], scaled: bool, scale: float
    ) -> None:
        step = self.step
        bad = next((found for found in findings if found.code == "non-finite"), None)
        step.notable |= bool(facts.failure or (bad and not self._spoilt and not scaled))
        self._spoilt = bad is not None
        if bad and scaled:
            step.overflowed = True
            self.lifecycle.lose_sight()
            self.ledger.overflowed(
                bad, step.number, scale, facts.loss is None or math.isfinite(facts.loss)
            )
            findings = [
                found for found in findings if found.code not in ("non-finite", "zero-gradient")
            ]
        elif not bad:
            self.ledger.stayed_finite(step.number)
        urgent = [member.career.name for member in audit.members if member.must_arrive]
        self.ledger.add(facts, findings, step.number, urgent)

    def _record(self, facts: Pass, rows: dict[str, ParameterRow], reached: list[Member]) -> None:
        step = self.step
        fresh = {member.career.name for member in reached}
        step.latest = {
            name: row if name in fresh else step.latest.get(name, row) for name, row in rows.items()
        }
        if facts.loss is not None and not step.stepped:
            step.loss = (step.loss or 0.0) + facts.loss
        for row in tensor_rows(facts):
            if row.is_leaf:
                step.tensors = [
                    old for old in step.tensors if not (old.is_leaf and old.name == row.name)
                ]
            row.occurrence = (
                sum(old.name == row.name for old in step.tensors)
                if step.passes > 1
                else row.occurrence
            )
            step.tensors.append(row)

    # Updates

    def optimizer_given(self, optimizer: Optimizer, tensors: list[Any]) -> None:
        self.census.record_of(optimizer).order = self.recorder.tracer.time
        for tensor in tensors:
            if not tensor.is_leaf:
                self.habits.unfilled(tensor, sites.here())

    def scheduler_made(self, optimizer: Optimizer) -> None:
        record = self.census.record_of(optimizer)
        record.scheduler = record.scheduler or sites.here()

    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None:
        if isinstance(owner, Optimizer):
            self.census.record_of(owner)
        if self._audits(self.step.number):
            self.step.ended |= self.lifecycle.notice_updates()
            self.step.ended |= self.lifecycle.sweep(self.step.number, sites.here())

    def update_begins(self, optimizer: Optimizer) -> None:
        if (
            self.interceptor.in_backward
        ):  # an optimizer per parameter, which then drops its gradient
            held = [tensor for tensor in held_by(optimizer) if tensor.grad is not None]
            self._measured_early |= zip(map(id, held), measure([tensor.grad for tensor in held]))
        elif self.census.record_of(optimizer) in self.step.stepped and self.step.passes:
            latest = self.step.latest
            self._next_step()
            self.step.latest = latest

    def gradients_used(self, optimizer: Optimizer) -> None:
        if (
            self._audits(self.step.number)
            and not self.interceptor.in_backward
            and not self.step.overflowed
        ):
            self.lifecycle.optimizer_uses(optimizer, self.step.number)

    def update_ends(self, optimizer: Optimizer, skipped: bool) -> None:
        step, record = self.step, self.census.record_of(optimizer)
        record.steps += 1
        if not self.passes and not self.interceptor.in_backward:
            return  # a step before any backward, as to set a warm-up going
        step.stepped.add(record)
        self.scaler_skips += step.overflowed and len(step.stepped) == 1
        if not step.latest and not self.recorder.on:
            return
        record.stepped = sites.here()
        tensors = list(held_by(optimizer))
        self.lifecycle.optimizer_done(tensors)
        for tensor in tensors:
            if self.recorder.on:
                self.recorder.tracer.note_write(tensor, "optimizer.step", record.stepped)
            if career := self.census.careers.get(tensor):
                if record not in career.optimizers:
                    career.optimizers.append(record)
                if career.name in step.latest:
                    step.applied.setdefault(career.name, step.latest[career.name])

    def compiled_call(self, model: Any, args: Any, kwargs: Any) -> None:
        self.auditor.compiled_call(model, args, kwargs)

    # Steps

    def _next_step(self) -> None:
        ended = self.step
        if recorded := self.current():
            self.history.add(recorded, ended.notable or ended.number == self.schedule.trace_step)
            for row in recorded.parameters:
                if row.status == "none" and row.name in self.census.by_name:
                    self.census.by_name[row.name].skipped = True
        self.traced_steps += ended.traced
        self._last_stepped, self.step = ended.stepped, _OpenStep(ended.number + 1)
        if not self._audits(ended.number) and self._audits(self.step.number):
            self.lifecycle.lose_sight()
        if self.schedule.max_steps is not None and self.step.number >= self.schedule.max_steps:
            raise StepLimit

    def current(self) -> Step | None:
        step = self.step
        rows = list((step.latest | step.applied).values())
        if not step.latest and not step.tensors:
            return None
        return Step(step.number, step.loss, total_norm(rows), rows, step.tensors)

    def findings(self, final: bool, finished: bool = False) -> list[Finding]:
        if final:
            with self.recorder.tracer.guarded():
                self.lifecycle.notice_updates()
        loop = Loop(
            [*self.census.retired, *self.census.by_name.values()],
            list(self.census.records),
            list(self.lifecycle.wasted),
            list(self.habits.reads.values()),
            list(self.habits.bypasses.values()),
            self.traced_steps + self.step.traced,
            finished,
        )
        return self.ledger.findings(loop, final)


def _weakly(method: Any) -> Callable[[], None]:
    """A fork handler cannot be removed, so it must not keep its owner alive."""
    reference = weakref.WeakMethod(method)
    return lambda: (reference() or (lambda: None))()
