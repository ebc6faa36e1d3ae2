"""Wording that several formats share."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from gradcli.errors import count, numbered, shape_text
from gradcli.render.view import View, zero_share
from gradcli.report.comparison import Change, Comparison
from gradcli.report.model import (
    SEVERITIES,
    Finding,
    Location,
    ParameterRow,
    Point,
    Report,
    Status,
    Step,
    TensorRow,
)
from gradcli.report.names import parent

HEADER = ("script", "model", "weights", "input", "target", "loss", "optimizer", "device")
COLUMNS = ("parameter", "shape", "grad norm", "grad rms", "zeros", "status")
CHANGE_COLUMNS = ("name", "A norm", "B norm", "B / A", "cosine", "max diff", "change")
TENSOR_COLUMNS = ("tensor", "occurrence", "place", "shape", "grad norm", "status")
VALUE_COLUMNS = ("mean", "std", "min", "max", "dead", "saturated")
MOST_MODULES = 6
STATUS_PHRASES: dict[Status, tuple[str, str]] = {
    "none": ("has no gradient", "have no gradient"),
    "non-finite": ("has a non-finite gradient", "have non-finite gradients"),
    "zero": ("has a zero gradient", "have zero gradients"),
    "ok": ("has a gradient", "have gradients"),
    "frozen": ("is frozen", "are frozen"),
}
"""What is said of one parameter and of several, the worst status first."""

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

REPLAY_COMMAND = "to replay"  # the label of a line in the header


def printable(text: str) -> str:
    """Show control characters, which would otherwise drive a terminal or break XML."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def on_one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2e}" if value and math.isfinite(value) else f"{value:g}"


def short_place(location: Location) -> str:
    """The file's name and the line, for a column of a table."""
    return str(location).rpartition("/")[2]


def subject(report: Report) -> str:
    return str(report.source.get("model") or report.source.get("script") or "report")


def header(report: Report) -> dict[str, str]:
    source = report.source
    lines = {key: str(source[key]) for key in HEADER if source.get(key)}
    if "device" in lines and "seed" in source:
        lines["device"] += f", seed {source['seed']}, {source.get('mode')} mode"
        spec = source.get("spec")
        if isinstance(spec, dict) and spec.get("autocast"):
            lines["device"] += f", autocast to {spec['autocast']}"
        if isinstance(spec, dict) and spec.get("passes", 1) != 1:
            lines["passes"] = f"{spec['passes']}; their gradients accumulate"
    if report.steps and "parts" not in source:
        points: Sequence[Point | Step] = report.curve or report.applied_steps
        last = points[-1]
        first = next(point for point in points if point.segment == last.segment)
        ends = [first, last] if first is not last else [last]
        figures = {"loss": [s.loss for s in ends], "gradient norm": [s.grad_norm for s in ends]}
        parts = [
            f"{name} {' -> '.join(f'{value:.4g}' for value in values if value is not None)}"
            for name, values in figures.items()
            if None not in values
        ]
        if first is not last:
            parts.insert(0, f"steps {first.step} to {last.step}")
        if report.segments:
            parts.insert(0, f"the last of {report.segments[-1].segment + 1:,} models")
        if parts:
            lines["result"] = ", ".join(parts)
    if saved := source.get("saved_fault"):
        lines[REPLAY_COMMAND] = f"gradcli inspect {shlex.quote(str(saved))}"
    return lines


def at_step(report: Report, title: str, step: Step | None) -> str:
    """The title of a table, with the step that it shows if the report has several."""
    if step is None or (len(report.steps) == 1 and not step.step):
        return title
    model = f" (model {step.segment})" if report.segments else ""
    return f"{title} at step {step.step}{model}"


def percent(share: float | None) -> str:
    """A share, which reads 0% or 100% only if it is exactly that."""
    if share is None:
        return "-"
    text = f"{share:.0%}"
    return {"0%": "<1%", "100%": ">99%"}.get(text, text) if 0 < share < 1 else text


def cells(row: ParameterRow) -> list[str]:
    zeros = percent(zero_share(row))
    rms = row.grad.rms if row.grad else None
    return [row.name, shape_text(row.shape), number(row.norm), number(rms), zeros, row.status]


def tensor_cells(row: TensorRow) -> list[str]:
    place = str(row.location or row.kind)
    return [row.name, str(row.occurrence), place, shape_text(row.shape), number(row.norm)]


def value_cells(row: TensorRow) -> list[str]:
    """The figures of a watched tensor's own values."""
    value = row.value
    if value is None:
        return ["-"] * len(VALUE_COLUMNS)
    figures = (f"{each:.3g}" for each in (value.mean, value.std, value.min, value.max))
    return [*figures, percent(value.dead), percent(value.saturated)]


def change_cells(row: Change) -> list[str]:
    change = row.change
    if row.shape_a is not None and row.shape_b is not None and row.shape_a != row.shape_b:
        change = f"reshaped {shape_text(row.shape_a)} to {shape_text(row.shape_b)}"
    elif change == "changed" and (row.status_a != "ok" or row.status_b != "ok"):
        change = f"{'still' if row.status_a == row.status_b else 'now'} {row.status_b}"
    ratio = "-" if row.ratio is None else f"{row.ratio:.3g}"
    cosine = "-" if row.cosine is None else f"{row.cosine:.4f}"
    return [
        row.name,
        number(row.norm_a),
        number(row.norm_b),
        ratio,
        cosine,
        number(row.max_abs_diff),
        change,
    ]


def first_divergence(result: Comparison) -> str:
    """Where and by how much two models differ."""
    sizes = {"the outputs": result.output_gap, "the gradients": result.gradient_gap}
    amounts = " and ".join(f"{what} differ by {gap:.1e}" for what, gap in sizes.items() if gap)
    if not result.divergence:
        return ""
    text = f"the first difference is in the {result.divergence.phase} pass"
    return f"{text}; relative to their size, {amounts}" if amounts else text


def parting_places(result: Comparison) -> list[tuple[str, Location | None]]:
    found = result.divergence
    sides = [("A", found.op_a, found.a), ("B", found.op_b, found.b)] if found else []
    return [(f"{side}: {op or 'the op was not seen'}", place) for side, op, place in sides]


def pairing(result: Comparison) -> list[str]:
    return [f"paired by order and shape: `{a}` with `{b}`" for a, b in result.pairs.items()]


def remarks_on(result: Comparison) -> list[str]:
    """All that is said of a comparison besides its verdict and rows, as plain lines."""
    places = [
        label + (f", at {place}: {place.source.strip()}" if place else "")
        for label, place in parting_places(result)
    ]
    return [
        *filter(None, [first_divergence(result)]),
        *places,
        *result.differences,
        *pairing(result),
    ]


def watched_groups(rows: list[TensorRow]) -> list[list[TensorRow]]:
    """The occurrences of each name at each line."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.name, row.kind, row.location].append(row)
    return list(groups.values())


def remarks(group: list[TensorRow]) -> list[str]:
    said = (
        text for row in group for text in (row.reason and f"no gradient: {row.reason}", *row.notes)
    )
    return list(dict.fromkeys(filter(None, said)))[:4]


def headline(found: Finding) -> str:
    step = f"step {found.step}" if found.step else ""
    context = found.spec, step, numbered("rank", found.ranks), numbered("sample", found.samples)
    return found.message + (f" ({', '.join(filter(None, context))})" if any(context) else "")


def places(found: Finding) -> list[Location]:
    """The user's own line first."""
    own = found.location
    if own and found.caller:
        return [found.caller, replace(own, label="in a library"), *found.related]
    return [own, *found.related] if own else found.related


def ties(rows: list[ParameterRow]) -> list[str]:
    """A line for each set of tied weights. A module whose weights are all tied alike gets one."""
    groups: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for names in ((row.name, *row.aliases) for row in rows if row.aliases):
        columns = zip(*(reversed(name.split(".")) for name in names))
        same = len(list(takewhile(lambda parts: len(set(parts)) == 1, columns)))
        same = min(same, *(name.count(".") for name in names))
        groups[tuple(name.rsplit(".", same)[0] for name in names)].append(names)
    return [" = ".join(stems if len(each) > 1 else each[0]) for stems, each in groups.items()]


def subject_lines(found: Finding) -> list[str]:
    """The affected parameters, a module per line."""
    modules = defaultdict(list)
    if len(found.subjects) > 1:
        for name in found.subjects:
            modules[parent(name)].append(name)
    lines = [", ".join(names) for names in modules.values()]
    if len(lines) > MOST_MODULES:
        lines[MOST_MODULES - 1 :] = [f"and {len(lines) - MOST_MODULES + 1} more modules"]
    return lines


def details(found: Finding) -> list[str]:
    """All but the headline and location, as plain lines."""
    lines = [
        f"called from {place}: {place.source.strip()}" for place in filter(None, [found.caller])
    ]
    lines += [f"{place.label}: {place}" for place in found.related] + subject_lines(found)
    return (
        lines
        + [f"note: {note}" for note in found.notes]
        + ([f"help: {found.help}"] if found.help else [])
    )


def passed(report: Report) -> bool:
    """Whether the whole run was seen, with no error or warning, and with gradients at its end."""
    if not report.complete or report.backward_raised or report.failures("warning"):
        return False
    if report.learning and report.learning.verdict == "not-learned":
        return False
    statuses = _statuses(report)
    return bool(statuses["ok"]) or not statuses["zero"]


def outcome(report: Report) -> str:
    """The color of the verdict: `ok`, `warning` or `error`."""
    if passed(report):
        return "ok"
    has_failed = not report.complete or report.backward_raised or report.failures()
    return "error" if has_failed else "warning"


def verdict(report: Report, view: View) -> str:
    """The last line of a report."""
    text = f"{_tally(report)}; {_gradient_summary(report)}"
    if report.learning and report.learning.verdict == "not-learned" and not report.failures():
        text += "; the model has not learned so far"
    failed = report.backward_raised or bool(report.failures(view.fail_on))
    if "cut_short" in report.source:
        steps = count(report.source.get("steps", 0), "step")
        return f"{'failed' if failed else 'incomplete'}: {text}; cut short after {steps}"
    if not report.complete:
        return f"incomplete: {text}"
    if failed:
        return f"failed: {text}"
    if passed(report) and view.fail_on != "never":
        return f"passed: {text}"
    return text


def _tally(report: Report) -> str:
    severities = Counter(found.severity for found in report.findings if not found.allowed)
    nouns = {"error": "error", "warning": "warning", "info": "info finding"}
    parts = [count(severities[each], nouns[each]) for each in SEVERITIES if severities[each]]
    if severities["warning"] and not severities["error"]:
        parts.append("no errors")
    if allowed := sum(bool(found.allowed) for found in report.findings):
        parts.append(f"{allowed} allowed")
    return ", ".join(parts) or "no findings"


def _statuses(report: Report) -> Counter[Status]:
    return Counter(row.status for step in report.applied_steps[-1:] for row in step.parameters)


def _gradient_summary(report: Report) -> str:
    statuses = _statuses(report)
    total = count(statuses.total(), "parameter")
    if report.steps and not statuses:
        return count(len(report.applied_steps[-1].tensors), "tensor")
    if not statuses or (statuses.keys() == {"ok"} and report.failures("warning")):
        return f"{total} checked"  # to praise their gradients would seem to take the findings back
    if statuses.keys() - {"ok", "frozen"}:
        del statuses["ok"]
    (number, phrase), *others = (
        (statuses[status], one if statuses[status] == 1 else several)
        for status, (one, several) in STATUS_PHRASES.items()
        if statuses[status]
    )
    if number < _statuses(report).total():
        first = f"{number:,} of {total} {phrase}"
    else:
        first = f"all {total} {phrase}" if number > 1 else f"{total} {phrase}"
    return ", ".join([first, *(f"{n:,} {text}" for n, text in others)])
