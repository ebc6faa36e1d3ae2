"""Record where data flows, with a source line per op.

Autograd knows where gradients flow, not where data flows. Where data goes on and autograd does
not, the op is a cut. Tensors are held weakly, so tracing keeps no activation alive.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcli.facts import ops
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Cut, Memory, Node, Overwrite, Value
from gradcli.runtime import callsites, private, pytree, randomness
from gradcli.runtime.guard import Guard
from gradcli.runtime.identity import IdentityMap
from gradcli.runtime.readings import Readings
from gradcli.trace.arguments import Kwargs, plain, tensors_in, with_dropped_arguments
from gradcli.trace.escapes import Escapes
from gradcli.trace.probes import OperandState, Probes


class Tracer(TorchFunctionMode):
    """The torch function mode that makes a `Value` of each op's results."""

    on_creation: ClassVar[list[Callable[[Tracer], None]]] = []

    def __init__(self) -> None:
        super().__init__()
        self.known: IdentityMap[Tensor, Value] = IdentityMap()
        self.time = 0
        self.switched_off: Stack = ()  # where gradients were last switched off
        self.in_function = False  # the forward of an `autograd.Function` is running
        self.on_backward: Callable[[list[Tensor]], None] | None = None  # set while its backward is
        self.guard = Guard()
        self.readings = Readings()
        self.raised_on: list[Value] = []  # the operands of the last op that raised
        self.muted = False
        self.limit = sys.maxsize  # values in one pass
        self.on_value: list[Callable[[Value, Tensor], None]] = []
        self.on_grad_use: list[Callable[[Tensor, bool], None]] = []  # True for a read
        self.on_operands: list[Callable[[str, list[Tensor]], None]] = []  # before an op runs
        self.on_node: list[Callable[[Node, Any], None]] = []
        self._names: dict[Any, str] = {}
        self._in_call = False
        self.begin(probed=False)
        for listener in self.on_creation:
            listener(self)

    def begin(self, probed: bool, closely: bool = False) -> None:
        """Start a new pass. A probed one also looks at every value and gradient."""
        self.start = self.time + 1
        self.values: list[Value] = []
        self.reads_older_graph = False
        self.escapes = Escapes()
        self.probes = (
            Probes(self.value_of, self.guard, self.readings, self.on_node, closely)
            if probed
            else None
        )

    @property
    def exhausted(self) -> bool:
        return len(self.values) > self.limit

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        name = self._names.get(func)
        if name is None:
            name = self._names[func] = ops.name_of(func)
        if name in ops.DROP_ARGUMENTS:
            kwargs = with_dropped_arguments(func, args, kwargs or {})
        if name == "__deepcopy__" and not args[0].requires_grad:  # as of a model's buffers
            return func(*args, **(kwargs or {}))
        if self.on_backward and not self.exhausted:
            return self._in_backward(name, func, args, kwargs or {})
        if name in ops.METADATA or self.muted or self.exhausted or private.jit_is_tracing():
            return func(*args, **kwargs) if kwargs else func(*args)
        return self.call(name, func, args, kwargs or {})

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """Run one op and record it. The mode must be off."""
        try:
            if name == private.SWITCHES_GRADIENTS and torch.is_grad_enabled():
                self.switched_off = callsites.here()
            if kwargs and (generator := kwargs.get("generator")):
                randomness.meet(generator)
            with private.unobserved():
                operands = tensors_in([*args, *kwargs.values()] if kwargs else args)
                sources = [] if name in ops.GRAD_USES else list(map(self.value_of, operands))
                before = self.probes.before(name, args, operands) if self.probes else None
                for listener in self.on_operands:
                    listener(name, operands)
        except Exception as error:
            self.guard.note(error)
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.raised_on = sources
            raise
        try:
            with private.unobserved():
                self._record(name, args, kwargs, operands, sources, result, before)
        except Exception as error:
            self.guard.note(error)
        return result

    def _record(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Kwargs,
        operands: list[Tensor],
        sources: list[Value],
        result: Any,
        before: OperandState | None,
    ) -> None:
        if name in ops.ESCAPES or name in ops.PRINTS:
            return self._escape(name, sources, result)
        if name in ops.TOGGLES:
            return self._toggle(operands[0], sources[0])
        if name in ops.HOOKS:
            sources[0].hooked = callsites.here() or sources[0].stack
            return None
        if name in ops.GRAD_USES:
            for listener in self.on_grad_use:
                listener(operands[0], name == "grad")
            return None

        written: list[Tensor] = []
        if operands and (ops.writes_first_argument(name) or kwargs.get("inplace") is True):
            written = tensors_in(args[:1]) or operands[:1]
        elif kwargs.get("out") is not None:
            written = tensors_in([kwargs["out"]])
        results = [] if written else tensors_in([result])
        if not written and not results:
            return None

        stack = self._here()
        first = len(self.values)
        earlier = dict(zip(map(id, operands), sources)) if written else {}
        operand_values = zip(sources, operands)
        if name in ops.SHAPE_FROM_FIRST:
            sources = sources[1:]
        elif name in ops.SHAPE_FROM_REST:
            sources = sources[:1]
        for position, tensor in enumerate(written):
            others = [s for t, s in zip(operands, sources) if t is not tensor]
            if name in ops.GATHERS:
                others = sources[len(written) :]
            elif len(written) > 1 and len(sources) % len(written) == 0:  # a `_foreach_` op
                others = sources[len(written) + position :: len(written)]
            self._write(name, stack, tensor, earlier.get(id(tensor)), others)
        for tensor in results:
            if id(tensor) not in map(id, operands):  # as `.to()` may return
                self.produce(name, tensor, sources, stack)

        if self.probes and not written and name.strip("_") not in ops.LOOKUPS:
            self.probes.read_whole(operand_values, self.values[first:])
        if name == "__deepcopy__":  # its memo holds all that has been copied
            args = args[:1]
        if kwargs or len(args) != len(operands):
            arguments = (
                tuple(map(plain, args)),
                dict(zip(kwargs, map(plain, kwargs.values()))) if kwargs else kwargs,
            )
            for value in self.values[first:]:
                value.arguments = arguments
        if self.escapes.values:
            self.escapes.note_entries([*args, *kwargs.values()], self.values[first:])
        if before and self.probes:
            hazard, versions = before
            if hazard:
                hazard.mark(self.values[first:])
            for tensor, old in zip(operands, versions):  # as BatchNorm updates its statistics
                if private.version(tensor) != old and not any(tensor is t for t in written):
                    self.note_write(tensor, name, stack)
        return None

    def value_of(self, tensor: Tensor) -> Value:
        """What a tensor holds now."""
        value = self.known.get(tensor)
        if value is None:
            value = self._first_sight(tensor)
        elif (memory := value.memory) and (last := memory.contents) and last.time > value.time:
            value = self._absorb(tensor, value, last)
        elif (
            not value.requires_grad and tensor.requires_grad
        ):  # the output of an unseen `Function.apply`
            value.requires_grad, value.leaf = True, _is_leaf(tensor)
            value.sources += self._adopt(private.node_of(tensor))
        if self.probes:
            self.probes.read(value, tensor, self.start)
        return value

    def produce(
        self, op: str, tensor: Tensor, sources: Sequence[Value], stack: Stack | None = None
    ) -> Value:
        """Record that `op` made `tensor` from `sources`."""
        stack = self._here() if stack is None else stack
        value = self._new(op, stack, sources, tensor.requires_grad, private.shape_of(tensor))
        base = private.base(tensor)
        if not value.requires_grad or (tensor.is_leaf if base is None else _is_leaf(tensor)):
            value.floating = pytree.is_floating(tensor)
            value.parameter = isinstance(tensor, nn.Parameter)
            value.leaf = value.parameter or (value.requires_grad and base is None)
            self._classify(value, tensor)
        if sources and (op in ops.ALIASES or base is not None):
            self._share_memory(value, tensor, sources[0])
        self._bind(tensor, value, is_computed=bool(sources) and value.memory is None)
        return value

    def note_write(self, tensor: Tensor, op: str, stack: Stack) -> Memory:
        value = self.known.get(tensor) or self._first_sight(tensor)
        memory = value.memory = value.memory or Memory()
        self.time += 1
        memory.writes.append(Overwrite(self.time, op, stack, private.version(tensor)))
        return memory

    def _here(self) -> Stack:
        stack, self._in_call = callsites.locate()
        return stack

    def _new(
        self, op: str, stack: Stack, sources: Sequence[Value], live: bool, shape: tuple[int, ...]
    ) -> Value:
        self.time += 1
        value = Value(self.time, op, stack, tuple(sources), live, shape)
        value.random, value.in_call = op in ops.RANDOM, self._in_call
        for source in sources:
            if source.time >= self.start:
                value.random |= source.random
            elif source.requires_grad and not source.leaf:
                self.reads_older_graph = True
        self.values.append(value)
        return value

    def _bind(self, tensor: Tensor, value: Value, is_computed: bool) -> None:
        """`is_computed` says that the op has written every element of the tensor."""
        self.known[tensor] = value
        if self.probes:
            self.probes.made(value, tensor, is_computed)
        for listener in self.on_value:
            listener(value, tensor)

    def _first_sight(self, tensor: Tensor) -> Value:
        stack = self._here()
        base = private.base(tensor) if type(tensor) is not nn.Parameter else None
        if base is not None and not _is_leaf(tensor) and self.known.get(base):
            node = private.node_of(tensor)
            if node.name().startswith("AliasBackward"):  # no mode sees `as_subclass`
                return self.produce("view", tensor, [self.value_of(base)], stack)
        value = self._new(
            "",
            stack,
            self._adopt(private.node_of(tensor)),
            tensor.requires_grad,
            private.shape_of(tensor),
        )
        value.parameter = isinstance(tensor, nn.Parameter)
        value.leaf = value.parameter or (value.requires_grad and _is_leaf(tensor))
        value.foreign, value.floating = not value.parameter, pytree.is_floating(tensor)
        self.known[tensor] = value
        return value

    def _adopt(self, root: Any) -> tuple[Value, ...]:
        """Stand in for ops that ran out of sight, by copying their part of the autograd graph."""
        if root is None:
            return ()
        fresh, pending = [], [root]
        while pending:
            node = pending.pop()
            if self not in node.metadata:
                if hasattr(node, "variable"):
                    node.metadata[self] = self.value_of(node.variable)
                else:
                    node.metadata[self] = self._new("", callsites.here(), (), True, ())
                    fresh.append(node)
                    pending += filter(None, private.children(node))
        for node in fresh:
            children = filter(None, private.children(node))
            node.metadata[self].sources = tuple(child.metadata[self] for child in children)
        return (root.metadata[self],)

    def _classify(self, value: Value, tensor: Tensor | None) -> None:
        """Say how a value without history lost that of its sources, if they had any."""
        if not any(source.requires_grad for source in value.sources) or private.in_transform():
            return
        floating = tensor is None or tensor.is_floating_point() or tensor.is_complex()
        cut: Cut = "detached" if value.op in ops.COPIES and floating else "non-differentiable"
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            if private.in_custom_forward():
                # The function's backward stands in for these ops. It may run them again, as a
                # checkpoint's does, so a real cut is still recorded.
                if not self.in_function or (floating and cut != "detached"):
                    value.requires_grad = True
                    return
            elif cut != "detached":
                cut, value.block = "no-grad", self.switched_off
        for frame in callsites.torch_frames():
            if frame.f_code.co_name == "sample":
                cut, value.op, value.block = "non-differentiable", "sample", ()
            elif frame.f_code.co_name in ("state_dict", "__deepcopy__"):  # what the user called
                value.called = frame.f_code.co_name
        value.cut, value.inside_function = cut, self.in_function
        value.requires_grad = (
            value.requires_grad and value.leaf
        )  # a view made under `no_grad` claims to be live

    def _share_memory(self, value: Value, tensor: Tensor, source: Value) -> None:
        base = private.base(tensor)
        if value.op not in ops.ALIASES and base is not None:
            if (owner := self.known.get(base)) is None:
                owner = self.known[base] = value  # an op's hidden result, of which this is a view
            source = owner
        value.memory = source.memory = source.memory or Memory()
        value.is_detached_alias = source.is_detached_alias or value.op in ops.ALIASES

    def _write(
        self, op: str, stack: Stack, tensor: Tensor, old: Value | None, others: list[Value]
    ) -> None:
        """Record an in-place op. `old` is what the tensor held before it, if that is known."""
        old = old or self.value_of(tensor)
        memory = self.note_write(tensor, op, stack)
        if others and (op == "data=" or not torch.is_grad_enabled() or not tensor.requires_grad):
            # Only what is written loses its history; the tensor keeps its own.
            others = [self._new(op, stack, others, False, old.shape)]
            self._classify(others[0], tensor)
        if old.leaf and _is_leaf(tensor):  # stays one value, so that a parameter has one identity
            self._add_sources(old, others)
            old.shape, old.summary = private.shape_of(tensor), None
            if self.probes:
                self.probes.fresh.discard(old)
            if op == "detach_":
                self._toggle(tensor, old)
            return
        new = self._new(op, stack, [old, *others], tensor.requires_grad, private.shape_of(tensor))
        if op == "detach_":
            self._classify(new, tensor)
        elif private.in_custom_forward():
            new.requires_grad = any(source.requires_grad for source in new.sources)
        old.replaced = True
        new.memory, new.is_detached_alias, memory.contents = memory, old.is_detached_alias, new
        if old.is_detached_alias:  # the other views get the numbers, and none of the history
            memory.contents = self._new("data", stack, others, False, new.shape)
            self._classify(memory.contents, tensor)
            new.time = memory.contents.time
        self._bind(tensor, new, is_computed=op.strip("_") not in ops.PARTIAL_WRITES)

    def _absorb(self, tensor: Tensor, value: Value, write: Value) -> Value:
        """Another view has written to this tensor's memory since it was last read."""
        if value.leaf:
            if write.time >= self.start and write not in value.sources:
                self._add_sources(value, [write])
            return value
        if value.is_detached_alias and write.requires_grad:
            write = self._new("data", value.stack, [write], False, value.shape)
            write.cut = "detached"
        live = tensor.requires_grad or value.requires_grad
        merged = self._new(write.op, write.stack, [value, write], live, value.shape)
        merged.memory, merged.is_detached_alias, value.replaced = (
            value.memory,
            value.is_detached_alias,
            True,
        )
        self.known[tensor] = merged
        return merged

    def _add_sources(self, leaf: Value, written: list[Value]) -> None:
        recent = [source for source in leaf.sources if source.time >= self.start]
        if len(recent) > 8:  # fold them, or each write would copy all earlier ones
            recent = [self._new("", leaf.stack, recent, False, leaf.shape)]
        leaf.sources = (*recent, *written)

    def _toggle(self, tensor: Tensor, value: Value) -> None:
        if value.requires_grad and not tensor.requires_grad:
            value.frozen_at = callsites.here()
        value.requires_grad = tensor.requires_grad
        value.leaf = value.parameter or (value.requires_grad and _is_leaf(tensor))

    def _escape(self, op: str, sources: list[Value], result: Any) -> None:
        if (
            private.in_custom_forward() and not self.in_function
        ) or not callsites.called_directly():
            return
        value = self._new(op, self._here(), sources, False, ())
        if op not in ops.PRINTS:
            if any(source.requires_grad for source in sources):
                value.cut = "non-differentiable" if op in ops.DISCRETE_ESCAPES else "detached"
            value.inside_function = self.in_function
            self.escapes.add(value, result)

    def _in_backward(self, name: str, func: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """A custom backward that runs its forward again starts from copies of what it saved."""
        assert self.on_backward
        if name in ("backward", "autograd.grad"):
            with self.guard:
                self.on_backward(tensors_in(args[:1]))
        elif name in ops.ALIASES:
            result = func(*args, **kwargs)
            if source := self.known.get(args[0]):
                self.known[result] = source
            return result
        elif torch.is_grad_enabled() and name not in ops.METADATA | ops.TOGGLES:
            return self.call(name, func, args, kwargs)
        return func(*args, **kwargs)


def _is_leaf(tensor: Tensor) -> bool:
    """Only a view's node is asked for: `is_leaf` is quicker, but takes no account of its base."""
    return tensor.is_leaf if private.base(tensor) is None else private.node_of(tensor) is None
