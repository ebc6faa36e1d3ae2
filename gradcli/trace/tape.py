"""Keep, for a few microseconds a call, what it takes to run a pass again.

A module's call is one entry, whatever it does inside. Ops outside any module, as those of the loss,
are an entry each. Entries hang from the tensors that they made, as autograd's nodes do, and hold
only what came from elsewhere: the batch and the weights.

Once its backward has run, a pass keeps no model alive, and its batch only within `KEPT_BYTES`.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradcli.facts import ops
from gradcli.facts.stacks import Stack
from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.guard import raise_if_signalled
from gradcli.runtime.identity import IdentityMap, Reference
from gradcli.runtime.randomness import RandomState
from gradcli.trace import footprint
from gradcli.trace.arguments import with_dropped_arguments
from gradcli.trace.entries import Held, Result, TapedPass, TapeEntry, calls_behind
from gradcli.trace.tracer import Tracer

KEPT_BYTES = 32 << 20  # of finished passes; and as much of data that no pass has used yet
KEPT_PASSES = 128
CALL_BYTES, RANDOM_STATE_BYTES = 1 << 10, 1 << 15  # about what each takes in Python objects
LARGEST_DATA = 1 << 24  # elements; more is a data set, which is not kept alive
DEEPEST_DATA = 16  # ops in a row; a longer chain is a running total
MOST_DATA_OPS = 16  # in one pass, of a line whose results no pass has needed, as in an EMA
OLDEST = 4  # backward passes that an entry outlasts
QUIET_CALLS = 3  # after so many without a random number, a module's random state is not kept
MOST_WRITES = 20  # lines
MANY_CALLS = 100  # the fewest calls in a pass for which the tape can count as costly
COSTLY_SHARE = 0.1  # it is costly if making their entries takes over this share of the pass's time
HELD_PER_CALL = 4  # so many tensors among the arguments take as long as one more call
SELECTS = ops.LOOKUPS | ops.JOINS | ops.RESHAPES | ops.KEEPS_NUMBERS | ops.COPIES
Line = tuple[str, int]
_HELD_WHOLE = (Tensor, nn.Module)
_PLAIN = frozenset((int, float, bool, str, type(None)))


class _Op(NamedTuple):
    """What the tape needs to know of an op."""

    name: str
    ignored: bool
    writes: bool
    draws: bool


@cache
def _op(function: Any) -> _Op:
    name = ops.name_of(function)
    ignored = name in ops.METADATA | ops.ESCAPES | ops.PRINTS | ops.GRAD_USES | ops.HOOKS
    ignored |= name == "__deepcopy__"  # whose memo holds all that has been copied
    draws = name in ops.RANDOM or any(word in name for word in ops.MAY_DRAW)
    return _Op(name, ignored, ops.writes_first_argument(name), draws)


def results_of(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    return [tensor for _, tensor in pytree.tensors(pytree.opened(output))]


class Tape(TorchFunctionMode):
    """The mode that makes the entries. An error of its own is noted, and never raised."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.running = self.placed = False
        self.inside = True  # a call that is one entry, or none, is under way
        self.written: IdentityMap[Tensor, Stack] = IdentityMap()  # without a gradient, and last
        self.weights_written: dict[Stack, None] = {}  # since someone last emptied it
        self.state_of: Callable[[nn.Module], dict[int, Any]] | None = None
        """If set, it is asked for a module's state before the module's first call in each pass."""
        self.on_call: list[Callable[[nn.Module, Sequence[Any], Any], None]] = []
        self.on_op: list[Callable[[str, Sequence[Any], Any], None]] = []
        """These hear of each outermost module and each op outside any: its arguments and result."""
        self.around_evaluation: Callable[..., Any] | None = None
        """If set, it makes the calls of a module in eval mode that have no gradients."""
        self.follows_data = True
        """Whether ops on data alone are entries too, so that a replay can blame one of them."""
        self.recent: deque[TapedPass] = deque()  # the latest passes, the running one included
        self.passes = 0
        self.is_costly = False  # in the last pass that it has kept
        self.last_rewritten: set[int] = set()  # the `id` of each weight written before this pass
        self._rewritten: set[int] = set()
        self._recent_bytes = self._last_size = 0
        self._made: dict[int, tuple[Reference[Tensor], Result]] = {}
        self._data: deque[tuple[int, int, int]] = deque()  # a result's `id`, its order and size
        self._data_bytes = 0
        self._quiet: dict[tuple[int, bool], int] = {}
        self._earlier_state: dict[int, Any] = {}
        self._order = 0
        self._objects = footprint.Objects()
        self._data_ops: Counter[Line] = Counter()  # since the last backward pass
        self._feeding_lines: set[Line] = set()  # whose entries some pass has needed
        self._last_pass_at = time.perf_counter()
        self._own_seconds = 0.0  # spent on entries since then
        self._own_shares = deque([0.0], maxlen=2)
        """The tape's share of the time of the last two passes that it has kept. Both must be high
        for it to count as costly, since a garbage collection can inflate one."""
        self._thread = threading.get_ident()

    @contextmanager
    def recording(self) -> Iterator[None]:
        original = private.call_module

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.inside:
                return original(module, *args, **kwargs)
            inner = private.unwrapped(module)
            if "forward" in vars(inner) and torch.is_grad_enabled():  # for this call, as likely
                return original(module, *args, **kwargs)
            run = original.__get__(module)
            if self.around_evaluation and not (inner.training or torch.is_grad_enabled()):
                run = partial(self.around_evaluation, inner, run)
            if threading.get_ident() != self._thread:
                return run(*args, **kwargs)
            return self.paused(self._call_module, inner, run, args, kwargs)

        with private.module_calls_through(call_module):
            self.running, self.inside = True, False
            self.place(True)
            try:
                yield
            finally:
                self.stop()

    def _call_module(
        self, module: nn.Module, run: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        # Each call inside has one frame more than its usual three or four, as in a recursive model.
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(raised := min(limit * 3 // 2, 2**31 - 1))
        try:
            output = self._whole(module, run, args, kwargs)
        finally:
            if sys.getrecursionlimit() == raised:
                sys.setrecursionlimit(limit)
        try:
            for listener in self.on_call:
                listener(module, args, output)
        except Exception as error:
            self.tracer.guard.note(error)
        return output

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def stop(self) -> None:
        self.place(False)
        self.running, self.inside = False, True
        self._made.clear()
        self.recent.clear()
        self._recent_bytes = 0
        self.written.clear()
        self._earlier_state = {}

    def place(self, present: bool) -> None:
        if self.running and present != self.placed and threading.get_ident() == self._thread:
            self.placed = present
            private.place_mode(self, present)

    def paused(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
            if placed and self.running and not self.placed:
                self.placed = True
                private.place_mode(self, True)

    def whole(self, function: Any, run: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call `run`, and keep it as one call of `function`."""
        if self.inside or threading.get_ident() != self._thread:
            return run(*args, **kwargs)
        return self.paused(self._whole, function, run, args, kwargs)

    def _whole(self, function: Any, run: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        began = time.perf_counter()
        if not torch.is_grad_enabled() or not (call := self._call(function, args, kwargs)):
            return run(*args, **kwargs)
        key, quiet = (0, True), -1
        try:
            owner = function.__self__ if type(function) is MethodType else function
            if isinstance(owner, nn.Module):
                call.function = self._hold(call, function)
            key = id(owner), getattr(function, "training", True)
            if (quiet := self._quiet.get(key, 0)) < QUIET_CALLS:
                call.random = _random_state()
            first_call = key[0] not in self._earlier_state and isinstance(function, nn.Module)
            if self.state_of and first_call and not private.ops_are_recorded():
                # The module's own `id` marks it as seen, and maps to nothing that is copied.
                self._earlier_state = self.state_of(function) | {key[0]: None} | self._earlier_state
        except Exception as error:
            self.tracer.guard.note(error)
        self._own_seconds += time.perf_counter() - began
        output = run(*args, **kwargs)
        began = time.perf_counter()
        try:
            if call.random and quiet >= 0:
                if len(self._quiet) > 1000:
                    self._quiet.clear()
                self._quiet[key] = -1 if call.random.drew() else quiet + 1
            for index, tensor in enumerate(results_of(output)):
                if not private.is_leaf(tensor):
                    self._bind(tensor, Result(call, index))
        except Exception as error:
            self.tracer.guard.note(error)
        self._own_seconds += time.perf_counter() - began
        return output

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        op = _op(func)
        if op.name in ops.DROP_ARGUMENTS:
            kwargs = with_dropped_arguments(func, args, kwargs)
        if op.ignored or self.inside:
            return func(*args, **kwargs)
        writes = op.writes and bool(args) and isinstance(args[0], Tensor)
        call = random = None
        try:
            if op.name in ops.TOGGLES:
                self._before_toggle(args)
            elif writes:
                call = self._before_write(func, args, kwargs)
            elif op.draws and torch.is_grad_enabled() and _any_live(args):
                random = _random_state()
        except Exception as error:
            self.tracer.guard.note(error)
        self.inside = True
        try:
            output = func(*args, **kwargs)
        finally:
            self.inside = not self.running
        began = time.perf_counter()
        try:
            if writes:
                self._after_write(args[0], call)
            elif op.writes and isinstance(kwargs.get("tensor"), Tensor):  # as `nn.init` passes it
                self._after_write(kwargs["tensor"], None)
            elif torch.is_grad_enabled():
                self._after_op(op, func, args, kwargs, output, random)
            for listener in self.on_op:
                listener(op.name, args, output)
        except Exception as error:
            self.tracer.guard.note(error)
        self._own_seconds += time.perf_counter() - began
        return output

    def _before_toggle(self, args: Sequence[Any]) -> None:
        """Before `requires_grad` is set."""
        if not args[0].requires_grad:
            self._made.pop(id(args[0]), None)  # data that has become a leaf is given, as it now is
        elif args[1:] == (False,) and (value := self.tracer.known.get(args[0])):
            value.frozen_at = callsites.here()

    def _before_write(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> TapeEntry | None:
        if not (torch.is_grad_enabled() and _any_live(args)):
            return None
        target = args[0]
        fresh = id(target) not in self._made and not target.requires_grad
        with private.unobserved():
            return self._call(func, (target.clone() if fresh else target, *args[1:]), kwargs)

    def _after_write(self, target: Tensor, call: TapeEntry | None) -> None:
        if call:
            self._bind(target, Result(call, -1))
        elif private.is_leaf(target):  # from here on it is given, as it now is
            self._made.pop(id(target), None)
            self._made.pop(id(private.base(target)), None)
            stack = self.written[target] = callsites.here()
            if isinstance(target, nn.Parameter):
                self._rewritten.add(id(target))
            if target.requires_grad and len(self.weights_written) < MOST_WRITES:
                self.weights_written[stack] = None

    def _after_op(
        self,
        op: _Op,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        output: Any,
        random: RandomState | None,
    ) -> None:
        results = [output] if isinstance(output, Tensor) else output
        if not (isinstance(results, list | tuple) and results and isinstance(results[0], Tensor)):
            return
        live = not private.is_leaf(results[0])
        if not live:
            is_data = not op.draws and self._computes_data(op.name, args, results[0])
            if not (is_data and self._may_feed_a_pass()):
                return
        call = self._call(func, args, kwargs)
        if call is None or not (live or call.depth <= DEEPEST_DATA):
            return
        call.random = random
        for index, tensor in enumerate(results_of(output)):
            if not (args and tensor is args[0]) and not (live and private.is_leaf(tensor)):
                self._bind(tensor, Result(call, index))
                if not live:
                    self._count_data(tensor, call)

    def _computes_data(self, name: str, args: Sequence[Any], result: Tensor) -> bool:
        operands = [each for each in args if isinstance(each, Tensor)]
        computes = name.strip("_") not in SELECTS or any(id(t) in self._made for t in operands)
        return (
            self.follows_data
            and bool(operands)
            and computes
            and result.is_floating_point()
            and not result.requires_grad
            and not any(t.requires_grad or t.numel() > LARGEST_DATA for t in operands)
        )

    def _may_feed_a_pass(self) -> bool:
        """Whether the running op on data is worth an entry, going by its line."""
        frame = callsites.caller()
        line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        self._data_ops[line] += 1
        return self._data_ops[line] <= MOST_DATA_OPS or line in self._feeding_lines

    def _count_data(self, result: Tensor, call: TapeEntry) -> None:
        """A metric that is kept must not keep its operands, so the oldest entries give way."""
        with private.unobserved():
            for held in call.held:
                if held.is_data and footprint.is_to_be_copied(held.strong):
                    self._keep_numbers(held)
        size = sum(each.size for each in calls_behind([Result(call, 0)])) + CALL_BYTES
        self._data.append((id(result), call.order, size))
        self._data_bytes += size
        while self._data_bytes > KEPT_BYTES:
            key, order, size = self._data.popleft()
            self._data_bytes -= size
            if (entry := self._made.get(key)) and entry[1].call.order == order:
                del self._made[key]

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> TapeEntry | None:
        """None where it has arguments that cannot be kept."""
        self._order += 1
        call = TapeEntry(function, [], {}, (), [], None, None, self._order, self.passes)

        try:
            for item in args:
                call.args.append(item if type(item) in _PLAIN else self._noted(call, item))
            for key, item in kwargs.items():
                call.kwargs[key] = item if type(item) in _PLAIN else self._noted(call, item)
        except Exception as error:  # a container of the user's own that refuses a copy
            raise_if_signalled(error)
            return None
        call.stack, call.autocast = callsites.locate()[0], private.autocast_dtypes()
        return None if private.in_transform() else call

    def _noted(self, call: TapeEntry, item: Any) -> Any:
        """What an entry keeps in the place of an argument."""
        if (entry := self._made.get(id(item))) is not None:
            needed = entry[1].call
            call.needs.append(needed)
            call.born, call.depth = min(call.born, needed.born), max(call.depth, needed.depth + 1)
            return entry[1]
        if isinstance(item.__self__ if type(item) is MethodType else item, _HELD_WHOLE):
            return self._hold(call, item)

        def kept_whole(part: Any) -> Any:
            if type(part) not in _PLAIN:
                part = footprint.without_base(part)
                call.size += self._objects.weigh(part)
            return part

        return pytree.mapped(partial(self._noted, call), item, other=kept_whole)

    def _hold(self, call: TapeEntry, target: Any) -> Held:
        is_data = isinstance(target, Tensor) and not isinstance(target, nn.Parameter)
        if is_data:
            call.size += target.numel() * target.element_size()
        elif isinstance(target, nn.Module) and _is_stateless(target):
            call.size += self._objects.weigh(vars(target))
        call.held.append(Held(target, is_data))
        return call.held[-1]

    def _bind(self, tensor: Tensor, result: Result) -> None:
        key, made = id(tensor), self._made
        made[key] = Reference(tensor, lambda _: made.pop(key, None)), result

    def take(self, roots: list[Tensor], grad_outputs: Sequence[Tensor]) -> TapedPass | None:
        """Return the pass that a backward starts from, if it is on the tape."""
        found = [entry[1] for root in roots if (entry := self._made.get(id(root)))]
        self.passes += 1
        self.last_rewritten, self._rewritten = self._rewritten, set()
        if not self.passes % OLDEST:
            for key, (_, result) in list(self._made.items()):
                if result.call.born < self.passes - OLDEST:
                    self._made.pop(key, None)
        earlier_state, self._earlier_state = self._earlier_state, {}
        began, self._last_pass_at = self._last_pass_at, time.perf_counter()
        own_seconds, self._own_seconds = self._own_seconds, 0.0
        self._data_ops.clear()
        self._objects.next_pass()
        if not found or len(found) != len(roots):
            return None
        seconds = self._last_pass_at - began
        self._own_shares.append(own_seconds / seconds if seconds else 0.0)
        taped = TapedPass(found, grad_outputs, self.passes, seconds, earlier_state)
        self.recent.append(taped)
        return taped

    def finish(self, taped: TapedPass) -> None:
        """Let go of what a pass holds, now that its gradients have been looked at.

        No mode may be active.
        """
        calls = [call for call in calls_behind(taped.roots) if not call.released]
        self._feeding_lines.update(call.stack[0][:2] for call in calls if call.stack)
        held_data = [held.strong for call in calls for held in call.held if held.is_data]
        work = max(len(calls), len(held_data) // HELD_PER_CALL)
        self.is_costly = work >= MANY_CALLS and min(self._own_shares) > COSTLY_SHARE
        if taped.grad_outputs:
            taped.size = sum(seed.numel() * seed.element_size() for seed in taped.grad_outputs)
            taped.grad_outputs = [seed.detach() for seed in taped.grad_outputs]
        if not all(map(footprint.can_be_kept, held_data)):
            taped.size += footprint.TOO_MUCH
        for call in calls:
            taped.size += call.size + (RANDOM_STATE_BYTES if call.random else CALL_BYTES)
        for call in calls:
            for held in call.held:
                self._release(held, keeps_data=taped.size <= KEPT_BYTES)
            call.released = True
        taped.earlier_state = {}
        self._recent_bytes, self._last_size = self._recent_bytes + taped.size, taped.size
        while self.recent and (self._recent_bytes > KEPT_BYTES or len(self.recent) > KEPT_PASSES):
            self._recent_bytes -= self.recent.popleft().size

    def _release(self, held: Held, keeps_data: bool) -> None:
        target = held.strong
        if held.is_data and not (target.requires_grad and private.is_leaf(target)):
            if keeps_data:
                self._keep_numbers(held)
                held.version = private.version(held.strong)
                return
            held.version = private.version(target)
        elif isinstance(target, nn.Module) and _is_stateless(target):
            return  # such as a loss that is made anew in each step
        held.weaken()

    def _keep_numbers(self, held: Held) -> None:
        """Hold a tensor's numbers alone: without its graph, its attributes or others' memory."""
        target = held.strong
        held.strong = target.detach()
        if footprint.is_to_be_copied(target):
            held.strong = held.strong.clone()
        if stack := self.written.get(target):
            self.written[held.strong] = stack

    def was_written(self, weight: Tensor) -> bool:
        """Whether the script has written to a weight since the last backward pass."""
        return id(weight) in self._rewritten

    def result_of(self, tensor: Tensor) -> Result | None:
        entry = self._made.get(id(tensor))
        return entry[1] if entry else None

    def keeps(self, passes: int) -> bool:
        """Whether so many passes like the last finished one can all be kept."""
        return passes * self._last_size <= KEPT_BYTES and passes <= KEPT_PASSES

    def latest(self, count: int) -> list[TapedPass]:
        """Those of the last `count` backward passes that can be run again."""
        wanted = (each for each in self.recent if each.number > self.passes - count)
        return [each for each in wanted if each.is_intact]

    def like(self, passes: Sequence[TapedPass], before: int) -> list[TapedPass]:
        """For each line that made a loss of these, the latest pass before the last `before`."""
        earlier = {each.stack: each for each in self.recent if each.number <= self.passes - before}
        found = (earlier.get(stack) for stack in dict.fromkeys(each.stack for each in passes))
        return [each for each in found if each and each.is_intact]


def _is_stateless(module: nn.Module) -> bool:
    return not any(private.registries(module))


def _random_state() -> RandomState | None:
    """None while ops are only recorded, as in a device graph, when a state may not be read."""
    return None if private.ops_are_recorded() else RandomState()


def _any_live(args: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) and each.requires_grad for each in args)
