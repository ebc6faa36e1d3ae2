"""Choose how closely the step machine looks, from the schedule and from what the run has shown."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from gradcli.diagnose.judge import suspicions
from gradcli.diagnose.timeline import Timeline
from gradcli.drive.debug import DebugLog
from gradcli.drive.schedule import Schedule
from gradcli.facts import events
from gradcli.loop.fast_path import FastPathBudget
from gradcli.loop.steps import CurrentStep
from gradcli.trace.tape import Tape


class RunPlanner:
    """The machine's `Planner` under `run` and `record`."""

    def __init__(
        self,
        schedule: Schedule,
        timeline: Timeline,
        tape: Tape,
        is_busy: Callable[[], bool],
        debug: DebugLog,
    ) -> None:
        """While `is_busy`, no pass may take the fast path."""
        self.schedule, self.timeline, self.tape = schedule, timeline, tape
        self._is_busy, self._debug = is_busy, debug
        self._choices: dict[str, bool] = {}
        self._suspicions: set[Hashable] = set()

    def _chose(self, choice: bool, step: CurrentStep, what: str) -> bool:
        if self._choices.get(what) != choice:
            self._choices[what] = choice
            self._debug.write("schedule", step.number, f"{what} {'starts' if choice else 'stops'}")
        return choice

    def measures(self, step: CurrentStep) -> bool:
        measures = self.schedule.measures(step.number, step.passes, begun=step.measured)
        return self._chose(measures, step, "measuring")

    def traces(self, step: CurrentStep) -> bool:
        if self.timeline.step.traced and self.schedule.may_follow(step.number):
            self._follow_new_suspicions(step.number)
        return self._chose(self.schedule.traces(step.number), step, "tracing")

    def _follow_new_suspicions(self, step: int) -> None:
        if new := suspicions(self.timeline) - self._suspicions:
            self._suspicions |= new
            self._debug.write("schedule", step, "something looks wrong, so tracing goes on")
            self.schedule.follow(step)

    def traces_new_model(self, step: CurrentStep) -> bool:
        affordable = self.schedule.affords_new_model(step.number)
        self.schedule.trace_new_model(step.number + 1)
        return self._chose(affordable, step, "tracing")

    def reads_every_pass(self, passes: int) -> bool:
        """A fault that shows only at a later pass needs the earlier ones, as they began."""
        return bool(self.tape.state_of) or not self.tape.keeps(passes + 1)

    def fast_path_budget(self, step: CurrentStep) -> FastPathBudget:
        timeline = self.timeline
        is_unusual = timeline.missing_grad_streaks.since or timeline.faults.has_nonfinite
        if timeline.distributed or is_unusual or self._is_busy():
            return FastPathBudget()
        passes = self.schedule.ordinary_after(step.number)
        budget = FastPathBudget(passes, timeline.spikes.harmless(passes + 1))
        if passes:
            text = (
                f"up to {passes} passes may take the fast path, below a norm of {budget.norm:.3g}"
            )
            self._debug.write("schedule", step.number, text)
        return budget

    def note_summary(self, event: events.BackwardSummary, step: int) -> None:
        """Measure again if a parameter gets its first gradient, as when it is added or unfrozen."""
        known = (self.timeline.named.get(each.name) for each in event.revived)
        if not all(each and each.reached and each.of in event.revived for each in known):
            self._debug.write("schedule", step, "a parameter has its first gradient")
            self.schedule.measure_after(step)

    def note_lost_gradients(self, step: int, is_tracing: bool) -> None:
        """Trace again if a parameter has gone without a gradient for long."""
        streaks = self.timeline.missing_grad_streaks
        if streaks.since and streaks.news(step) and not is_tracing:
            self._debug.write("schedule", step, "a parameter has lost its gradient")
            self.schedule.trace_after(step)
