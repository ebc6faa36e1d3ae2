"""Look again at a pass of a running loop, once its result shows that it is worth it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from gradcli.diagnose.passes import jump, nonfinite
from gradcli.diagnose.timeline import Timeline
from gradcli.errors import GradcliError
from gradcli.facts import events
from gradcli.facts.stacks import shown_path
from gradcli.facts.trace import Trace
from gradcli.load.usercode import summary
from gradcli.loop.call import BackwardCall
from gradcli.loop.observer import Observer
from gradcli.replay.again import remembered, traced_again
from gradcli.runtime import private
from gradcli.trace.tape import TapedPass

MOST_LOOKS = 8  # in a run
MOST_PASSES = 64  # of a step
MOST_LISTED = 3
OVERFLOWS = 3  # in a row, before a GradScaler's are more than it is there for


class Hindsight:
    def __init__(self, observer: Observer, timeline: Timeline, folder: Path | None) -> None:
        """The first faulty step is saved in `folder`."""
        self.observer, self.timeline, self.folder = observer, timeline, folder
        self._top = folder or Path()
        self.saved: tuple[str, int] | None = None  # the code and the step
        self.notes: list[str] = []
        self._passes: deque[TapedPass] = deque(maxlen=MOST_PASSES)
        self._earlier: TapedPass | None = None  # the last of an earlier step
        self._step = self._looks = 0
        self._scaler: object = None
        self._obstacle = ""
        if folder:
            observer.tape.remember = remembered

    @property
    def spec(self) -> str:
        """The spec of the saved step, if there is one."""
        whole = self.folder and self.saved and self.saved[0]
        return shown_path(f"{self.folder}/spec.yaml") if whole else ""

    def keep(self, call: BackwardCall) -> None:
        """As a backward pass starts."""
        if self._step != self.timeline.step.number:
            self._step, self._earlier = self.timeline.step.number, next(iter(self._passes), None)
            self._passes.clear()
        self._scaler = call.scaler
        if call.taped:
            self._passes.append(call.taped)

    def at_non_finite(self, event: events.Backward) -> None:
        """Before the timeline hears of it, and before any update has spoilt the weights."""
        trace, faults = event.trace, self.timeline.faults
        if event.scale is None:
            news = not faults.spoilt
        else:
            before = len(faults.overflow.steps) if faults.overflow else 0
            news = before == OVERFLOWS - 1 or not (before or math.isfinite(trace.loss or 0.0))
        wanted = self.folder is not None and (not self.saved or self.saved[0] == "spike")
        if not news or trace.failure or (trace.values and not wanted):
            return
        taped, again = self._look(lambda trace: float(nonfinite.present(trace)))
        if not trace.values:
            event.again, event.obstacle = again, self._obstacle
        if wanted and (again or self._passes):
            self._save(taped or self._passes[-1], "non-finite", again is not None)

    def at_any_pass(self) -> None:
        step, spikes = self.timeline.step, self.timeline.spikes
        norm = step.norm() or 0.0
        if not spikes.would_lead(norm) or (spikes.explained or (-1,))[0] == step.number:
            return
        enough = norm / (10 * max(step.passes, 1))
        taped, again = self._look(
            lambda trace: jump.norm_of(trace) * (jump.norm_of(trace) > enough)
        )
        if taped and again:
            ordinary = self._earlier and self._again(self._earlier, probed=True)
            self.timeline.advance(events.Jump(again, ordinary))
            if self.folder and (not self.saved or self.saved[0] == "spike"):
                self._save(taped, "spike", True)

    def _look(self, score: Callable[[Trace], float]) -> tuple[TapedPass | None, Trace | None]:
        """The pass of this step that scores highest, if any scores."""
        self._looks += 1
        self._obstacle = "it gave another result" if self._passes else "its loss was not on record"
        if self._looks > MOST_LOOKS:
            self._obstacle = f"only {MOST_LOOKS} steps of a run are"
        if self._looks > MOST_LOOKS or not self._passes:
            return None, None

        def rough(taped: TapedPass) -> float:
            trace = self._again(taped, probed=False)
            return score(trace) if trace else 0.0

        taped = max(self._passes, key=rough) if len(self._passes) > 1 else self._passes[0]
        trace = self._again(taped, probed=True)
        return (taped, trace) if trace and score(trace) else (None, None)

    def _name_of(self, tensor: Tensor) -> str | None:
        learnable = self.observer.registry.learnables.get(tensor)
        return learnable.name if learnable else None

    def _again(self, taped: TapedPass, probed: bool) -> Trace | None:
        observer = self.observer
        scale = private.loss_scale(self._scaler) if self._scaler else None
        try:
            with observer.out_of_the_way():
                return traced_again(taped, self._name_of, observer.tape.written.get, scale, probed)
        except Exception as error:
            self._obstacle = summary(error).partition("\n")[0][:200].removeprefix("RuntimeError: ")
            return None

    def _save(self, taped: TapedPass, code: str, repeats: bool) -> None:
        from gradcli.drive.saving import save_pass

        assert self.folder
        if rank := self.observer.replicas.rank:
            if not repeats:  # it is another rank's fault
                return
            self.folder = self._top / f"rank{rank[0]}" if rank[0] else self._top
        step = self.timeline.step.number
        self.saved, registry = (code, step), self.observer.registry
        try:
            missing = save_pass(self.folder, taped, step, registry.paths_of, self._name_of)
        except GradcliError as error:
            self.saved, self.notes = ("", step), [f"step {step} was not saved: {error.message}"]
            return
        self.notes = [f"step {step} was saved without {each}" for each in missing[:MOST_LISTED]]
        if len(missing) > MOST_LISTED:
            self.notes.append(f"step.json lists all {len(missing)} things that are missing")
        if not repeats:
            self.notes.append(f"step {step} was saved, but may not repeat: {self._obstacle}")
