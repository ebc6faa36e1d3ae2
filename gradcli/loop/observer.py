"""Observe a training loop that someone else runs, and tell a listener what happens."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.facts import events, ops
from gradcli.facts.events import Learnable
from gradcli.facts.stacks import Stack
from gradcli.loop.adjustments import Adjustments
from gradcli.loop.changes import Changes
from gradcli.loop.finite import FiniteCheck
from gradcli.loop.inputs import input_gradient
from gradcli.loop.intercept import BackwardCall, Interceptor
from gradcli.loop.measure import Before, Measurer
from gradcli.loop.misuse import Misuse
from gradcli.loop.movement import Movement
from gradcli.loop.registry import Member, Registry, held_by
from gradcli.loop.replicas import Replicas
from gradcli.runtime import accelerator, nest, sites
from gradcli.runtime.contents import read_has_nan, read_total
from gradcli.runtime.stats import measure
from gradcli.trace import blindspots
from gradcli.trace.recorder import Recorder
from gradcli.trace.tape import Tape

MOST_INPUT_CALLS = 100


class Listener(Protocol):
    def hear(self, event: events.Event) -> None: ...

    def backward_starts(self, call: BackwardCall) -> None:
        """Before any backward pass, once it is known which step that belongs to."""

    def backward_comes(self, call: BackwardCall, members: list[Member]) -> None:
        """Before a traced backward pass, while its graph is whole."""

    def measures(self) -> bool:
        """Whether to measure gradients in the present step, and follow them to their update."""

    def traces(self) -> bool:
        """After a backward pass: whether to trace the next forward pass."""


class Observer:
    def __init__(self, recorder: Recorder, listener: Listener, model: nn.Module | None) -> None:
        self.recorder, self.listener = recorder, listener
        self.registry = Registry(recorder, model)
        self.measurer = Measurer(self.registry)
        self.readings = recorder.tracer.readings
        self.changes = Changes(self.readings)
        self.checker = FiniteCheck(self.registry)
        self.troubles: dict[str, None] = {}  # of the device
        self.misuse = Misuse(self.registry, listener.hear)
        self.tape = Tape(recorder.tracer)
        self._taping = ExitStack()
        self.interceptor = Interceptor(self)
        self.replicas = Replicas(self)
        self.movement = Movement(self.readings)
        self.following = True  # the last backward pass was measured
        self.compiled_call: tuple[nn.Module, Any] | None = None  # the first, with its arguments
        self.in_thread = False  # it trains in another thread than the traced one
        self._tracing = True
        self._saw_backward = False
        self._stepping: set[Learnable] | None = None  # what the running update has moved so far
        self._inputs_measured = 0
        self._edited: dict[Learnable, Stack] = {}  # gradients, by hand, since the last backward
        self._finite = True  # the last backward pass was
        self._scaler: Any = None  # of the last backward pass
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
        with (
            self.interceptor.installed(),
            Adjustments(self).installed(),
            self.replicas.installed(),
            blindspots.covered_for(self.tape),
            self._taping,
            self.recorder.tracing(),
        ):
            yield

    def start_tape(self) -> None:
        """Not before it is needed: a script's set-up would only be slowed, and its data kept."""
        wanted = not (self.tape.running or self.interceptor.in_compiled) and self.interceptor.active
        if wanted and threading.get_ident() == self._thread:
            self._taping.enter_context(self.tape.recording())

    @contextmanager
    def out_of_the_way(self) -> Iterator[None]:
        """Around a pass of gradcli's own, which has a tracer of its own."""
        was_on, inside = self.recorder.on, self.tape.inside
        self.recorder.switch(False)
        self.tape.inside = True
        try:
            with self.interceptor.unseen_backward():
                yield
        finally:
            self.tape.inside = inside
            self.recorder.switch(was_on)

    def _abandon(self) -> None:
        self.interceptor.active, self.interceptor.forked = False, True
        self.recorder.switch(False)
        self.tape.stop()

    def retrace(self) -> None:
        wanted = self._tracing and self.interceptor.active and not self.interceptor.in_compiled
        if wanted != self.recorder.on and threading.get_ident() == self._thread:
            self.recorder.switch(wanted)

    def last_look(self) -> list[Learnable]:
        """Returns the trained tensors that hold NaN."""
        found: dict[Learnable, list[bool]] = {}
        with self.recorder.tracer.guard:
            self.look()
            for learnable, seen in self.changes.seen.items():
                if (tensor := seen.tensor()) is not None:
                    read_has_nan(self.readings, tensor, partial(found.__setitem__, learnable))
            self.readings.fetch()
        return [learnable for learnable, (has_nan,) in found.items() if has_nan]

    @property
    def _measuring(self) -> bool:
        return self.recorder.on or self.listener.measures()

    def look(self, among: Collection[Learnable] | None = None, call: Stack = ()) -> list[Learnable]:
        """Tell what has changed, after the `zero_grad` at `call` if any. Returns the rewritten."""
        found, hear = self.changes.look(among), self.listener.hear
        if found.gone:
            hear(events.Gone(found.gone))
        if found.rewritten:
            self._edited |= dict.fromkeys(found.rewritten, self.misuse.last_touched)
            hear(events.Rewrite(found.rewritten, stack=self.misuse.last_touched))
        if found.moved:
            written = (self.changes.seen[each].tensor() for each in found.moved)
            hear(events.Write(found.moved, self._written_at(written), self._stepping is None))
            if self._stepping is not None:
                self._stepping.update(found.moved)
        if call or found.cleared or (among is not None and len(found.gone) == len(among)):
            hear(events.Clear(found.cleared, call or self.misuse.last_touched, by_hand=not call))
        return found.rewritten

    def _written_at(self, tensors: Iterable[Tensor | None]) -> Stack:
        """Where the script has last written to any of these, if that was traced."""
        tracer = self.recorder.tracer
        values = (tracer.known.get(tensor) for tensor in tensors if tensor is not None)
        writes = (v.memory.writes[-1] for v in values if v and v.memory and v.memory.writes)
        return next((write.stack for write in writes if write.time >= tracer.start), ())

    @contextmanager
    def backward(self, call: BackwardCall) -> Iterator[None]:
        before, self._saw_backward = None, True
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
            self.start_tape()

    def _before_backward(self, call: BackwardCall) -> Before | None:
        before, feeds = None, set()
        if self.following:
            self.look()
        elif self._served is None:
            self.look(self.changes.sample())
        if self._measuring:
            before = self._prepare(call)
            reached = filter(None, map(self.registry.learnables.get, before.leaves))
            feeds = {optimizer for learnable in reached for optimizer in learnable.optimizers}
        self.listener.hear(events.BackwardStarts(feeds))
        self.listener.backward_starts(call)
        if not self._measuring:  # a new step may have begun
            return None
        if not self.following:
            self.look()
        before = before or self._prepare(call)
        if before.traced:
            self.listener.backward_comes(call, before.members)
        return before

    def _prepare(self, call: BackwardCall) -> Before:
        self.in_thread = threading.get_ident() != self._thread
        traced = self.recorder.on and not (self.in_thread or self.recorder.tracer.exhausted)
        return self.measurer.before(call.roots, traced)

    def _after_backward(self, call: BackwardCall, before: Before | None) -> None:
        self.checker.count_pass()
        self._scaler, self._edited = call.scaler, {}
        event: events.Backward | events.Gap | None = None
        if call.error and (trouble := accelerator.trouble(call.error)):
            self.troubles[f"in a backward pass, {trouble.message}; {trouble.help}"] = None
            event, before = events.Gap(finite=False), None
        elif not (before or call.error or self.measurer.used_up):
            event = self._check(call)
        if event is None:
            before = before or Before(self.registry.take(self.measurer.leaves(call.roots)))
            event = self.measurer.after(before, call)
            given = {m.learnable: m.tensor for m in before.members if m.tensor.is_leaf}
            self.changes.follow({each: t for each, t in given.items() if event.rows[each].grad})
            self.checker.note_fed({each for each, row in event.rows.items() if row.status == "ok"})
            self._unapplied.update(each for each, row in event.rows.items() if row.grad)
            self._finite = all(row.status != "non-finite" for row in event.rows.values())
            self._finite &= math.isfinite(event.trace.loss or 0.0)
            self.misuse.backward_ended(event.trace if before.traced else None)
        if not (before and before.traced):
            self.measurer.lose_sight()
        self.measurer.used_up, self.following = False, before is not None
        self._served = self._served and set()
        self.listener.hear(event)
        while self._postponed:
            self.listener.hear(self._postponed.pop(0))
        self._tracing = self.listener.traces()
        if self.following or self._tracing:
            self.recorder.begin(probed=self._tracing, keep_leaves=True)

    def _check(self, call: BackwardCall, may_wait: bool = True) -> events.Gap | None:
        """None if the pass must be measured after all."""
        if self.registry.outdated:
            self.registry.take(self.measurer.leaves(call.roots))
        gap = self.checker.check(call, may_wait)
        if self.checker.unchecked:
            return gap
        if not gap.finite and (self._finite or call.scaler):
            return None
        self._finite = gap.finite
        return gap

    def may_be_learnt(self, wrt: list[Tensor]) -> bool:
        """`autograd.grad` trains when it is taken with respect to parameters, not to an input."""
        learnt = self.registry.may_be_learnt(wrt)
        for tensor in () if learnt else wrt:
            self.registry.probed[tensor] = True
        return learnt

    def inputs_asked(self, roots: list[Tensor], wrt: list[Tensor], grads: Any) -> None:
        """Once a script trains, only a gradient that did not come is worth a look."""
        lacking = grads is None or any(grad is None for grad in grads)
        if self.recorder.on and not self.recorder.tracer.exhausted:
            self._inputs_measured += 1
            first = not self.changes.seen and self._inputs_measured <= MOST_INPUT_CALLS
            if lacking or first:
                self.listener.hear(input_gradient(self.recorder, roots, wrt, grads))

    def is_junk(self, seed: Tensor) -> bool:
        """torch warms a graph up with uninitialised seeds, and throws the gradients away."""
        value, sums = self.recorder.tracer.known.get(seed), list[float]()
        if value and value.op in ops.UNINITIALISED:
            return True
        read_total(self.readings, seed, sums.extend)
        self.readings.fetch()
        return not math.isfinite(sum(sums))

    def optimizer_given(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        info = self.registry.info_of(optimizer)
        info.order = self.recorder.tracer.time
        self.listener.hear(events.OptimizerMade(info))
        for tensor in tensors:
            if not tensor.is_leaf:
                self.misuse.empty_read(tensor, sites.here())

    def calls_compiled(self, model: Any, args: Any, kwargs: Any) -> None:
        """Keep what it takes to run a compiled model again, eagerly, once the script is over."""
        self.measurer.compiled = True
        module = getattr(model, "__self__", model)
        if not self.compiled_call and isinstance(module, nn.Module) and torch.is_grad_enabled():
            copies = nest.mapped(lambda tensor: tensor.detach().clone(), (args, kwargs))
            self.compiled_call = module, copies

    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None:
        if isinstance(owner, Optimizer):
            self.listener.hear(events.OptimizerMade(self.registry.info_of(owner)))
        self.look(call=sites.loop_call())

    def gradients_used(self, optimizer: Optimizer) -> None:
        info = self.registry.info_of(optimizer)
        if self.interceptor.in_backward:  # an optimizer per parameter, run from its hook
            grads = {id(t): t.grad for t in held_by(optimizer) if t.grad is not None}
            self.measurer.used_up |= self._measuring
            if self.measurer.used_up:
                self.recorder.read_stats(grads)
            else:
                self.checker.include(grads.values())
            return
        if not self._saw_backward and any(each.grad is not None for each in held_by(optimizer)):
            self._take_as_backward()
        elif self.checker.unchecked or (self._served and info in self._served):
            self._check_late()
        rates = {}
        if self.following:
            self.listener.hear(events.OptimizerMade(info))
            held = self.registry.holdings(optimizer)
            of_group: dict[int, list[float]] = {}
            for number, group in enumerate(optimizer.param_groups):
                rate = group.get("lr")
                of_group[number] = [math.nan if rate is None or isinstance(rate, Tensor) else rate]
                if isinstance(rate, Tensor):
                    self.readings.add(rate.detach().view(()), partial(of_group.__setitem__, number))
            self._note_assigned({each: tensor for each, (tensor, _) in held.items()}, self.look())
            rates = {each: float(of_group[number][0]) for each, (_, number) in held.items()}
        plain = (group.get("lr") for group in optimizer.param_groups)
        known = rates.values() or [rate for rate in plain if isinstance(rate, int | float)]
        highest = max((rate for rate in known if not math.isnan(rate)), default=None)
        self.listener.hear(events.Apply(info, rates, highest))
        self._stepping = self._stepping or set()
        for learnable in rates.keys() & self._edited.keys():
            self.movement.note_mask(learnable, held[learnable][0], self._edited[learnable])

    def _take_as_backward(self) -> None:
        """The script fills `.grad` itself, as from `torch.func.grad`."""
        with self.recorder.tracer.guard:
            self.listener.hear(events.BackwardStarts())
            before = Before(self.registry.take(())) if self._measuring else None
            self._after_backward(BackwardCall([]), before)

    def _check_late(self) -> None:
        """An update has come sooner than usual, or with gradients that no seen backward made."""
        with self.recorder.tracer.guard:
            call = BackwardCall([], self._scaler)
            if self._check(call, may_wait=False) is None:
                self.listener.hear(events.BackwardStarts())
                self._after_backward(call, Before(self.registry.take(())))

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
        event, moved, self._stepping = events.Update(info), self._stepping or set(), None
        if skipped and self.checker.unchecked:
            self._check_late()
        if not self.interceptor.in_backward:
            self.checker.count_update(info)
        self._served = {*(self._served or ()), info}
        if self.following or self.recorder.on:
            event.stack, event.holds = sites.loop_call(), self.registry.holdings(optimizer).keys()
            event.name = type(optimizer).__name__
            event.stateful = any(map(_remembers, optimizer.state.values()))
            self._unapplied.difference_update(event.holds)
            if not (self.interceptor.in_backward or skipped):
                event.moved = moved.union(self.changes.look(event.holds).moved)
            for tensor in held_by(optimizer) if self.recorder.on else ():
                self.recorder.tracer.note_write(tensor, "optimizer.step", event.stack)
        (self._postponed.append if self.interceptor.in_backward else self.listener.hear)(event)


def _remembers(state: Any) -> bool:
    """Whether an optimizer keeps more of a parameter than a count of its steps."""
    kept = state.items() if isinstance(state, dict) else ()
    return any(isinstance(value, Tensor) and key != "step" for key, value in kept)
