"""Each way in which one step of two runs can differ, in the order in which a step meets them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy

from gradcli.diagnose import thresholds
from gradcli.diagnose.compare.alignment import optimizer_state
from gradcli.diagnose.compare.batches import batch_difference
from gradcli.diagnose.compare.gaps import GradientGap, distance, pooled_gap
from gradcli.errors import count, listing, shape_text
from gradcli.facts.digests import Array, PassDigest, StepDigest, UpdateDigest
from gradcli.facts.stacks import Stack, location
from gradcli.report.comparison import DifferenceKind, FirstDifference
from gradcli.report.names import describe

STREAMS = {"cpu": "torch's generator", "numpy": "NumPy's generator", "python": "`random`"}


@dataclass
class StepPair:
    """One step of each run, under A's names, with what the steps before have shown."""

    a: StepDigest
    b: StepDigest
    gap: GradientGap
    noise: float = 0.0  # the gap that rounding has caused so far
    drift: dict[str, float] | None = None  # the weights' distances after the last update
    is_resumed: bool = False

    def _found(
        self,
        kind: DifferenceKind,
        message: str,
        notes: list[str],
        help: str = "",
        subjects: list[str] | None = None,
        at: tuple[Stack, Stack] = ((), ()),
    ) -> FirstDifference:
        a, b = (location(tuple(f for f in stack if not f.library) or stack) for stack in at)
        steps = self.a.step, self.b.step
        return FirstDifference(*steps, kind, message, subjects or [], a, b, notes, help)

    def in_state(self) -> Iterator[FirstDifference]:
        """These are differences even if the gradients agree."""
        return filter(None, (self.weights(), self.optimizer_state(), self.settings()))

    def in_inputs(self) -> Iterator[FirstDifference]:
        """These only explain gradients that differ. Without that effect, they do not matter."""
        return filter(None, (self.mode(), self.batch(), self.random_state()))

    def weights(self) -> FirstDifference | None:
        a, b = self.a, self.b
        if unpaired := [n for n in a.shapes | b.shapes if a.shapes.get(n) != b.shapes.get(n)]:
            shapes = [side.shapes.get(unpaired[0]) for side in (a, b)]
            ours, theirs = ("missing" if each is None else shape_text(each) for each in shapes)
            note = f"`{unpaired[0]}` is {ours} in A, and {theirs} in B"
            return self._found("weights", "the models have other parameters", [note], "", unpaired)
        names = [name for name in a.weights if name in b.weights and self._weight_differs(name)]
        if not names:
            return None
        gap = pooled_gap({name: a.weights[name] for name in names}, b.weights)
        which = "all parameters" if len(names) == len(a.shapes) > 1 else describe(names)
        notes = [f"in {which}, the weights are {_percent(gap)} apart"]
        if self.drift is not None:
            help = "something writes to them between the last update and this step"
        elif self.is_resumed:
            help = "save and load `model.state_dict()` with the checkpoint"
        else:
            help = (
                "call `torch.manual_seed` before the model is built; "
                "if one run was resumed, --max-steps must let the other reach that step"
            )
        return self._found("weights", "the weights differ", notes, help, names)

    def _weight_differs(self, name: str) -> bool:
        x, y = self.a.weights[name], self.b.weights[name]
        drift = 0.0 if self.drift is None else self.drift.get(name, math.inf)
        return distance(x, y) > thresholds.SAME_WEIGHTS * distance(x, 0 * x) + 10 * drift

    def _updates(self) -> tuple[UpdateDigest, UpdateDigest] | None:
        return (self.a.updates[0], self.b.updates[0]) if self.a.updates and self.b.updates else None

    def optimizer_state(self) -> FirstDifference | None:
        if not (updates := self._updates()) or updates[0].name != updates[1].name:
            return None
        states = optimizer_state(self.a), optimizer_state(self.b)
        names, note = self._state_difference(updates[0].name, *states)
        if not names:
            return None
        help = "save and load `optimizer.state_dict()` with the checkpoint"
        return self._found(
            "optimizer-state",
            "the optimizer's state differs",
            [note],
            help if self.drift is None else "one run makes its optimizer anew, or edits its state",
            names,
            (updates[0].created, updates[1].created),
        )

    def _state_difference(
        self, optimizer: str, a: dict[tuple[str, str], Array], b: dict[tuple[str, str], Array]
    ) -> tuple[list[str], str]:
        for own, other, labels in ((b, a, "BA"), (a, b, "AB")):
            having = {name for name, _ in own} | self.a.sharded | self.b.sharded
            lacking = [n for n, _ in other if n not in having and n in self.a.shapes]
            if names := list(dict.fromkeys(lacking)):
                note = (
                    f"{labels[0]}'s {optimizer} has no state for {count(len(names), 'parameter')}"
                )
                if steps := other.get((names[0], "step"), numpy.zeros(1))[0]:
                    note += f"; {labels[1]}'s has made {count(int(steps), 'step')}"
                return names, note
        limit = thresholds.SAME_UPDATE + thresholds.JUMP * self.noise
        for key in dict.fromkeys(key for _, key in a):
            ours = {k: each for k, each in a.items() if k[1] == key and k in b}
            if ours and limit < (gap := pooled_gap(ours, b)) < math.inf:
                names = [k[0] for k in ours if distance(a[k], b[k])]
                first = a[names[0], key], b[names[0], key]
                if key == "step":
                    return names, f"A's has made {first[0][0]:.0f} steps, and B's {first[1][0]:.0f}"
                return names, f"its `{key}` differs by {_percent(gap)}"
        return [], ""

    def settings(self) -> FirstDifference | None:
        if not (updates := self._updates()):
            return None
        at = updates[0].created, updates[1].created
        ours, theirs = (sorted({each.name for each in side.updates}) for side in (self.a, self.b))
        if ours != theirs:
            note = f"A uses {', '.join(ours)}, and B uses {', '.join(theirs)}"
            return self._found("settings", "the optimizers differ", [note], at=at)
        a, b = (
            {n: s for u in side.updates for n, s in u.settings.items()} for side in (self.a, self.b)
        )
        changes: dict[str, list[str]] = {}
        for name in a.keys() & b.keys():
            for key in a[name].keys() & b[name].keys():
                if not _same_setting(a[name][key], b[name][key]):
                    note = (
                        f"`{key}` is {_shown(a[name][key])} in A, and {_shown(b[name][key])} in B"
                    )
                    changes.setdefault(note, []).append(name)
        if not changes:
            return None
        names = [name for name in a if any(name in each for each in changes.values())]
        notes = [
            note if len(own) == len(a) else f"{note}, for {describe(sorted(own))}"
            for note, own in sorted(changes.items())[:4]
        ]
        is_rate = self.is_resumed and any(note.startswith("`lr`") for note in notes)
        help = "save and load `scheduler.state_dict()` with the checkpoint" if is_rate else ""
        return self._found("settings", "the optimizer's settings differ", notes, help, names, at)

    def _first_passes(self) -> tuple[PassDigest, PassDigest]:
        return next(iter(self.a.passes), PassDigest()), next(iter(self.b.passes), PassDigest())

    def _at_the_call(self) -> tuple[Stack, Stack]:
        a, b = self._first_passes()
        return a.called_at, b.called_at

    def mode(self) -> FirstDifference | None:
        a, b = (
            {k: v for p in s.passes for k, v in p.in_eval_mode.items()} for s in (self.a, self.b)
        )
        if not (self.a.passes and self.b.passes) or Counter(a.values()) == Counter(b.values()):
            return None
        notes, subjects = [], list[str]()
        for own, other, labels in (a, b, "AB"), (b, a, "BA"):
            if Counter(own.values()) - Counter(other.values()):
                names = [name for name in own if name not in other] or list(own)
                what = "the whole model" if "" in names else listing(names)
                notes.append(
                    f"{what}: in eval mode in {labels[0]}, and in train mode in {labels[1]}"
                )
                subjects += filter(None, names)
        help = "call `model.train()` after a validation, or after loading a checkpoint"
        return self._found("mode", "the mode differs", notes, help, subjects, self._at_the_call())

    def batch(self) -> FirstDifference | None:
        if (note := batch_difference(self.a, self.b, self.noise)) is None:
            return None
        help = "restore the position in the data, and the random state that orders it"
        help = help if self.is_resumed else ""
        return self._found("batch", "the batch differs", [note], help, at=self._at_the_call())

    def random_state(self) -> FirstDifference | None:
        a, b = (each.random_states for each in self._first_passes())
        if not (streams := [name for name in a if b.get(name, a[name]) != a[name]]):
            return None
        names = " and ".join(STREAMS.get(name, f"the generator of {name}") for name in streams)
        note = f"the forward pass draws from {names}, whose state differs"
        if self.is_resumed:
            help = "save `torch.get_rng_state()` with the checkpoint, and restore it last"
        else:
            help = "one run has another seed, or has drawn more numbers before this step"
        at = self._at_the_call()
        return self._found("random-state", "the random state differs", [note], help, at=at)

    def computation(self, in_forward: bool) -> FirstDifference:
        """The gradients differ, though all that the step was given agrees."""
        a, b, gap = self.a, self.b, self.gap
        norms = a.norm, b.norm
        notes = []
        if in_forward:
            notes.append(f"the loss is {a.loss:.6g} in A, and {b.loss:.6g} in B")
        if factor := self.factor:
            about = "" if gap.residual < thresholds.SAME_UPDATE else "about "
            notes.append(f"B's gradients are {about}{factor:.3g} times A's")
        else:
            apart = abs(norms[0] - norms[1]) / (max(norms) or 1.0)
            notes.append(
                f"the gradients are about {_percent(gap.overall)} apart, "
                f"and their norms {_percent(apart)}"
            )
        largest = max(gap.by_parameter.values(), default=0.0)
        names = [name for name, each in gap.by_parameter.items() if each > largest / 100]
        for label, own, other in (("A", a, b), ("B", b, a)):
            if lacking := [name for name in other.norms if name not in own.norms]:
                notes.append(f"{label} has no gradient for {describe(lacking)}")
        notes += self._circumstances()
        kind: DifferenceKind = "forward" if in_forward else "backward"
        at = self._first_passes()
        found = self._found(
            kind, f"the {kind} pass differs", notes, "", names, (at[0].loss_at, at[1].loss_at)
        )
        return replace(found, help=self._help_for_parts())

    @property
    def factor(self) -> float | None:
        """The number that turns A's gradients into B's, if one explains most of the gap."""
        gap = self.gap
        is_constant = gap.residual < thresholds.CONSTANT_FACTOR * gap.overall
        is_rough = gap.residual < thresholds.GROSS_GAP and not 2 / 3 < abs(gap.factor) < 1.5
        return gap.factor if gap.factor and (is_constant or is_rough) else None

    def _circumstances(self) -> Iterator[str]:
        a, b = self.a, self.b
        if len(a.passes) != len(b.passes) and a.passes and b.passes:
            yield f"A has {_layout(a)}, and B has {_layout(b)}"
        if not (a.passes and b.passes):
            yield "the batch, the mode and the random state of this step were not seen"
        if a.dtypes != b.dtypes:
            yield f"A computes in {listing(sorted(a.dtypes))}, and B in {listing(sorted(b.dtypes))}"

    def _help_for_parts(self) -> str:
        if len(self.a.passes) == len(self.b.passes) or not (self.a.passes and self.b.passes):
            return ""
        if self.drift is not None:  # earlier steps have agreed in spite of that
            return ""
        if any(each.random_states for each in self._first_passes()):
            return "a batch in parts draws other random numbers; set dropout to 0 to compare them"
        if self.factor:
            return "divide each part's loss by the number of parts; DDP averages over ranks itself"
        return (
            "parts add up to one batch only if each sums its loss and divides by the count of "
            "the whole batch, and if no layer mixes samples, as BatchNorm does"
        )

    def update(self) -> FirstDifference | None:
        a, b = self.a, self.b
        limit = thresholds.SAME_UPDATE + thresholds.JUMP * max(self.noise, self.gap.size)
        names = [
            name
            for name in a.weights.keys() & b.weights.keys()
            if (name in self.gap.by_parameter or not a.norms.get(name))
            and _update_gap(*self._moves(name), a.weights[name]) > limit
        ]
        if not names:
            return None
        names = [name for name in a.weights if name in names]
        moves = [numpy.concatenate(each) for each in zip(*map(self._moves, names))]
        ours, theirs = (distance(each, 0 * each) for each in moves)
        if ours and theirs:
            notes = [f"B moves {describe(names)} {theirs / ours:.3g} times as far as A does"]
        else:
            notes = [f"{'B' if ours else 'A'} does not move {describe(names)}"]
        if a.clips != b.clips:
            ours_, theirs_ = (", ".join(side.clips) or "not at all" for side in (a, b))
            notes.append(f"A clips its gradients {ours_}, and B {theirs_}")
        updates = self._updates()
        at = (updates[0].stepped_at, updates[1].stepped_at) if updates else ((), ())
        return self._found("update", "the update differs", notes, "", names, at)

    def _moves(self, name: str) -> tuple[Array, Array]:
        a, b = (s.updated.get(name, s.weights[name]) - s.weights[name] for s in (self.a, self.b))
        return a, b

    def drift_after(self) -> dict[str, float]:
        """How far apart the weights are when the step is over."""
        a, b = (side.weights | side.updated for side in (self.a, self.b))
        is_indirect = self.a.updated.keys().isdisjoint(self.a.weights)  # through master weights
        names = () if is_indirect and self.a.updates else a.keys() & b.keys()
        return {name: distance(a[name], b[name]) for name in names}


def _update_gap(a: Array, b: Array, weights: Array) -> float:
    """The median over elements, since Adam magnifies the rounding of those near zero."""
    size = numpy.maximum(abs(a), abs(b))
    beyond_rounding = numpy.maximum(abs(a - b) - 2 * numpy.spacing(abs(weights) + size), 0)
    gaps = beyond_rounding[size > 0] / size[size > 0]
    return float(numpy.median(gaps)) if len(gaps) else 0.0


def _same_setting(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same_setting, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=thresholds.SAME_SETTING)
    return bool(a == b)


def _shown(setting: Any) -> str:
    return f"{setting:.7g}" if isinstance(setting, float) else str(setting)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.02 else f"{100 * share:.2g}%"


def _layout(step: StepDigest) -> str:
    passes = count(len(step.passes) // step.ranks, "backward pass")
    return passes if step.ranks == 1 else f"{passes} on each of {step.ranks} ranks"
