"""How far two gradients may be apart, and still be the same."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

BY_DTYPE = {"bfloat16": 0.1, "float16": 0.02, "tf32": 0.01, "float32": 5e-5, "float64": 1e-8}
"""The coarsest in use decides."""

EXPLICIT_RTOL = 1e-5  # where only `atol` is given
FLOOR = 0.1
"""The share of a large gradient's tolerance that every gradient gets.

One that should be 0 is nothing but rounding, so that a relative tolerance would reject it.
"""
NORM_RTOL = 2e-4  # the norms of untraced steps are summed in float32
NOISE_MARGIN = 32  # times the rounding error that was measured for a gradient


@dataclass(frozen=True)
class Tolerance:
    """`atol + rtol * magnitude`, with defaults from the dtype and the sizes of the gradients."""

    rtol: float
    atol: float | None  # None for a floor from the larger gradients

    @classmethod
    def of(cls, rtol: float | None, atol: float | None, dtypes: Collection[str]) -> Tolerance:
        if rtol is not None or atol is not None:
            return cls(EXPLICIT_RTOL if rtol is None else rtol, atol or 0.0)
        known = (BY_DTYPE[name] for name in dtypes if name in BY_DTYPE)
        return cls(max(known, default=BY_DTYPE["float32"]), None)

    @property
    def of_outputs(self) -> float:
        return self.rtol + (self.atol or 0.0)

    @property
    def of_norms(self) -> float:
        return max(self.rtol, NORM_RTOL) if self.atol is None else self.rtol

    def floor(self, largest_elements: Iterable[float]) -> float:
        sizes = sorted(largest_elements) or [0.0]
        return FLOOR * self.rtol * sizes[len(sizes) * 9 // 10] if self.atol is None else self.atol
