"""Questions about a pass's data flow. Each takes linear time and no recursion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from gradcli.diagnose.passes.escapes import reentries
from gradcli.diagnose.source import site
from gradcli.facts.trace import Parameter, Trace, Value, in_forward

SUSPICION = {"detached": 0, "non-differentiable": 1, "no-grad": 2}
"""Of several cuts, the likeliest accident comes first. A `no_grad` block is usually meant."""


def reach(starts: Iterable[Value], onward: Callable[[Value], Iterable[Value]]) -> dict[Value, None]:
    """All that can be reached from `starts`, nearest first."""
    queue = list(dict.fromkeys(starts))
    seen = dict.fromkeys(queue)
    for value in queue:
        for other in onward(value):
            if other not in seen:
                seen[other] = None
                queue.append(other)
    return seen


class Flow:
    def __init__(self, facts: Trace) -> None:
        self.facts = facts

    @cached_property
    def parameter_of(self) -> dict[Value, Parameter]:
        return {
            parameter.value: parameter for parameter in self.facts.parameters if parameter.value
        }

    @cached_property
    def _reentries(self) -> dict[Value, list[Value]]:
        return reentries(self.facts)

    def sources(self, value: Value) -> Sequence[Value]:
        """Where a value's numbers came from. How a parameter was initialised does not count."""
        if value.parameter:
            return [source for source in value.sources if source.time >= self.facts.start] or (
                value.sources if value.time >= self.facts.start else ()
            )
        return (*value.sources, *self._reentries.get(value, ()))

    def differentiated(self, starts: Iterable[Value]) -> dict[Value, None]:
        """The values that a gradient of `starts` flows back to."""
        return reach(starts, lambda v: () if v.cut or v.leaf or not v.live else v.sources)

    @cached_property
    def reached(self) -> dict[Value, None]:
        return self.differentiated(self.facts.roots)

    @cached_property
    def cut_for(self) -> dict[Value, Value | None]:
        """For each value that the loss was computed from, the first cut on its least-cut path."""
        result: dict[Value, Value | None] = {}
        cuts: list[Value] = []

        def flood(starts: Iterable[Value], cut: Value | None) -> None:
            def onward(value: Value) -> list[Value]:
                return [] if value.cut else [s for s in self.sources(value) if s not in result]

            for value in reach((start for start in starts if start not in result), onward):
                result[value] = cut
                if value.cut:
                    cuts.append(value)

        flood(self.facts.roots, None)
        while cuts:
            layer = sorted(cuts, key=self._suspicion)
            cuts.clear()
            for cut in layer:
                flood(self.sources(cut), cut)
        return result

    def _suspicion(self, cut: Value) -> tuple[bool, int, int]:
        return cut.time < self.facts.start, SUSPICION[cut.cut or "no-grad"], -cut.time

    @cached_property
    def consumers(self) -> dict[Value, list[Value]]:
        result = defaultdict(list)
        for value in self.facts.values:
            for source in value.sources:
                result[source].append(value)
        return result

    def toward_loss(self, value: Value) -> list[Value]:
        """The consumers of a value that the loss was computed from."""
        return [user for user in self.consumers[value] if user in self.cut_for]

    def first_cuts(self, starts: Iterable[Value]) -> list[Value]:
        """Every cut that stands between these values and the loss, nearest first."""

        def onward(value: Value) -> list[Value]:
            return [] if value.cut and not value.parameter else self.toward_loss(value)

        return [value for value in reach(starts, onward) if value.cut and not value.parameter]

    @cached_property
    def _ends(self) -> dict[Value, tuple[int, int, Value]]:
        ends: dict[Value, tuple[int, int, Value]] = {}
        for value in reversed(self.facts.values):
            if value in self.cut_for:
                continue
            users = self.consumers[value]
            if value in self.facts.outputs:
                own = (3, value.time, value)
            elif value.live and not users:
                own = (2, value.time, value)
            else:  # a value that goes on only to be logged is dropped before the logging line
                logging = any(site(u.stack) == site(value.stack) for u in users)
                own = (int(value.live and not logging), value.time, value)
            later = [ends[user] for user in users if user in ends]
            ends[value] = max([own, *later], key=lambda end: end[:2])
        return ends

    def dropped(self, value: Value) -> Value | None:
        """Where the results of a value that never reaches the loss come to an end."""
        users = [
            user
            for user in self.consumers[value]
            if user.live or not user.stack or in_forward(user.stack)
        ]
        ends = [self._ends[user] for user in users if user in self._ends and not user.parameter]
        return max(ends, key=lambda end: end[:2])[2] if ends else None
