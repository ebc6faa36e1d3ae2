"""What became of one parameter: its status step by step, and each gradient on its way to an update.

A gradient runs empty, pending, applied, empty. A backward on an applied one makes it stale, and to
clear a pending one is waste.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from gradcli.diagnose.cause import Cause
from gradcli.facts.events import GradMask, OptimizerInfo, ParamInfo
from gradcli.facts.stacks import Stack
from gradcli.report.model import ParameterRow

FIRST_SPANS, LAST_SPANS = 4, 12


class Occurrence(NamedTuple):
    """The step and the line at which something happened."""

    step: int
    stack: Stack
    by_hand: bool = False


@dataclass
class StatusSpan:
    """Observed steps in a row with one status, and the cause that most of them gave."""

    status: str
    first: int
    last: int
    steps: int = 0
    cause: Cause | None = None
    _weight: tuple[bool, bool] = (False, False)
    _lead: int = 0

    def vote(self, cause: Cause, due: bool) -> None:
        """A cause with a line outweighs one without, and so does one from a step that updated."""
        weight = bool(cause.stack), due
        if weight < self._weight or (self.cause and self.cause.evidence.get("unit_is_dead")):
            return  # units that die later are not why this span began
        if self.cause and weight == self._weight:
            self._lead += 1 if cause.key == self.cause.key else -1
            if self._lead > 0 and cause.key != self.cause.key:
                return
        self._lead = max(self._lead, 1) if weight == self._weight else 1
        self.cause, self._weight = cause, weight


def extend(
    spans: list[StatusSpan], step: int, status: str, cause: Cause | None, due: bool = True
) -> None:
    if not spans or spans[-1].status != status:
        spans.append(StatusSpan(status, step, step))
        del spans[FIRST_SPANS:-LAST_SPANS]
    span = spans[-1]
    span.steps += not span.steps or span.last != step
    span.last = step
    if cause:
        span.vote(cause, due)


@dataclass(eq=False)
class GradContribution:
    """One backward pass's part in the gradients."""

    made: Occurrence
    names: list[str]
    holders: int  # gradients that still contain it
    used: bool = False
    read: bool = False  # by the script, which may only have logged it
    unseen: bool = False  # it was not traced, so the script may have read it
    cleared: Stack = ()
    takers: set[OptimizerInfo] = field(default_factory=set)  # that have applied it


@dataclass(eq=False)
class ParamHistory:
    """The record of one parameter over a run: its statuses, updates and current gradient."""

    of: ParamInfo
    row: ParameterRow  # the latest
    spans: list[StatusSpan] = field(default_factory=list)
    statuses: Counter[str] = field(default_factory=Counter)  # of all observed steps
    data: bool = False  # it is differentiated at, not learnt
    like_input: bool = False
    skipped_at_random: bool = False
    needs_more_data: bool = False  # a larger batch gave it a gradient
    used_at: Stack = ()
    is_gone: bool = False  # its tensor has been freed
    grad_shape: list[int] | None = None  # of this rank's part
    rebuilt: int = 0  # how many untrained tensors had this name before it
    first_built: int | None = None  # the step of the first of those
    supplants: bool = False  # it took the name of one that an optimizer holds
    passes: int = 0  # that gave it a gradient other than zeros
    first: Occurrence | None = None  # the first of those
    updates: int = 0  # optimizer steps that found a gradient
    rates: tuple[float, float] | None = None  # the learning rate at the first and last of those
    moved: bool = False
    stale: Occurrence | None = None  # a backward that added to a gradient already applied
    emptied: list[Occurrence] = field(default_factory=list)  # clearings that left an update nothing
    stepped_by: OptimizerInfo | None = None  # the latest to move it
    stepped_twice: Occurrence | None = None  # an update that found a gradient already applied
    listed_twice: Occurrence | None = None  # the making of an optimizer that holds it twice
    drifted: Occurrence | None = None  # an update that moved it while it was frozen
    zeroed: list[Occurrence] = field(
        default_factory=list
    )  # by hand, before an update that moved it
    masked: GradMask | None = None
    masked_steps: int = 0  # with that mask, in which what it hides has moved; -1 if it ever held
    spent: GradContribution | None = None  # the latest to be put to some use
    # Its gradient as it stands:
    pending: list[GradContribution] = field(default_factory=list)
    applied: bool = False
    stepped: bool = False  # applied, by an update that has ended
    rewritten: bool = False
    is_void: bool = False  # a backward has left zeros or NaN, which no update can use
    carried: Occurrence | None = None  # a backward has added to what was applied
    cleared: Occurrence | None = None  # while it was pending

    @property
    def name(self) -> str:
        return self.of.name

    @property
    def reached(self) -> bool:
        """Some step gave it a gradient, if only of zeros."""
        return bool(self.passes) or not self.statuses.keys() <= {"none", "frozen"}

    def ends(self, status: str) -> StatusSpan | None:
        """Its last span, if that has this status and a cause."""
        last = self.spans[-1] if self.spans else None
        return last if last and last.status == status and last.cause else None

    def note(self, step: int, status: str, cause: Cause | None, due: bool = True) -> None:
        """`due` is False where this step was another optimizer's turn."""
        if status in ("none", "frozen") and self.reached and not due:
            return
        if cause or status in ("ok", "non-finite") or self.ends(status):
            self.statuses[status] += 1
            extend(self.spans, step, status, cause, due)

    def date_back(self, step: int) -> None:
        """Its last span began at this step, among those that were not measured."""
        if len(self.spans) > 1 and self.spans[-2].last < step < (span := self.spans[-1]).first:
            span.steps, span.first = span.steps + span.first - step, step

    def receive(self, share: GradContribution, kept: bool) -> None:
        self.passes += 1
        self.first = self.first or share.made
        if kept:
            if self.applied or self.carried:
                self.carried, self.applied = share.made, False
            self.pending, self.rewritten = [*self.pending[-15:], share], False
            self.stepped = False

    def use(self) -> None:
        for share in self.pending:
            share.used, self.spent = True, share

    def apply(self) -> None:
        self.use()
        if self.pending:
            self.stale = self.stale or self.carried
            self.pending, self.carried, self.applied = [], None, True

    def optimize(self, rate: float) -> None:
        if self.pending:
            self.updates += 1
            self.rates = (self.rates or (rate,))[0], rate
            self.apply()
        elif self.cleared and len(self.emptied) < 3:
            self.emptied.append(self.cleared)
        self.cleared = None

    def mask(self, masked: GradMask, zeros: int) -> None:
        """`zeros` is how many its gradient had as backward left it."""
        if masked.zeros > zeros:
            same = self.masked is None or self.masked.pattern == masked.pattern
            holds = same and masked.moved and self.masked_steps >= 0
            self.masked, self.masked_steps = masked, self.masked_steps + 1 if holds else -1

    def clear(self, moment: Occurrence) -> list[GradContribution]:
        """Returns the backward passes of which this leaves nothing, before any use."""
        wasted = []
        for share in self.pending:
            share.holders -= 1
            if not share.holders and not share.used:
                share.cleared = moment.stack
                wasted.append(share)
        cleared = moment if self.pending else self.cleared
        self.forget()
        self.cleared = cleared
        return wasted

    def forget(self) -> None:
        self.pending, self.applied, self.carried, self.cleared = [], False, None, None
        self.rewritten = self.is_void = False

    def restart(self) -> None:
        """What came before the pending gradient was a trial, and no training."""
        self.spans, self.statuses, self.passes = [], Counter(), len(self.pending)
        self.cleared = None
        self.first = self.pending[0].made._replace(step=0) if self.pending else None
