"""Which modules exist, and at which line each got its attributes."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.facts.stacks import Frame, Stack
from gradcli.runtime import callsites
from gradcli.runtime.identity import IdentityMap, references_of_others
from gradcli.runtime.inventory import NamedTensor
from gradcli.runtime.patching import patched

SETTERS = ("__setattr__", "add_module", "register_parameter", "register_buffer")


class Origins:
    """The record of every module that exists, and of the lines that set its attributes."""

    def __init__(self) -> None:
        self._modules: IdentityMap[nn.Module, dict[str, tuple[Stack, bool]]] = IdentityMap()
        self._numbers: IdentityMap[nn.Module, int] = IdentityMap()
        self.modules_made = 0
        self.changes = 0  # goes up whenever parameters may have come or gone

    def modules(self) -> list[nn.Module]:
        return [module for module, _ in self._modules.items()]

    def add(self, module: nn.Module) -> dict[str, tuple[Stack, bool]]:
        attributes = self._modules.get(module)
        if attributes is None:
            attributes = self._modules[module] = {}
            self._numbers[module] = self.modules_made
            self.modules_made += 1
        return attributes

    def adopt(self, module: nn.Module) -> None:
        """Add one that was made unseen. All such count as equally old."""
        if self._modules.get(module) is None:
            self.add(module)
            self._numbers[module] = 0

    def number_of(self, module: nn.Module) -> int:
        """How many modules had been made before it."""
        return self._numbers.get(module) or 0

    def homes(self, entry: NamedTensor) -> list[tuple[str, Stack]]:
        """Where each link above a tensor was set; from the source if that happened unobserved."""
        return [
            (path, self.setting(owner, name)[0] or _in_source(type(owner), name))
            for path, owner, name in entry.lineage
        ]

    def built_in_forward(self, entry: NamedTensor) -> bool:
        return any(self.setting(owner, name)[1] for _, owner, name in entry.lineage)

    def setting(self, module: nn.Module, name: str) -> tuple[Stack, bool]:
        return (self._modules.get(module) or {}).get(name, ((), False))

    @contextmanager
    def observing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in (*SETTERS, "__init__", "__setstate__"):  # copies skip `__init__`
                stack.enter_context(patched(nn.Module, name, self._wrap(getattr(nn.Module, name))))
            filtered = SimpleNamespace(getweakrefs=references_of_others)
            stack.enter_context(patched(torch.utils, "weakref", filtered))
            yield

    def _wrap(self, method: Callable[..., None]) -> Callable[..., None]:
        sets = method.__name__ in SETTERS

        @functools.wraps(method)
        def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            method(module, *args, **kwargs)
            if torch.compiler.is_compiling():
                return
            if not sets:
                self.add(module)
                self.changes += method.__name__ == "__setstate__"
            elif len(args) > 1 and not isinstance(args[1], int | float | str | None):
                self.add(module)[args[0]] = _place(module)
                self.changes += isinstance(args[1], nn.Module | nn.Parameter)
            elif len(args) > 1 and args[1] is False and "grad" in args[0]:  # a freeze in vain?
                self.add(module)[args[0]] = _place(module)

        # torch.compile tells Module's methods apart by their code objects.
        wrapper.__code__ = wrapper.__code__.replace()  # type: ignore[attr-defined]
        return wrapper


def _place(module: nn.Module) -> tuple[Stack, bool]:
    """The stack, and whether a forward pass is running: by a call, or by `module.forward(x)`."""
    stack, in_call = callsites.locate()
    forward, caller = inspect.getattr_static(type(module), "forward"), callsites.caller()
    return stack, in_call or (
        caller is not None and caller.f_code is getattr(forward, "__code__", None)
    )


def _in_source(kind: type[nn.Module | Tensor], name: str) -> Stack:
    for cls in kind.__mro__:
        init = vars(cls).get("__init__")
        if not inspect.isfunction(init) or callsites.owner(init.__code__.co_filename) == "hidden":
            continue
        try:
            lines, first = inspect.getsourcelines(init)
            tree = ast.parse(textwrap.dedent("".join(lines)))
        except (OSError, SyntaxError):
            continue
        for node in ast.walk(tree):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if isinstance(node, ast.Attribute) and stored and ast.unparse(node) == f"self.{name}":
                file = inspect.unwrap(init).__code__.co_filename
                library = callsites.owner(file) == "library"
                return (Frame(file, first + node.lineno - 1, "__init__", library),)
    return ()
