"""Questions about a pass's data flow. Each takes linear time and no recursion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from gradcli.diagnose.pass_rules.escapes import reentries
from gradcli.facts import ops
from gradcli.facts.stacks import site
from gradcli.facts.trace import (
    Parameter,
    Trace,
    Value,
    differentiated,
    reach,
)

SUSPICION = {"detached": 0, "non-differentiable": 1, "no-grad": 2}
"""Of several cuts, the likeliest accident comes first. A `no_grad` block is usually meant."""
NO_LAYERS = ops.BROADCASTS | ops.JOINS


class Flow:
    """A trace, with the answers about its data flow that several rules share."""

    def __init__(
        self, trace: Trace, excused: Collection[str] = (), reads_scalars: bool = False
    ) -> None:
        """`excused` names the parameters that were not to get a gradient from this backward.

        `reads_scalars` uses the numbers that `--terms` keeps, on which no verdict may depend.
        """
        self.trace, self.reads_scalars = trace, reads_scalars
        self.lacking = [p for p in trace.with_status("none") if p.name not in excused]
        self.live_terms: set[object] = set()  # the terms that gave a gradient
        self._history: dict[Value, bool] = {}

    @cached_property
    def parameter_of(self) -> dict[Value, Parameter]:
        return {
            parameter.value: parameter for parameter in self.trace.parameters if parameter.value
        }

    @cached_property
    def _reentries(self) -> dict[Value, list[Value]]:
        return reentries(self.trace, proven=False)

    def sources(self, value: Value) -> Sequence[Value]:
        """Where a value's numbers came from. How a parameter was initialised does not count."""
        if value.parameter:
            return [source for source in value.sources if source.time >= self.trace.start] or (
                value.sources if value.time >= self.trace.start else ()
            )
        return (*value.sources, *value.entered, *self._reentries.get(value, ()))

    @cached_property
    def reached(self) -> dict[Value, None]:
        return differentiated(self.trace.roots)

    @cached_property
    def trained_out_of_sight(self) -> list[Value]:
        """The parameters that have a gradient, if none has a path that the trace shows."""
        trained = [p.value for p in self.trace.with_status("ok") if p.value]
        return [] if any(value in self.reached for value in trained) else trained

    @cached_property
    def _entries(self) -> dict[Value, list[Value]]:
        return reentries(self.trace, proven=True)

    def data_sources(self, value: Value) -> Sequence[Value]:
        """Without what only chose the code that ran."""
        sources = () if value.parameter and not value.cut else value.sources
        return (*sources, *(value.entered or self._entries.get(value, ())))

    @cached_property
    def _data_users(self) -> dict[Value, list[Value]]:
        result = defaultdict(list)
        for value in self.trace.values:
            for source in self.data_sources(value):
                result[source].append(value)
        return result

    def data_users(self, value: Value) -> list[Value]:
        return [user for user in self._data_users[value] if user in self.cut_for]

    def leaves_torch(self, cut: Value) -> bool:
        """Its numbers go straight on to NumPy, for which torch demands a `.detach()`."""
        onward = reach(
            [cut], lambda v: [u for u in self.consumers[v] if u.kind in ops.KEEPS_NUMBERS]
        )
        return any(u.op in ("numpy", "__array__") for v in onward for u in self.consumers[v])

    def has_history(self, value: Value) -> bool:
        """It was computed from a parameter, with or without a gradient."""
        if value not in self._history:
            known = self._history
            fresh = reach(
                [value], lambda v: () if v in known or v.requires_grad or v.cut else v.sources
            )
            for each in sorted(fresh, key=lambda v: v.time):
                own = each.requires_grad or each.parameter or bool(each.cut)
                known.setdefault(each, own or any(known.get(s, False) for s in each.sources))
        return self._history[value]

    def trained_behind(self, cuts: Iterable[Value]) -> list[str]:
        """The parameters that these cuts take a gradient from, and that still get one."""
        upstream = differentiated(source for cut in cuts for source in cut.sources)
        found = (p for value, p in self.parameter_of.items() if value in upstream)
        return [p.name for p in found if p.row.status == "ok" and p.value in self.reached]

    @cached_property
    def losses(self) -> list[Value]:
        """A projection stands in for a loss that was not shown. Then only scalars count."""
        trace = self.trace
        return (
            [each for each in trace.outputs if not each.shape] if trace.projected else trace.roots
        )

    @cached_property
    def loss_part(self) -> dict[Value, None]:
        """What the loss computes from the results of the last layers."""
        start = self.trace.start
        return reach(self.losses, lambda v: () if v.time < start or self.is_layer(v) else v.sources)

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

        flood(self.trace.roots, None)
        while cuts:
            layer = sorted(cuts, key=self._suspicion)
            cuts.clear()
            for cut in layer:
                flood(self.sources(cut), cut)
        return result

    def _suspicion(self, cut: Value) -> tuple[bool, int, int]:
        return cut.time < self.trace.start, SUSPICION[cut.cut or "no-grad"], -cut.time

    @cached_property
    def consumers(self) -> dict[Value, list[Value]]:
        result = defaultdict(list)
        for value in self.trace.values:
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
    def _weights(self) -> set[Value]:
        found = {value for value in self.parameter_of if value.leaf}
        for value in self.trace.values:
            derived = False
            for source in value.sources:
                if source.parameter or source in found:
                    derived = True
                elif source.requires_grad or source.size != 1:
                    break
            else:
                if derived:
                    found.add(value)
        return found

    def is_weight(self, value: Value) -> bool:
        """A parameter, or what is computed from parameters alone, such as its transpose."""
        return value.parameter or value in self._weights

    def is_layer(self, value: Value) -> bool:
        """The result of applying weights to data, other than element by element."""
        if len(value.sources) < 2 or value.kind in NO_LAYERS or value.size == 1:
            return False
        return len(set(map(self.is_weight, value.sources))) == 2

    @cached_property
    def _ends(self) -> dict[Value, tuple[int, int, Value]]:
        """For each value off the way to the loss, the best place to say that its results end."""
        ends: dict[Value, tuple[int, int, Value]] = {}
        for value in reversed(self.trace.values):
            if value in self.cut_for or value.parameter:
                continue
            users = self.consumers[value]
            found = [ends[user] for user in users if user in ends and self._uses(user, value)]
            if value in self.trace.outputs:
                found.append((3, value.time, value))
            elif value.requires_grad and not users and (value.in_call or not self.is_weight(value)):
                found.append((2, value.time, value))
            elif not self.is_weight(value):  # what is only logged ends before the logging line
                logged = any(site(user.stack) == site(value.stack) for user in users)
                found.append((int(value.requires_grad and not logged), value.time, value))
            if found:
                ends[value] = max(found, key=lambda end: end[:2])
        return ends

    def _uses(self, user: Value, value: Value) -> bool:
        """To log a weight, or to keep an average of it, is no use of it."""
        if user.requires_grad or user.in_call or self.is_weight(user) or not self.is_weight(value):
            return True
        return any(s in self.cut_for and not self.is_weight(s) for s in user.sources)

    def dropped(self, value: Value) -> Value | None:
        """Where the results of a parameter that never reaches the loss come to an end."""
        users = [u for u in self.consumers[value] if u in self._ends and self._uses(u, value)]
        return max((self._ends[u] for u in users), key=lambda end: end[:2])[2] if users else None
