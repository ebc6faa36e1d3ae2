"""The handlers of the calls that run a backward pass, or that scale its loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcli.facts import ops
from gradcli.loop.call import BackwardCall, listed
from gradcli.loop.dispatch import Dispatcher
from gradcli.loop.inputs import input_gradient
from gradcli.loop.loss_scale import OwnScales
from gradcli.loop.machine import Phase
from gradcli.loop.meter import TensorMeter
from gradcli.loop.model_modes import ModeWatcher
from gradcli.loop.modes import Modes
from gradcli.runtime import accelerator, private
from gradcli.runtime.contents import read_total
from gradcli.runtime.identity import IdentityMap

MOST_INPUT_CALLS = 100


class BackwardHooks:
    """Tells the machine of each backward pass that trains, and of no other."""

    def __init__(
        self, dispatcher: Dispatcher, meter: TensorMeter, modes: Modes, model_modes: ModeWatcher
    ) -> None:
        self.model_modes = model_modes
        self.dispatcher, self.meter, self.modes = dispatcher, meter, modes
        self.machine, self.recorder, self.tape = dispatcher.machine, dispatcher.recorder, modes.tape
        self.guard = self.recorder.tracer.guard
        self._scaler: Any = None  # has scaled a loss since the last backward
        self._scaled: IdentityMap[Tensor, Any] = IdentityMap()
        self._own_scales = OwnScales()
        self._input_calls = 0
        self._relays = False
        self._ran_nested = False  # the running pass has started another one

    def tensor_backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.machine.on_fast_path and len(args) == 1 and not kwargs and not self._is_nested():
            return self.tape.paused(self._fast_pass, original, *args)
        # Inside the mode's own handling of this call, the mode could not be put on or taken off.
        if self.machine.phase is Phase.BACKWARD or not self.recorder.on:
            return self.tape.paused(original, *args, **kwargs)
        with self.recorder.mode_off():
            return self.tape.paused(original, *args, **kwargs)

    def backward(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._relays:  # `Tensor.backward`, whose pass is being looked after
            self._relays = False
            return original(tensors, *args, **kwargs)
        run = partial(original, tensors, *args, **kwargs)
        if self._is_nested():
            self._ran_nested = True
            return run()
        grad_outputs = listed(args[0] if args else kwargs.get("grad_tensors"))
        return self.tape.paused(self._pass, listed(tensors), grad_outputs, run, None)

    def grad(self, original: Any, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`autograd.grad` trains when it is taken with respect to parameters, not to an input."""
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        run = partial(original, outputs, inputs, *args, **kwargs)
        if self._is_nested() or not isinstance(inputs, Tensor | list | tuple):
            return run()
        creates_graph = kwargs.get("create_graph") or (len(args) > 2 and args[2])
        roots, wrt = listed(outputs), listed(inputs)
        grad_outputs = listed(args[0] if args else kwargs.get("grad_outputs"))
        of_parameters, trains, is_trial = True, False, False
        with self.guard:
            of_parameters = self.meter.registry.classify_inputs(wrt)
            is_trial = any(map(self._is_uninitialised, (*wrt, *grad_outputs)))
            if of_parameters and not creates_graph:
                trains = not any(map(self._is_warmup_grad_output, grad_outputs))
        if trains:
            return self.tape.paused(self._pass, roots, grad_outputs, run, wrt)
        if of_parameters or is_trial:
            return run()
        grads = None
        try:
            return (grads := run())
        finally:
            self.dispatcher.notify(self._inputs_differentiated, roots, wrt, grads)

    def scale(self, original: Any, /, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._scaler = scaler if scaler.is_enabled() else None
        factor = private.loss_scale(scaler) if self._scaler else None
        if len(args) == 1 and isinstance(args[0], Tensor) and factor is not None:
            # One entry of the tape, where its own ops would make several.
            operands = args[0], factor
            scaled = self.tape.whole(torch.mul, lambda *_: original(scaler, *args), operands, {})
        else:
            scaled = original(scaler, *args, **kwargs)
        for loss in listed(scaled):
            self._scaled[loss] = self._scaler
        return scaled

    def _is_nested(self) -> bool:
        """As in a reentrant checkpoint, in `torch.func.grad`, or in a pass of gradcli's own."""
        if torch.compiler.is_compiling():
            return True
        if private.ops_are_recorded():
            self.dispatcher.saw_device_graph |= accelerator.is_capturing()
            return True
        if private.backward_is_running() or not self.dispatcher.trainer.claim():
            return True
        return self.machine.phase is Phase.BACKWARD or self.meter.readings.paused

    def _is_warmup_grad_output(self, grad_output: Tensor) -> bool:
        """torch warms a device graph up with uninitialised ones, and throws the gradients away."""
        if self._is_uninitialised(grad_output):
            return True
        sums: list[float] = []
        read_total(self.meter.readings, grad_output, sums.extend)
        self.meter.readings.fetch()
        return not math.isfinite(sum(sums))

    def _is_uninitialised(self, tensor: Tensor) -> bool:
        """Whether it holds whatever its memory held, as in a pass that only finds out shapes."""
        value = self.recorder.tracer.known.get(tensor)
        if value is None or value.op not in ops.UNINITIALISED:
            return False
        return not (value.memory and value.memory.writes)

    def _inputs_differentiated(self, roots: list[Tensor], wrt: list[Tensor], grads: Any) -> None:
        """Once a script trains, only a gradient that did not come is worth a look."""
        if self.recorder.on and not self.recorder.tracer.exhausted:
            self._input_calls += 1
            is_early = not self.meter.has_seen_gradients and self._input_calls <= MOST_INPUT_CALLS
            if is_early or grads is None or any(grad is None for grad in grads):
                self.machine.emit(input_gradient(self.recorder, roots, wrt, grads))

    def _call(self, roots: list[Tensor], grad_outputs: Sequence[Tensor]) -> BackwardCall:
        scaler, self._scaler = self._scaler, None
        for root in roots:
            scaler = scaler or self._scaled.get(root)
        search = self.machine.last_backward_measured
        if not scaler and len(roots) == 1 and (search or self._own_scales):
            with self.guard:
                scaler = self._own_scales.of(roots[0], search)
        taped = self.tape.take(roots, grad_outputs)
        self.meter.losses.before_backward(roots, taped.stack if taped else ())
        return BackwardCall(roots, scaler, grad_outputs=grad_outputs, taped=taped)

    def _pass(
        self,
        roots: list[Tensor],
        grad_outputs: list[Tensor],
        run: Callable[[], Any],
        wrt: list[Tensor] | None,
    ) -> Any:
        call = self._call(roots, grad_outputs)
        with self.dispatcher.trainer:
            self._before(call)
            try:
                with self.recorder.backward() if self.recorder.on else nullcontext():
                    result = self._run(call, run)
                call.returned = None if wrt is None else dict(zip(map(id, wrt), result))
                return result
            finally:
                self._after(call)

    def _fast_pass(self, original: Any, root: Tensor) -> None:
        """It runs first. The machine prepares for it afterwards, and only if it was unusual."""
        call = self._call([root], ())
        with self.dispatcher.trainer:
            try:
                self._relays = True
                self._run(call, partial(original, root))
            finally:
                accepted = self._relays = False
                with self.guard:
                    accepted = self.machine.after_fast_backward(call)
                    if accepted:
                        self._finish(call)
                if not accepted:
                    self._before(call)
                    self._after(call)
                elif self.tape.is_costly:
                    self.modes.after_backward(not self.meter.losses.needs_the_tape)

    def _run(self, call: BackwardCall, run: Callable[[], Any]) -> Any:
        self.machine.enter_backward()
        self._ran_nested = False
        try:
            return run()
        except Exception as error:
            call.error = error
            raise
        finally:
            call.is_auxiliary &= not self._ran_nested
            self.machine.leave_backward()

    def _before(self, call: BackwardCall) -> None:
        with self.guard:
            if self.dispatcher.active:
                self.machine.before_backward(call)

    def _after(self, call: BackwardCall) -> None:
        with self.guard:
            if self.dispatcher.active:
                self.machine.after_backward(call)
        with self.guard:
            self._finish(call)
        machine = self.machine
        is_ordinary = not (machine.traces_next or machine.last_backward_measured)
        self.modes.after_backward(is_ordinary and not self.meter.losses.needs_the_tape)

    def _finish(self, call: BackwardCall) -> None:
        if call.taped:
            self.tape.finish(call.taped)
        self.model_modes.after_backward()
        for event in self.meter.losses.after_backward():
            self.machine.emit(event)
