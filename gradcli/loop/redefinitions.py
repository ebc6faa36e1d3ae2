"""In a notebook: find modules whose class has been defined anew since they were made."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from gradcli.facts import events
from gradcli.facts.stacks import Frame, cell_of
from gradcli.loop.registry import TrackedParam
from gradcli.runtime import callsites


def redefined_classes(members: Iterable[TrackedParam]) -> Iterator[events.ClassRedefined]:
    """Among the modules above these parameters. A class that was only rerun unchanged is none."""
    if not any(cell_of(frame.file) for frame in callsites.here()):
        return
    owners = (owner for member in members for _, owner, _ in member.entry.lineage)
    for kind in dict.fromkeys(base for owner in owners for base in type(owner).__mro__):
        current = getattr(sys.modules.get(kind.__module__), kind.__qualname__, kind)
        if isinstance(current, type) and current is not kind:
            old, new = _methods(kind), _methods(current)
            changed = [new[n] for n in new if n not in old or _meaning(old[n]) != _meaning(new[n])]
            if changed:
                place = Frame(changed[0].co_filename, changed[0].co_firstlineno, changed[0].co_name)
                yield events.ClassRedefined(kind.__name__, (place,))


def _methods(kind: type) -> dict[str, CodeType]:
    return {n: each.__code__ for n, each in vars(kind).items() if isinstance(each, FunctionType)}


def _meaning(code: Any) -> Any:
    """Code without its lines and file, so that a comment or a move is no change."""
    if not isinstance(code, CodeType):
        return code
    return code.co_code, code.co_names, tuple(map(_meaning, code.co_consts))
