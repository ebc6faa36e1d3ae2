"""A class, factory, instance or plain function from the user's own code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from gradcli.errors import GradcliError, listing
from gradcli.load.objects import built
from gradcli.load.subject import Subject, build
from gradcli.load.usercode import import_code, resolve, split_reference
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.model import Spec


class Function(nn.Module):
    """A plain function of tensors. The modules and parameters that it names count as its own."""

    def __init__(self, function: Callable[..., Any], **arguments: Any) -> None:
        super().__init__()
        self.forward = functools.partial(function, **arguments)
        named = {"self": getattr(function, "__self__", None)}
        if inspect.isfunction(function):
            variables = inspect.getclosurevars(function)
            named |= {**variables.globals, **variables.nonlocals}
        for name, value in named.items():
            if isinstance(value, nn.Module | nn.Parameter) and not hasattr(self, name):
                setattr(self, name, value)


def load(spec: Spec) -> Subject:
    seed_everything(spec.seed)
    reference = spec.model.removeprefix("fn:")
    where, name = split_reference(reference)
    if spec.model.startswith("fn:"):
        function = resolve(reference)
        if not callable(function):
            raise GradcliError(f"`{name}` is not a function", "name a function of tensors")
        return Subject(Function(function, **built(spec.args)), spec.model)

    name = name or _only_model(where)
    found = resolve(f"{where}:{name}")
    if isinstance(found, nn.Module) and spec.args:
        raise GradcliError(
            f"`{name}` is already built, and takes no `args`", "name its class instead"
        )
    if callable(found) and not isinstance(found, nn.Module):
        found = build(spec, found, name, spec.args)
    if not isinstance(found, nn.Module):
        raise GradcliError(
            f"`{name}` gives a {type(found).__name__}, not an `nn.Module`",
            f"name a model, or write fn:{where}:NAME for a plain function of tensors",
        )
    return Subject(found, f"{where}:{name}")


def _only_model(where: str) -> str:
    module = import_code(where)
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    classes = {
        name: value
        for name, value in public.items()
        if isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == module.__name__
    }
    instances = {
        name: value
        for name, value in public.items()
        if isinstance(value, nn.Module)
        and (type(value) in classes.values() or list(value.parameters()))
    }
    built = {type(instance) for instance in instances.values()}
    names = [*(name for name, kind in classes.items() if kind not in built), *instances]
    if len(names) == 1:
        return names[0]
    if not names:
        raise GradcliError(f"{where} defines no model", f"name a factory function, as {where}:NAME")
    names = [*classes, *instances]
    raise GradcliError(
        f"{where} has several models: {listing(names, most=12)}",
        f"choose one, as in {where}:{names[-1]}",
    )
