"""One step of a run while it lasts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradcli.diagnose.cause import Cause
from gradcli.diagnose.state.history import ParamHistory
from gradcli.facts.events import BackwardSummary, OptimizerInfo, ParamInfo, WeightMovement
from gradcli.facts.records import StepRecord
from gradcli.report.model import (
    ParameterRow,
    Step,
    TensorRow,
    TermRow,
    joint_norm,
    total_norm,
)

VAGUE = ("no-gradient", "unused", "dead-end")
"""Of the causes that several backward passes give, these say least, in this order."""

NO_PASSES = BackwardSummary()


class GradOutcome(NamedTuple):
    """A parameter's gradient after a measured pass, and why it is missing or zero if it is."""

    row: ParameterRow
    cause: Cause | None = None
    phase: int = 0  # how many optimizers had stepped before

    def then(self, later: GradOutcome) -> GradOutcome:
        """What two backward passes amount to, as if their losses had been added."""
        if bool(self.row.grad) != bool(later.row.grad):
            return self if self.row.grad else later
        same = self.row.status == later.row.status
        if same and self.cause and (later.cause is None or self._rank > later._rank):
            return later._replace(cause=self.cause, phase=self.phase)
        return later

    @property
    def _rank(self) -> tuple[int, int, bool]:
        assert self.cause
        code = self.cause.code
        return self.phase, (*VAGUE, code).index(code), bool(self.cause.stack)


@dataclass
class OpenStep:
    """The figures of the running step."""

    number: int
    segment: int = 0
    passes: int = 0
    stepped: set[OptimizerInfo] = field(default_factory=set)
    received_grad: set[OptimizerInfo] = field(default_factory=set)  # in the last pass, if known
    traced: bool = False
    untraced: bool = False  # some pass was, so sums over the traced ones are not the step's
    overflowed: bool = False  # under a GradScaler
    notable: bool = False  # never thinned out of the report
    loss: float | None = None
    learning_rates: dict[OptimizerInfo, Sequence[float]] = field(default_factory=dict)
    since_update: BackwardSummary = NO_PASSES
    """The passes since the last update, which may turn out to be the next step's."""

    # Of measured passes:
    latest: dict[ParamHistory, GradOutcome] = field(default_factory=dict)  # after the last one
    applied: dict[ParamHistory, GradOutcome] = field(default_factory=dict)  # as updates found them
    scale: dict[int, Cause | None] = field(default_factory=dict)  # by phase
    terms: dict[int, list[TermRow]] = field(default_factory=dict)  # by phase
    tensors: list[TensorRow] = field(default_factory=list)
    update_ratios: Mapping[ParamInfo, float] = field(default_factory=dict)

    # Of other passes:
    norms: dict[ParamInfo, float] | None = None
    loose_norm: float = 0.0
    is_partial: bool = False  # some gradients have no norm

    def add(
        self,
        loss: float | None,
        outcomes: dict[ParamHistory, GradOutcome],
        tensors: list[TensorRow],
    ) -> None:
        earlier = self.latest
        self.norms, self.loose_norm = self._applied_norms() or None, 0.0
        self.latest = {
            h: earlier[h].then(new) if h in earlier else new for h, new in outcomes.items()
        }
        self._add_loss(loss)
        leaves = {row.name for row in tensors if row.is_leaf}
        self.tensors = [row for row in self.tensors if not (row.is_leaf and row.name in leaves)]
        seen = Counter(row.name for row in self.tensors)
        for row in tensors:
            row.occurrence += seen[row.name]
        self.tensors += tensors

    def _applied_norms(self) -> dict[ParamInfo, float]:
        if not (self.norms and self.stepped):
            return {}
        return {each: norm for each, norm in self.norms.items() if _owner(each) in self.stepped}

    def add_summary(self, summary: BackwardSummary) -> None:
        self.untraced = True
        self.is_partial |= summary.is_partial
        self._add_loss(summary.loss)
        if summary.norms is None:
            return
        if self.stepped:
            self.since_update = replace(summary, loss=self.since_update.loss)
        norms, self.loose_norm = self._applied_norms(), summary.loose_norm
        for param, norm in summary.norms.items():
            if param.is_master:
                continue
            if owner := _owner(param):
                left_over = self.received_grad and owner not in self.received_grad
                if owner in self.stepped or (left_over and param not in (self.norms or ())):
                    continue
            elif param.probed:
                continue
            norms[param] = norm
        self.norms = norms

    def _add_loss(self, loss: float | None) -> None:
        if loss is None:
            return
        if self.stepped:
            total = (self.since_update.loss or 0.0) + loss
            self.since_update = replace(self.since_update, loss=total)
        else:
            self.loss = (self.loss or 0.0) + loss

    def hand_on(self, following: OpenStep, passes: int) -> None:
        """Give the next step the passes since this one's last update."""
        following.latest, following.passes = self.latest, passes
        following.terms = {0: self.terms.pop(len(self.stepped), [])}
        following.add_summary(self.since_update)
        following.overflowed, following.traced = self.overflowed, self.traced
        following.untraced = self.untraced

    def _outcomes(self) -> dict[ParamHistory, GradOutcome]:
        """Without master weights, so that each gradient counts once."""
        return {h: each for h, each in (self.latest | self.applied).items() if not h.of.is_master}

    def grad_norms(self) -> dict[ParamInfo, float]:
        """Each parameter's, as its update found it. Inputs count only if nothing else has one."""
        if self.norms is None:
            outcomes = self._outcomes()
            trained = {h.name: (h, each) for h, each in outcomes.items() if not h.data}
            rows = ((h, each.row) for h, each in trained.values() or outcomes.items())
            return {history.of: row.norm for history, row in rows if row.norm is not None}
        if not self.applied:
            return self.norms
        rows = (
            (history, each.row)
            for history, each in self.applied.items()
            if not history.of.is_master
        )
        return {h.of: row.norm for h, row in rows if row.norm is not None} | self.norms

    def norm(self) -> float | None:
        norms = self.grad_norms()
        if self.is_partial or (not norms and self.norms is None):
            return None
        if self.latest or self.applied:
            rows = (each.row for each in self._outcomes().values())
            if any(row.grad and row.norm is None for row in rows):
                return None
        return joint_norm([*norms.values(), self.loose_norm])

    def step_record(self) -> StepRecord:
        norms = self.grad_norms()
        return StepRecord(
            self.number,
            self.loss,
            self.norm(),
            norms,
            self.learning_rates,
            self.overflowed,
            self.segment,
            self.update_ratios,
        )

    def note_movement(self, event: WeightMovement) -> None:
        """It may have ended by now: its record has the same rows."""
        self.update_ratios = event.ratios
        for history, (row, _, _) in (self.latest | self.applied).items():
            row.update_ratio = event.ratios.get(history.of)
            if (masked := event.masked.get(history.of)) and row.grad and not self.overflowed:
                history.mask(masked, row.grad.zeros or 0)

    def _trained_rows(self) -> list[ParameterRow]:
        """Without those of inputs, where there are any others."""
        outcomes = self._outcomes().items()
        trained = {history.name: each.row for history, each in outcomes if not history.data}
        return list(trained.values()) or [each.row for _, each in outcomes]

    def record(self) -> Step | None:
        """The step's rows, if its gradients were measured as its updates found them."""
        if not (self.latest or self.tensors) or (self.norms is not None and not self.notable):
            return None
        rows = list({h.name: each.row for h, each in self._outcomes().items()}.values())
        terms = [row for phase in self.terms.values() for row in phase if not self.untraced]
        tensors = [row for row in self.tensors if not (self.untraced and row.is_leaf)]
        return Step(
            self.number,
            self.loss,
            total_norm(self._trained_rows()),
            rows,
            tensors,
            self.overflowed,
            terms,
            self.segment,
        )


def _owner(param: ParamInfo) -> OptimizerInfo | None:
    return param.optimizers[0] if param.optimizers else None
