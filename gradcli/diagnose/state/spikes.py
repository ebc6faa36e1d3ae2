"""Steps at which the gradient norm jumps far above its recent level."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.thresholds import (
    SPIKE_ABOVE_HIGHEST,
    SPIKE_ABOVE_MEDIAN,
    SPIKE_FEWEST_STEPS,
    SPIKE_NEW_LEVEL_STEPS,
    SPIKE_WINDOW,
)

MOST_LISTED = 8


@dataclass
class Spike:
    """A jump of the gradient norm, with the level that it jumped from."""

    step: int
    norm: float
    level: float
    length: int = 1  # in steps
    cause: Cause | None = None

    @property
    def ratio(self) -> float:
        return self.norm / self.level


class Spikes:
    """The detector of spikes, which keeps the recent norms and the most notable jump."""

    def __init__(self) -> None:
        self.main: Spike | None = None  # the first, unless a later one dwarfs it
        self.steps: list[int] = []  # of the first few
        self.count, self.highest = 0, 0.0
        self._recent: deque[float] = deque(maxlen=SPIKE_WINDOW)
        self._open: Spike | None = None

    def _level_below(self, norm: float) -> float | None:
        """The recent level, if `norm` is far above it."""
        recent = self._recent
        if (
            len(recent) < SPIKE_FEWEST_STEPS
            or not SPIKE_ABOVE_HIGHEST * recent[-1] < norm < math.inf
        ):
            return None
        level = median(recent)
        return (
            level
            if level and norm > max(SPIKE_ABOVE_MEDIAN * level, SPIKE_ABOVE_HIGHEST * max(recent))
            else None
        )

    def forget_level(self) -> None:
        """Another model has a level of its own."""
        self._recent.clear()
        self._open = None

    def harmless(self, steps: int) -> float:
        """A norm that is no spike in any of the next steps, nor are a few like it together."""
        staying = list(self._recent)[steps - SPIKE_WINDOW :] if steps < SPIKE_WINDOW else []
        return max(staying, default=0.0) * SPIKE_ABOVE_HIGHEST / 2

    def would_become_main(self, norm: float) -> bool:
        """Whether a step that ends with this norm becomes the main spike."""
        if self._open and self._open is self.main:
            return False
        level = self._level_below(norm)
        return bool(level and (self.main is None or norm / level > self.main.ratio**2))

    def see(self, step: int, norm: float) -> None:
        if (level := self._level_below(norm)) is None:
            self._open = None
            if norm < math.inf:
                self._recent.append(norm)
            return
        self.highest, spike = max(self.highest, norm), Spike(step, norm, level)
        if self._open is None:
            self.count += 1
            if self.count <= MOST_LISTED:
                self.steps.append(step)
        if self.would_become_main(norm):
            self.main = self._open = spike
        elif self._open:
            self._open.length += 1
            if self._open.length >= SPIKE_NEW_LEVEL_STEPS:
                self._recent.clear()
        else:
            self._open = spike
