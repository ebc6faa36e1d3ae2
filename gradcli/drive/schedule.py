"""How closely to look at each step of a run. It depends on no clock, so a rerun is alike."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gradcli.errors import GradcliError

ALWAYS_TRACED = 10
MOST_TRACED = 100
MOST_TRACED_PASSES = 400
MOST_OPS_IN_A_PASS = 300_000  # past this, as in a long evaluation, tracing waits for a backward
OPS_BUDGET = 30_000  # beyond the first steps, tracing goes on only while it has been cheap
ELEMENTS_BUDGET = 50_000_000
MEASURE_EVERY = 1000
MEASURED_IN_A_ROW = 3  # it takes two updates and a backward to see a stale gradient
MOST_EXTRA = 20
ALWAYS_TRACED_MODELS = 100  # later ones only while a tenth of the steps at most were traced for it
LOOK_AHEAD = 40  # steps
MOST_MEASURED_PASSES = 1000  # in one step, for a loop that never updates


class StepLimit(BaseException):
    """Stops the script for `--max-steps` or `--fail-fast`, past its `except Exception` blocks."""


def parse_steps(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,18})(?:\s*(?:-|\.\.)\s*([0-9]{1,18}))?\s*", text)
    if match and (steps := range(int(match[1]), int(match[2] or match[1]) + 1)):
        return steps
    raise GradcliError(f"`{text}` names no step to trace", "write N, or FIRST-LAST as in 500-503")


class Schedule:
    """A traced step records every op. A measured one follows every gradient to its update.
    Of any other, only the loss and the norms are read."""

    def __init__(
        self, asked: Sequence[range], max_steps: int | None, only_as_asked: bool = False
    ) -> None:
        self.asked, self.max_steps, self._only_as_asked = asked, max_steps, only_as_asked
        self.traced_until = 0 if only_as_asked else ALWAYS_TRACED
        self.extra, self.extras = range(0), 0
        self.lost_grad, self.lost_grads = range(0), 0
        self.new_model, self.new_models = range(0), 0
        self.passes = self.ops = self.elements = 0

    def spend(self, step: int, ops: int, elements: int) -> None:
        self.passes += 1
        self.ops += ops
        self.elements += elements
        if self.ops < OPS_BUDGET and self.elements < ELEMENTS_BUDGET and not self._only_as_asked:
            self.traced_until = min(max(self.traced_until, step + 2), MOST_TRACED)

    def traces(self, step: int) -> bool:
        """After a backward in `step`: the next forward belongs to it, or to the one after."""
        early = step < self.traced_until and self.passes < MOST_TRACED_PASSES
        is_extra = step in self.lost_grad or step in self.new_model
        return early or is_extra or self.was_asked_for(step) or self.was_asked_for(step + 1)

    def was_asked_for(self, step: int) -> bool:
        return bool(self.asked) and any(step in steps for steps in self.asked)

    def affords_new_model(self, step: int) -> bool:
        traced = self.new_models * (MEASURED_IN_A_ROW + 1)
        return self.new_models < ALWAYS_TRACED_MODELS or 10 * traced < step

    def trace_new_model(self, step: int) -> None:
        if step not in self.new_model[:1] and self.affords_new_model(step):
            self.new_model = range(step, step + MEASURED_IN_A_ROW)
            self.new_models += 1

    def measure_after(self, step: int) -> None:
        """Something has changed, as when a layer is replaced or unfrozen."""
        if self.extras < MOST_EXTRA:
            self.extra, self.extras = range(step + 1, step + 1 + MEASURED_IN_A_ROW), self.extras + 1

    def trace_after(self, step: int) -> None:
        """A parameter has lost its gradient, and the cause will still be there."""
        if self.lost_grads < MOST_EXTRA:
            self.lost_grad, self.lost_grads = (
                range(step, step + MEASURED_IN_A_ROW),
                self.lost_grads + 1,
            )

    def measures(self, step: int, passes: int, begun: bool = False) -> bool:
        """A step that was `begun` as a measured one is measured to its last pass."""
        sampled = step % MEASURE_EVERY < MEASURED_IN_A_ROW or step + 1 == self.max_steps
        wanted = begun or sampled or step < self.traced_until or step in self.extra
        wanted = wanted or step in self.new_model
        return wanted and passes < MOST_MEASURED_PASSES

    def ordinary_after(self, step: int) -> int:
        """How many of the next steps are sure to be neither traced nor measured."""
        ahead = range(step + 1, step + 1 + LOOK_AHEAD)
        special = (n for n in ahead if self.measures(n, 0) or self.traces(n) or n == self.max_steps)
        return next(special, ahead.stop) - ahead.start
