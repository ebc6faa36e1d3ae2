"""Two things that scripts do in passing: read a `.grad` that is None, and call `.forward()`."""

from __future__ import annotations

from types import FrameType

from torch import Tensor, nn

from gradcli.facts.events import Bypass, GradRead
from gradcli.facts.trace import Stack, Trace, Value
from gradcli.loop.changes import Lifecycle
from gradcli.loop.registry import Registry
from gradcli.loop.variables import variable_names
from gradcli.runtime import private, sites

MOST = 20


class Habits:
    def __init__(self, registry: Registry, lifecycle: Lifecycle) -> None:
        self.registry, self.lifecycle = registry, lifecycle
        self.tracer = registry.recorder.tracer
        self.tracer.on_grad_use.append(self._grad_used)
        self.tracer.on_value.append(self._op_ran)
        self.reads: dict[Stack, GradRead] = {}
        self.bypasses: dict[Stack, Bypass] = {}
        self.step = 0
        self._latest: Trace | None = None
        self._calls: set[tuple[object, ...]] = set()

    def backward_ended(self, facts: Trace | None, step: int) -> None:
        self._latest, self.step = facts, step
        self._calls.clear()

    def _grad_used(self, tensor: Tensor, read: bool) -> None:
        if not sites.called_directly():
            return
        stack = self.lifecycle.last_touched = sites.here()
        if not read:
            return
        if tensor.is_leaf:
            # An input's gradient is what an adversarial or saliency pass is run for.
            career = self.registry.careers.get(tensor)
            self.lifecycle.excuse(tensor if career and career.optimizers else None)
            return
        value = self.tracer.value_of(tensor)
        if tensor.retains_grad and tensor.grad is not None:
            self.lifecycle.excuse()
            self.reads.pop(value.stack[:1], None)  # it was only read early
        elif stack and not stack[0].library:
            self.unfilled(tensor, stack)

    def unfilled(self, tensor: Tensor, stack: Stack) -> None:
        """The script expects a `.grad` of this computed tensor."""
        value = self.tracer.value_of(tensor)
        earlier = self.reads.get(value.stack[:1])
        if (earlier is None or earlier.after is None) and len(self.reads) < MOST:
            name = variable_names().get(id(tensor), "")
            after = self._latest if value.time < self.tracer.start else None
            self.reads[value.stack[:1]] = GradRead(
                self.step, name, value, stack, tensor.retains_grad, after
            )

    def _op_ran(self, value: Value, tensor: Tensor) -> None:
        for frame in sites.frames():
            caller = frame.f_back
            if frame.f_code.co_name == "forward" and caller:
                call = (frame.f_code, caller.f_code, caller.f_lineno)
                if sites.owner(caller.f_code.co_filename) == "user" and call not in self._calls:
                    self._calls.add(call)
                    self._forward_called(frame.f_locals.get("self"), caller)

    def _forward_called(self, module: object, caller: FrameType) -> None:
        if not isinstance(module, nn.Module) or not private.has_call_hooks(module):
            return
        for frame in sites.frames(caller):
            within = frame.f_code is private.MODULE_CALL or frame.f_code.co_name == "forward"
            if within and frame.f_locals.get("self") is module:
                return
        stack = sites.here(caller)
        self.bypasses.setdefault(stack[:1], Bypass(self.step, type(module).__name__, stack))
