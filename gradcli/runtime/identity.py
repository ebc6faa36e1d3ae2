"""A map keyed by identity that keeps no key alive."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class IdentityMap(Generic[K, V]):
    """`WeakKeyDictionary` compares keys with `==`, which on tensors is an op."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], V]] = {}
        self._sweep_at = 64
        _maps.add(self)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry and entry[0]() is key else None

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[id(key)] = (weakref.ref(key), value)
        if len(self._entries) > self._sweep_at:
            self._entries = {k: e for k, e in list(self._entries.items()) if e[0]() is not None}
            self._sweep_at = 64 + 2 * len(self._entries)

    def items(self) -> list[tuple[K, V]]:
        entries = list(self._entries.values())
        return [(key, value) for ref, value in entries if (key := ref()) is not None]


_maps: weakref.WeakSet[IdentityMap[Any, Any]] = weakref.WeakSet()


def forget(key: object) -> None:
    """Drop every weak reference that these maps hold to `key`."""
    for each in _maps:
        each._entries.pop(id(key), None)
