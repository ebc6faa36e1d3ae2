"""Where two passes first differ, by the numbers that they compute and not by their names or order.

Two ways of writing one thing differ for a few ops, and then meet again. So a value counts as lost
only if the other pass has nothing like it, nor like anything that is made from it.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property

from gradcli.diagnose.pass_rules.cuts import place_of
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.wording import op_text
from gradcli.facts import ops
from gradcli.facts.stacks import Stack, location
from gradcli.facts.trace import Fingerprints, Trace, Value, reach
from gradcli.report.comparison import Divergence
from gradcli.report.model import Location

LAYOUT = ops.RESHAPES | ops.KEEPS_NUMBERS | {"unflatten", "movedim", "swapaxes", "flip", "roll"}
LAYOUT -= {"getitem"}


class _Side:
    """One of the two passes that are matched by their values' fingerprints."""

    other: _Side

    def __init__(self, trace: Trace, fingerprints: Fingerprints, tolerance: float) -> None:
        self.flow, self.fingerprints, self.tolerance = Flow(trace), fingerprints, tolerance
        self.values = [
            v for v in trace.values if v in self.flow.cut_for and v in fingerprints.values
        ]
        self._ranked = sorted(self.values, key=self._rank)
        self._insides = sorted(fingerprints.insides)
        self._ranks = list(map(self._rank, self._ranked))

    def _rank(self, value: Value) -> tuple[int, float]:
        return self.fingerprints.values[value][:2]

    def twins(self, value: Value) -> list[Value]:
        """The other side's values with the same numbers, in any order."""
        mine, other, slack = self.fingerprints.values[value], self.other, 1 + 2 * self.tolerance
        low = bisect_left(other._ranks, (mine.size, mine.rms / slack))
        near = other._ranked[low : bisect_right(other._ranks, (mine.size, mine.rms * slack))]
        return [v for v in near[:500] if mine.gap(other.fingerprints.values[v]) <= self.tolerance]

    def _is_a_step_of_theirs(self, value: Value) -> bool:
        """The other side computes it too, inside a fused op."""
        mine, insides, slack = (
            self.fingerprints.values[value],
            self.other._insides,
            1 + 2 * self.tolerance,
        )
        low, high = (bisect_left(insides, (mine.size, mine.rms * n)) for n in (1 / slack, slack))
        return any(mine.gap(each) <= self.tolerance for each in insides[low : high + 1][:500])

    @cached_property
    def matched(self) -> dict[Value, list[Value]]:
        return {value: twins for value in self.values if (twins := self.twins(value))}

    def _tells(self, value: Value) -> bool:
        """A constant or a single number could match by chance."""
        mine = self.fingerprints.values[value]
        return value.floating and mine.size > 1 and mine.low != mine.high

    @cached_property
    def lost(self) -> list[Value]:
        trace = self.flow.trace
        shared = {v for v in self.values if v in self.matched or self._is_a_step_of_theirs(v)}
        met = reach(filter(self._tells, shared), lambda value: value.sources)
        from_data = reach(trace.inputs, self.flow.consumers.__getitem__) if trace.inputs else None
        lost = [v for v in self.values if v not in met and v not in shared]
        return [
            v for v in lost if v.requires_grad and (from_data is None or v in from_data)
        ] or lost

    def forward(self) -> Value | None:
        ends = (*self.flow.trace.outputs, *self.flow.trace.roots)
        return self.lost[0] if self.lost else next(iter(ends), None)

    def behind(self, start: Value, theirs: Value) -> Value:
        """Both sides run the same op, so what differs may be an operand from earlier."""
        for mine, other in zip(start.sources, theirs.sources):
            if mine in self.values and mine not in self.matched:
                unlike = reach([mine], self._sources(lambda v: v not in self.matched))
                return min((v for v in unlike if v.sources or v is mine), key=lambda v: v.time)
            alike = other in self.matched.get(mine, ()) and mine.shape == other.shape
            if alike and not self._same_order(mine, [other]):
                moved = reach([mine], self._sources(self._is_reordered))
                return min(moved, key=lambda value: value.time)
        return start

    def _sources(self, wanted: Callable[[Value], bool]) -> Callable[[Value], Iterable[Value]]:
        return lambda value: [
            s for s in value.sources if s in self.fingerprints.values and wanted(s)
        ]

    def _is_reordered(self, value: Value) -> bool:
        alike = [v for v in self.matched.get(value, ()) if v.shape == value.shape]
        return (value.kind in LAYOUT or bool(alike)) and not self._same_order(value, alike)

    def _same_order(self, value: Value, twins: list[Value]) -> bool:
        mine, theirs = self.fingerprints.values[value], self.other.fingerprints.values
        return any(abs(mine.order - theirs[v].order) <= 10 * self.tolerance for v in twins)

    def backward(self, tolerance: float, wrong: list[str]) -> Value | None:
        """`wrong` names the parameters whose gradients differ."""
        mine, theirs = self.fingerprints.gradients, self.other.fingerprints.gradients
        right: list[Value] = []
        differing = []
        for value, twins in self.matched.items():
            twins = [twin for twin in twins if twin.requires_grad and twin in theirs]
            if value in mine and any(mine[value].gap(theirs[t]) <= tolerance for t in twins):
                if mine[value].rms:
                    right.append(value)
            elif (
                twins and value.requires_grad and (value in mine or value not in self.flow.reached)
            ):
                differing.append(value)
        past = reach(right, self.flow.toward_loss)  # what a right gradient has come through
        weights = [p.value for p in self.flow.trace.parameters if p.name in wrong and p.value]
        if all(value in past for value in differing):
            # A small branch can be wrong, and add too little to spoil the gradient before it.
            behind = reach(weights, self.flow.toward_loss)
            past = reach((value for value in right if value in behind), self.flow.toward_loss)
            differing = [value for value in differing if value in behind]
        suspects = [value for value in differing if value not in past][-1:] or weights
        onward = reach(suspects, lambda v: () if v in past else self.flow.toward_loss(v))
        between = sorted((v for v in onward if v not in suspects), key=lambda value: value.time)
        return max(between, key=self._suspicion, default=None)

    def _suspicion(self, value: Value) -> tuple[bool, ...]:
        twins = self.matched.get(value, [])
        stops = bool(value.cut and value.floating) and not value.inside_function
        shared = any(twin.cut or twin.opaque for twin in twins)
        return (
            stops and not shared,
            value.opaque or bool(value.hooked),
            value.kind in ops.STEPS,
            value.requires_grad and any(twin.cut for twin in twins),
            not twins and not value.inside_function,
        )

    def place(self, value: Value | None, backward: bool) -> Location | None:
        stack: Stack = () if value is None else (backward and value.hooked) or place_of(value)
        return location(stack)

    def words(self, value: Value | None) -> str:
        module = value and self.fingerprints.modules.get(value)
        return op_text(value.op) + (f" in `{module}`" if module else "") if value else ""


def first_divergence(
    a: tuple[Trace, Fingerprints],
    b: tuple[Trace, Fingerprints],
    forward_gap: float | None,
    noise: float,
    wrong: tuple[list[str], list[str]],
) -> Divergence:
    """`forward_gap` is that of the outputs, None if they agree. `noise` is what rounding gives."""
    tolerance = noise if forward_gap is None else min(max(forward_gap / 100, noise / 50), noise)
    first, second = _Side(*a, tolerance), _Side(*b, tolerance)
    first.other, second.other = second, first
    if forward_gap is None:
        ours, theirs = first.backward(noise, wrong[0]), second.backward(noise, wrong[1])
    else:
        ours, theirs = first.forward(), second.forward()
        if ours and theirs and ours.kind == theirs.kind:
            ours, theirs = first.behind(ours, theirs), second.behind(theirs, ours)
    backward = forward_gap is None
    return Divergence(
        "backward" if backward else "forward",
        first.place(ours, backward),
        second.place(theirs, backward),
        op_a=first.words(ours),
        op_b=second.words(theirs),
    )
