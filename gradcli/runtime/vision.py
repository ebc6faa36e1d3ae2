"""Import torchvision without torch's compiler, which takes as long to load as torch itself.

torchvision imports it for one function, which only a deterministic `roi_align` ever calls.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from gradcli.runtime.private import COMPILER_QUERY

UTILS, FUNCTION = COMPILER_QUERY


class _StandIn(ModuleType):
    """Gives way to the real module as soon as anything is taken from it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.leave()
        if name == FUNCTION:
            return lambda *args: getattr(import_module(UTILS), name)(*args)
        return getattr(import_module(UTILS), name)

    def leave(self) -> None:
        if sys.modules.get(UTILS) is self:
            del sys.modules[UTILS]


def import_torchvision() -> None:
    stand_in = _StandIn(UTILS)
    sys.modules.setdefault(UTILS, stand_in)
    try:
        import_module("torchvision")
    finally:
        stand_in.leave()
