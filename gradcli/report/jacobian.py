"""The result of `gradcli jacobian`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class Jacobian:
    """The derivative of each element of one tensor by each element of another."""

    of: str
    wrt: str
    of_shape: list[int]
    wrt_shape: list[int]
    values: Any  # a NumPy array of the two shapes joined
    note: str = ""

    @property
    def shape(self) -> list[int]:
        return self.of_shape + self.wrt_shape
