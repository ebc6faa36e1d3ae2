"""Divide a stream of backward passes and updates into steps, and keep their gradients."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from gradcli.drive.schedule import ALWAYS_TRACED, MOST_TRACED, Schedule
from gradcli.facts.events import OptimizerRecord
from gradcli.launch.script import StepLimit
from gradcli.report.model import ParameterRow, Step, TensorRow, total_norm

MOST_ROWS = 20_000


@dataclass
class OpenStep:
    number: int
    passes: int = 0
    unapplied: int = 0  # passes since the last update
    stepped: set[OptimizerRecord] = field(default_factory=set)
    ended: bool = False  # its gradients were cleared, or applied by hand
    traced: bool = False
    overflowed: bool = False  # under a GradScaler
    notable: bool = False  # never thinned out of the report
    loss: float | None = None
    latest: dict[str, ParameterRow] = field(default_factory=dict)  # after the last backward
    applied: dict[str, ParameterRow] = field(default_factory=dict)  # as each update found them
    tensors: list[TensorRow] = field(default_factory=list)

    def add(self, loss: float | None, rows: list[ParameterRow], tensors: list[TensorRow]) -> None:
        """Take in a backward pass. A parameter that it did not reach keeps its row."""
        self.latest = {r.name: r if r.grad else self.latest.get(r.name, r) for r in rows}
        if loss is not None and not self.stepped:
            self.loss = (self.loss or 0.0) + loss
        leaves = {row.name for row in tensors if row.is_leaf}
        self.tensors = [row for row in self.tensors if not (row.is_leaf and row.name in leaves)]
        earlier = Counter(row.name for row in self.tensors)
        for row in tensors:
            row.occurrence += earlier[row.name]
        self.tensors += tensors

    def record(self) -> Step | None:
        rows = list((self.latest | self.applied).values())
        if not rows and not self.tensors:
            return None
        return Step(self.number, self.loss, total_norm(rows), rows, self.tensors)


class Steps:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.open = OpenStep(0)
        self.gradientless: set[str] = set()  # parameters that went without in some step
        self._closed: list[Step] = []
        self._pinned = set(range(ALWAYS_TRACED))
        self._last_round: set[OptimizerRecord] = set()
        self._traced = 0

    @property
    def count(self) -> int:
        return self.open.number + bool(self.open.passes)

    @property
    def traced(self) -> int:
        return self._traced + self.open.traced

    def recorded(self) -> list[Step]:
        return self._closed + list(filter(None, [self.open.record()]))

    def round_is_over(self, due: set[OptimizerRecord]) -> bool:
        """With several optimizers, as in a GAN, a step is one round of them all.

        `due` are those that the next backward feeds, where that is known.
        """
        return bool(self.open.stepped) and self.open.stepped >= (due or self._last_round)

    def advance(self) -> None:
        ended = self.open
        if step := ended.record():
            self.gradientless.update(row.name for row in step.parameters if row.status == "none")
            self._keep(step, pin=ended.notable or ended.number == self.schedule.trace_step)
        self._traced += ended.traced
        self._last_round, self.open = ended.stepped, OpenStep(ended.number + 1)
        if self.open.number == self.schedule.max_steps:
            raise StepLimit

    def _keep(self, step: Step, pin: bool) -> None:
        self._closed.append(step)
        if pin and len(self._pinned) < 2 * ALWAYS_TRACED:
            self._pinned.add(step.step)
        room = MOST_ROWS // (len(step.parameters) + len(step.tensors))
        if len(self._closed) > max(3 * ALWAYS_TRACED, min(2 * MOST_TRACED, room)):
            # Drop the step whose neighbours are closest, which keeps the rest evenly spread.
            numbers = [each.step for each in self._closed]
            loose = [i for i in range(1, len(numbers) - 1) if numbers[i] not in self._pinned]
            del self._closed[min(reversed(loose), key=lambda i: numbers[i + 1] - numbers[i - 1])]
