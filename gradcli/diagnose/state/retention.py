"""Whether the graphs of finished steps pile up."""

from __future__ import annotations

from gradcli.diagnose.thresholds import RETAINED_GROWTH_STEPS
from gradcli.facts import events


class RetentionLog:
    """Follows the number of live graphs, and keeps what a search for their holder has found."""

    def __init__(self) -> None:
        self.found: tuple[int, events.GraphsRetained] | None = None  # with its step
        self._alive = self._growth = 0
        self._has_found = False

    @property
    def is_growing(self) -> bool:
        return self._growth > 1

    @property
    def wants_search(self) -> bool:
        return self._growth == RETAINED_GROWTH_STEPS and not self._has_found

    def counted(self, alive: int) -> None:
        if alive == self._alive >= RETAINED_GROWTH_STEPS:  # a window of the latest few is no leak
            self.found = None
        self._alive, self._growth = alive, self._growth + 1 if alive > self._alive else 0

    def searched(self, event: events.GraphsRetained, step: int) -> None:
        """Garbage that the collector has not yet reached is no fault of the script's."""
        if event.held_by_tensors >= RETAINED_GROWTH_STEPS:
            self.found, self._has_found = (step, event), True
