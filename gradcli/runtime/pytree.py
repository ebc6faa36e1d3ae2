"""Find the tensors in whatever a model takes or returns."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from gradcli.errors import shape_text
from gradcli.report.names import joined
from gradcli.runtime import private

MAX_DEPTH = 12
BULK = 1000  # items


def parts(tree: Any) -> dict[str, Any]:
    """The named parts of a container; nothing for any other object."""
    if isinstance(tree, Mapping):
        return {str(key): value for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        names = getattr(tree, "_fields", None) or getattr(tree, "__match_args__", None)
        return {str(name): value for name, value in zip(names or range(len(tree)), tree)}
    if is_dataclass(tree) and not isinstance(tree, type):
        return {name: getattr(tree, name, None) for name in tree.__dataclass_fields__}
    if isinstance(tree, SimpleNamespace | Distribution):
        return dict(vars(tree))
    return {}


def opened(output: Any) -> Any:
    """A model's result, or its attributes if it is an object of the user's own class."""
    plain = isinstance(output, Tensor) or parts(output) or not hasattr(output, "__dict__")
    return output if plain else SimpleNamespace(**vars(output))


def tensors(tree: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif depth < MAX_DEPTH:
        for name, part in parts(tree).items():
            yield from tensors(part, joined(path, name), depth + 1)


def mapped(
    function: Callable[[Any], Any],
    tree: Any,
    kind: Any = Tensor,
    other: Callable[[Any], Any] = lambda part: part,
) -> Any:
    """A copy of a nest, with `function` applied to each tensor, or each of another `kind`.

    `other` is applied to all else that is not copied: plain values, unknown objects, and large
    containers of plain data.
    """
    inner = partial(mapped, function, kind=kind, other=other)

    def visit(part: Any) -> Any:
        if isinstance(part, kind):
            return function(part)
        if isinstance(part, PackedSequence):  # its `batch_sizes` belong on the CPU
            data, sizes, *indices = part
            return PackedSequence(function(data), sizes, *inner(indices))
        named = _replaceable_parts(part)
        if not named:
            return other(part)
        twin = copy.copy(part)
        if isinstance(twin, dict):
            twin.update(inner(dict(twin)))
        else:
            for name, value in named.items():
                object.__setattr__(twin, name, inner(value))  # it may be frozen
        return twin

    return private.map_leaves(
        visit, tree, lambda part: isinstance(part, PackedSequence) or is_plain_bulk(part)
    )


def _replaceable_parts(part: Any) -> dict[str, Any]:
    """Those that can be replaced in a shallow copy of an object, without any effect on it."""
    if isinstance(part, Distribution | list | tuple) or type(part) is dict:
        return {}
    if hasattr(type(part), "__del__"):  # the copy would close what the two share
        return {}
    if isinstance(part, Mapping) and not isinstance(part, dict):
        return getattr(part, "__dict__", {})  # the copy would share the dict inside it
    return parts(part)


def is_plain_bulk(tree: Any) -> bool:
    """Whether it is a large nest of Python's containers, whose first items are plain data."""
    if type(tree) not in (dict, list, tuple):
        return False
    pending, seen = [iter([tree])], 0
    while pending and seen < BULK:
        part = next(pending[-1], pending)
        seen += 1
        if part is pending:
            pending.pop()
        elif type(part) in (dict, list, tuple):
            pending.append(iter(part.values() if type(part) is dict else part))
        elif not isinstance(part, numbers.Number | str | set | numpy.ndarray | None):
            return False
    return bool(pending)


def sketch(tree: Any, depth: int = 0) -> str:
    """Shapes and dtypes in the notation of `--input`."""
    if isinstance(tree, Tensor):
        dtype = dtype_name(tree)
        shape = "nested" if tree.is_nested else shape_text(tree.shape)
        return shape + ("" if dtype == "float32" else f":{dtype}")
    named = list(parts(tree).items())
    if not named or depth > 3:
        plain = tree is None or isinstance(tree, int | float | str)
        return repr(tree)[:30] if plain else type(tree).__name__
    listed = isinstance(tree, list | tuple)
    shown = [("" if listed else f"{name}: ") + sketch(part, depth + 1) for name, part in named[:4]]
    text = ", ".join(shown + (["..."] if len(named) > 4 else []))
    return f"[{text}]" if listed else f"{{{text}}}"


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
