"""What each source of models returns, and how each builds its model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import nn

from gradcli.errors import GradcliError, suggest
from gradcli.load.usercode import users_errors
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.model import Inputs, Spec
from gradcli.spec.reader import TRUTHS

Arguments = tuple[list[Any], dict[str, Any]]


@dataclass
class Subject:
    model: nn.Module
    description: str
    inputs: Inputs | None = None  # used where the spec gives none
    complete: Callable[[list[Any], dict[str, Any]], Arguments] | None = None
    """Adds what the model needs beside the inputs, such as a detector's targets."""
    has_weights: bool = False  # `weights` has been dealt with
    notes: list[str] = field(default_factory=list)


def build(spec: Spec, factory: Callable[..., Any], name: str, arguments: dict[str, Any]) -> Any:
    """Call a class or factory under the spec's seed; for the meta device, without storage."""
    arguments = _checked(factory, name, arguments)
    if spec.device == "meta":
        # Some constructors compute with their tensors, and only run on a real device.
        with suppress(Exception), torch.device("meta"):
            return factory(**arguments)
    seed_everything(spec.seed)
    with users_errors(f"building `{name}`"):
        return factory(**arguments)


def _checked(factory: Callable[..., Any], name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return arguments
    starred = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    named = {key: each for key, each in parameters.items() if each.kind not in starred}
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for key in arguments.keys() - named.keys():
            raise GradcliError(f"`{name}` takes no argument `{key}`", suggest(key, named))
    if needed := [
        key for key, each in named.items() if each.default is each.empty and key not in arguments
    ]:
        flags = " ".join(f"--arg {key}=VALUE" for key in needed)
        help = f"pass {flags}, or `args:` in the spec"
        help += "; write fn:FILE.py:NAME for a function of tensors" * inspect.isfunction(factory)
        raise GradcliError(f"`{name}` needs arguments", help)
    return {key: _typed(value, named.get(key)) for key, value in arguments.items()}


def _typed(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Text such as `off` or `"16"`, where the parameter's default or annotation wants otherwise."""
    if parameter is None or not isinstance(value, str):
        return value
    for kind in (bool, int, float):
        if type(parameter.default) is kind or parameter.annotation in (kind, kind.__name__):
            with suppress(KeyError, ValueError):
                return TRUTHS[value.lower()] if kind is bool else kind(value)
    return value


def optional(package: str, extra: str) -> Any:
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise GradcliError(
            f"`{extra}:` models need the package `{error.name}`, which is not installed",
            f"install the extra gradcli[{extra}]: `pip install '.[{extra}]'` in gradcli's folder, "
            f"or `pip install {package}`",
        ) from None
