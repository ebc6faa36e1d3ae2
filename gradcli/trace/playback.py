"""Run the entries of a tape again, each as if from the line that first made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.runtime import private, pytree
from gradcli.runtime.boundary import as_if_from
from gradcli.trace.entries import Held, Result, TapeEntry, calls_behind
from gradcli.trace.tape import LARGEST_DATA, results_of

Arguments = tuple[Sequence[Any], dict[str, Any]]


def modules_of(calls: Sequence[TapeEntry]) -> list[nn.Module]:
    """The outermost modules that these entries call."""
    functions = (c.function.get() if type(c.function) is Held else c.function for c in calls)
    owners = (getattr(function, "__self__", function) for function in functions)
    return list({id(each): each for each in owners if isinstance(each, nn.Module)}.values())


def left_in_modules(calls: Sequence[TapeEntry]) -> Iterator[tuple[Tensor, nn.Module, str]]:
    """The results that a forward pass has stored as attributes, as a VAE does its KL term."""
    for root in modules_of(calls):
        for module in root.modules():
            for name, held in vars(module).items():
                if isinstance(held, Tensor) and not private.is_leaf(held):
                    yield held, module, name


def play(
    roots: Sequence[Result],
    copies: dict[int, Tensor],
    stored: Mapping[int, tuple[Any, str]],
    on_results: Callable[[TapeEntry, list[Tensor]], None] | None = None,
    edit: Callable[[TapeEntry, Arguments], Arguments] | None = None,
) -> list[Tensor]:
    """`copies` is filled with what stands in for each given tensor, which is never written to.

    `stored` has, by `id`, the attribute that a given tensor is to be read from instead. `edit`
    may change the arguments of each call.
    """
    made: dict[TapeEntry, list[Tensor]] = {}

    def operand(given: Any) -> Tensor:
        if isinstance(given, Result):
            return made[given.call][given.index]
        if id(given) in stored:
            return getattr(*stored[id(given)])  # type: ignore[no-any-return]
        if id(given) not in copies:
            with private.unobserved():
                itself = given.is_leaf and (given.requires_grad or given.numel() > LARGEST_DATA)
                copy = given if itself else given.detach().clone()
                copies[id(given)] = copy.requires_grad_(given.requires_grad)
        return copies[id(given)]

    for call in calls_behind(roots):
        args, kwargs = pytree.mapped(operand, (call.args, call.kwargs), (Tensor, Result))
        if edit:
            args, kwargs = edit(call, (args, kwargs))
        with ExitStack() as stack:
            stack.enter_context(private.autocast_off())
            for device, dtype in (call.autocast or {}).items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            if call.random:
                call.random.restore()
            output = as_if_from(call.stack, call.function, args, kwargs)
        made[call] = [*results_of(output), *args[:1]]  # an op in place has its result last
        if on_results:
            on_results(call, made[call])
    return list(map(operand, roots))
