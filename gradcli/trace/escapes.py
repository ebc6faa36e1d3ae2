"""See tensors leave torch as Python or NumPy data, and such data come back.

A number cannot be traced without changing its type. It can be recognised, though, when the very
same object is passed to an op, whatever names and containers it went through on its way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy

from gradcli.facts.trace import Value
from gradcli.runtime import callsites
from gradcli.runtime.identity import IdentityMap

MOST_KEPT = 100_000


class Escapes:
    """The values that have left torch in one pass, and the very objects that they became."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._floats: dict[int, tuple[float, Value]] = {}  # held, so that no `id` is reused
        self._integers: set[int] = set()
        self._arrays: IdentityMap[numpy.ndarray[Any, Any], Value] = IdentityMap()

    def add(self, escape: Value, result: Any) -> None:
        self.values.append(escape)
        for item in islice(_items([result], most=1000), max(MOST_KEPT - len(self._floats), 0)):
            if type(item) is float:
                self._floats[id(item)] = item, escape
            elif type(item) is int:
                self._integers.add(item)
            elif isinstance(item, numpy.ndarray):
                self._arrays[item] = escape

    def note_entries(self, arguments: Sequence[Any], results: Sequence[Value]) -> None:
        """Mark the results of an op that was given numbers other than its caller's literals."""
        items = list(islice(_items(arguments, most=8), 1000))
        entered = tuple(dict.fromkeys(filter(None, map(self._escape_of, items))))
        foreign = bool(items) and self._any_computed(items)
        for value in results:
            value.entered = entered
            value.foreign |= foreign

    def _escape_of(self, item: Any) -> Value | None:
        """The escape that gave this very number or array, or the array that this is a view of."""
        if not isinstance(item, numpy.ndarray):
            return self._floats.get(id(item), (None, None))[1]
        base = item.base if isinstance(item.base, numpy.ndarray) else item
        return self._arrays.get(item) or self._arrays.get(base)

    def _any_computed(self, items: list[Any]) -> bool:
        caller = callsites.caller()
        if caller is None or not callsites.called_directly():
            return False
        if any(isinstance(item, numpy.ndarray | numpy.generic) for item in items):
            return True
        if any(f.f_code.co_filename.endswith("functional.py") for f in callsites.torch_frames()):
            return False  # it has added its defaults
        # By identity, since a result may happen to equal a literal. Small integers are shared.
        literals = set(map(id, _items(caller.f_code.co_consts, most=1000)))
        return any(id(n) not in literals or (type(n) is int and n in self._integers) for n in items)


def _items(tree: Sequence[Any], most: int, depth: int = 0) -> Iterator[Any]:
    """The numbers and arrays in a nest, from the `most` first items of each list."""
    for item in tree:
        if type(item) in (int, float, complex) or isinstance(item, numpy.ndarray | numpy.generic):
            yield item
        elif isinstance(item, list | tuple) and depth < 6:
            yield from _items(item[:most], most, depth + 1)
        elif type(item) is slice:
            yield from _items((item.start, item.stop), most, depth + 1)
