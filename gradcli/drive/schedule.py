"""How closely to look at each step of a run. Beyond the first few, tracing is paid for in time."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

from gradcli.errors import GradcliError

ALWAYS_TRACED = 3  # the last step that is traced whatever it costs
MOST_TRACED = 100  # the last step that is traced while that has been cheap
MOST_TRACED_PASSES = 400
MOST_OPS_IN_A_PASS = 300_000  # past this, as in a long evaluation, tracing waits for a backward
FREE_SECONDS = 0.4  # traced steps may always take this long,
TIME_SHARE = 0.02  # and this share of the job's time besides
LATE_LOOKS = (0.25, 0.5, 1.0)
"""Trace again at these shares of `MOST_TRACED`. The last time, that is done whatever it costs."""
LATE_STEPS = 2  # in each of those
FOLLOWED_STEPS = 12  # for which tracing goes on once something looks wrong
MEASURE_EVERY = 1000
MEASURED_IN_A_ROW = 3  # it takes two updates and a backward to see a stale gradient
MOST_EXTRA = 20
ALWAYS_TRACED_MODELS = 100
"""A script's later models are traced only while that has taken less than a tenth of all steps."""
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
        self._followed, self._follows = range(0), 0
        self._passes = 0
        self._seconds = 0.0  # of the traced passes after the first
        self._first_pass_at = self._last_pass_at = 0.0
        self._is_in_credit = True  # for a late look, after the traced steps at the start

    def note_pass(self, step: int, traced: bool) -> None:
        """After each backward pass that is not on the fast path."""
        now = time.monotonic()
        if not self._first_pass_at:  # whose time is mostly that of warming up
            self._first_pass_at = now
        elif traced:
            self._seconds += now - self._last_pass_at
        self._last_pass_at, self._passes = now, self._passes + traced
        allowed = FREE_SECONDS + TIME_SHARE * (now - self._first_pass_at)
        if not traced:
            self._is_in_credit = self._seconds < 2 * allowed
        elif self._seconds < allowed and step <= self.traced_until and not self._only_as_asked:
            self.traced_until = min(max(self.traced_until, step + 2), MOST_TRACED)

    def traces(self, step: int) -> bool:
        """After a backward in `step`: the next forward belongs to it, or to the one after."""
        is_early = step < self.traced_until or step in self._followed
        if (is_early and self._passes < MOST_TRACED_PASSES) or self._is_late_look(step):
            return True
        is_extra = step in self.lost_grad or step in self.new_model
        return is_extra or self.was_asked_for(step) or self.was_asked_for(step + 1)

    def _is_late_look(self, step: int) -> bool:
        """A fault may begin after a warm-up, and show only in a trace."""
        if step >= MOST_TRACED or self._only_as_asked:
            return False
        looks = LATE_LOOKS if self._is_in_credit else LATE_LOOKS[-1:]
        return any(0 < int(share * MOST_TRACED) - step <= LATE_STEPS for share in looks)

    def may_follow(self, step: int) -> bool:
        """Whether tracing is about to stop for want of time, so that `follow` would matter."""
        is_ending = max(self.traced_until, step - 1) < MOST_TRACED and not self.traces(step)
        return is_ending and self._follows < len(LATE_LOOKS) + 1 and not self._only_as_asked

    def follow(self, step: int) -> None:
        """Something looks wrong, and most findings need several traced steps to be sure."""
        self._followed, self._follows = range(step, step + FOLLOWED_STEPS), self._follows + 1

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
        ends = (self.extra, self.lost_grad, self.new_model, self._followed, *self.asked)
        if step <= MOST_TRACED or any(step < each.stop for each in ends):
            special = (n for n in ahead if self.measures(n, 0) or self.traces(n))
            ahead = range(ahead.start, next(special, ahead.stop))
        next_measured = ahead.start + -ahead.start % MEASURE_EVERY
        if ahead.start % MEASURE_EVERY < MEASURED_IN_A_ROW:
            next_measured = ahead.start
        last = ahead.stop if self.max_steps is None else self.max_steps - 1
        return max(min(ahead.stop, next_measured, last) - ahead.start, 0)
