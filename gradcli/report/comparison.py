"""The result of `gradcli diff`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from gradcli.errors import count
from gradcli.report.model import Finding, Location, Point


@dataclass
class Change:
    """One gradient on both sides of a comparison."""

    name: str
    change: str  # same, changed, gained, lost, added or removed
    norm_a: float | None = None
    norm_b: float | None = None
    ratio: float | None = None
    cosine: float | None = None
    max_abs_diff: float | None = None
    status_a: str | None = None
    status_b: str | None = None
    shape_a: list[int] | None = None
    shape_b: list[int] | None = None
    position: int = 0  # in the model


@dataclass
class Divergence:
    """Where each of two implementations first does what the other does not."""

    phase: Literal["forward", "backward"]
    a: Location | None
    b: Location | None
    op_a: str = ""
    op_b: str = ""


DifferenceKind = Literal[
    "weights",
    "optimizer-state",
    "settings",
    "mode",
    "batch",
    "random-state",
    "forward",
    "backward",
    "update",
]


@dataclass
class FirstDifference:
    """The first step at which two runs differ, and the first thing in it that does."""

    step: int
    step_b: int
    kind: DifferenceKind | None  # None where the reports hold too little to tell
    message: str
    subjects: list[str] = field(default_factory=list)
    a: Location | None = None
    b: Location | None = None
    notes: list[str] = field(default_factory=list)
    help: str = ""


@dataclass
class RunSummary:
    """One of two compared runs."""

    curve: list[Point]
    settings: dict[str, str]
    offset: int = 0  # what to add to its step numbers to get A's, as for a resumed run

    @property
    def aligned_curve(self) -> dict[int, Point]:
        """The points of its curve, by the step of A that each corresponds to."""
        return {point.step + self.offset: point for point in self.curve}


@dataclass
class Comparison:
    """What differs between two models, two steps or two runs."""

    a: str
    b: str
    differences: list[str]  # in how the two were run
    verdict: str
    with_tensors: bool
    parameters: list[Change]
    tensors: list[Change] = field(default_factory=list)
    new_findings: list[Finding] = field(default_factory=list)
    resolved_findings: list[Finding] = field(default_factory=list)
    factor: float | None = None  # that turns all of A's gradients into B's
    gradient_gap: float | None = None  # the norm of the difference, over the larger norm
    # Only of two models:
    of_models: bool = False
    divergence: Divergence | None = None
    output_gap: float | None = None  # the largest difference, over the largest magnitude
    outputs_differ: bool = False
    pairs: dict[str, str] = field(default_factory=dict)  # from A's names to B's, where they differ
    # Only of two runs:
    runs: list[RunSummary] = field(default_factory=list)
    first_difference: FirstDifference | None = None
    agree_through: int | None = None
    undecided_from: int | None = None  # the step from which rounding could hide a difference

    @property
    def differs(self) -> bool:
        rows = (*self.parameters, *self.tensors)
        if self.outputs_differ or self.first_difference:
            return True
        return any(row.change != "same" for row in rows)

    @property
    def agrees(self) -> bool:
        """Nothing differs, and rounding has not grown too large to tell."""
        return not self.differs and self.undecided_from is None

    @property
    def marked_step(self) -> int | None:
        """The step of two runs at which they differ, or from which they may."""
        return self.first_difference.step if self.first_difference else self.undecided_from

    def judge_runs(self) -> None:
        """Put the verdict of `diff --run` into words."""
        if found := self.first_difference:
            self.verdict = f"the runs differ from step {found.step}: {found.message}"
        elif self.undecided_from is not None:
            self.verdict = (
                f"gradcli cannot tell whether the runs agree from step {self.undecided_from}"
            )
        elif self.gradient_gap:
            self.verdict = (
                f"the runs agree, up to rounding of {self.gradient_gap:.0e} in the gradients"
            )
        else:
            self.verdict = "the runs agree"

    def judge(self) -> None:
        """Put the verdict into words."""
        rows, noun = (self.parameters, "parameter") if self.parameters else (self.tensors, "tensor")
        kinds = Counter(row.change for row in rows)
        kinds["became non-finite"] = sum(
            r.status_b == "non-finite" and r.status_a != r.status_b for r in rows
        )
        words = {"gained": "gained a gradient", "lost": "lost a gradient"}
        parts = [f"{n} {words.get(k, k)}" for k, n in kinds.items() if n and k != "same"]
        if self.parameters and (watched := sum(row.change != "same" for row in self.tensors)):
            parts.append(f"{count(watched, 'watched tensor')} changed")
        exact = self.with_tensors and self.parameters
        same = "the same gradients, within tolerance," if exact else "the same gradient statistics"
        total = count(len(rows), noun)
        self.verdict = f"{total} compared: {', '.join(parts)}" if parts else f"{same} for {total}"
        if self.first_difference:
            self.verdict = f"the runs differ from step {self.first_difference.step}" + (
                f"; at their last steps, {self.verdict}" if parts else ""
            )
        elif self.factor is not None:
            self.verdict = f"B's gradients are {self.factor:.4g} times A's; {self.verdict}"
        elif self.outputs_differ and not parts:
            self.verdict = f"the outputs differ, with {self.verdict}"
