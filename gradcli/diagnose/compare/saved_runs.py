"""Two saved runs, compared over all their steps and in their settings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gradcli.diagnose.compare.gradients import Side, compare
from gradcli.diagnose.compare.tolerance import Tolerance
from gradcli.errors import GradcliError, count, listing
from gradcli.report.comparison import Comparison, FirstDifference, RunSummary
from gradcli.report.model import Point, Report

FIGURES = {"loss": "loss", "grad_norm": "gradient norm"}
SAME_RATE = 1e-6
BARELY = 10  # times the tolerance; a first gap below this may have grown out of rounding


def compare_runs(a: Side, b: Side, tolerance: Tolerance) -> Comparison:
    """Compare the gradients of the two given steps, and find the first step that differs."""
    result = compare(a, b, tolerance)
    run_a, run_b = result.runs = [_summary(a.report), _summary(b.report)]
    result.differences += _other_settings(run_a, run_b)
    curves = _Curves(run_a, run_b, tolerance)
    rows_a, rows_b = ({step.step: step for step in side.report.applied_steps} for side in (a, b))
    for number in curves.common:
        rows = None
        if number in rows_a and number in rows_b:
            with suppress(GradcliError):  # such a step has no gradient to compare
                rows = compare(
                    replace(a, step=rows_a[number]), replace(b, step=rows_b[number]), tolerance
                )
        if found := curves.difference(number) or _difference_in_rows(number, rows):
            _add_rows(found, rows, result)
            result.first_difference = found
            break
        result.agree_through = number
    else:
        result.first_difference = curves.early_end()
    result.judge()
    return result


def _summary(report: Report) -> RunSummary:
    curve = report.curve or [Point(s.step, s.loss, s.grad_norm) for s in report.applied_steps]
    settings: dict[str, str] = {}
    updates = [call for call in report.loop if call.kind == "update" and call.lr]
    if updates:
        settings["optimizer"] = ", ".join(call.name for call in updates)
        settings["learning rate"] = ", ".join(
            " to ".join(dict.fromkeys(f"{rate:.3g}" for rate in call.lr or ())) for call in updates
        )
    elif "optimizer" in report.source:  # of `inspect --steps`
        name, _, rate = str(report.source["optimizer"]).partition(", lr ")
        settings |= {"optimizer": name, "learning rate": rate}
    if report.loop:
        clips = [f"{c.name} {c.limit:g}" for c in report.loop if c.kind == "clip" and c.limit]
        passes = sum(call.per_step for call in report.loop if call.kind == "backward")
        settings["clipping"] = ", ".join(clips) or "none"
        settings["backward passes per step"] = f"{passes:.2g}"
    return RunSummary(curve, settings)


def _other_settings(a: RunSummary, b: RunSummary) -> Iterator[str]:
    for key, setting in a.settings.items():
        if b.settings.get(key, setting) != setting:
            yield f"{key} differs: {setting} against {b.settings[key]}"


def _difference_in_rows(number: int, rows: Comparison | None) -> FirstDifference | None:
    if rows is None or not rows.differs:
        return None
    return FirstDifference(number, number, None, "the gradients differ")


def _add_rows(found: FirstDifference, rows: Comparison | None, result: Comparison) -> None:
    """Say which gradients differ at that step, if both reports have kept its rows."""
    if rows is None or found.kind == "settings":
        return
    found.subjects = [row.name for row in rows.parameters if row.change != "same"]
    if rows.factor is not None:
        found.notes.append(f"at this step, B's gradients are {rows.factor:.4g} times A's")
        result.factor = rows.factor
    elif 0 < len(found.subjects) < len(rows.parameters):
        found.notes.append(f"the gradient statistics differ for {listing(found.subjects)}")


class _Curves:
    """The loss, the gradient norm and the rate of two runs, at the steps that both have kept."""

    def __init__(self, a: RunSummary, b: RunSummary, tolerance: Tolerance) -> None:
        self.a, self.b = ({point.step: point for point in run.curve} for run in (a, b))
        self.common = sorted(self.a.keys() & self.b.keys())
        self._rtol = tolerance.of_norms
        self._floors = {}
        for name in FIGURES:
            values = (getattr(point, name) for point in a.curve)
            sizes = [abs(each) for each in values if each is not None and math.isfinite(each)]
            self._floors[name] = tolerance.floor(sizes)

    def _gap(self, number: int, name: str) -> float:
        """How far a figure is apart in the two, as a multiple of what is allowed."""
        a, b = getattr(self.a[number], name), getattr(self.b[number], name)
        if a is None or b is None or a == b:
            return 0.0
        allowed = self._floors[name] + self._rtol * max(abs(a), abs(b))
        return abs(a - b) / allowed if math.isfinite(a - b) and allowed else math.inf

    def difference(self, number: int) -> FirstDifference | None:
        a, b = self.a[number], self.b[number]
        if not (a.lr is None or b.lr is None or math.isclose(a.lr, b.lr, rel_tol=SAME_RATE)):
            message = f"the learning rate is {a.lr:.6g} in A and {b.lr:.6g} in B"
            return FirstDifference(number, number, "settings", message, notes=self._unseen(number))
        for name, title in FIGURES.items():
            if self._gap(number, name) > 1:
                values = f"{getattr(a, name):.6g} in A and {getattr(b, name):.6g} in B"
                if math.isnan(getattr(a, name)) and math.isnan(getattr(b, name)):
                    values = "NaN in both, and a NaN equals nothing"
                notes = self._unseen(number) + self._rounding(number, name)
                return FirstDifference(
                    number, number, None, f"the {title} is {values}", notes=notes
                )
        return None

    def _unseen(self, number: int) -> list[str]:
        """A long curve is thinned, so that the difference may have begun between two points."""
        index = self.common.index(number)
        between = number - self.common[index - 1] - 1 if index else 0
        if not between:
            return []
        return [f"the {count(between, 'step')} before it are not in both reports"]

    def _rounding(self, number: int, name: str) -> list[str]:
        index = self.common.index(number)
        if index and self._gap(self.common[index - 1], name) and self._gap(number, name) < BARELY:
            return ["the gap has grown gradually, as one from rounding would; --rtol allows more"]
        return []

    def early_end(self) -> FirstDifference | None:
        ends = {"A": max(self.a), "B": max(self.b)}
        if ends["A"] == ends["B"]:
            return None
        shorter, longer = sorted(ends, key=ends.__getitem__)
        message = f"{shorter} has ended, and {longer} goes on to step {ends[longer]}"
        return FirstDifference(ends[shorter] + 1, ends[shorter] + 1, None, message)
