"""Run a part of the user's code again amid their training, and leave no mark on it."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.facts import ops
from gradcli.replay.snapshot import Snapshot
from gradcli.runtime import private, sites
from gradcli.runtime.contents import readable
from gradcli.runtime.randomness import random_state_kept
from gradcli.trace.tracer import Tracer

LONGEST = 100_000  # items, of a list or a dictionary that is restored


@contextmanager
def undisturbed(modules: Sequence[nn.Module], tracer: Tracer) -> Iterator[None]:
    """`tracer` must be on inside, to see what is written in place."""
    whole = nn.ModuleList(modules)
    frames = [f for f in sites.frames() if sites.owner(f.f_code.co_filename) == "user"]
    codes = (getattr(type(module).forward, "__globals__", {}) for module in whole.modules())
    scopes = [frame.f_globals for frame in frames]
    scopes += (each for each in codes if sites.owner(each.get("__file__") or "<frozen") == "user")
    tables = [*scopes, *(frame.f_locals for frame in frames), *map(vars, whole.modules())]
    held = [each for table in tables for each in list(table.values())]
    with ExitStack() as stack:
        for container in {id(each): each for each in (*scopes, *held)}.values():
            if issubclass(type(container), list | dict) and len(container) <= LONGEST:
                copy = (list if isinstance(container, list) else dict)(container)
                stack.callback(_restore, container, copy)
        stack.enter_context(random_state_kept(held))
        stack.callback(Snapshot(whole).restore)
        stack.enter_context(_writes_undone(tracer))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(private.collectives_refused())
        yield


def _restore(container: Any, copy: Any) -> None:
    if isinstance(copy, list):
        if list(map(id, container)) != list(map(id, copy)):
            container[:] = copy
        return
    for key in container.keys() - copy.keys():
        del container[key]
    for key, value in copy.items():
        if container.get(key, copy) is not value:
            container[key] = value


@contextmanager
def _writes_undone(tracer: Tracer) -> Iterator[None]:
    """To tensors from before, such as a codebook that the forward pass averages into."""
    older: set[int] = set()
    saved: list[tuple[Tensor, Tensor, Tensor]] = []

    def about_to_run(op: str, operands: list[Tensor]) -> None:
        plain = [each for each in operands if readable(each) and each.layout is torch.strided]
        older.update(private.address(each) for each in plain if not tracer.value_of(each).op)
        for each in plain[: None if op.startswith("_foreach") else 1]:
            if ops.writes_first_argument(op) and private.address(each) in older:
                saved.append((each, each.data, each.detach().clone()))

    tracer.on_operands.append(about_to_run)
    try:
        yield
    finally:
        with private.unobserved():
            for tensor, memory, numbers in reversed(saved):
                tensor.data = memory.copy_(numbers)
