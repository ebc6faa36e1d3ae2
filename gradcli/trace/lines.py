"""See each tensor as it is bound to a local variable, with no edit to the code."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Protocol

from torch import Tensor, nn

from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.guard import Guard
from gradcli.runtime.identity import Reference

MAX_ITEMS = 4096  # a longer list is a data set, not a set of activations


class Listener(Protocol):
    """Whatever wants to hear of the lines that some functions run."""

    def wants(self, code: CodeType) -> bool: ...

    def line_ran(
        self, frame: FrameType, line: int | None, bound: list[tuple[str, Tensor]], returned: Any
    ) -> None:
        """`line` is None on entry, where `bound` holds the arguments."""


@contextmanager
def following_lines(listener: Listener, guard: Guard) -> Iterator[Callable[..., Any]]:
    """Displaces the current trace function, such as coverage's, and puts it back afterwards."""
    active = True

    def enter(frame: FrameType, event: str = "call", arg: Any = None) -> Any:
        if not listener.wants(frame.f_code) or private.is_unobserved():
            return None
        bindings = _Bindings()
        line: int | None = None

        def step(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal line
            if active and event != "exception":
                with guard:
                    returned = arg if event == "return" else None
                    bound = bindings.changed(frame.f_locals)
                    if line is None:  # what `self` holds on entry was not bound by this call
                        bound = [pair for pair in bound if not pair[0].startswith("self.")]
                    listener.line_ran(frame, line, bound, returned)
                line = frame.f_lineno
            return step if active else None

        return step

    previous = sys.gettrace()
    running = [
        (frame, frame.f_trace) for frame in callsites.frames() if listener.wants(frame.f_code)
    ]
    for frame, _ in running:
        frame.f_trace = enter(frame)
    sys.settrace(enter)
    try:
        yield enter
    finally:
        active = False
        sys.settrace(previous)
        for frame, tracer in running:
            frame.f_trace = tracer


class _Bindings:
    """Compares a frame's locals from line to line, by identity and version."""

    def __init__(self) -> None:
        self.tensors: dict[str, tuple[Reference[Tensor], int]] = {}
        self.lists: dict[str, tuple[int, int]] = {}

    def changed(self, variables: Any) -> list[tuple[str, Tensor]]:
        found = []
        for name, value in list(variables.items()):
            if isinstance(value, Tensor):
                candidates: Any = [(name, value)]
            elif name == "self" and isinstance(value, nn.Module):
                held = vars(value).items()
                candidates = [
                    (f"self.{key}", item) for key, item in held if isinstance(item, Tensor)
                ]
            elif type(value) is list and len(value) > 8:  # only what was appended, to stay linear
                same, length = self.lists.get(name, (0, 0))
                start = length if same == id(value) and length <= len(value) else 0
                self.lists[name] = id(value), len(value)
                items = enumerate(value[start:MAX_ITEMS], start)
                candidates = [
                    (f"{name}.{i}", item) for i, item in items if isinstance(item, Tensor)
                ]
            elif isinstance(value, list | tuple | dict) and len(value) <= 64:
                candidates = pytree.tensors(value, name, depth=pytree.MAX_DEPTH - 2)
            else:
                continue
            for path, tensor in candidates:
                seen, version = self.tensors.get(path), private.version(tensor)
                rewritten = seen and seen[1] != version and private.node_of(tensor)
                if rewritten or not seen or seen[0]() is not tensor:
                    self.tensors[path] = Reference(tensor), version
                    found.append((path, tensor))
        return found
