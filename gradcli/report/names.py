"""Dotted parameter names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from gradcli.errors import count, listing

INNER_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
OUTER_WRAPPERS = ("module.", "base_model.model.")


def matches(name: str, globs: Iterable[str]) -> bool:
    """A glob matches a name, or a module above it."""
    return any(name == g or fnmatchcase(name, g) or fnmatchcase(name, f"{g}.*") for g in globs)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def joined(module: str, name: str) -> str:
    return f"{module}.{name}" if module and name else module or name


def unwrapped(name: str) -> str:
    """Without what DDP, PEFT, torch.compile and checkpoint wrappers add to a saved name."""
    name = ".".join(part for part in name.split(".") if part not in INNER_WRAPPERS)
    while prefix := next((p for p in OUTER_WRAPPERS if name.startswith(p)), None):
        name = name.removeprefix(prefix)
    return name


def common_module(names: Sequence[str]) -> str:
    columns = zip(*(name.split(".") for name in names))
    return ".".join(column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns))


def describe(names: Sequence[str]) -> str:
    """`fc.weight`, or: 2 parameters in `enc`."""
    if len(names) == 1:
        return f"`{names[0]}`"
    total = count(len(names), "parameter")
    if common := common_module([parent(name) for name in names]):
        return f"{total} in `{common}`"
    tops = list(dict.fromkeys(name.partition(".")[0] for name in names))
    telling = len(tops) <= 2 and all(map(parent, names)) and not tops[0].isdigit()
    return f"{total} in {listing(tops)}" if telling else total
