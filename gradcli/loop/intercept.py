"""Catch the few calls that any training loop is made of."""

from __future__ import annotations

import functools
import inspect
import mmap
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradcli.loop.threads import OneThread
from gradcli.runtime import accelerator, private, sites
from gradcli.runtime.identity import IdentityMap
from gradcli.runtime.patching import patched
from gradcli.trace.blindspots import record_opaque

if TYPE_CHECKING:
    from gradcli.loop.observer import Observer


@dataclass
class BackwardCall:
    """A call of `backward`, or of `autograd.grad` for the sake of training."""

    roots: list[Tensor]
    scaler: Any = None  # the GradScaler that has multiplied the loss
    returned: dict[int, Tensor | None] | None = None  # by `autograd.grad`, per input's `id`
    error: Exception | None = None
    seeds: Sequence[Tensor] = ()
    earlier_loss: float | None = None  # of an earlier pass of its step, if that was not finite

    @property
    def has_graph(self) -> bool:
        return all(root.requires_grad for root in self.roots)


def _listed(given: Any) -> list[Tensor]:
    """torch takes one tensor, a sequence or a dict of them, and edges of the graph besides."""
    if isinstance(given, Tensor):
        return [given]
    items = given.values() if isinstance(given, dict) else given
    return [t for t in items if isinstance(t, Tensor)] if isinstance(items, Collection) else []


def _call(handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return handler(*args, **kwargs)


def _takes_closure_first(optimizer: Optimizer) -> bool:
    return list(inspect.signature(type(optimizer).step).parameters)[1:2] == ["closure"]


class Interceptor:
    def __init__(self, handler: Observer) -> None:
        self.handler = handler
        self.recorder, self.tape = handler.recorder, handler.tape
        self.active = True  # not in a forked child, nor after the end
        self.forked = False
        self._child_trained = mmap.mmap(-1, 1)  # a byte that forked children share
        self.in_backward = False
        self.in_compiled = 0
        self.updating: list[Optimizer] = []
        self._updates = 0
        self._covered: set[tuple[object, str]] = set()
        self.captured = False  # a step went into a graph, whose replays run out of sight
        self._gave_up = False
        self._scaler: Any = None  # has scaled a loss since the last backward
        self._scaled: IdentityMap[Tensor, Any] = IdentityMap()
        self.trainer = OneThread(self._give_up)
        self._dispatch = _call  # every handler runs through it, so the compiler can be kept out

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name, handler in [
                (Tensor, "backward", self._tensor_backward),
                (torch.autograd, "backward", self._backward),
                (torch.autograd, "grad", self._grad),
                (Optimizer, "add_param_group", self._add_group),
                (Optimizer, "zero_grad", self._zero_grad),
                (nn.Module, "zero_grad", self._zero_grad),
                (torch.amp.GradScaler, "__init__", partial(self._scaler_made, stack)),
                (torch, "compile", self._compile),
                (private.DATA_ITERATOR, "__next__", self.tape.aside),
            ]:
                self.cover(stack, owner, name, handler, subclasses=False)
            self._cover_scalers(stack)
            switch = torch.set_grad_enabled
            stack.enter_context(patched(switch, "__init__", self._noting_switch(switch.__init__)))
            stack.enter_context(
                register_optimizer_step_pre_hook(lambda *a: self._dispatch(self._step, *a))
            )
            stack.enter_context(
                register_optimizer_step_post_hook(lambda *a: self._dispatch(self._stepped, *a))
            )
            stack.callback(setattr, self, "active", False)
            yield

    def cover(
        self, stack: ExitStack, owner: Any, name: str, handler: Any, subclasses: bool = True
    ) -> None:
        """Send calls through a handler; a subclass may have a method of its own, as FSDP's has."""
        if (name in vars(owner) or not subclasses) and (owner, name) not in self._covered:
            self._covered.add((owner, name))
            stack.enter_context(patched(owner, name, self._wrap(getattr(owner, name), handler)))
        if subclasses and inspect.isclass(owner):
            for subclass in owner.__subclasses__():
                self.cover(stack, subclass, name, handler)

    def _wrap(self, original: Callable[..., Any], handler: Any) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self.active:
                return original(*args, **kwargs)
            return self._dispatch(handler, original, *args, **kwargs)

        private.stand_in_for_builtin(wrapper, original)
        return wrapper

    def _give_up(self) -> None:
        self.active, self._gave_up = False, True

    @property
    def unseen(self) -> list[str]:
        """Training that went on out of sight."""
        threads = "several threads train at once, and gradcli stopped observing"
        child = "a forked child process trained too, and was not observed"
        return [threads] * self._gave_up + [child] * self._child_trained[0]

    def tell(self, event: Callable[..., object], *args: Any) -> None:
        if accelerator.is_capturing():
            self.captured = True
            return
        if self.handler.following or self.in_backward or self.recorder.on:
            with self.trainer, self.recorder.tracer.guard:
                if self.active:
                    event(*args)
            return
        try:  # an ordinary step only counts, and touches no tensor
            event(*args)
        except Exception as error:
            self.recorder.tracer.guard.note(error)

    def _noting_switch(self, original: Any) -> Callable[..., None]:
        """Gradients left off after a validation show up long after the traced steps."""

        def switch(context: Any, mode: bool) -> None:
            if not mode and sites.owner(sys._getframe(1).f_code.co_filename) == "user":
                self.recorder.tracer.switched_off = sites.here()
            original(context, mode)

        return switch

    def _tensor_backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Inside the mode's own handling of this call, the mode could not be put on or taken off.
        if self.in_backward or not self.recorder.on:
            return self.tape.aside(original, *args, **kwargs)
        with self.recorder.mode_off():
            return self.tape.aside(original, *args, **kwargs)

    def _backward(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, tensors, *args, **kwargs)
        seeds = _listed(args[0] if args else kwargs.get("grad_tensors"))
        if self._nested():
            return run()
        return self.tape.aside(self._pass, _listed(tensors), seeds, run, None)

    def _grad(self, original: Any, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        run = partial(original, outputs, inputs, *args, **kwargs)
        creates_graph = kwargs.get("create_graph") or (len(args) > 2 and args[2])
        if self._nested():
            return run()
        roots, wrt = _listed(outputs), _listed(inputs)
        seeds = _listed(args[0] if args else kwargs.get("grad_outputs"))
        learnt, trains = True, False
        with self.recorder.tracer.guard:
            learnt = self.handler.may_be_learnt(wrt)
            trains = learnt and not creates_graph and not any(map(self.handler.is_junk, seeds))
        if not isinstance(inputs, Tensor | list | tuple) or (learnt and not trains):
            return run()
        if trains:
            return self.tape.aside(self._pass, roots, seeds, run, wrt)
        grads = None
        try:
            return (grads := run())
        finally:
            self.tell(self.handler.inputs_asked, roots, wrt, grads)

    @contextmanager
    def unseen_backward(self) -> Iterator[None]:
        """Around backward passes of gradcli's own."""
        self.in_backward = True
        try:
            yield
        finally:
            self.in_backward = False

    def _nested(self) -> bool:
        """As in a reentrant checkpoint, or in `torch.func.grad`."""
        if torch.compiler.is_compiling() or private.ops_are_recorded():
            self.captured = self.captured or (
                not torch.compiler.is_compiling() and accelerator.is_capturing()
            )
            return True
        return private.backward_is_running() or not self.trainer.claim() or self.in_backward

    def _pass(
        self,
        roots: list[Tensor],
        seeds: list[Tensor],
        run: Callable[[], Any],
        wrt: list[Tensor] | None,
    ) -> Any:
        scaler = self._scaler or next(filter(None, map(self._scaled.get, roots)), None)
        call, self._scaler = BackwardCall(roots, scaler, seeds=seeds), None
        with self.trainer, self.handler.backward(call):
            self.in_backward = True
            try:
                result = run()
                call.returned = None if wrt is None else dict(zip(map(id, wrt), result))
                return result
            except Exception as error:
                call.error = error
                raise
            finally:
                self.in_backward = False

    def _add_group(self, original: Any, optimizer: Optimizer, param_group: Any) -> None:
        try:
            original(optimizer, param_group)
        finally:  # by now, torch has made a list of the parameters
            given = param_group.get("params") if isinstance(param_group, dict) else None
            self.tell(self.handler.optimizer_given, optimizer, _listed(given))

    def _zero_grad(self, original: Any, /, owner: Any, *args: Any, **kwargs: Any) -> None:
        ours = self.trainer.claim()
        self.tape.aside(original, owner, *args, **kwargs)
        if ours and self.handler.following and not self.in_backward:
            self.tell(self.handler.gradients_cleared, owner)

    def _scaler_made(self, stack: ExitStack, original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._cover_scalers(stack)

    def _cover_scalers(self, stack: ExitStack) -> None:
        self.cover(stack, torch.amp.GradScaler, "scale", self._scale)
        self.cover(stack, torch.amp.GradScaler, "step", self._scaler_step)

    def _scale(self, original: Any, /, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._scaler = scaler if scaler.is_enabled() else None
        scaled = original(scaler, *args, **kwargs)
        for loss in _listed(scaled):
            self._scaled[loss] = self._scaler
        return scaled

    def _scaler_step(
        self, original: Any, /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        updates = self._updates
        result = original(scaler, optimizer, *args, **kwargs)
        if updates == self._updates:  # a skipped step fires no hook
            self._updates += 1
            self.tell(self.handler.update_ends, optimizer, True)
        return result

    def _step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self.active and self.trainer.claim()):
            self._child_trained[0] |= self.forked
            return None
        if self.updating and not private.inside_optimizer_step(sys._getframe(1)):
            self.updating.clear()  # a step that raised never said that it ended
        self.updating.append(optimizer)
        if len(self.updating) > 1:  # a wrapper's inner optimizer, or `super().step()`
            return None
        self._updates += 1
        self._mute(True)
        closure = kwargs.get("closure")
        if args[1:] and _takes_closure_first(optimizer):
            closure = args[1]
        if not callable(closure):
            self.tell(self.handler.gradients_used, optimizer)
            return None

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._mute(False)
            loss = closure(*args, **kwargs)
            self.tell(self.handler.gradients_used, optimizer)
            self._mute(True)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _mute(self, muted: bool) -> None:
        """An optimizer's own ops are of no interest."""
        self.recorder.tracer.muted = muted
        if not self.tape.inside:
            self.tape.place(not muted)

    def _stepped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.active and self.updating and self.updating.pop() and not self.updating:
            self.tell(self.handler.update_ends, optimizer)
            self._mute(False)

    def _compile(self, original: Any, /, model: Any = None, **options: Any) -> Any:
        """Compiled code must not meet the tracer: it would compile differently, or not at all."""
        if model is None or os.environ.get("TORCHDYNAMO_DISABLE") == "1" or options.get("disable"):
            return original(model, **options)
        with self._aside():
            if self._dispatch is _call:
                self._dispatch = torch.compiler.disable(self._dispatch)
            compiled = self.tape.aside(original, model, **options)
        target = compiled.forward if isinstance(compiled, nn.Module) else compiled

        @functools.wraps(target)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.active or self.in_compiled:
                return target(*args, **kwargs)
            self.tell(self.handler.calls_compiled, model, args, kwargs)
            with self._aside():
                result = self.tape.whole(model, target, args, kwargs)
            if self.recorder.on:
                record_opaque(self.recorder.tracer, "torch.compile", (args, kwargs), result)
            return result

        if isinstance(compiled, nn.Module):
            compiled.forward = call
            return compiled
        return compiled if isinstance(compiled, type) else call

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self.in_compiled += 1
        self.handler.retrace()
        try:
            yield
        finally:
            self.in_compiled -= 1
            self.handler.retrace()
