"""Observe a training loop that someone else runs, and tell a listener what happens."""

from __future__ import annotations

import cmath
import math
import os
import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.facts import events
from gradcli.facts.events import Learnable
from gradcli.facts.stacks import Stack
from gradcli.loop.changes import Changes
from gradcli.loop.intercept import BackwardCall, Interceptor
from gradcli.loop.measure import Before, Measurer
from gradcli.loop.misuse import Misuse
from gradcli.loop.registry import Registry, held_by
from gradcli.runtime import private, sites
from gradcli.runtime.stats import holds_nan, measure, totals
from gradcli.trace.recorder import Recorder


class Listener(Protocol):
    def hear(self, event: events.Event) -> None: ...

    def measures(self) -> bool:
        """Whether to measure gradients in the present step, and follow them to their update."""

    def traces(self) -> bool:
        """After a backward pass: whether to trace the next forward pass."""


class Observer:
    def __init__(self, recorder: Recorder, listener: Listener, model: nn.Module | None) -> None:
        self.recorder, self.listener = recorder, listener
        self.registry = Registry(recorder, model)
        self.measurer = Measurer(self.registry)
        self.changes = Changes()
        self.misuse = Misuse(self.registry, listener.hear)
        self.interceptor = Interceptor(self)
        self.following = True  # the last backward pass was measured
        self.compiled_call: tuple[nn.Module, Any] | None = None  # the first, with its arguments
        self.in_thread = False  # it trains in another thread than the traced one
        self._tracing = True
        self._finite = True  # the last backward pass was
        self._fed: set[Learnable] = set()  # by the last measured backward pass, or by one since
        self._unapplied: set[Learnable] = set()  # fed by some backward since their last update
        self._served: set[events.OptimizerInfo] | None = None  # stepped since the last backward
        self._postponed: list[events.Event] = []  # what happened during backward
        self._thread = threading.get_ident()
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
        self.interceptor.active, self.interceptor.forked = False, True
        self.recorder.switch(False)

    def retrace(self) -> None:
        wanted = self._tracing and self.interceptor.active and not self.interceptor.in_compiled
        if wanted != self.recorder.on and threading.get_ident() == self._thread:
            self.recorder.switch(wanted)

    def last_look(self) -> list[Learnable]:
        """Returns the trained tensors that hold NaN."""
        with self.recorder.tracer.guard:
            self._look()
            trained = [(each, seen.tensor()) for each, seen in self.changes.seen.items()]
            return [each for each, tensor in trained if tensor is not None and holds_nan(tensor)]
        return []

    @property
    def _measuring(self) -> bool:
        return self.recorder.on or self.listener.measures()

    def _look(
        self, among: Collection[Learnable] | None = None, call: Stack = ()
    ) -> list[Learnable]:
        """Tell what has changed, after the `zero_grad` at `call` if any. Returns the rewritten."""
        found, hear = self.changes.look(among), self.listener.hear
        if found.gone:
            hear(events.Gone(found.gone))
        if found.rewritten:
            hear(events.Rewrite(found.rewritten))
        if found.moved:
            hear(events.Write(found.moved))
        if found.cleared or (among is not None and len(found.gone) == len(among)):
            hear(events.Clear(found.cleared, call or self.misuse.last_touched, by_hand=not call))
        return found.rewritten

    @contextmanager
    def backward(self, call: BackwardCall) -> Iterator[None]:
        before = None
        with self.recorder.tracer.guard:
            before = self._before_backward(call) if self.interceptor.active else None
        try:
            if self.recorder.on:
                with self.recorder.backward():
                    yield
            else:
                yield
        finally:
            with self.recorder.tracer.guard:
                if self.interceptor.active:
                    self._after_backward(call, before)
            self.retrace()

    def _before_backward(self, call: BackwardCall) -> Before | None:
        before, feeds = None, set()
        if self.following:
            self._look()
        elif self._served is None:
            self._look(self.changes.sample())
        if self._measuring:
            before = self._prepare(call)
            reached = filter(None, map(self.registry.learnables.get, before.leaves))
            feeds = {optimizer for learnable in reached for optimizer in learnable.optimizers}
        self.listener.hear(events.BackwardStarts(feeds))
        if not self._measuring:  # a new step may have begun
            return None
        if not self.following:
            self._look()
        self.recorder.watcher.scale = call.scale
        return before or self._prepare(call)

    def _prepare(self, call: BackwardCall) -> Before:
        self.in_thread = threading.get_ident() != self._thread
        traced = self.recorder.on and not (self.in_thread or self.recorder.tracer.exhausted)
        return self.measurer.before(call.roots, traced)

    def _after_backward(self, call: BackwardCall, before: Before | None) -> None:
        event: events.Backward | events.Gap | None = None if before else self._check(call)
        if event is None:
            before = before or Before(self.registry.take(self.measurer.leaves(call.roots)))
            event = self.measurer.after(before, call)
            given = {m.learnable: m.tensor for m in before.members if m.tensor.is_leaf}
            self.changes.follow({each: t for each, t in given.items() if event.rows[each].grad})
            self._fed = {each for each, row in event.rows.items() if row.status == "ok"}
            self._unapplied.update(each for each, row in event.rows.items() if row.grad)
            self._finite = all(row.status != "non-finite" for row in event.rows.values())
            self._finite &= math.isfinite(event.trace.loss or 0.0)
            self.misuse.backward_ended(event.trace if before.traced else None)
        self.measurer.early, self.following = {}, before is not None
        self._served = self._served and set()
        self.listener.hear(event)
        while self._postponed:
            self.listener.hear(self._postponed.pop(0))
        self._tracing = self.listener.traces()
        if self.following or self._tracing:
            self.recorder.begin(probed=self._tracing, keep_leaves=True)

    def _check(self, call: BackwardCall) -> events.Gap | None:
        """All that an ordinary step pays for. None if the pass must be measured after all."""
        if self.registry.outdated:
            self.registry.take(self.measurer.leaves(call.roots))
        owners, grads = [], [grad for grad in (call.returned or {}).values() if grad is not None]
        for tensor, learnable in self.registry.learnables.items() if call.returned is None else ():
            if tensor.is_leaf and (grad := tensor.grad) is not None:
                owners.append(learnable)
                grads.append(grad)
        sums = totals(grads + [root.detach() for root in call.roots])
        early = self.measurer.early.values()
        finite = cmath.isfinite(sum(sums)) and all(each.status != "non-finite" for each in early)
        if call.error or (not finite and (self._finite or call.scaler)):
            return None
        revived = [each for each, total in zip(owners, sums) if each not in self._fed and total]
        self._fed.update(revived)
        self._finite = finite
        return events.Gap(finite, call.returned is None, revived)

    def is_training_call(self, wrt: list[Tensor]) -> bool:
        """`autograd.grad` trains when it is taken with respect to parameters, not to an input."""
        trains = self.registry.may_be_learnt(wrt)
        for tensor in () if trains else wrt:
            self.registry.probed[tensor] = True
        return trains

    def optimizer_given(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        info = self.registry.info_of(optimizer)
        info.order = self.recorder.tracer.time
        self.listener.hear(events.OptimizerMade(info))
        for tensor in tensors:
            if not tensor.is_leaf:
                self.misuse.empty_read(tensor, sites.here())

    def scheduler_made(self, optimizer: Optimizer) -> None:
        info = self.registry.info_of(optimizer)
        info.scheduler = info.scheduler or sites.here()

    def calls_compiled(self, model: Any, args: Any, kwargs: Any) -> None:
        """Keep what it takes to run a compiled model again, eagerly, once the script is over."""
        self.measurer.compiled = True
        module = getattr(model, "__self__", model)
        if not self.compiled_call and isinstance(module, nn.Module) and torch.is_grad_enabled():
            copies = private.map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            self.compiled_call = module, copies

    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None:
        if isinstance(owner, Optimizer):
            self.listener.hear(events.OptimizerMade(self.registry.info_of(owner)))
        self._look(call=sites.loop_call())

    def gradients_used(self, optimizer: Optimizer) -> None:
        info = self.registry.info_of(optimizer)
        if self.interceptor.in_backward:  # an optimizer per parameter, run from its hook
            grads = {id(t): t.grad for t in held_by(optimizer) if t.grad is not None}
            self.measurer.early |= zip(grads, measure(list(grads.values())))
            return
        if self._served and info in self._served:
            self._check_unseen(optimizer)
        rates = {}
        if self.following:
            self.listener.hear(events.OptimizerMade(info))
            held = self.registry.holdings(optimizer)
            self._note_assigned({each: tensor for each, (tensor, _) in held.items()}, self._look())
            rates = {each: rate for each, (_, rate) in held.items()}
        self.listener.hear(events.Apply(info, rates))

    def _check_unseen(self, optimizer: Optimizer) -> None:
        """No backward pass that was seen has made these gradients, and they may be NaN too."""
        with self.recorder.tracer.guard:
            grads = [tensor.grad for tensor in held_by(optimizer) if tensor.grad is not None]
            if self._finite and not cmath.isfinite(sum(totals(grads))):
                self.listener.hear(events.BackwardStarts())
                self._after_backward(BackwardCall([]), Before(self.registry.take(())))

    def _note_assigned(self, held: dict[Learnable, Tensor], rewritten: list[Learnable]) -> None:
        """Gradients that no backward made, as when they are copied from another model."""
        changed = (held.keys() - self.changes.seen.keys()).union(rewritten) - self._unapplied
        grads = {each: t.grad for each, t in held.items() if each in changed and t.grad is not None}
        if grads:
            self.changes.follow({each: held[each] for each in grads})
            stats = zip(grads, measure(list(grads.values()), self.recorder.watcher.values))
            # Zeros are what `zero_grad` may have left.
            self.listener.hear(
                events.Rewrite(grads, {e: s for e, s in stats if s.status != "zero"})
            )

    def update_ends(self, optimizer: Optimizer, skipped: bool = False) -> None:
        info = self.registry.info_of(optimizer)
        event = events.Update(info)
        self._served = {*(self._served or ()), info}
        if self.following or self.recorder.on:
            event.stack, event.holds = sites.loop_call(), self.registry.holdings(optimizer).keys()
            self._unapplied.difference_update(event.holds)
            if not (self.interceptor.in_backward or skipped):
                event.moved = self.changes.look(event.holds).moved
            for tensor in held_by(optimizer) if self.recorder.on else ():
                self.recorder.tracer.note_write(tensor, "optimizer.step", event.stack)
        (self._postponed.append if self.interceptor.in_backward else self.listener.hear)(event)
