"""The handlers of a loop's calls between backward passes, from unscaling to the scheduler."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.facts import events
from gradcli.loop.call import listed
from gradcli.loop.dispatch import Dispatcher
from gradcli.loop.machine import Phase
from gradcli.loop.meter import TensorMeter
from gradcli.loop.modes import Modes
from gradcli.loop.registry import held_by
from gradcli.runtime import accelerator, callsites, private


class UpdateHooks:
    """Tells the machine of each of those calls once, however they are nested in one another."""

    def __init__(self, dispatcher: Dispatcher, meter: TensorMeter, modes: Modes) -> None:
        self.dispatcher, self.meter, self.modes, self.tape = dispatcher, meter, modes, modes.tape
        self.machine, self.notify = dispatcher.machine, dispatcher.notify
        self.tracer = dispatcher.recorder.tracer
        self._running_steps = 0  # more than one in a wrapper's `step`, or in `super().step()`
        self._steps_begun = 0
        self._in_scheduler = self._is_fast = False

    # Optimizers.

    def add_param_group(self, original: Any, optimizer: Optimizer, param_group: Any) -> None:
        try:
            original(optimizer, param_group)
        finally:  # by now, torch has made a list of the parameters
            given = param_group.get("params") if isinstance(param_group, dict) else None
            self.notify(self._group_added, optimizer, listed(given))
            self.modes.follow_machine()

    def _group_added(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        registry = self.meter.registry
        info = registry.info_of(optimizer, is_being_made=True)
        info.order = self.tracer.time
        weights = (each for each in tensors if isinstance(each, nn.Parameter))
        is_new = (not registry.has_trained(each) or self.tape.was_written(each) for each in weights)
        self.machine.optimizer_created(info, any(is_new))
        for tensor in tensors:
            if not tensor.is_leaf:
                self.meter.misuse.non_leaf_grad_needed(tensor, callsites.here())

    def zero_grad(self, original: Any, /, owner: Any, *args: Any, **kwargs: Any) -> None:
        machine = self.machine
        is_trainer = machine.on_fast_path or self.dispatcher.trainer.claim()
        self.tape.paused(original, owner, *args, **kwargs)
        if is_trainer and machine.last_backward_measured and machine.phase is not Phase.BACKWARD:
            self.notify(self._cleared, owner)
        elif is_trainer and machine.phase is Phase.PENDING:
            self.notify(machine.cleared_without_update)

    def _cleared(self, owner: Optimizer | nn.Module) -> None:
        if isinstance(owner, Optimizer):
            self.machine.emit(events.OptimizerCreated(self.meter.info_of(owner)))
        self.machine.detect_changes(zero_grad=callsites.loop_call())

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """An optimizer's pre-hook. With a closure, the gradients exist only once that has run."""
        if not (self.dispatcher.active and self.dispatcher.trainer.claim()):
            self.dispatcher.note_unseen_update()
            return None
        if self._running_steps and not private.inside_optimizer_step(sys._getframe(1)):
            self._running_steps, self._is_fast = 0, False  # a step that raised never ended
        self._running_steps += 1
        if self._running_steps > 1:
            return None
        self._steps_begun += 1
        self.machine.enter_update()
        self._mute(True)
        if len(args) == 1 and not kwargs and self._is_fast_update(optimizer):
            return None
        closure = kwargs.get("closure")
        if args[1:] and _takes_closure_first(optimizer):
            closure = args[1]
        if not callable(closure):
            self.notify(self.machine.gradients_taken, optimizer)
            return None

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._mute(False)
            loss = closure(*args, **kwargs)
            self.notify(self.machine.gradients_taken, optimizer)
            self._mute(True)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _is_fast_update(self, optimizer: Optimizer) -> bool:
        """On the fast path, only the learning rates are noted."""
        info = self.meter.registry.optimizers.get(optimizer)
        rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
        is_plain = not accelerator.is_capturing() and all(type(rate) is float for rate in rates)
        self._is_fast = bool(info and is_plain and self.machine.fast_update(info, rates))
        return self._is_fast

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.dispatcher.active and self._running_steps:
            self._running_steps -= 1
            if self._is_fast and not self._running_steps:
                self._is_fast = False
                self.machine.leave_fast_update()
                self._mute(False)
            elif not self._running_steps:
                self.notify(self.machine.leave_update, optimizer)
                for listener in self.meter.on_update:
                    self.notify(listener, optimizer, True)
                self._mute(False)

    def _mute(self, muted: bool) -> None:
        """An optimizer's own ops are of no interest."""
        self.tracer.muted = muted
        if not self.tape.inside:
            self.tape.place(not muted)

    # GradScalers.

    def scaler_step(
        self, original: Any, /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        begun = self._steps_begun
        result = self.tape.paused(original, scaler, optimizer, *args, **kwargs)
        if begun == self._steps_begun:  # a skipped step fires no hook
            self._steps_begun += 1
            self.notify(self.machine.leave_update, optimizer, True)
        return result

    def unscale(self, original: Any, /, scaler: Any, optimizer: Optimizer) -> None:
        if scaler.is_enabled():
            self.notify(self._before_change, held_by(optimizer))
        self.tape.paused(original, scaler, optimizer)
        if scaler.is_enabled() and self.machine.last_backward_measured:
            self.notify(lambda: self.machine.emit(self.meter.unscaled(optimizer)))

    def _before_change(self, tensors: Iterable[Tensor]) -> None:
        self.machine.before_gradients_change()
        for listener in self.meter.on_use:
            listener(list(tensors))

    # Clipping.

    def clip_norm(self, original: Any, /, parameters: Any, max_norm: Any, *a: Any, **k: Any) -> Any:
        return self._clip(lambda given: original(given, max_norm, *a, **k), parameters, max_norm)

    def clip_value(
        self, original: Any, /, parameters: Any, clip_value: Any, *a: Any, **k: Any
    ) -> Any:
        def run(given: Any) -> Any:
            return original(given, clip_value, *a, **k)

        return self._clip(run, parameters, clip_value, "value")

    def _clip(self, run: Callable[[Any], Any], given: Any, limit: Any, by: str = "norm") -> Any:
        if self.machine.phase is Phase.BACKWARD or torch.compiler.is_compiling():
            return run(given)
        tensors = [given] if isinstance(given, Tensor) else list(given)
        self.notify(self._before_change, tensors)
        norm = self.tape.paused(run, tensors or given)  # torch warns of a generator that is used up
        self.notify(self._clipped, tensors, limit, by, norm)
        return norm

    def _clipped(self, tensors: list[Tensor], limit: Any, by: str, norm: Any) -> None:
        on_device = isinstance(limit, Tensor) and not limit.is_cpu
        clip = events.GradClip(
            callsites.loop_call(), by, None if on_device else float(limit), len(tensors)
        )
        if self.machine.last_backward_measured:
            self.machine.emit(self.meter.measured_clip(clip, tensors))
        else:
            self.meter.read_clip(clip, norm, self.machine.emit)

    # Schedulers.

    def scheduler_init(self, original: Any, /, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        base = torch.optim.lr_scheduler.LRScheduler
        self.dispatcher.patch_overrides(base, "step", self.scheduler_step)  # a class may be new
        with self._inside_a_scheduler():
            original(scheduler, *args, **kwargs)
        self.notify(self._scheduler_made, scheduler)

    def _scheduler_made(self, scheduler: Any) -> None:
        info = self.meter.info_of(scheduler.optimizer)
        info.scheduler = info.scheduler or callsites.here()

    def scheduler_step(self, original: Any, /, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_scheduler:
            return original(scheduler, *args, **kwargs)
        with self._inside_a_scheduler():
            result = original(scheduler, *args, **kwargs)
        self.notify(self._scheduled, scheduler)
        return result

    def _scheduled(self, scheduler: Any) -> None:
        info = self.meter.registry.optimizers.get(scheduler.optimizer)
        adapts = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        name = type(scheduler).__name__
        self.machine.emit(events.SchedulerStep(info, name, callsites.loop_call(), adapts))

    @contextmanager
    def _inside_a_scheduler(self) -> Iterator[None]:
        was, self._in_scheduler = self._in_scheduler, True
        try:
            yield
        finally:
            self._in_scheduler = was


def _takes_closure_first(optimizer: Optimizer) -> bool:
    return list(inspect.signature(type(optimizer).step).parameters)[1:2] == ["closure"]
