"""The name that the running script has for an object."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from gradcli.runtime import callsites

MAX_ITEMS = 200


def variable_names() -> dict[int, str]:
    """By `id`, for the modules and tensors within reach of the user's frames. Short paths win."""
    frames = _frames_of("user")
    scopes = list(map(callsites.variables_of, frames)) + [frame.f_globals for frame in frames]
    return _names_in(scopes)


def attribute_names() -> dict[int, str]:
    """Likewise for the attributes of a library's objects whose methods are running."""
    owners = (callsites.variables_of(frame).get("self") for frame in _frames_of("library"))
    return _names_in([{"self": each} for each in owners if not isinstance(each, nn.Module)])


def _frames_of(owner: str) -> list[FrameType]:
    return [f for f in callsites.frames() if callsites.owner(f.f_code.co_filename) == owner]


def _names_in(scopes: list[dict[str, Any]]) -> dict[int, str]:
    level = [
        item for scope in reversed(scopes) for item in list(scope.items()) if item[0][:1] != "_"
    ]
    names: dict[int, str] = {}
    seen: set[int] = set()
    for _ in range(3):
        deeper: list[tuple[str, Any]] = []
        # A loop variable comes after the name that its object was created under.
        for name, value in level:
            if issubclass(type(value), Tensor | nn.Module):
                if names.get(id(value), "self") == "self":  # which is a name only inside it
                    names[id(value)] = name.removeprefix("self.")
            elif id(value) not in seen:
                seen.add(id(value))
                deeper += [(f"{name}.{key}", part) for key, part in _inside(value)]
        level = deeper
    return names


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return islice(
            ((k, v) for k, v in list(value.items())[:MAX_ITEMS] if type(k) in (str, int)), MAX_ITEMS
        )
    if issubclass(kind, list | tuple):
        return enumerate(value[:MAX_ITEMS])
    if issubclass(kind, type | ModuleType | FunctionType) or kind.__module__.startswith("torch"):
        return iter(())
    try:
        return _inside(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return iter(())
