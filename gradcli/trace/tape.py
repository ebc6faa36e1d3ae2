"""Keep, for a few microseconds a call, what it takes to run a pass again.

A module's call is one entry, whatever it does inside. Ops outside any module, as those of the loss,
are an entry each. Entries hang from the tensors that they made, as autograd's nodes do, and hold
only what came from elsewhere: the batch and the weights.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcli.facts import ops
from gradcli.facts.stacks import Stack
from gradcli.runtime import nest, private, sites
from gradcli.runtime.identity import IdentityMap
from gradcli.runtime.randomness import RandomState
from gradcli.trace.arguments import with_dropped_arguments
from gradcli.trace.tracer import Tracer

LARGEST_DATA = 1 << 24  # elements; more is a data set, which is not kept alive
DEEPEST_DATA = 16  # ops in a row; a longer chain is a running total
OLDEST = 4  # backward passes that an entry outlasts
QUIET_CALLS = 3  # after so many without a random number, a module's random state is not kept
MOST_WRITES = 20  # lines
SELECTS = ops.LOOKUPS | ops.JOINS | ops.RESHAPES | ops.KEEPS_NUMBERS | ops.COPIES
_PLAIN = frozenset((int, float, bool, str, type(None)))


@dataclass(slots=True, eq=False)
class Call:
    function: Any
    args: Sequence[Any] = ()  # with a `Result` for each tensor that an earlier entry made
    kwargs: dict[str, Any] = field(default_factory=dict)
    stack: Stack = ()
    needs: list[Call] = field(default_factory=list)
    autocast: dict[str, torch.dtype] | None = None
    random: RandomState | None = None
    order: int = 0
    born: int = 0  # the backward pass before the oldest entry that it needs
    depth: int = 0
    rewind: Callable[[], None] | None = None  # puts a module back as the call found it


@dataclass(slots=True, eq=False)
class Result:
    call: Call
    index: int


class TapedPass(NamedTuple):
    roots: list[Result]
    seeds: Sequence[Tensor]


class _Op(NamedTuple):
    name: str
    ignored: bool
    writes: bool
    draws: bool


@cache
def _op(function: Any) -> _Op:
    name = ops.name_of(function)
    ignored = name in ops.METADATA | ops.ESCAPES | ops.PRINTS | ops.GRAD_USES | ops.HOOKS
    draws = name in ops.RANDOM or any(word in name for word in ops.MAY_DRAW)
    return _Op(name, ignored, ops.writes_first_argument(name), draws)


def results_of(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    return [tensor for _, tensor in nest.tensors(nest.opened(output))]


class Tape(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.running = self.placed = False
        self.inside = True  # a call that is one entry, or none, is under way
        self.written: IdentityMap[Tensor, Stack] = IdentityMap()  # without a gradient, and last
        self._made: dict[int, tuple[weakref.ref[Tensor], Result]] = {}
        self._quiet: dict[tuple[int, bool], int] = {}
        self.weights_written: dict[Stack, None] = {}  # since someone last emptied it
        self.remember: Callable[[nn.Module], Callable[[], None] | None] | None = None
        self._remembered: set[int] = set()  # modules, since the last backward pass
        self._order = self._passes = 0
        self._thread = threading.get_ident()

    @contextmanager
    def recording(self) -> Iterator[None]:
        original = private.call_module

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.inside:
                return original(module, *args, **kwargs)
            inner = private.replica_of(module)
            if "forward" in vars(inner) and torch.is_grad_enabled():  # for this call, as likely
                return original(module, *args, **kwargs)
            return self.whole(inner, original.__get__(module), args, kwargs)

        with private.module_calls_through(call_module):
            self.running, self.inside = True, False
            self.place(True)
            try:
                yield
            finally:
                self.stop()

    def stop(self) -> None:
        self.place(False)
        self.running, self.inside = False, True
        self._made.clear()

    def place(self, present: bool) -> None:
        if self.running and present != self.placed and threading.get_ident() == self._thread:
            self.placed = present
            private.place_mode(self, present)

    def aside(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `run`, and keep nothing of what it does."""
        if self.inside or threading.get_ident() != self._thread:
            return run(*args, **kwargs)
        self.inside, placed, self.placed = True, self.placed, False
        if placed:
            private.place_mode(self, False)
        try:
            return run(*args, **kwargs)
        finally:
            self.inside = not self.running
            if placed:
                self.place(True)

    def whole(self, function: Any, run: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call `run`, and keep it as one call of `function`."""
        if self.inside or threading.get_ident() != self._thread:
            return run(*args, **kwargs)
        return self.aside(self._whole, function, run, args, kwargs)

    def _whole(self, function: Any, run: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() or not (call := self._call(function, args, kwargs)):
            return run(*args, **kwargs)
        key = id(getattr(function, "__self__", function)), getattr(function, "training", True)
        if (quiet := self._quiet.get(key, 0)) < QUIET_CALLS and not private.ops_are_recorded():
            call.random = RandomState()
        if self.remember and isinstance(function, nn.Module) and key[0] not in self._remembered:
            self._remembered.add(key[0])
            call.rewind = self.remember(function)
        output = run(*args, **kwargs)
        if call.random and quiet >= 0:
            if len(self._quiet) > 1000:
                self._quiet.clear()
            self._quiet[key] = -1 if call.random.drew() else quiet + 1
        for index, tensor in enumerate(results_of(output)):
            if not private.is_leaf(tensor):
                self._bind(tensor, Result(call, index))
        return output

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, ignored, writes, draws = _op(func)
        if name in ops.DROP_ARGUMENTS:
            kwargs = with_dropped_arguments(func, args, kwargs)
        if ignored or self.inside:
            return func(*args, **kwargs)
        if name in ops.TOGGLES and args[1:] == (False,) and args[0].requires_grad:
            if value := self.tracer.known.get(args[0]):
                value.frozen_at = sites.here()
        elif name in ops.TOGGLES and not args[0].requires_grad:
            self._made.pop(id(args[0]), None)  # data that has become a leaf is given, as it now is
        elif writes and args and isinstance(args[0], Tensor):
            return self._write(func, args, kwargs)
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        random = RandomState() if draws and _any_live(args) else None
        self.inside = True
        try:
            output = func(*args, **kwargs)
        finally:
            self.inside = not self.running
        results = [output] if isinstance(output, Tensor) else output
        if isinstance(results, list | tuple) and results and isinstance(results[0], Tensor):
            live = not private.is_leaf(results[0])
            if live or (not draws and self._computes_data(name, args, results[0])):
                self._keep(func, args, kwargs, results_of(output), live, random)
        return output

    def _computes_data(self, name: str, args: Sequence[Any], result: Tensor) -> bool:
        operands = [each for each in args if isinstance(each, Tensor)]
        computes = name.strip("_") not in SELECTS or any(id(t) in self._made for t in operands)
        return (
            bool(operands)
            and computes
            and result.is_floating_point()
            and not result.requires_grad
            and not any(t.requires_grad or t.numel() > LARGEST_DATA for t in operands)
        )

    def _keep(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Tensor],
        live: bool,
        random: RandomState | None,
    ) -> None:
        call = self._call(func, args, kwargs)
        if call and (live or call.depth <= DEEPEST_DATA):
            call.random = random
            for index, tensor in enumerate(results):
                if not (args and tensor is args[0]) and not (live and private.is_leaf(tensor)):
                    self._bind(tensor, Result(call, index))

    def _write(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        target, call = args[0], None
        if torch.is_grad_enabled() and _any_live(args):
            fresh = id(target) not in self._made and not target.requires_grad
            with private.unobserved():
                call = self._call(func, (target.clone() if fresh else target, *args[1:]), kwargs)
        output = func(*args, **kwargs)
        if call:
            self._bind(target, Result(call, -1))
        elif private.is_leaf(target):  # from here on it is given, as it now is
            self._made.pop(id(target), None)
            self._made.pop(id(private.base(target)), None)
            stack = self.written[target] = sites.here()
            if target.requires_grad and len(self.weights_written) < MOST_WRITES:
                self.weights_written[stack] = None
        return output

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        """None where it needs what is no longer kept, or has arguments that cannot be."""
        self._order += 1
        call = Call(function, (), {}, (), [], None, None, self._order, self._passes)

        def operand(tensor: Tensor) -> Any:
            if (entry := self._made.get(id(tensor))) is None:
                return tensor
            needed = entry[1].call
            call.needs.append(needed)
            call.born, call.depth = min(call.born, needed.born), max(call.depth, needed.depth + 1)
            return entry[1]

        def noted(item: Any) -> Any:
            return operand(item) if isinstance(item, Tensor) else nest.mapped(operand, item)

        try:
            call.args = [item if type(item) in _PLAIN else noted(item) for item in args]
            call.kwargs = dict(kwargs)
            for key in () if _PLAIN.issuperset(map(type, kwargs.values())) else kwargs:
                call.kwargs[key] = noted(kwargs[key])
        except Exception:  # a container of the user's own that refuses a copy
            return None
        call.stack, call.autocast = sites.here(), private.autocast_dtypes()
        return None if private.in_transform() else call

    def _bind(self, tensor: Tensor, result: Result) -> None:
        key, made = id(tensor), self._made
        made[key] = weakref.ref(tensor, lambda _: made.pop(key, None)), result

    def take(self, roots: list[Tensor], seeds: Sequence[Tensor]) -> TapedPass | None:
        """The pass that a backward starts from, if it is on the tape."""
        found = [entry[1] for root in roots if (entry := self._made.get(id(root)))]
        self._passes += 1
        self._remembered.clear()
        if not self._passes % OLDEST:
            for key, (_, result) in list(self._made.items()):
                if result.call.born < self._passes - OLDEST:
                    self._made.pop(key, None)
        return TapedPass(found, seeds) if found and len(found) == len(roots) else None


def _any_live(args: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) and each.requires_grad for each in args)
