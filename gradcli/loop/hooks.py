"""Connect the calls of a training loop to a step machine."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn import utils
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradcli.loop.backward_hooks import BackwardHooks
from gradcli.loop.dispatch import Dispatcher, Handler
from gradcli.loop.fetches import FetchWatcher
from gradcli.loop.machine import StepMachine
from gradcli.loop.meter import TensorMeter
from gradcli.loop.model_modes import ModeWatcher
from gradcli.loop.modes import Modes
from gradcli.loop.replicas import DdpWatcher
from gradcli.loop.update_hooks import UpdateHooks
from gradcli.runtime import callsites, private
from gradcli.runtime.patching import patched
from gradcli.trace import blindspots
from gradcli.trace.tape import Tape


class LoopHooks:
    """All the patches and hooks through which a machine hears of a loop."""

    def __init__(self, machine: StepMachine, meter: TensorMeter, tape: Tape) -> None:
        self.machine, self.recorder, self.tape = machine, meter.recorder, tape
        self.dispatcher = Dispatcher(machine, meter.recorder)
        self.modes = Modes(self.dispatcher, tape, meter.measurer)
        self.ddp = DdpWatcher(meter.measurer, tape)
        self._model_modes = ModeWatcher(meter.measurer, tape, machine.emit)
        self._fetches = FetchWatcher(meter.recorder, tape, machine.emit)
        self._backward = BackwardHooks(self.dispatcher, meter, self.modes, self._model_modes)
        self._updates = UpdateHooks(self.dispatcher, meter, self.modes)
        meter.misuse.listen(machine.emit)

    def _functions(self) -> list[tuple[Any, str, Handler]]:
        backward, updates = self._backward, self._updates
        return [
            (Tensor, "backward", backward.tensor_backward),
            (torch.autograd, "backward", backward.backward),
            (torch.autograd, "grad", backward.grad),
            (Optimizer, "add_param_group", updates.add_param_group),
            (Optimizer, "zero_grad", updates.zero_grad),
            (nn.Module, "zero_grad", updates.zero_grad),
            (GradScaler, "__init__", self._scaler_init),
            (LRScheduler, "__init__", updates.scheduler_init),
            (DistributedDataParallel, "__init__", self.ddp.wrapper_init),
            (DistributedDataParallel, private.DDP_RETURNS, self.ddp.wrapper_returns),
            (private.DATA_ITERATOR, "__next__", self._fetches.next),
            (nn.Module, "train", self._train),
            (nn.Parameter, "__deepcopy__", self.tape.paused),
            (torch, "compile", self.modes.compile),
        ]

    def _overridable(self) -> list[tuple[Any, str, Handler]]:
        """These are patched wherever they are defined, in subclasses too."""
        updates = self._updates
        return [
            (GradScaler, "scale", self._backward.scale),
            (GradScaler, "unscale_", updates.unscale),
            (GradScaler, "step", updates.scaler_step),
            (GradScaler, "update", self.tape.paused),
            (LRScheduler, "step", updates.scheduler_step),
            (utils, "clip_grad_norm_", updates.clip_norm),
            (utils, "clip_grad_value_", updates.clip_value),
            (utils, "clip_grads_with_norm_", updates.clip_norm),
            (utils.clip_grad, "clip_grad_norm_", updates.clip_norm),
            (utils.clip_grad, "clip_grad_value_", updates.clip_value),
        ]

    @contextmanager
    def installed(self) -> Iterator[None]:
        dispatcher, switch = self.dispatcher, torch.set_grad_enabled
        if hasattr(os, "register_at_fork"):  # a DataLoader's workers are not observed
            forked = weakref.WeakMethod(self._forked)  # the handler can never be removed
            os.register_at_fork(after_in_child=lambda: (forked() or (lambda: None))())
        self.recorder.begin(probed=True)
        with dispatcher.patches as stack:
            for owner, name, handler in self._functions():
                dispatcher.patch(owner, name, handler)
            self._patch_overridable()
            if not private.SHOWS_UNPACK_HOOKS:
                private.note_end_of_hooks()  # there may have been some before
                dispatcher.patch(torch.autograd.graph.saved_tensors_hooks, "__exit__", _hooks_end)
            before, after = map(
                dispatcher.hook, (self._updates.before_step, self._updates.after_step)
            )
            stack.enter_context(register_optimizer_step_pre_hook(before))
            stack.enter_context(register_optimizer_step_post_hook(after))
            stack.enter_context(patched(switch, "__init__", self._noting_switch(switch.__init__)))
            stack.callback(self.machine.switch_off)
            with blindspots.covered_for(self.tape), self.modes.taping, self.recorder.tracing():
                yield

    def _patch_overridable(self) -> None:
        for owner, name, handler in self._overridable():
            self.dispatcher.patch_overrides(owner, name, handler)

    def _train(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The calls after a change of mode must be seen, so a tape that rests is woken."""
        if self.tape.is_costly and not torch.compiler.is_compiling():
            self.modes.start_tape()
        return self._model_modes.train(original, *args, **kwargs)

    def _scaler_init(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._patch_overridable()  # its class may be new

    def _noting_switch(self, original: Any) -> Callable[..., None]:
        """Gradients left off after a validation show up long after the traced steps."""

        def switch(context: Any, mode: bool) -> None:
            if not mode and callsites.owner(sys._getframe(1).f_code.co_filename) == "user":
                self.recorder.tracer.switched_off = callsites.here()
            original(context, mode)

        return switch

    def _forked(self) -> None:
        self.dispatcher.forked()
        self.recorder.switch(False)
        self.tape.stop()


def _hooks_end(original: Any, /, *args: Any) -> Any:
    private.note_end_of_hooks()
    return original(*args)
