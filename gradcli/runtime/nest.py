"""Find the tensors in whatever a model takes or returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from gradcli.errors import shape_text
from gradcli.report.names import joined
from gradcli.runtime import private

MAX_DEPTH = 12


def parts(nest: Any) -> dict[str, Any]:
    """The named parts of a container; nothing for any other object."""
    if isinstance(nest, Mapping):
        return {str(key): value for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        names = getattr(nest, "_fields", None) or getattr(nest, "__match_args__", None)
        return {str(name): value for name, value in zip(names or range(len(nest)), nest)}
    if is_dataclass(nest) and not isinstance(nest, type):
        return {name: getattr(nest, name, None) for name in nest.__dataclass_fields__}
    if isinstance(nest, SimpleNamespace | Distribution):
        return dict(vars(nest))
    return {}


def opened(output: Any) -> Any:
    """A model's result, or its attributes if it is an object of the user's own class."""
    plain = isinstance(output, Tensor) or parts(output) or not hasattr(output, "__dict__")
    return output if plain else SimpleNamespace(**vars(output))


def tensors(nest: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(nest, Tensor):
        yield path, nest
    elif depth < MAX_DEPTH:
        for name, part in parts(nest).items():
            yield from tensors(part, joined(path, name), depth + 1)


def mapped(function: Callable[[Any], Any], nest: Any, kind: Any = Tensor) -> Any:
    """A copy of a nest, with `function` applied to each tensor, or each of another `kind`."""

    def visit(part: Any) -> Any:
        if isinstance(part, kind):
            return function(part)
        if isinstance(part, PackedSequence):  # its `batch_sizes` belong on the CPU
            data, sizes, *indices = part
            return PackedSequence(function(data), sizes, *mapped(function, indices, kind))
        if not parts(part) or isinstance(part, Distribution):
            return part
        twin = copy.copy(part)
        if isinstance(twin, MutableMapping):
            twin.update(mapped(function, dict(twin), kind))
        elif not isinstance(twin, Mapping | list | tuple):
            for name, value in parts(part).items():
                object.__setattr__(twin, name, mapped(function, value, kind))  # it may be frozen
        return twin

    return private.map_leaves(visit, nest, whole=(PackedSequence,))


def sketch(nest: Any, depth: int = 0) -> str:
    """Shapes and dtypes in the notation of `--input`."""
    if isinstance(nest, Tensor):
        dtype = dtype_name(nest)
        shape = "nested" if nest.is_nested else shape_text(nest.shape)
        return shape + ("" if dtype == "float32" else f":{dtype}")
    named = list(parts(nest).items())
    if not named or depth > 3:
        plain = nest is None or isinstance(nest, int | float | str)
        return repr(nest)[:30] if plain else type(nest).__name__
    listed = isinstance(nest, list | tuple)
    shown = [("" if listed else f"{name}: ") + sketch(part, depth + 1) for name, part in named[:4]]
    text = ", ".join(shown + ["..."] * (len(named) > 4))
    return f"[{text}]" if listed else f"{{{text}}}"


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
