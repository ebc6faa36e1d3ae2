"""Whether rounding can explain the gap between the gradients of two runs.

Rounding errors grow from step to step, and jump where one crosses a kink such as a ReLU's. So no
fixed tolerance serves: each gap is judged against the gaps of the steps before it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from typing import Literal

from gradcli.diagnose import thresholds
from gradcli.diagnose.thresholds import ROUNDING

Verdict = Literal["same", "different", "undecided"]


class Rounding:
    """The gaps that have been put down to rounding so far."""

    def __init__(self, dtypes: Collection[str], lockstep: bool) -> None:
        self.dtype = next((name for name in ROUNDING if name in dtypes), "float32")
        self._limits, self._lockstep = ROUNDING[self.dtype], lockstep
        self._gaps: deque[float] = deque(maxlen=thresholds.ROUNDING_MEMORY)
        self._loss_gaps: deque[float] = deque(maxlen=thresholds.ROUNDING_MEMORY)

    @property
    def noise(self) -> float:
        return max(self._gaps, default=0.0)

    def accept(self, gap: float, loss_gap: float) -> None:
        self._gaps.append(gap)
        self._loss_gaps.append(loss_gap)

    def _floor(self, same_weights: bool) -> float:
        """The smallest gap that counts as a difference.

        It is the dtype's usual rounding, and at most float32's once the runs have agreed on the
        same weights.
        """
        has_shown = len(self._gaps) >= thresholds.ROUNDING_SETTLED or not any(self._gaps)
        if self._gaps and same_weights and has_shown:
            return min(self._limits.usual, ROUNDING["float32"].usual)
        return self._limits.usual

    def stands_out(self, gap: float, same_weights: bool) -> bool:
        return gap > max(self._floor(same_weights), thresholds.STANDS_OUT * self.noise)

    def explains_loss(self, loss_gap: float) -> bool:
        noise = max(self._loss_gaps, default=None)
        if noise is None:
            return loss_gap <= self._limits.of_loss
        return loss_gap <= max(ROUNDING["float32"].of_loss, thresholds.STANDS_OUT * noise)

    def verdict(self, gap: float, later: Sequence[float], same_weights: bool) -> Verdict:
        """`later` are the gaps of the next steps. A real difference lasts, and a kink does not."""
        limits, noise = self._limits, self.noise
        if self.stands_out(gap, same_weights):
            lasts = all(each > gap * thresholds.GAP_LASTS for each in later)
            if self._lockstep:
                lasts = lasts and all(self.stands_out(each, True) for each in later)
            is_sudden = self._lockstep or gap > thresholds.BEYOND_ANY_JUMP * noise
            is_jump = gap > thresholds.JUMP * noise
            if is_sudden and (lasts or gap > limits.of_a_kink):
                return "different"
            if is_jump and gap > thresholds.GROSS_GAP:
                return "different"
            if is_jump and lasts:
                return "undecided"
        return "undecided" if gap > limits.hides_faults and not self._lockstep else "same"
