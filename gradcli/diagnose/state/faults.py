"""The causes that one pass settles, whatever the rest of the run may show."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.thresholds import SCALER_NONFINITE_LOSSES

MOST = 200


@dataclass
class Overflow:
    """Steps in a row that a GradScaler has skipped."""

    cause: Cause
    steps: set[int] = field(default_factory=set)
    hopeless: bool = False  # no lower scale can cure it


class SettledFaults:
    """The causes that single passes have shown, and the state of any overflow."""

    def __init__(self) -> None:
        self.settled: dict[Hashable, Cause] = {}
        self.live_terms: set[object] = set()  # the lines of terms that gave a gradient in some pass
        self.last_traced = 0
        self.has_nonfinite = (
            False  # the last pass was not finite, and NaN weights spoil every later one
        )
        self.raised = False  # the last backward pass did
        self.other_leaves = False  # besides the parameters, something requires a gradient
        self.overflow: Overflow | None = None

    def settle(self, cause: Cause, step: int) -> None:
        if first := self.settled.get(cause.key):
            whole = first.of((*first.subjects, *cause.subjects))
            self.settled[cause.key] = replace(whole, last_step=step)
        elif len(self.settled) < MOST:
            self.settled[cause.key] = replace(cause, step=step, last_step=step)

    def overflowed(self, cause: Cause, step: int, scale: float, loss_is_finite: bool) -> None:
        overflow = self.overflow = self.overflow or Overflow(cause)
        if not overflow.hopeless:
            overflow.steps.add(step)
            # At a lower scale, the cause is more likely real.
            if cause.stack or "captured_step" in cause.evidence:
                overflow.cause = cause
            # The scale has no bearing on the forward pass.
            overflow.hopeless = scale < 1 or (
                not loss_is_finite and len(overflow.steps) >= SCALER_NONFINITE_LOSSES
            )

    def stayed_finite(self, step: int) -> None:
        self.has_nonfinite = self.raised = False
        if self.overflow and not self.overflow.hopeless and step not in self.overflow.steps:
            self.overflow = None

    def restart(self) -> None:
        self.settled = {k: replace(c, step=0, last_step=0) for k, c in self.settled.items()}
        self.last_traced = 0
