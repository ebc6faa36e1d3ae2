"""From the plain data of a spec to the objects that a constructor wants."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from gradcli.errors import GradcliError, suggest
from gradcli.load.usercode import resolve, users_errors
from gradcli.spec.model import TARGET
from gradcli.spec.reader import TRUTHS


def arguments_for(
    factory: Callable[..., Any], name: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return {key: built(value) for key, value in given.items()}
    starred = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    named = {key: each for key, each in parameters.items() if each.kind not in starred}
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for key in given.keys() - named.keys():
            raise GradcliError(f"`{name}` takes no argument `{key}`", suggest(key, named))
    kinds = {key: _kinds(factory, each) for key, each in named.items()}
    if needed := [k for k, each in named.items() if each.default is each.empty and k not in given]:
        raise _needs(factory, name, {key: kinds[key] for key in needed})
    return {key: _typed(built(value), kinds.get(key, [])) for key, value in given.items()}


def built(value: Any) -> Any:
    """With each mapping that has a `_target_` replaced by the result of that call."""
    if isinstance(value, list):
        return [built(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    if TARGET not in value:
        return {key: built(each) for key, each in value.items()}
    name = str(value[TARGET])
    return _call(_found(name), name, {key: each for key, each in value.items() if key != TARGET})


def _found(name: str) -> Any:
    """`pkg.mod:name`, or Hydra's `pkg.mod.name`, where a class may stand before the last dot."""
    if ":" in name or "." not in name:
        return resolve(name)
    module, _, last = name.rpartition(".")
    try:
        return resolve(f"{module}:{last}")
    except GradcliError as error:
        if "." not in module or not error.message.startswith("no module named"):
            raise
        return getattr(_found(module), last, None)


def _call(factory: Any, name: str, given: Mapping[str, Any]) -> Any:
    if not callable(factory):
        raise GradcliError(f"`{name}` cannot be called", "name a class or a function")
    validates = hasattr(factory, "model_validate")  # pydantic knows its own fields best
    arguments = built(given) if validates else arguments_for(factory, name, given)
    with users_errors(f"building `{name}`"):
        return factory(**arguments)


def _kinds(factory: Any, parameter: inspect.Parameter) -> list[Any]:
    """The types that its annotation or its default allows."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        home = getattr(factory, "__init__", None) if isinstance(factory, type) else factory
        scope = getattr(sys.modules.get(factory.__module__), "__dict__", {})
        with suppress(Exception):  # a name may exist only for a type checker
            annotation = eval(annotation, scope | getattr(home, "__globals__", {}))
    is_union = type(annotation).__name__ in ("UnionType", "_UnionGenericAlias", "Union")
    listed = typing.get_args(annotation) if is_union else [annotation]
    return [*(typing.get_origin(each) or each for each in listed), type(parameter.default)]


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (is_dataclass(kind) or hasattr(kind, "model_validate"))


def _typed(value: Any, kinds: list[Any]) -> Any:
    """A mapping for a config class, and text such as `off` or `"16"` where a number is wanted."""
    for kind in kinds:
        if isinstance(value, Mapping) and _is_record(kind):
            return _call(kind, kind.__name__, value)
        if isinstance(value, list) and kind is tuple and list not in kinds:
            return tuple(value)
        with suppress(KeyError, ValueError):
            if isinstance(value, str) and kind in (bool, int, float) and str not in kinds:
                return TRUTHS[value.lower()] if kind is bool else kind(value)
            if isinstance(kind, type) and issubclass(kind, Enum) and isinstance(value, str):
                return kind[value] if value in kind.__members__ else kind(value)
    return value


def _needs(factory: Any, name: str, needed: dict[str, list[Any]]) -> GradcliError:
    if _is_record(factory):
        fields = ", ".join(f"{key}: VALUE" for key in needed)
        return GradcliError(f"`{name}` needs fields", f"write {{{fields}}} in its mapping")
    flags = " ".join(
        f"--arg '{key}={{}}'" if any(map(_is_record, kinds)) else f"--arg {key}=VALUE"
        for key, kinds in needed.items()
    )
    help = f"pass {flags}, or `args:` in the spec; `{{{TARGET}: pkg.mod:name}}` builds an object"
    if inspect.isfunction(factory):
        help += "; write fn:FILE.py:NAME for a function of tensors"
    else:
        help += "; or name a factory that returns the model, as in FILE.py:build"
    return GradcliError(f"`{name}` needs arguments", help)
