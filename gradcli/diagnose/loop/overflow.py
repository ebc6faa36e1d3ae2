"""A GradScaler overflows now and then by design, and halves its scale. When is that a fault?"""

from __future__ import annotations

from dataclasses import replace

from gradcli.report.model import Finding

NON_FINITE_LOSSES = 3  # steps in a row: the scale has no bearing on the forward pass
SKIPS_AT_END = 8


class Overflows:
    def __init__(self) -> None:
        self._steps: set[int] = set()  # skipped in a row
        self._latest: Finding | None = None
        self._fault: Finding | None = None

    def overflowed(self, found: Finding, step: int, scale: float, loss_is_finite: bool) -> None:
        if self._fault:
            return
        self._steps.add(step)
        if found.location or not self._latest:  # at a lower scale, the cause is more likely real
            self._latest = found
        if scale < 1 or (not loss_is_finite and len(self._steps) >= NON_FINITE_LOSSES):
            self._fault = self._persisting()

    def stayed_finite(self, step: int) -> None:
        if step not in self._steps:
            self._steps, self._latest = set(), None

    def fault(self, final: bool) -> Finding | None:
        ends_so = final and len(self._steps) >= SKIPS_AT_END
        return self._fault or (self._persisting() if ends_so else None)

    def _persisting(self) -> Finding:
        assert self._latest
        note = f"the GradScaler skipped {len(self._steps)} steps in a row, to no avail"
        return replace(self._latest, notes=[*self._latest.notes, note], step=min(self._steps))
