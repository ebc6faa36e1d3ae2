"""The `inputs`, `target` and `grad_output` keys."""

from __future__ import annotations

import difflib
from dataclasses import replace
from typing import Any

from gradcli.spec.model import Input, Inputs, Plain, TensorSpec
from gradcli.spec.reader import Item
from gradcli.spec.shapes import (
    checked,
    parse_dtype,
    parse_range,
    parse_shape,
    parse_tensor,
    split_name,
)

KINDS = ("shape", "values", "file", "value")
TENSOR_KEYS = (*KINDS, "dtype", "range", "key", "requires_grad")
DATA_FILES = (".npy", ".npz", ".pt", ".pth", ".safetensors")


def parse_inputs(item: Item) -> Inputs:
    if isinstance(item.value, dict) and not _describes_one_value(item.value):
        return Inputs(keywords={key: parse_input(entry) for key, entry in item.entries().items()})
    inputs = Inputs()
    for entry in item.each():
        name, entry = _named(entry)
        if name is None:
            inputs.positional.append(parse_input(entry))
        elif name in inputs.keywords:
            raise entry.error(f"the input `{name}` is given twice", "keep one of them")
        else:
            inputs.keywords[name] = parse_input(entry)
    return inputs


def _named(item: Item) -> tuple[str | None, Item]:
    """Split off the keyword of `mask=4x8` or of `{name: mask, shape: 4x8}`."""
    if isinstance(item.value, str):
        name, text = item.parsed(split_name)
        return name, replace(item, value=text)
    if isinstance(item.value, dict) and isinstance(item.value.get("name"), str):
        rest = {key: value for key, value in item.value.items() if key != "name"}
        if _describes_one_value(rest):
            return item.value["name"], replace(item, value=rest)
    return None, item


def parse_input(item: Item) -> Input:
    value = item.value
    if isinstance(value, dict):
        if _describes_one_value(value):
            return _described(item)
        return {key: parse_input(entry) for key, entry in item.entries().items()}
    if _is_sizes(value):
        return TensorSpec(shape=item.parsed(parse_shape))
    if isinstance(value, list):
        return [parse_input(entry) for entry in item.each()]
    if value is None:
        raise item.error(f"`{item.name}` is empty", "give a shape, or {value: null} to pass None")
    if isinstance(value, bool | float):
        raise item.error(f"`{value}` is not a shape", f"to pass it as it is: {{value: {value}}}")
    file, _, dtype = str(value).rpartition(":")
    if file.lower().endswith(DATA_FILES):
        return TensorSpec(file=item.path(file), dtype=item.parsed(lambda _: parse_dtype(dtype)))
    if str(value).lower().endswith(DATA_FILES):
        return TensorSpec(file=item.path(value))
    return item.parsed(lambda text: parse_tensor(str(text)))


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(size) is int for size in value)


def _describes_one_value(mapping: dict[str, Any]) -> bool:
    """Tell `{shape: ...}` from keywords, which may well be called `value` or `key`."""
    return (
        not mapping.keys().isdisjoint(("shape", "file", "dtype", "requires_grad"))
        or mapping.keys() == {"value"}
        or not isinstance(mapping.get("values", ""), str | dict)
        or any(
            _is_sizes(value) and difflib.get_close_matches(key, KINDS, cutoff=0.8)
            for key, value in mapping.items()
        )
    )


def _described(item: Item) -> Input:
    entries = item.entries(TENSOR_KEYS)
    if sum(kind in entries for kind in KINDS) != 1:
        raise item.error("an input needs exactly one of `shape`, `values`, `file` and `value`")
    if "value" in entries:
        if len(entries) > 1:
            raise item.error("`value` is passed as it is and takes no options", "use `values`")
        return Plain(entries["value"].value)
    readers: dict[str, Any] = {
        "shape": lambda entry: entry.parsed(parse_shape),
        "dtype": lambda entry: entry.parsed(parse_dtype),
        "range": lambda entry: entry.parsed(parse_range),
        "file": lambda entry: entry.path(entry.text()),
        "values": _values,
        "key": Item.text,
        "requires_grad": Item.truth,
    }
    tensor = TensorSpec(**{key: readers[key](entry) for key, entry in entries.items()})
    return item.parsed(lambda _: checked(tensor))


def _values(item: Item) -> Any:
    """A rectangular nest of numbers."""
    if isinstance(item.value, list):
        rows = [_values(row) for row in item.each()]
        if len({_shape(row) for row in rows}) > 1:
            raise item.error("the rows of `values` differ in length", "make them all alike")
        return rows
    if isinstance(item.value, int | float):
        return item.value
    try:
        return float(item.value)
    except (TypeError, ValueError):
        raise item.expected("numbers") from None


def _shape(rows: Any) -> tuple[int, ...]:
    return (len(rows), *_shape(rows[0] if rows else 0)) if isinstance(rows, list) else ()
