"""`--save-fault`: which step of a run is saved, and what the report says of that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from gradcli.errors import GradcliError
from gradcli.experiment.run import NotReplayable
from gradcli.experiment.step import CapturedStep, StepLabels
from gradcli.facts.stacks import shown_path
from gradcli.trace.entries import TapedPass

MOST_LISTED = 3


class SavedFault:
    """Saves the first step with a NaN or an Inf, or else the reported spike."""

    def __init__(
        self, folder: Path, labels: StepLabels, rank: Callable[[], tuple[int, int] | None]
    ) -> None:
        self._top, self._labels, self._rank = folder, labels, rank
        self.code, self.step = "", -1  # of the step that was saved, or that failed to be
        self.spec = ""  # the path of its spec
        self.notes: list[str] = []

    @property
    def _is_open(self) -> bool:
        """A later fault takes the place of a spike, and none takes that of a NaN."""
        return self.code != "non-finite"

    @property
    def awaits_replay(self) -> bool:
        """Averaged gradients look alike on every rank. A replay shows whose fault it is."""
        return bool(self._rank()) and self._is_open

    def save_now(self, passes: Sequence[TapedPass], step: int, code: str, is_own: bool) -> None:
        """Save the running pass. Among several ranks, only if the fault is known to be its own."""
        if passes and self._is_open and (is_own or not self._rank()):
            try:
                # With no budget nothing is copied, so that a model of any size can be saved.
                captured = CapturedStep(passes, self._labels, budget=0)
            except NotReplayable as error:
                self.code, self.notes = code, [f"step {step} was not saved: {error}"]
                return
            self._save(captured, 0, step, code)

    def save_replayed(self, captured: CapturedStep, index: int, step: int, code: str) -> None:
        if self._rank() and self._is_open and step != self.step:
            self._save(captured, index, step, code)

    def note_no_repeat(self, step: int, reason: str) -> None:
        if self.spec and step == self.step:
            self.notes.append(f"step {step} was saved, but may not repeat: {reason}")

    def _save(self, captured: CapturedStep, index: int, step: int, code: str) -> None:
        from gradcli.drive.saving import save_pass

        rank = self._rank()
        folder = self._top / f"rank{rank[0]}" if rank and rank[0] else self._top
        self.code = code
        try:
            missing = save_pass(folder, captured.build(), index, step)
        except GradcliError as error:
            self.notes = [f"step {step} was not saved: {error.message}"]
            return
        self.step, self.spec = step, shown_path(f"{folder}/spec.yaml")
        self.notes = [f"step {step} was saved without {each}" for each in missing[:MOST_LISTED]]
        if len(missing) > MOST_LISTED:
            self.notes.append(f"step.json lists all {len(missing)} things that are missing")
