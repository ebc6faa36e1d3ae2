"""What changed between two steps, of one report or of two."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradcli.diagnose.compare.tolerance import NOISE_MARGIN, Tolerance
from gradcli.errors import GradcliError, listing
from gradcli.report.comparison import Change, Comparison
from gradcli.report.dump import Dump, InMemory
from gradcli.report.model import Finding, GradStats, ParameterRow, Report, Step, TensorRow
from gradcli.report.names import unwrapped

SETTINGS = ("seed", "input", "target", "loss", "mode", "device", "tf32", "model", "script")
SPEC_SETTINGS = (
    "inputs",
    "batch",
    "target",
    "output",
    "grad_output",
    "autocast",
    "passes",
    "weights",
    "args",
)

LONGEST_SETTING = 70  # characters that a note shows
FEWEST_TO_CORRELATE = 8  # elements
CORRELATED = 0.99  # as two gradients that are only rounding error never are

Row = ParameterRow | TensorRow
Noise = Callable[[], Mapping[str, float]]
"""Measures the rounding error of each gradient. It is called only if a verdict depends on that."""


@dataclass
class Side:
    """One step of a report, with its gradient tensors if they were saved."""

    label: str
    report: Report
    step: Step
    dump: Dump | InMemory | None = None

    @property
    def findings(self) -> dict[Any, Finding]:
        """By code and parameters: a refactor moves lines, and leaves the fault."""
        return {
            (found.code, frozenset(map(unwrapped, found.subjects))): found
            for found in self.report.findings
            if found.step <= self.step.step
            and (found.last_step is None or self.step.step <= found.last_step)
        }


def pick_step(report: Report, number: int | None, label: str) -> Step:
    if not report.steps:
        raise GradcliError(f"{label} has no recorded step", "its run saw no backward pass")
    for step in reversed(report.applied_steps if number is None else report.steps):
        if number in (None, step.step):
            return step
    numbers = [str(step.step) for step in report.steps]
    whole = len(numbers) > 2 and report.steps[-1].step == len(numbers) - 1
    have = f"0 to {numbers[-1]}" if whole else listing(numbers, most=24)
    raise GradcliError(f"{label} has no step {number}", f"it has {have}")


def compare(a: Side, b: Side, tolerance: Tolerance, noise: Noise | None = None) -> Comparison:
    with_tensors = bool(a.dump and b.dump)
    grads = (row.grad for row in a.step.parameters if row.grad and row.status == "ok")
    comparer = _Comparer(a, b, tolerance, tolerance.floor(map(_largest, grads)), noise)
    old, new = _by_name(a.step.parameters, b.step.parameters)
    parameters = comparer.changes(old, new, with_tensors)
    tensors = comparer.changes(
        _by_occurrence(a.step.tensors), _by_occurrence(b.step.tensors), False
    )
    if all(row.change in ("added", "removed") for row in parameters or tensors):
        raise GradcliError(
            f"{a.label} and {b.label} have no parameter in common", "compare runs of one model"
        )
    if not any(row.norm_a is not None or row.norm_b is not None for row in parameters + tensors):
        raise GradcliError(
            "neither side has a measured gradient to compare", "`gradcli check` says why"
        )
    before, after = a.findings, b.findings
    result = Comparison(
        a.label,
        b.label,
        _differences(a.report.source, b.report.source),
        "",
        with_tensors,
        parameters,
        tensors,
        [found for key, found in after.items() if key not in before],
        [found for key, found in before.items() if key not in after],
    )
    result.factor = comparer.factor(parameters)
    if with_tensors:
        result.gradient_gap = _gap(parameters)
    if comparer.too_small:
        result.differences.append(
            "these gradients are too small beside the others to tell a difference from rounding: "
            + listing(comparer.too_small)
        )
    result.judge()
    return result


def dtypes_of(*sides: Side) -> set[str]:
    """All that their gradients were computed in."""
    found = {row.dtype for side in sides for row in side.step.parameters}
    for source in (side.report.source for side in sides):
        found |= {str(source.get("spec", {}).get("autocast"))}
    if any(map(_used_tf32, sides)):
        found.add("tf32")
    return found


def _used_tf32(side: Side) -> bool:
    """cuDNN's switch is on by default, and matters only to convolutions and recurrent layers."""
    source = side.report.source
    if source.get("device") == "cpu":
        return False
    switches = source.get("tf32", {})
    has_kernels = any(len(r.shape) > 2 or "weight_hh_l" in r.name for r in side.step.parameters)
    return bool(switches.get("matmul") or (switches.get("convolution") and has_kernels))


def _gap(rows: list[Change]) -> float | None:
    norms = [(row.norm_a or 0.0, row.norm_b or 0.0, row.cosine or 0.0) for row in rows]
    whole = max(math.hypot(*column) for column in list(zip(*norms))[:2]) if norms else 0.0
    if not 0 < whole < math.inf or any(math.isnan(a + b) for a, b, _ in norms):
        return None
    parts = (
        ((a - b) / whole) ** 2 + 2 * (a / whole) * (b / whole) * (1 - cos) for a, b, cos in norms
    )
    return math.sqrt(sum(parts))


def _by_name(a: list[ParameterRow], b: list[ParameterRow]) -> list[dict[str, Row]]:
    """Without wrapper prefixes, unless that would give two parameters one name."""
    tables: list[dict[str, Row]] = [{unwrapped(row.name): row for row in rows} for rows in (a, b)]
    if len(tables[0]) == len(a) and len(tables[1]) == len(b):
        return tables
    return [{row.name: row for row in rows} for rows in (a, b)]


def _by_occurrence(rows: list[TensorRow]) -> dict[str, Row]:
    table: dict[str, Row] = {}
    for row in rows:
        table[f"{row.label} ({row.kind})" if row.label in table else row.label] = row
    return table


@dataclass
class _Comparer:
    """Compares the rows of two steps."""

    a: Side
    b: Side
    tolerance: Tolerance
    atol: float
    noise: Noise | None
    too_small: list[str] = field(default_factory=list)
    _factors: dict[str, float | None] = field(default_factory=dict)  # from A's gradient to B's

    def changes(self, old: dict[str, Row], new: dict[str, Row], with_tensors: bool) -> list[Change]:
        rows = [self.change(name, old.get(name), new.get(name), with_tensors) for name in old | new]
        for position, row in enumerate(rows):
            row.position = position
        return sorted(rows, key=_weight, reverse=True)

    def change(self, name: str, a: Row | None, b: Row | None, with_tensors: bool) -> Change:
        row = Change(name, "changed")
        if a:
            row.norm_a, row.status_a, row.shape_a = a.norm, a.status, a.shape
        if b:
            row.norm_b, row.status_b, row.shape_b = b.norm, b.status, b.shape
        if row.norm_a and row.norm_b is not None:
            row.ratio = row.norm_b / row.norm_a
        if not (a and b):
            row.change = "added" if b else "removed"
        elif bool(a.grad) != bool(b.grad):
            row.change = "gained" if b.grad else "lost"
        elif a.shape != b.shape or "non-finite" in (a.status, b.status):
            pass
        elif not (a.grad and b.grad) or a.norm is None or b.norm is None:
            row.change = "same" if a.status == b.status else "changed"
        else:
            if with_tensors:
                row.cosine, row.max_abs_diff = self.elementwise(a, b)
            row.change = "same" if self.agree(row, a.grad, b.grad) else "changed"
        return row

    def agree(self, row: Change, a: GradStats, b: GradStats) -> bool:
        """The default `atol` excuses only a difference that may be this gradient's own rounding."""
        excess = self.excess(row, a, b)
        self._factors[row.name] = _factor(row, a, b, max(self.tolerance.rtol, 1e-6))
        if not 0 < excess <= self.atol or self.tolerance.atol is not None:
            return excess <= self.atol
        if self.noise:
            return excess <= NOISE_MARGIN * self.noise().get(row.name, math.inf)
        if a.size >= FEWEST_TO_CORRELATE and a.min is not None and b.min is not None:
            proportional = self._factors[row.name] is not None
            if proportional or abs(row.cosine or 0) > CORRELATED:
                return False
        self.too_small.append(row.name)
        return True

    def excess(self, row: Change, a: GradStats, b: GradStats) -> float:
        """By how much the two are further apart than `rtol` allows."""
        rtol = self.tolerance.rtol
        allowed, rms = rtol * max(_largest(a), _largest(b)), max(a.rms or 0.0, b.rms or 0.0)
        if row.max_abs_diff is not None:
            return row.max_abs_diff - allowed

        def gap(name: str) -> float:
            return abs((getattr(a, name) or 0.0) - (getattr(b, name) or 0.0))

        if a.min is None or b.min is None:  # only a norm was read
            return gap("rms") - self.tolerance.of_norms * rms
        of_elements = max(map(gap, ("min", "max", "first"))) - allowed
        return max(of_elements, max(gap("rms"), gap("mean")) - rtol * rms)

    def factor(self, rows: list[Change]) -> float | None:
        """The number that turns all of A's gradients into B's. Those that are noise have no say."""
        if all(row.change == "same" for row in rows) or any(
            row.change not in ("same", "changed") or "non-finite" in (row.status_a, row.status_b)
            for row in rows
        ):
            return None
        noise = 10 * self.atol
        factors = [
            self._factors.get(row.name) or 0.0
            for row in rows
            if (row.norm_a or 0) > noise * math.sqrt(math.prod(row.shape_a or ()))
        ]
        if not factors or not all(factors):
            return None
        factor, slack = statistics.median(factors), max(self.tolerance.rtol, 1e-6)
        alike = factor and all(abs(each / factor - 1) <= slack for each in factors)
        return factor if alike and abs(factor - 1) > slack else None

    def elementwise(self, a: Row, b: Row) -> tuple[float | None, float]:
        assert self.a.dump and self.b.dump and a.grad and b.grad
        unit_a, unit_b = _largest(a.grad) or 1.0, _largest(b.grad) or 1.0
        product = squares_a = squares_b = difference = 0.0
        for x, y in zip(
            self.a.dump.pieces(a.name, self.a.step.step),
            self.b.dump.pieces(b.name, self.b.step.step),
        ):
            if x.size != y.size:  # one is complex
                return None, math.inf
            difference = max(difference, float(abs(x - y).max()))
            x, y = x / unit_a, y / unit_b
            product += float(x @ y)
            squares_a += float(x @ x)
            squares_b += float(y @ y)
        lengths = math.sqrt(squares_a * squares_b)
        return (max(-1.0, min(1.0, product / lengths)) if lengths else None), difference


def _factor(row: Change, a: GradStats, b: GradStats, slack: float) -> float | None:
    """The number that turns one gradient into the other, as far as their figures show."""
    if not row.ratio or a.min is None or b.min is None:
        return None
    if row.max_abs_diff is not None:
        angle = math.sqrt(2 - 2 * abs(row.cosine or 0))
        return math.copysign(row.ratio, row.cosine or 0) if angle <= slack else None
    for factor, ends in ((row.ratio, (a.min, a.max)), (-row.ratio, (a.max, a.min))):
        pairs = zip((*ends, a.mean, a.first), (b.min, b.max, b.mean, b.first))
        if all(abs(factor * (x or 0) - (y or 0)) <= slack * _largest(b) for x, y in pairs):
            return factor
    return None


def _largest(grad: GradStats) -> float:
    return max(abs(grad.min or 0.0), abs(grad.max or 0.0), grad.rms or 0.0)


def _weight(row: Change) -> tuple[int, float]:
    """A change of kind first, then the distance between the two relative to their size."""
    if row.change == "same":
        return 0, 0.0
    if row.status_a != row.status_b or row.shape_a != row.shape_b or row.status_b == "non-finite":
        return 2, float(row.status_b == "non-finite") + 0.5 * (row.change == "lost")
    ratio = row.ratio or 1.0
    return 1, math.hypot(math.log(ratio), math.acos(1.0 if row.cosine is None else row.cosine))


def _differences(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    found = {key: (a.get(key), b.get(key)) for key in SETTINGS if a.get(key) != b.get(key)}
    spec_a, spec_b = a.get("spec", {}), b.get("spec", {})
    for key in SPEC_SETTINGS:
        if spec_a.get(key) != spec_b.get(key):
            found.setdefault(
                "input" if key == "inputs" else key, (spec_a.get(key), spec_b.get(key))
            )
    return [f"{key} differs: {_contrasted(str(a), str(b))}" for key, (a, b) in found.items()]


def _contrasted(a: str, b: str) -> str:
    """Two texts, of which long ones are cut to the part where they begin to differ."""
    start = 0
    if max(len(a), len(b)) > LONGEST_SETTING:
        unequal = (index for index, (x, y) in enumerate(zip(a, b)) if x != y)
        start = max(next(unequal, min(len(a), len(b))) - LONGEST_SETTING // 3, 0)

    def cut(text: str) -> str:
        end = start + LONGEST_SETTING
        return ("..." if start else "") + text[start:end] + ("..." if text[end:] else "")

    return f"{cut(a)} against {cut(b)}"
