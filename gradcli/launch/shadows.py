"""A script's own modules that have the name of one which gradcli uses, such as `statistics.py`."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class Shadows:
    """Gives the script its own modules, as Python would, and gradcli the ones that it expects."""

    def __init__(self) -> None:
        self._folder = ""
        self._names: set[str] = set()
        self._hidden: dict[str, ModuleType] = {}  # of the side that is not running
        self._is_lifted = False

    def cast_by(self, folder: str) -> None:
        """Before the script starts: forget the imported modules that this folder has too."""
        own = {each.name for each in pkgutil.iter_modules([folder])}
        self._folder, self._names = folder, {name for name in own if _is_taken(name, folder)}
        self._swap()

    def _swap(self) -> None:
        loaded = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        shown, self._hidden = self._hidden, {name: sys.modules.pop(name) for name in loaded}
        sys.modules.update(shown)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Around work in which gradcli may import more of itself."""
        if self._is_lifted or not self._names:
            yield
            return
        self._is_lifted, path = True, sys.path
        sys.path = [each for each in path if each != self._folder]
        self._swap()
        try:
            yield
        finally:
            self._swap()
            self._is_lifted, sys.path = False, path


def _is_taken(name: str, folder: str) -> bool:
    """Whether a module of this name has been imported from a file elsewhere."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not spec.has_location or name in ("__main__", "gradcli"):
        return False
    return not Path(spec.origin).with_suffix("").is_relative_to(Path(folder, name))
