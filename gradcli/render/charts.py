"""The HTML report's figures, as Plotly specifications."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from gradcli.render.words import printable
from gradcli.report import model
from gradcli.report.model import Finding, Status, TermRow

MOST_LABELS = 70
MARKS: dict[Status, tuple[str, str, str]] = {
    "none": ("None", "x", "#c62828"),
    "zero": ("zero", "circle-open", "#b26a00"),
    "non-finite": ("NaN or Inf", "triangle-up", "#8e24aa"),
    "frozen": ("frozen", "square-open", "#78909c"),
}
LINES = ("#1565c0", "#90a4ae")

Point = tuple[str, Status | None, float | None]
"""A parameter's name, status and RMS gradient."""


def _label(name: str) -> str:
    """Plotly reads a few HTML tags in its text."""
    return html.escape(printable(name), quote=False)


def _names_axis(names: Sequence[str], most: int) -> dict[str, Any]:
    ticks = list(range(0, len(names), math.ceil(len(names) / most) or 1))
    text = [_label(names[i] if len(names[i]) <= 40 else "…" + names[i][-39:]) for i in ticks]
    return {
        "tickvals": ticks,
        "ticktext": text,
        "tickfont": {"size": 10},
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
    }


def _finished(figure: Any, **layout: Any) -> Any:
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0}
    layout.setdefault("showlegend", True)
    figure.update_layout(template="none", margin={"t": 30, "r": 20}, legend=legend, **layout)
    return figure.to_plotly_json()


def flow(series: dict[str, list[Point]]) -> Any:
    """RMS by layer on a log scale. What has no logarithm is marked along the top or the bottom."""
    names = list(dict.fromkeys(name for points in series.values() for name, _, _ in points))
    position = {name: index for index, name in enumerate(names)}
    figure = go.Figure()
    sizes = [
        rms for points in series.values() for _, status, rms in points if status == "ok" and rms
    ] or [1.0]
    low, high = math.log10(min(sizes)), math.log10(max(sizes))
    margin = max(0.3, 0.08 * (high - low))

    def scatter(points: list[Point], heights: list[Any], **style: Any) -> None:
        labels = [_label(name) for name, _, _ in points]
        figure.add_scatter(
            x=[position[p[0]] for p in points], y=heights, text=labels, mode="markers", **style
        )

    for row, ((title, points), color) in enumerate(zip(series.items(), LINES)):
        live = [point for point in points if point[1] == "ok" and point[2]]
        marker = {"color": color, "size": 4 if len(names) > 200 else 7}
        hover = "%{text}<br>%{y:.2e}<extra></extra>"
        scatter(
            live,
            [rms for _, _, rms in live],
            name=_label(title),
            marker=marker,
            hovertemplate=hover,
        )
        for status, (word, symbol, tint) in MARKS.items():
            if marked := [point for point in points if point[1] == status]:
                offset = margin * (1 + row / 2)
                height = 10 ** min(high + offset if status == "non-finite" else low - offset, 308)
                name = f"{word} ({_label(title)})" if len(series) > 1 else word
                style = {"color": tint, "symbol": symbol, "size": 8}
                scatter(
                    marked, [height] * len(marked), name=name, marker=style, hovertemplate="%{text}"
                )
    return _finished(
        figure,
        height=480,
        xaxis=_names_axis(names, MOST_LABELS) | {"tickangle": -60},
        yaxis=_log_axis("RMS gradient"),
    )


def heat_map(steps: dict[int, list[Point]]) -> Any:
    """log10 of the RMS, by layer and step."""
    names = list(dict.fromkeys(name for points in steps.values() for name, _, _ in points))
    columns = [{name: (status, rms) for name, status, rms in points} for points in steps.values()]
    cells = [[column.get(name, (None, None)) for column in columns] for name in names]
    common = {"x": list(map(str, steps)), "y": list(range(len(names))), "hoverongaps": False}
    labels = [[_label(name)] * len(columns) for name in names]
    figure = go.Figure()
    figure.add_heatmap(
        z=[
            [round(math.log10(rms), 2) if status == "ok" and rms else None for status, rms in row]
            for row in cells
        ],
        text=labels,
        colorscale="Viridis",
        colorbar={"title": {"text": "log10 RMS"}, "thickness": 12},
        hovertemplate="%{text}<br>step %{x}: 1e%{z}<extra></extra>",
        **common,
    )
    for marked, (word, _, tint) in MARKS.items():
        grid = [[1 if status == marked else None for status, _ in row] for row in cells]
        if any(map(any, grid)):
            figure.add_heatmap(
                z=grid,
                text=labels,
                name=word,
                colorscale=[tint, tint],
                showscale=False,
                showlegend=True,
                hovertemplate="%{text}<br>step %{x}",
                **common,
            )
    height = min(900, 130 + 14 * len(names))
    return _finished(
        figure,
        height=height,
        xaxis={"type": "category", "title": {"text": "step"}, "nticks": 25, "automargin": True},
        yaxis=_names_axis(names, (height - 130) // 14) | {"autorange": "reversed"},
    )


def _log_axis(title: str) -> dict[str, Any]:
    return {"type": "log", "title": {"text": title}, "exponentformat": "power", "automargin": True}


def shares(rows: list[TermRow]) -> Any:
    """Which term drives which module."""
    figure = go.Figure()
    for row in rows:
        figure.add_bar(
            x=list(map(_label, row.modules)), y=list(row.modules.values()), name=_label(row.name)
        )
    axis = {"type": "category", "automargin": True}
    return _finished(figure, height=340, xaxis=axis, yaxis=_log_axis("gradient norm"))


def over_steps(terms: list[tuple[str, dict[int, TermRow]]]) -> Any:
    figure = go.Figure()
    for name, steps in terms:
        norms = [row.grad_norm for row in steps.values()]
        figure.add_scatter(x=list(steps), y=norms, name=_label(name), mode="lines+markers")
    axis = {"title": {"text": "step"}, "automargin": True}
    return _finished(figure, height=340, xaxis=axis, yaxis=_log_axis("gradient norm"))


def curve(points: list[model.Point], findings: list[Finding]) -> Any:
    """The loss above the gradient norm, with a line at the step of each finding."""
    figure, steps = go.Figure(), [point.step for point in points]
    axes = {}
    for field, title, axis, domain in (
        ("loss", "loss", "", [0.54, 1]),
        ("grad_norm", "gradient norm", "2", [0, 0.46]),
    ):
        values = [getattr(point, field) for point in points]
        values = [None if each is None or not math.isfinite(each) else each for each in values]
        line = {"color": LINES[0], "width": 1}
        figure.add_scatter(x=steps, y=values, name=title, mode="lines", line=line, yaxis=f"y{axis}")
        kind = "log" if all(each is None or each > 0 for each in values) else "linear"
        axes[f"yaxis{axis}"] = _log_axis(title) | {"type": kind, "domain": domain}
    marked: dict[int, dict[str, None]] = {}
    for found in findings:
        marked.setdefault(found.step, {})[found.code] = None
    for step, codes in marked.items():
        line = {"color": MARKS["none"][2], "width": 1, "dash": "dot"}
        figure.add_shape(type="line", x0=step, x1=step, y0=0, y1=1, yref="paper", line=line)
        text = _label(", ".join(codes))
        figure.add_annotation(
            x=step, y=0.5, yref="paper", text=text, showarrow=False, bgcolor="#fff"
        )
    xaxis = {"title": {"text": "step"}, "anchor": "y2", "automargin": True, "zeroline": False}
    return _finished(figure, height=440, xaxis=xaxis, showlegend=False, **axes)
