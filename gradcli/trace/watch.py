"""Collect the gradients of the tensors that `--watch` names."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradcli.errors import GradcliError, suggest
from gradcli.facts.stacks import Frame, Stack
from gradcli.facts.trace import Value, Watched
from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.stats import read_stats
from gradcli.runtime.values import read_values
from gradcli.trace.lines import following_lines
from gradcli.trace.tracer import Tracer


class Watcher:
    """The finder of the tensors that `--watch` names, which reads their values and gradients."""

    def __init__(
        self, tracer: Tracer, names: Sequence[str], activations: bool, values: bool
    ) -> None:
        self.tracer = tracer
        self.names = list(dict.fromkeys(names))
        self.activations = activations
        self.values = values
        self.module_names: Callable[[nn.Module], list[str]] = lambda module: []
        self.scaled: set[Watched] = set()  # rows whose figures still hold a GradScaler's factor
        self.enter_frame: Callable[..., Any] | None = None  # the trace function that sees variables
        self.listening = False  # the backward that counts is running
        self.edges: dict[Watched, GradientEdge] | None = None  # kept only for a Jacobian
        self.matched: set[str] = set()
        self.existing: dict[str, None] = {}
        self.rows: list[Watched] = []
        self.waiting: list[Watched] | None = None  # rows that a checkpoint is recomputing
        self._leaves: dict[Watched, Tensor] = {}
        self._seen: set[tuple[str, Value]] = set()
        self._latest: dict[str, list[Tensor]] = {}
        self._lines = {
            name: (os.path.normpath(match[1]), int(match[2]))
            for name in self.names
            if (match := re.fullmatch(r"(.+\.py):([0-9]+)", name))
        }
        self._variables = {
            name: name.rpartition(":")[::2] for name in self.names if name not in self._lines
        }
        self._output_reserved = False
        self._wanted: dict[CodeType, bool] = {}

    def begin(self, keep_leaves: bool = False) -> None:
        latest = {row.name: row for row in self._leaves} if keep_leaves else {}
        self.rows = list(latest.values())
        self._leaves = {row: self._leaves[row] for row in self.rows}
        self._seen = {(row.name, row.value) for row in self.rows}

    @contextmanager
    def observing(self) -> Iterator[None]:
        if not self.names and not self.activations:
            yield
            return
        hook = nn.modules.module.register_module_forward_hook(self._module_returned)
        self.tracer.on_value.append(self._op_ran)
        try:
            if self.names:
                with following_lines(self, self.tracer.guard) as self.enter_frame:
                    yield
            else:
                yield
        finally:
            hook.remove()
            self.tracer.on_value.remove(self._op_ran)

    def offer(self, path: str, kind: str, tensor: Tensor, always: bool = False) -> None:
        """An input or an output, watched if a name is its path or leads to it."""
        self.existing[path] = None
        asked = [name for name in self.names if _leads_to(name, path)]
        if asked or always:
            self.matched.update(asked)
            stack = self.tracer.value_of(tensor).stack if kind == "output" else ()
            self._watch(path, kind, tensor, stack)

    def finish(self) -> None:
        """Backward has run."""
        for row, tensor in self._leaves.items():
            self._store(row, tensor.grad)

    def require_matches(self) -> None:
        for name in self.names:
            if name not in self.matched:
                raise GradcliError(
                    f"--watch: nothing matches `{name}`",
                    suggest(name, self.existing)
                    or "name a variable, a module, FILE.py:LINE or `output`",
                )

    def wants(self, code: CodeType) -> bool:
        if code.co_filename == "<string>" and code.co_name.startswith("__"):
            return False  # a method that `dataclasses` has generated
        if code not in self._wanted:
            local = (*code.co_varnames, *code.co_cellvars)
            self._wanted[code] = (
                (owner := callsites.owner(code.co_filename)) == "user"
                or any(_same_file(code.co_filename, file) for file, _ in self._lines.values())
                or any(
                    name.partition(".")[0] in local
                    and (scope.endswith(code.co_name) if scope else owner == "library")
                    for scope, name in self._variables.values()
                )
            )
        return self._wanted[code]

    def line_ran(
        self, frame: FrameType, line: int | None, bound: list[tuple[str, Tensor]], returned: Any
    ) -> None:
        if self._inert():
            return
        code = frame.f_code
        stack = (Frame(code.co_filename, line or code.co_firstlineno, code.co_name),)
        for path, tensor in bound:
            self.existing[re.sub(r"\.[0-9].*", "", path)] = None
            value = self.tracer.value_of(tensor)
            if line and "." not in path and path not in value.variables:
                value.variables += (path,)
            for name, (scope, variable) in self._variables.items():
                if _leads_to(variable, path) and _in_scope(frame, scope):
                    self.matched.add(name)
                    self._watch(name + path[len(variable) :], "variable", tensor, stack)
        for name, (file, number) in self._lines.items():
            if not _same_file(code.co_filename, file):
                continue
            if bound and line:
                self.existing[f"{file}:{line}"] = None
            if line == number:
                latest = self._latest.pop(name, [])
                for tensor in [t for _, t in bound or pytree.tensors(returned)] or latest:
                    self.matched.add(name)
                    self._watch(name, "line", tensor, stack)

    def reserve_output(self) -> None:
        """Let `output` mean what the model returns, and no variable of that name."""
        self._output_reserved = True
        self._variables = {k: v for k, v in self._variables.items() if not _leads_to("output", k)}

    def _op_ran(self, value: Value, tensor: Tensor) -> None:
        """Remember a watched line's last result, in case the line binds no variable."""
        for name, (file, number) in self._lines.items():
            if any(f.line == number and _same_file(f.file, file) for f in value.stack):
                self._latest[name] = [tensor]

    def _module_returned(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._inert():
            return
        with self.tracer.guard:
            paths = self.module_names(module)
            if "" in paths and not self._output_reserved:  # a script's only model
                for name, tensor in pytree.tensors(pytree.opened(output), "output"):
                    self.offer(name, "output", tensor)
            for path in filter(None, paths):
                self.existing[path] = None
                asked = [name for name in self.names if name == path or fnmatchcase(path, name)]
                self.matched.update(asked)
                if asked or (self.activations and next(module.children(), None) is None):
                    for name, tensor in pytree.tensors(output, path):
                        self._watch(name, "module", tensor, callsites.here())
                    return

    def _inert(self) -> bool:
        """A non-reentrant checkpoint recomputes tensors that get no gradient themselves."""
        return (private.backward_is_running() and self.waiting is None) or private.in_transform()

    def _watch(self, name: str, kind: str, tensor: Tensor, stack: Stack) -> None:
        value = self.tracer.value_of(tensor)
        if (name, value) in self._seen:
            return
        self._seen.add((name, value))
        node = private.node_of(tensor)
        made_by = node.name() if node else ""
        row = Watched(name, kind, stack, value, node is None, made_by, pytree.is_floating(tensor))
        if self.waiting is None:
            self.rows.append(row)
        elif twin := next(
            (r for r in self.waiting if (r.name, r.stack[:1]) == (name, stack[:1])), None
        ):
            self.waiting.remove(twin)
            twin.is_leaf, twin.made_by, row = row.is_leaf, made_by, twin
        read_values(self.tracer.readings, tensor, value.kind, partial(setattr, row, "figures"))
        if self.edges is not None and tensor.requires_grad:
            self.edges[row] = get_gradient_edge(tensor)
        if node is not None:
            self._hook(row, tensor)
        elif tensor.requires_grad:
            self._leaves[row] = tensor

    def _hook(self, row: Watched, tensor: Tensor) -> None:
        """Hook the node, not the tensor, so that a later in-place op does not change the row."""
        assert tensor.grad_fn is not None
        tensor.grad_fn.register_prehook(partial(self._arrived, row, tensor.output_nr, None))
        base = private.base(tensor)
        if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
            # Writing to a view takes its node out of the graph. The base's is still there.
            offset = tensor.storage_offset() - base.storage_offset()
            window = (base.stride(), tensor.shape, tensor.stride(), offset)
            base.grad_fn.register_prehook(partial(self._arrived, row, base.output_nr, window))

    def _arrived(
        self, row: Watched, index: int, window: Any, grads: Sequence[Tensor | None]
    ) -> None:
        grad = grads[index]
        if grad is None or not self.listening or (window and not row.value.replaced):
            return
        with self.tracer.guard:
            if window:
                whole = torch.empty_strided(
                    grad.shape, window[0], dtype=grad.dtype, device=grad.device
                )
                grad = whole.copy_(grad.detach()).as_strided(*window[1:])
            self._store(row, grad)

    def _store(self, row: Watched, grad: Tensor | None) -> None:
        row.grad = None
        if grad is not None:
            self.scaled.add(row)
            read_stats(self.tracer.readings, {"grad": grad}, partial(setattr, row), self.values)


def _leads_to(name: str, path: str) -> bool:
    name = re.sub(r"\[['\"]?([^\]'\"]+)['\"]?\]", r".\1", name)
    return path == name or path.startswith(name + ".")


def _same_file(actual: str, written: str) -> bool:
    return actual == os.path.abspath(written) or actual.endswith(os.sep + written)


def _in_scope(frame: FrameType, scope: str) -> bool:
    """`forward`, `Block.forward` or `Block`."""
    function = frame.f_code.co_name
    if not scope or scope == function:
        return True
    classes = [cls.__name__ for cls in type(frame.f_locals.get("self")).__mro__]
    written = getattr(frame.f_code, "co_qualname", "")
    return any(scope in (cls, f"{cls}.{function}") for cls in classes) or written.endswith(scope)
