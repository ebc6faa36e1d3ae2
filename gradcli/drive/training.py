"""Observe a training loop that someone else runs: a script's, or the body of `gradcli.record`."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.diagnose.ledger import Ledger
from gradcli.diagnose.passes import diagnose
from gradcli.diagnose.passes.watched import tensor_rows
from gradcli.diagnose.steps import Steps
from gradcli.drive.schedule import MOST_OPS_IN_A_PASS, Schedule
from gradcli.facts.events import Event, Loop
from gradcli.facts.trace import Trace
from gradcli.loop.changes import Lifecycle
from gradcli.loop.intercept import BackwardCall, Interceptor
from gradcli.loop.misuse import Habits
from gradcli.loop.observer import Audit, Auditor
from gradcli.loop.registry import Registry, held_by
from gradcli.report.model import Finding
from gradcli.runtime import sites
from gradcli.runtime.stats import measure
from gradcli.trace.recorder import Recorder


class Training:
    def __init__(
        self, recorder: Recorder, schedule: Schedule, model: nn.Module | None = None
    ) -> None:
        self.recorder, self.schedule = recorder, schedule
        self.registry = Registry(recorder, model)
        self.lifecycle = Lifecycle()
        self.habits = Habits(self.registry, self.lifecycle)
        self.auditor = Auditor(self.registry)
        self.interceptor = Interceptor(self)
        self.ledger = Ledger()
        self.steps = Steps(schedule)
        self.on_pass: Callable[[bool], None] = lambda audited: None
        self.passes = self.scaler_skips = 0
        self.backward_raised = False
        self.untraced_faults: set[int] = set()  # steps whose findings lack a cause
        self._tracing = True
        self.following = True  # the lifecycle saw the previous pass
        self._spoilt = False  # the previous pass was not finite
        self._thread = threading.get_ident()
        recorder.tracer.limit = MOST_OPS_IN_A_PASS
        recorder.watcher.module_names = self.registry.paths_of

    @contextmanager
    def observing(self) -> Iterator[None]:
        if hasattr(os, "register_at_fork"):  # a DataLoader's workers are not observed
            abandon = weakref.WeakMethod(self._abandon)  # the handler can never be removed
            os.register_at_fork(after_in_child=lambda: (abandon() or (lambda: None))())
        self.recorder.begin(probed=True)
        with self.interceptor.installed(), self.recorder.tracing():
            yield

    def _abandon(self) -> None:
        self.interceptor.active = False
        self.recorder.switch(False)

    def retrace(self) -> None:
        wanted = self._tracing and self.interceptor.active and not self.interceptor.in_compiled
        if wanted != self.recorder.on and threading.get_ident() == self._thread:
            self.recorder.switch(wanted)

    def findings(self, final: bool, finished: bool) -> list[Finding]:
        if final:
            with self.recorder.tracer.guard:
                self.lifecycle.notice_updates()
        loop = Loop(
            careers=[*self.registry.retired, *self.registry.by_name.values()],
            optimizers=list(self.registry.records),
            wasted=list(self.lifecycle.wasted),
            reads=list(self.habits.reads.values()),
            bypasses=list(self.habits.bypasses.values()),
            gradientless=self.steps.gradientless,
            traced_steps=self.steps.traced,
            finished=finished,
            cut_short=self.steps.open.number == self.schedule.max_steps,
        )
        return self.ledger.findings(loop, final)

    @property
    def _audited(self) -> bool:
        step = self.steps.open
        return self.recorder.on or self.schedule.audits(step.number, step.passes)

    @property
    def _traced(self) -> bool:
        own_thread = threading.get_ident() == self._thread
        return self.recorder.on and own_thread and not self.recorder.tracer.exhausted

    def is_training_call(self, wrt: list[Tensor]) -> bool:
        """`autograd.grad` trains when it is taken with respect to parameters, not to an input."""
        trains = self.registry.may_be_learnt(wrt)
        if not trains:
            self.auditor.differentiated_at(wrt)
        return trains

    @contextmanager
    def backward(self, call: BackwardCall) -> Iterator[None]:
        audit = None
        with self.recorder.tracer.guard:
            audit = self._before_backward(call) if self.interceptor.active else None
        try:
            if self.recorder.on:
                with self.recorder.backward():
                    yield
            else:
                yield
        finally:
            with self.recorder.tracer.guard:
                if self.interceptor.active:
                    self._after_backward(call, audit)
            self.retrace()

    def _before_backward(self, call: BackwardCall) -> Audit | None:
        step, registry = self.steps.open, self.registry
        by_hand = not (
            self.interceptor.updating or any(record.steps for record in registry.records)
        )
        leaves, due = None, set()
        if self._audited:
            leaves = self.auditor.leaves(call.roots)
            careers = filter(None, map(registry.careers.get, leaves))
            due = {record for career in careers for record in career.optimizers}
            step.ended |= self.lifecycle.notice_updates() | self.lifecycle.sweep(step.number)
            step.ended |= not self.lifecycle.any_pending()  # the tensors themselves were replaced
        elif by_hand:
            step.ended |= self.lifecycle.sample_ended()
        if step.passes and (step.ended if by_hand else self.steps.round_is_over(due)):
            self.steps.advance()
        elif step.ended and not step.stepped:  # as in a line search
            step.loss, step.ended = None, False
        if not self._audited:
            return None
        self.recorder.watcher.scale = call.scale
        return self.auditor.before(leaves or self.auditor.leaves(call.roots), self._traced)

    def _after_backward(self, call: BackwardCall, audit: Audit | None) -> None:
        step = self.steps.open
        step.passes += 1
        step.unapplied += 1
        self.passes += 1
        self.backward_raised = call.error is not None
        if call.returned is not None and not self.registry.records:
            step.ended = True  # `autograd.grad` accumulates nothing
        if audit is None:
            if self.following:
                self.lifecycle.lose_sight()
            if not call.error and self.auditor.glance(call):
                self._spoilt = False
                self.ledger.overflows.stayed_finite(step.number)
            elif call.error or call.scaler or not self._spoilt:
                audit = Audit(self.registry.take(self.auditor.leaves(call.roots)), traced=False)
        if audit:
            self._judge(call, audit)
        if self.auditor.news:
            self.auditor.news = False
            self.schedule.audit_after(step.number)
        self.auditor.early, self.following = {}, audit is not None
        self._tracing = self.schedule.wants_tracing(step.number)
        if audit or self._tracing:
            self.recorder.begin(probed=self._tracing, keep_leaves=True)
        self.on_pass(audit is not None)

    def _judge(self, call: BackwardCall, audit: Audit) -> None:
        step, tracer = self.steps.open, self.recorder.tracer
        facts = self.auditor.after(audit, call, updated=set(step.applied))
        if call.has_graph:
            self._weigh(call, audit, facts)
        else:
            switched_off = None if torch.is_grad_enabled() else tracer.switched_off
            self.ledger.no_graph(facts, diagnose(facts), step.number, switched_off)
        if not audit.traced and (call.error or self._spoilt) and len(self.untraced_faults) < 100:
            self.untraced_faults.add(step.number)

        rows = zip(audit.members, audit.rows)
        results = [
            (m.tensor, m.career, row.status) for m, row in rows if row.grad and row.grad.size
        ]
        self.lifecycle.backward_gave(
            results,
            Event(step.number, sites.loop_call()),
            judged=audit.traced and not self._spoilt,
            held=call.returned is None and not self.auditor.early,
        )
        step.add(facts.loss, audit.rows, tensor_rows(facts))
        step.traced |= audit.traced
        if self.recorder.on and tracer.probes:
            self.schedule.spend(step.number, len(tracer.values), tracer.probes.elements)
        self.habits.backward_ended(facts if audit.traced else None, step.number)

    def _weigh(self, call: BackwardCall, audit: Audit, facts: Trace) -> None:
        step, findings = self.steps.open, diagnose(facts)
        bad = next((found for found in findings if found.code == "non-finite"), None)
        step.notable |= bool(facts.failure or (bad and not self._spoilt and not call.scaler))
        spoilt, self._spoilt = self._spoilt, bad is not None
        if bad is None:
            self.ledger.overflows.stayed_finite(step.number)
        elif call.scaler:
            step.overflowed = True
            self.lifecycle.lose_sight()
            self.ledger.overflows.overflowed(
                bad, step.number, call.scale, math.isfinite(facts.loss or 0.0)
            )
            findings = [f for f in findings if f.code not in ("non-finite", "zero-gradient")]
        elif spoilt:  # NaN weights spoil every later pass
            return
        urgent = {member.career.name for member in audit.members if member.must_arrive}
        self.ledger.add(facts, findings, step.number, urgent)

    def optimizer_given(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        self.registry.record_of(optimizer).order = self.recorder.tracer.time
        for tensor in tensors:
            if not tensor.is_leaf:
                self.habits.unfilled(tensor, sites.here())

    def scheduler_made(self, optimizer: Optimizer) -> None:
        record = self.registry.record_of(optimizer)
        record.scheduler = record.scheduler or sites.here()

    def compiled_call(self, model: object, args: object, kwargs: object) -> None:
        self.auditor.compiled_call(model, args, kwargs)

    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None:
        if self._audited:
            if isinstance(owner, Optimizer):
                self.registry.record_of(owner)
            step = self.steps.open
            step.ended |= self.lifecycle.notice_updates()
            step.ended |= self.lifecycle.sweep(step.number, sites.loop_call())

    def update_begins(self, optimizer: Optimizer) -> None:
        step = self.steps.open
        if self.interceptor.in_backward:  # an optimizer per parameter, run from its hook
            grads = {id(t): t.grad for t in held_by(optimizer) if t.grad is not None}
            self.auditor.early |= zip(grads, measure(list(grads.values())))
        elif self.registry.record_of(optimizer) in step.stepped and step.passes:
            self.steps.advance()
            if step.unapplied:  # those passes turn out to belong to the new step
                self.steps.open.latest, self.steps.open.passes = step.latest, step.unapplied

    def gradients_used(self, optimizer: Optimizer) -> None:
        step = self.steps.open
        if self._audited and not self.interceptor.in_backward and not step.overflowed:
            self.lifecycle.optimizer_uses(optimizer, step.number)
            step.latest |= self.auditor.assigned_by_hand(optimizer, step.latest)

    def update_ends(self, optimizer: Optimizer) -> None:
        step, record = self.steps.open, self.registry.record_of(optimizer)
        record.steps += 1
        if not self.passes and not self.interceptor.in_backward:
            return  # a step before any backward, as to set a warm-up going
        self.scaler_skips += step.overflowed and not step.stepped
        step.stepped.add(record)
        step.unapplied = 0
        if not step.latest and not self.recorder.on:
            return
        record.stepped = sites.loop_call()
        tensors = list(held_by(optimizer))
        self.lifecycle.optimizer_done(tensors)
        for tensor in tensors:
            if self.recorder.on:
                self.recorder.tracer.note_write(tensor, "optimizer.step", record.stepped)
            if career := self.registry.careers.get(tensor):
                if record not in career.optimizers:
                    career.optimizers.append(record)
                if career.name in step.latest:
                    step.applied.setdefault(career.name, step.latest[career.name])
