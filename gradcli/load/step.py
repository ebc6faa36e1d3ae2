"""A step that `--save-fault` has kept, as a model that returns its loss."""

from __future__ import annotations
import __future__

import ast
import importlib
import json
import sys
from collections import OrderedDict
from contextlib import suppress
from functools import reduce
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from gradcli.errors import GradcliError
from gradcli.facts.stacks import Frame, Stack
from gradcli.load.files import read_tensors
from gradcli.load.step_paths import make_absolute
from gradcli.load.subject import Subject
from gradcli.load.usercode import frames_of, summary, users_errors
from gradcli.report import fault
from gradcli.report.disk import read_text, require_file
from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.randomness import RandomState
from gradcli.spec.model import Spec
from gradcli.trace.entries import Result, TapeEntry
from gradcli.trace.playback import play

MAIN = ("__main__", "__mp_main__")
OPS = [("torch", each) for each in ("", "Tensor.", "nn.functional.", "autograd.", "special.")]
OPS += [("torch._C", each) for each in ("TensorBase.", "_nn.", "_linalg.", "_fft.", "_special.")]
"""Where torch's ops are found; most do not know it themselves."""

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
TABLES: dict[str, Any] = {"dict": dict, "ordered": OrderedDict}


def named(owner: Any, path: str) -> Any:
    return reduce(lambda found, name: getattr(found, name, None), path.split("."), owner)


def _incomplete(missing: list[str], *details: str) -> GradcliError:
    return GradcliError(
        "this step cannot be rebuilt",
        f"define its classes and functions at the top of a file; {fault.TENSORS} has the tensors",
        [*details, *(f"note: it was saved without {each}" for each in missing)],
    )


def _assign(function: str, name: str, stack: Stack, tensor: Tensor) -> None:
    """Assign a tensor to a variable at its line of the script, so that `--watch` sees that."""
    place = next((frame for frame in stack if frame.function == function), None)
    if place and name.isidentifier():
        code = compile("\n" * (place.line - 1) + f"{name} = tensor", place.file, "exec")
        exec(code.replace(co_name=function), {"tensor": tensor}, {})


class SavedStep(nn.Module):
    """Its forward pass plays the saved calls, and returns their loss."""

    def __init__(
        self,
        roots: list[Result],
        grad_outputs: list[Any],
        stored: Any,
        variables: list[tuple[str, str, Result]],
        lacks: list[str],
    ) -> None:
        def assign_variables(call: TapeEntry, results: list[Tensor]) -> None:
            for function, name, result in variables:
                if result.call is call:
                    _assign(function, name, call.stack, results[result.index])

        super().__init__()
        self._lacks = lacks
        self._loss = lambda: zip(
            play(roots, {}, stored, assign_variables), grad_outputs or [None] * len(roots)
        )

    def forward(self) -> Tensor:
        try:
            parts = [root if seed is None else (root * seed).sum() for root, seed in self._loss()]
        except Exception as error:
            if self._lacks:
                raised = [f"it raised {summary(error)}", *frames_of(error)]
                raise _incomplete(self._lacks, *raised) from error
            raise
        return sum(parts[1:], parts[0]).reshape(())

    def train(self, mode: bool = True) -> SavedStep:
        """Each module stays in the mode that it was saved in, unless eval is asked for."""
        return self if mode else super().train(False)

    def adopt(self, path: str, part: nn.Module | nn.Parameter) -> None:
        """Under the name that it had in the run."""
        if not path and isinstance(part, nn.Module):
            for mine, its in zip(private.registries(self), private.registries(part)):
                mine.update(its)
            return
        owner: nn.Module = self
        *above, name = path.split(".")
        for each in above:
            owner = private.registries(owner)[2].setdefault(each, nn.Module())
        private.registries(owner)[2 * isinstance(part, nn.Module)][name] = part


def load(spec: Spec) -> Subject:
    path = Path(spec.model.removeprefix("step:"))
    again = "save it again with `gradcli run --save-fault`"
    try:
        data = json.loads(read_text(path))
        if (data["format"], data["version"]) != (fault.FORMAT, fault.VERSION):
            raise GradcliError(f"{path} is no step that this gradcli can read", "upgrade gradcli")
        make_absolute(data, path.parent)
        model = _Reader(data, path.with_name(fault.TENSORS), spec.device).model()
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise GradcliError(f"{path} is damaged ({type(error).__name__})", again) from error
    notes = [f"the step was saved without {each}" for each in data["missing"]]
    script = Path(data["script"]["file"]).name or "a run"
    return Subject(model, f"step {data['step']} of {script}", notes=notes)


class _Reader:
    """The counterpart of the writer in `drive/saving.py`."""

    def __init__(self, data: Any, tensors: Path, device: str) -> None:
        self.data, self.file, self.device = data, tensors, device
        self.tensors = read_tensors(tensors)
        self.seen: dict[int, Any] = {}
        self.calls: list[TapeEntry] = []
        self.learnt: dict[str, nn.Parameter] = {}
        self.script: ModuleType | None = None
        sys.path[:0] = [each for each in data["script"]["path"] if each not in sys.path]

    def model(self) -> SavedStep:
        data = self.data
        modules = [(path, self.read(each)) for path, each in data["modules"]]
        for order, each in enumerate(data["calls"]):
            call = TapeEntry(self.read(each["function"]), order=order)
            call.args, call.kwargs = self.read(each["args"]), self.read(each["kwargs"])
            call.stack = tuple(Frame(*frame) for frame in each["stack"])
            call.autocast = self.read(each["autocast"])
            if streams := self.read(each["random"]):
                call.random = RandomState()
                call.random.streams = streams
            results: list[Result] = []
            pytree.mapped(results.append, (call.args, call.kwargs), Result)
            call.needs = [result.call for result in results]
            self.calls.append(call)
        if any(call.function is None for call in self.calls):
            raise _incomplete(data["missing"])
        roots, grad_outputs = self.read(data["roots"]), self.read(data["seeds"])
        stored = {id(self.read(t)): (self.read(m), name) for t, m, name in data["stored"]}
        variables = {name: self.read(each) for name, each in data["script"]["variables"].items()}
        if self.script:
            vars(self.script).update({k: v for k, v in variables.items() if v is not None})
        local = [(scope, name, self.read(each)) for scope, name, each in data.get("locals", ())]
        model = SavedStep(roots, grad_outputs, stored, local, data["missing"])
        for path, module in modules:
            if path is not None:
                model.adopt(path, module)
        held = set(map(id, model.parameters()))
        for name, parameter in self.learnt.items():
            if id(parameter) not in held and parameter.requires_grad:
                model.adopt(name, parameter)
        return model

    def read(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        ((kind, details),) = data.items()
        if kind in CONTAINERS:
            return CONTAINERS[kind](map(self.read, details))
        if kind in TABLES:
            return TABLES[kind]((self.read(key), self.read(each)) for key, each in details)
        match kind, details:
            case "same", number:
                return self.seen[number]
            case "tensor", _:
                return self._tensor(**details)
            case "object", [number, name, state]:
                made = self.seen[number] = object.__new__(self.read(name))
                vars(made).update({key: self.read(each) for key, each in state.items()})
                if isinstance(made, nn.Module):  # it makes again what it has left out
                    made.__setstate__(dict(vars(made)))
                return made
            case "result", [call, index]:
                return Result(self.calls[call], index)
            case "code", [module, name]:
                return self._code(module, name)
            case "member", [owner, name]:
                return getattr(self.read(owner), name, None)
            case "record", [name, items]:
                return tuple.__new__(self.read(name), map(self.read, items))
            case "array", [items, dtype]:
                return numpy.array(items, dtype)[()]
            case "slice", ends:
                return slice(*map(self.read, ends)) if ends else ...
            case "device", name:
                return torch.device(name if name == "cpu" else self.device)
            case "torch", name:
                return getattr(torch, name.removeprefix("torch."))
            case "property", name:
                return attrgetter(name)
        raise ValueError(kind)

    def _tensor(
        self, key: str, parameter: bool, requires_grad: bool, number: int, on_cpu: bool
    ) -> Tensor:
        with private.unobserved():
            tensor: Tensor = self.tensors[key].to("cpu" if on_cpu else self.device, copy=True)
            if parameter:
                tensor = self.learnt[key] = Tensor._make_subclass(nn.Parameter, tensor)
            self.seen[number] = tensor.requires_grad_(requires_grad)
        return tensor

    def _code(self, module: str, name: str) -> Any:
        if module in MAIN:
            self.script = self.script or _definitions(self.data["script"])
        with users_errors(f"importing `{module}`"):
            found = named(self.script if module in MAIN else importlib.import_module(module), name)
        if found is None:
            where = self.data["script"]["file"] if module in MAIN else module
            raise GradcliError(
                f"this step cannot be rebuilt: `{name}` is not defined at the top of {where}",
                f"put it there; the tensors are in {self.file}",
            )
        return found


def _definitions(script: Any) -> ModuleType:
    """The script's imports, classes and functions, and none of its other statements."""
    path, module = Path(script["file"]), ModuleType("__saved_step__")
    require_file(path)
    callsites.claim(str(path))
    vars(module).update(script["constants"], __file__=str(path), __package__=script["package"])
    sys.modules[module.__name__] = module  # where `dataclasses` looks
    with users_errors(f"reading {path}"):
        pending = ast.parse(path.read_bytes(), path).body
    flags = __future__.annotations.compiler_flag  # they may name what has not been run
    while pending:
        node = pending.pop(0)
        if isinstance(node, ast.If | ast.Try | ast.With):
            pending[:0] = node.body
        elif isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef):
            with suppress(Exception):  # the step may well not need it
                exec(compile(ast.Module([node], []), path, "exec", flags), vars(module))
    return module
