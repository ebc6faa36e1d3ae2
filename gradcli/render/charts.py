"""The HTML report's figures."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, groupby

from gradcli.render.svg import Plot, Scale
from gradcli.report import model
from gradcli.report.comparison import Comparison
from gradcli.report.model import Finding, Status, TermRow

MOST_LABELS, LONGEST_LABEL = 70, 36
MOST_CELLS = 30_000
MARKS: dict[Status, tuple[str, str, str]] = {
    "none": ("None", "✕", "#c62828"),
    "zero": ("zero", "○", "#b26a00"),
    "non-finite": ("NaN or Inf", "▲", "#7f0000"),
    "frozen": ("frozen", "□", "#78909c"),
}
LINES = ("#1565c0", "#90a4ae", "#00838f", "#2e7d32", "#5e35b1", "#263238", "#9e9d24", "#6d4c41")
SEVERITY_COLORS = {"error": "#c62828", "warning": "#b26a00", "info": "#5c6878"}
"""Red and amber stand for problems alone, so no line has them."""
SHADES = ("#dcebf7", "#bbd6ee", "#97bfe4", "#70a5d6", "#4c89c4", "#306cab", "#1c508a", "#0d3361")

Point = tuple[str, Status | None, float | None]
"""A parameter's name, status and RMS gradient."""


def _names(names: Sequence[str], most: int) -> list[tuple[float, str]]:
    """Up to `most` labels, each with its position on the axis."""
    every = math.ceil(len(names) / most) or 1
    return [((index + 0.5) / len(names), name) for index, name in enumerate(_short(names))][::every]


def _short(names: Sequence[str]) -> list[str]:
    """Names that fit an axis. Long ones first lose the parts that all of them have."""
    if len(names) > 1 and max(map(len, names)) > LONGEST_LABEL:
        split = [name.split(".") for name in names]
        common = set(split[0]).intersection(*split)
        names = [
            ".".join(part for part in parts if part not in common or part.isdigit()) or parts[-1]
            for parts in split
        ]
    return [n if len(n) <= LONGEST_LABEL else "…" + n[1 - LONGEST_LABEL :] for n in names]


def _room(names: Sequence[str]) -> int:
    return 24 + 7 * max(map(len, _short(names)), default=0)


def _plottable(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def flow(series: dict[str, list[Point]]) -> list[Plot]:
    """RMS by layer on a log scale. What has no logarithm is marked along the top or the bottom."""
    names = list(dict.fromkeys(name for points in series.values() for name, _, _ in points))
    position = {name: (index + 0.5) / len(names) for index, name in enumerate(names)}
    sizes = (rms for points in series.values() for _, s, rms in points if s == "ok" and rms)
    scale = Scale(sizes, log=True, margin=0.12)
    plot = Plot(320 + _room(names), max(80, _room(names) // 2), _room(names))
    plot.y_axis(scale.ticks(), "gradient RMS (log scale)")
    plot.x_axis(_names(names, MOST_LABELS))
    for row, ((title, points), color) in enumerate(zip(series.items(), LINES)):
        plot.key("●", color, title)
        for name, status, rms in points:
            if status == "ok" and rms:
                plot.mark(position[name], scale(rms), "●", color, f"{name}, {title}: {rms:.2e}")
        for status, (word, glyph, tint) in MARKS.items():
            if marked := [name for name, its, _ in points if its == status]:
                plot.key(glyph, tint, f"{word} ({title})" if len(series) > 1 else word)
                edge = 0.02 + 0.04 * row
                for name in marked:
                    height = 1 - edge if status == "non-finite" else edge
                    plot.mark(position[name], height, glyph, tint, f"{name}, {title}: {word}")
    return [plot]


def heat_map(steps: dict[int, list[Point]]) -> list[Plot]:
    """The RMS by layer and step. A recorded step colours the stretch up to the next one."""
    names = list(dict.fromkeys(name for points in steps.values() for name, _, _ in points))
    numbers = list(steps)[:: -math.ceil(len(steps) * len(names) / MOST_CELLS)][::-1]
    span = numbers[-1] - numbers[0]
    whole = span + max(1, span / 100)  # so that the last step is wide enough to see
    lefts = [(number - numbers[0]) / whole for number in numbers] + [1.0]
    columns = [{name: (status, rms) for name, status, rms in steps[n]} for n in numbers]
    sizes = (rms for column in columns for s, rms in column.values() if s == "ok" and rms)
    scale, levels = Scale(sizes, log=True, margin=0), len(SHADES)

    def paint(status: Status | None = None, rms: float | None = None) -> tuple[str, str] | None:
        if status == "ok" and rms:
            level = min(int(scale(rms) * levels), levels - 1)
            least = 10 ** (scale.low + level / levels * (scale.high - scale.low))
            return SHADES[level], f"≥ {least:.1e}"
        return (MARKS[status][2], MARKS[status][0]) if status in MARKS else None

    areas: dict[tuple[str, str], list[Sequence[float]]] = defaultdict(list)
    for row, name in enumerate(reversed(names)):
        start = 0
        for key, run in groupby(paint(*column.get(name, ())) for column in columns):
            end = start + len(list(run))
            if key:
                edges = lefts[start], row / len(names), lefts[end]
                areas[key].append((*edges, (row + 1) / len(names)))
            start = end
    plot = Plot(min(900, 100 + 14 * len(names)), _room(names))
    for color, word in sorted(areas, key=lambda key: (*SHADES, key[0]).index(key[0])):
        plot.boxes(areas[color, word], color, word)
        plot.key("■", color, word)
    plot.y_axis((1 - y, name) for y, name in _names(names, (plot.height - 100) // 14))
    plot.x_axis(Scale([numbers[0], numbers[0] + whole], margin=0).ticks(least_step=1), "step")
    return [plot]


def shares(rows: list[TermRow]) -> list[Plot]:
    """Which term drives which module."""
    names = list(dict.fromkeys(name for row in rows for name in row.modules))
    scale = Scale(filter(_plottable, (n for r in rows for n in r.modules.values())), True, 0.15)
    plot = Plot(260 + _room(names), max(80, _room(names) // 2), _room(names))
    plot.y_axis(scale.ticks(), "gradient norm")
    plot.x_axis(_names(names, MOST_LABELS))
    for index, (row, color) in enumerate(zip(rows, cycle(LINES))):
        plot.key("■", color, row.name)
        for name, norm in row.modules.items():
            ends = (names.index(name) + 0.1 + 0.8 * n / len(rows) for n in (index, index + 1))
            left, right = (end / len(names) for end in ends)
            if _plottable(norm):
                plot.boxes(
                    [(left, 0, right, scale(norm))], color, f"{row.name}, {name}: {norm:.3g}"
                )
    return [plot]


def _by_step(series: list[tuple[str, dict[int, float | None]]], title: str, steps: Scale) -> Plot:
    values = [v for _, points in series for v in points.values() if v is not None and _plottable(v)]
    scale, plot = Scale(values, log=True), Plot(240)
    plot.y_axis(scale.ticks(), f"{title} (log scale)" if scale.log else title)
    plot.x_axis(steps.ticks(least_step=1), "step")
    for (name, points), color in zip(series, cycle(LINES)):
        if name:
            plot.key("●", color, name)
        places = (
            (steps(step), scale(value)) if value is not None and _plottable(value) else None
            for step, value in points.items()
        )
        plot.line(places, color, stroke_width=1.3)
    return plot


def over_steps(terms: list[tuple[str, dict[int, TermRow]]]) -> list[Plot]:
    series = [(name, {n: r.grad_norm or None for n, r in rows.items()}) for name, rows in terms]
    return [_by_step(series, "gradient norm", Scale(n for _, rows in terms for n in rows))]


def curve(points: list[model.Point], findings: list[Finding]) -> list[Plot]:
    """The loss above the gradient norm, with a curve per model and a line at each finding."""
    steps = Scale([point.step for point in points], margin=0.01)
    marked: dict[int, list[Finding]] = defaultdict(list)
    for found in findings:
        if found.step or found.severity != "info":
            marked[found.step].append(found)
    plots = []
    for field, title in (("loss", "loss"), ("grad_norm", "gradient norm")):
        by_model = groupby(points, lambda point: point.segment)
        series = [("", {p.step: getattr(p, field) for p in own}) for _, own in by_model]
        plot = _by_step(series, title, steps)
        for row, (step, here) in enumerate(sorted(marked.items())):
            codes = ", ".join(dict.fromkeys(found.code for found in here))
            worst = min((found.severity for found in here), key=model.SEVERITIES.index)
            _mark_step(plot, steps(step), f"{codes} (step {step:,})", worst, row)
        plots.append(plot)
    return plots


def two_curves(result: Comparison) -> list[Plot]:
    """Both runs on A's steps, with a line at the first that differs."""
    curves = [run.aligned_curve for run in result.runs]
    steps = Scale([*curves[0], *curves[1]], margin=0.01)
    plots = []
    for field, title in (("loss", "loss"), ("grad_norm", "gradient norm")):
        series = [
            (name, {step: getattr(point, field) for step, point in points.items()})
            for name, points in zip("AB", curves)
        ]
        plots.append(plot := _by_step(series, title, steps))
        if (step := result.marked_step) is not None:
            what = "first difference" if result.first_difference else "rounding hides the rest"
            severity = "error" if result.first_difference else "warning"
            _mark_step(plot, steps(step), f"{what} (step {step:,})", severity)
    return plots


def _mark_step(plot: Plot, share: float, text: str, severity: str, row: int = 0) -> None:
    color = SEVERITY_COLORS[severity]
    plot.line([(share, 0), (share, 1)], color, stroke_dasharray="2 4")
    x, y = plot.at(share, 1)
    anchor = "end" if share > 0.5 else "start"
    plot.add("text", text, x=x, y=y - 4 - 12 * (row % 2), fill=color, text_anchor=anchor)
