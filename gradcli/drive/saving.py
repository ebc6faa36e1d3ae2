"""Write a taped pass to a folder, as JSON and safetensors. `load/step.py` reads it back."""

from __future__ import annotations

import dis
import enum
import inspect
import json
import os
import shutil
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import numpy
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from gradcli.errors import GradcliError
from gradcli.experiment.copying import Disconnected, Variable
from gradcli.experiment.step import LiveStep
from gradcli.facts import ops
from gradcli.facts.stacks import base_folder
from gradcli.load.step import MAIN, OPS, named
from gradcli.load.step_paths import make_relative
from gradcli.report import fault
from gradcli.report.disk import replaced_by
from gradcli.runtime import callsites, private
from gradcli.trace.entries import Result, TapeEntry, calls_behind
from gradcli.trace.playback import modules_of

MOST_ITEMS = 100_000  # in one list or dictionary
DEEPEST = 3  # objects other than modules, one inside the other, so that no whole trainer is saved


def save_pass(folder: Path, live: LiveStep, index: int, step: int) -> list[str]:
    """Write one pass of a step, and return what could not be saved."""
    taped = live.passes[index]
    calls = calls_behind(taped.roots)
    writer, used = _Writer(calls, lambda tensor: live.names.get(id(tensor))), modules_of(calls)
    modules = [(path, module) for path, module in live.paths if module in used]
    data = {
        "format": fault.FORMAT,
        "version": fault.VERSION,
        "step": step,
        "modules": [[path, writer.write(m, path or type(m).__name__)] for path, m in modules],
        "calls": [writer.call(call, f"call{index}") for index, call in enumerate(calls)],
        "roots": writer.write(taped.roots, "loss"),
        "seeds": writer.write(list(taped.grad_outputs), "seed"),
        "stored": [
            [writer.write(tensor, name), writer.write(module, name), name]
            for tensor, module, name in live.left_in_modules
        ],
        "locals": [
            [function, name, writer.write(result, name)]
            for function, name, result in live.locals
            if result.call in writer.calls
        ],
        "script": writer.script(live.variables),
        "missing": writer.missing,
    }
    make_relative(data, folder.absolute(), base_folder())
    spec = f"# Step {step} of a run.\nmodel: step:{fault.STEP}\n"
    if writer.device != "cpu":
        spec += f"device: {writer.device}\n"
    _write_files(folder, spec, json.dumps(data) + "\n", writer.tensors)
    return writer.missing


def _write_files(folder: Path, spec: str, step: str, tensors: dict[str, Tensor]) -> None:
    """All three files take their places only once all are whole, so an earlier step survives."""
    try:
        folder.mkdir(exist_ok=True, parents=True)
        fault.fault_folder(folder)  # the script may have put its own files there meanwhile
        with (
            replaced_by(folder / fault.SPEC) as spec_file,
            replaced_by(folder / fault.STEP) as step_file,
            replaced_by(folder / fault.TENSORS) as tensor_file,
        ):
            spec_file.write_text(spec, "utf-8")
            step_file.write_text(step, "utf-8")
            save_file(tensors, tensor_file)
            shutil.copymode(step_file, tensor_file)
    except (OSError, SafetensorError) as error:
        raise GradcliError(f"cannot write {folder}: {error}") from None


class _Writer:
    """Plain data stays as it is. Anything else is `{KIND: DETAILS}`; `same` refers back to one."""

    def __init__(self, calls: list[TapeEntry], name_of: Callable[[Tensor], str | None]) -> None:
        self.calls, self.name_of = {call: index for index, call in enumerate(calls)}, name_of
        self.tensors: dict[str, Tensor] = {}
        self.missing: list[str] = []
        self.device = "cpu"
        self._seen: dict[int, tuple[int, Any]] = {}
        self._own_code: list[Any] = []  # the script's classes and functions that the pass uses

    def call(self, call: TapeEntry, path: str) -> dict[str, Any]:
        held: dict[str, Any] = {"args": call.args, "kwargs": call.kwargs, "autocast": call.autocast}
        held["random"] = call.random and call.random.streams
        line = f"what line {call.stack[0].line} calls" if call.stack else path
        written = {key: self.write(each, f"{path}.{key}") for key, each in held.items()}
        return {"function": self.write(call.function, line), "stack": call.stack} | written

    def script(self, captured: list[Variable]) -> dict[str, Any]:
        """The script cannot be imported, since that would train. So its variables are saved."""
        main = sys.modules["__main__"]
        scope = next((f.f_globals for f in callsites.frames() if _is_main(f.f_globals)), vars(main))
        scope = scope | {each.name: each.value for each in captured if each.owner is scope}
        plain = (int, float, bool, str)
        constants = {k: v for k, v in scope.items() if type(v) in plain and k[:2] != "__"}
        variables, used = {}, set[str]()
        for each in self._own_code:  # which grows meanwhile
            for name in sorted(set(_names_in(each)) & scope.keys() - used):
                used.add(name)
                if not isinstance(scope[name], ModuleType):
                    variables[name] = self.write(scope[name], name)
        folder = os.path.dirname(os.path.abspath(file := scope.get("__file__") or ""))
        # Of its text, which may be a password, only what that code reads.
        constants = {k: v for k, v in constants.items() if k in used or type(v) is not str}
        return {"file": file, "path": [folder, os.getcwd()], "package": scope.get("__package__"),
                "constants": constants, "variables": variables}  # fmt: skip

    def write(self, value: Any, path: str, depth: int = 0) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Disconnected):
            self.missing.append(f"`{path}`: it holds a file or another resource")
            return None
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if (found := self._plain(value, path, depth) or self._code(value)) is not None:
            return found
        is_module, kind = isinstance(value, nn.Module), cast(Any, type(value))
        made_plainly = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
        is_data = depth < DEEPEST and not hasattr(kind, "__del__")
        if made_plainly and (is_module or is_data) and (name := self._code(kind)):
            number = self._number(value)
            state = {
                key: self.write(each, f"{path}.{key}", 0 if is_module else depth + 1)
                for key, each in _state_of(value).items()
            }
            return {"object": [number, name, state]}
        name = getattr(value, "__qualname__", None) or kind.__qualname__
        self.missing.append(f"`{path}`: `{name}` cannot be built from data")
        if is_module:  # its weights are still worth having
            for key, tensor in value.state_dict(keep_vars=True).items():
                self.tensors[f"{path}.{key}"] = _own_copy(tensor)
        return None

    def _number(self, value: Any) -> int:
        self._seen[id(value)] = len(self._seen), value
        return len(self._seen) - 1

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            self.missing.append(f"`{path}`: it is no plain, dense tensor")
            return None
        key = name = self.name_of(tensor) or path.replace("._modules", "").replace("._buffers", "")
        while key in self.tensors:
            key += "'"
        self.tensors[key] = _own_copy(tensor)
        self.device = self.device if tensor.is_cpu else tensor.device.type
        learnt = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and name != path)
        details = {"key": key, "parameter": learnt, "requires_grad": tensor.requires_grad}
        return {"tensor": details | {"number": self._number(tensor), "on_cpu": tensor.is_cpu}}

    def _plain(self, value: Any, path: str, depth: int) -> Any:
        def items(pairs: Any) -> list[Any]:
            return [self.write(each, f"{path}.{key}", depth) for key, each in pairs]

        if isinstance(value, Result):
            return {"result": [self.calls[value.call], value.index]}
        if isinstance(value, torch.dtype | torch.device | torch.memory_format | torch.layout):
            return {"device" if isinstance(value, torch.device) else "torch": str(value)}
        if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
            return (
                {"array": [value.tolist(), value.dtype.name]} if value.size <= MOST_ITEMS else None
            )
        if value is ... or isinstance(value, slice):
            ends = [value.start, value.stop, value.step] if isinstance(value, slice) else []
            return {"slice": items(enumerate(ends))}
        if isinstance(value, enum.Enum) and (name := self._code(type(value))):
            return {"member": [name, value.name]}
        if isinstance(value, MethodType):
            return {"member": [self.write(value.__self__, path, depth), value.__name__]}
        if not isinstance(value, dict | list | tuple | set) or len(value) > MOST_ITEMS:
            return None
        if isinstance(value, dict):
            kind = "ordered" if isinstance(value, OrderedDict) else "dict"
            return {kind: list(zip(items(enumerate(value)), items(value.items())))}
        if hasattr(value, "_fields") and (name := self._code(type(value))):
            return {"record": [name, items(enumerate(value))]}
        kind = next(each.__name__ for each in (list, tuple, set) if isinstance(value, each))
        return {kind: items(enumerate(value))}

    def _code(self, value: Any) -> Any:
        """A class, a function or an op, by the name under which it is found again."""
        if not callable(value) or isinstance(value, nn.Module):
            return None
        name = getattr(value, "__name__", "")
        if name == "__get__":
            return {"property": ops.name_of(value)}
        own = str(getattr(value, "__module__", "")), getattr(value, "__qualname__", "")
        if own[0] in MAIN and "<" not in own[1]:
            if value not in self._own_code:
                self._own_code.append(value)
            return {"code": own}
        # The function of an operator such as `**` bears the name of another.
        methods = [
            ("torch", f"Tensor.{key}") for key, each in vars(Tensor).items() if each is value
        ]
        for module, path in (own, *((each, prefix + name) for each, prefix in OPS), *methods):
            if module in sys.modules and named(sys.modules[module], path) == value:
                return {"code": [module, path]}
        return None


def _state_of(value: Any) -> dict[str, Any]:
    """Its class may leave out what is not its own, as a LightningModule does its trainer."""
    with suppress(Exception), private.unobserved():
        state = value.__getstate__()
        if isinstance(state, dict) and state.keys() <= vars(value).keys():
            return state
    return dict(vars(value))


def _is_main(scope: dict[str, Any]) -> bool:
    return scope.get("__name__") in MAIN


def _own_copy(tensor: Tensor) -> Tensor:
    with private.unobserved():
        return tensor.detach().to("cpu", copy=True).contiguous()


def _names_in(thing: Any) -> Iterator[str]:
    """The global names that a class or a function may read."""
    if isinstance(thing, type):
        for kind in thing.__mro__:
            if kind.__module__ in MAIN:
                for each in vars(kind).values():
                    yield from _names_in(getattr(each, "__func__", getattr(each, "fget", each)))
    elif isinstance(thing, FunctionType):
        yield from _names_in(inspect.unwrap(thing).__code__)
    elif isinstance(thing, CodeType):
        loads = (each for each in dis.get_instructions(thing) if each.opname == "LOAD_GLOBAL")
        yield from (each.argval for each in loads)
        yield from (name for constant in thing.co_consts for name in _names_in(constant))
