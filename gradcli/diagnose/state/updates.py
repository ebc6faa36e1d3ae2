"""What each optimizer's updates were made of, as far as the rules about them need it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gradcli.diagnose.state.history import Occurrence, ParamHistory
from gradcli.diagnose.thresholds import MASKED_STEPS, RATE_COLLAPSE, SWEEP_UPDATES
from gradcli.facts import events
from gradcli.facts.events import OptimizerInfo
from gradcli.facts.stacks import Stack

MOST_KEPT = 100


@dataclass
class Rate:
    """The course of an optimizer's learning rate."""

    last: float = 0.0
    factor: float | None = None  # by which it has grown in every update, as in a range test
    had_range_test: bool = False
    peak: float = 0.0
    updates: int = 0
    collapsed: tuple[int, int] | None = None  # the step, and the updates before it
    stepped_at: Stack = ()  # by its scheduler
    adapts: bool = False  # to the loss, so that a low rate means that training has converged


class ForeignGradient(NamedTuple):
    """An update took its own backward pass, and an earlier one that was another optimizer's."""

    optimizer: Stack  # where it was made
    foreign: Stack
    own: Stack


@dataclass
class OptimizerSeries:
    """The optimizers that one line has made."""

    step: int
    name: str = ""
    successors: int = 0  # each took over from the last, and had state
    longest: int = 0  # the most updates that any of them made


@dataclass
class UpdateLog:
    """The log of what each optimizer's steps found: rates, and gradients left by other losses."""

    rates: dict[OptimizerInfo, Rate] = field(default_factory=lambda: defaultdict(Rate))
    leftovers: Counter[ForeignGradient] = field(default_factory=Counter)
    leftover_in: dict[ForeignGradient, tuple[int, dict[str, None]]] = field(default_factory=dict)
    served: dict[Stack, set[Stack]] = field(default_factory=lambda: defaultdict(set))
    series: dict[Stack, OptimizerSeries] = field(default_factory=dict)
    _repeated: set[ParamHistory] = field(default_factory=set)  # by the update that is running
    _empty: dict[ParamHistory, Occurrence | None] = field(
        default_factory=dict
    )  # with what emptied it

    def follow_rate(self, optimizer: OptimizerInfo, value: float, step: int) -> None:
        rate = self.rates[optimizer]
        factor = value / rate.last if rate.last else 0.0
        if rate.updates > SWEEP_UPDATES and rate.factor and factor < 1:
            rate.peak, rate.updates = 0.0, 0  # the training begins after a range test
        goes_on = rate.updates == 1 or math.isclose(factor, rate.factor or 0, rel_tol=1e-3)
        rate.factor, rate.last = factor if goes_on and factor > 1 else None, value
        rate.peak = max(rate.peak, value)
        low = value < RATE_COLLAPSE * rate.peak
        rate.collapsed = (rate.collapsed or (step, rate.updates)) if low else None
        rate.updates += 1
        rate.had_range_test |= rate.updates > SWEEP_UPDATES and bool(rate.factor)

    def apply(
        self, optimizer: OptimizerInfo, histories: Collection[ParamHistory], step: int
    ) -> None:
        """Before the histories take note of it."""
        self._repeated = {h for h in histories if h.applied and h.stepped}
        self._empty = {
            h: h.cleared for h in histories if not (h.pending or h.rewritten or h.applied)
        }
        found: dict[ForeignGradient, list[str]] = defaultdict(list)
        for history in histories:
            for share in history.pending:
                own = history.pending[-1]
                if share.takers - {optimizer} and own.takers <= {optimizer}:
                    key = ForeignGradient(optimizer.created, share.made.stack, own.made.stack)
                    found[key].append(history.name)
        for share in {share for history in histories for share in history.pending}:
            share.takers.add(optimizer)
            if len(self.served) < MOST_KEPT:
                self.served[share.made.stack].add(optimizer.created)
        if len(self.leftovers) < MOST_KEPT:
            for key, names in found.items():
                self.leftovers[key] += 1
                self.leftover_in.setdefault(key, (step, {}))[1].update(dict.fromkeys(names))

    def update(
        self,
        event: events.OptimizerPostStep,
        moved: Mapping[ParamHistory, str],
        updates: int,
        step: int,
    ) -> None:
        """`moved` has the status of each parameter that did."""
        optimizer, moment = event.optimizer, Occurrence(step, event.stack)
        for history, status in moved.items():
            if history in self._repeated:
                history.stepped_twice = history.stepped_twice or moment
            elif history in self._empty and status == "frozen":
                history.drifted = history.drifted or moment
            elif (cleared := self._empty.get(history)) and cleared.by_hand:
                history.zeroed = [*history.zeroed[: MASKED_STEPS - 1], cleared]
        if len(self.series) < MOST_KEPT:
            series = self.series.setdefault(optimizer.created, OptimizerSeries(step, event.name))
            series.longest = max(series.longest, updates)
            before = {history.stepped_by for history in moved} - {None, optimizer}
            series.successors += event.stateful and any(
                each and each.created == optimizer.created for each in before
            )
        for history in moved:
            history.stepped, history.stepped_by = history.applied, optimizer
        self._repeated, self._empty = set(), {}
