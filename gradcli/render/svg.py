"""A plot as inline SVG. It needs no script, and a page of several stays small."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from gradcli.render.words import printable

WIDTH, RIGHT, TOP = 1100, 24, 28
GRID, INK = "#e3e7ec", "#5c6878"


class Scale:
    """From numbers to a share of an axis. It is logarithmic if asked, and if all are positive."""

    def __init__(self, values: Iterable[float], log: bool = False, margin: float = 0.05) -> None:
        numbers = list(values) or [1.0]
        self.log = log and min(numbers) > 0
        low, high = self._unit(min(numbers)), self._unit(max(numbers))
        margin = margin * (high - low) or (0.5 if low == high else 0)
        self.low, self.high = low - margin, high + margin

    def _unit(self, value: float) -> float:
        return math.log10(value) if self.log else max(-1e300, min(value, 1e300))

    def __call__(self, value: float) -> float:
        return (self._unit(value) - self.low) / (self.high - self.low or 1)

    def ticks(self, least_step: float = 0.0) -> list[tuple[float, str]]:
        low, high, decades = self.low, self.high, self.log and self.high - self.low > 1.5
        if self.log and not decades:
            low, high = 10**low, 10 ** min(high, 308)
        rough = max((high - low) / 7, least_step, float(decades), 1e-300)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough)
        marks = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
        if decades:
            return [((n - low) / (high - low), _power_of_ten(n)) for n in marks]
        return [(self(n), f"{n:,.0f}" if least_step else f"{n:.4g}") for n in marks]


def _power_of_ten(exponent: float) -> str:
    return f"{10**exponent:g}" if -3 <= exponent <= 3 else f"1e{exponent:.0f}"


class Plot:
    """Places are shares of the width and of the height, from the lower left."""

    def __init__(self, height: int, left: int = 80, bottom: int = 44) -> None:
        self.height, self.left, self.bottom = height, left, bottom
        self.root = Element("svg", {"viewBox": f"0 0 {WIDTH} {height}", "font-size": "12"})
        self._legend = float(left)

    def at(self, x: float, y: float) -> tuple[float, float]:
        tall = self.height - self.bottom
        return round(self.left + x * (WIDTH - RIGHT - self.left), 1), round(
            tall - y * (tall - TOP), 1
        )

    def add(self, tag: str, text: str = "", tip: str = "", **attributes: object) -> None:
        named = {key.replace("_", "-").strip("-"): str(each) for key, each in attributes.items()}
        element = SubElement(self.root, tag, named)
        element.text = printable(text)
        if tip:
            SubElement(element, "title").text = printable(tip)

    def line(self, points: Iterable[tuple[float, float] | None], color: str, **style: Any) -> None:
        """None breaks it."""
        path, pen = [], "M"
        for point in points:
            path += [pen + "{} {}h0".format(*self.at(*point))] if point else []
            pen = "L" if point else "M"
        self.add(
            "path", d="".join(path), stroke=color, fill="none", stroke_linecap="round", **style
        )

    def mark(self, x: float, y: float, glyph: str, color: str, tip: str) -> None:
        left, top = self.at(x, y)
        self.add(
            "text", glyph, tip, x=left, y=top + 4, fill=color, text_anchor="middle", class_="mark"
        )

    def boxes(self, boxes: Iterable[Sequence[float]], color: str, tip: str) -> None:
        """Each has its left, bottom, right and top."""
        corners = ((*self.at(*box[:2]), *self.at(*box[2:])) for box in boxes)
        path = "".join(f"M{a} {b}H{c}V{d}H{a}z" for a, b, c, d in corners)
        self.add("path", tip=tip, d=path, fill=color, shape_rendering="crispEdges", class_="boxes")

    def key(self, glyph: str, color: str, name: str) -> None:
        self.add("text", glyph, x=self._legend, y=14, fill=color)
        self.add("text", name, x=self._legend + 14, y=14, fill=INK, class_="key")
        self._legend += 7 * len(name) + 28

    def y_axis(self, ticks: Iterable[tuple[float, str]], title: str = "") -> None:
        for share, label in ticks:
            if title:
                self.line([(0, share), (1, share)], GRID)
            x, y = self.at(0, share)
            self.add("text", label, x=x - 6, y=y + 4, fill=INK, text_anchor="end")
        turned = f"translate(12 {self.at(0, 0.5)[1]}) rotate(-90)"
        self.add("text", title, transform=turned, text_anchor="middle")

    def x_axis(self, ticks: Iterable[tuple[float, str]], title: str = "") -> None:
        """Without a title, the labels are names, and stand at a slant."""
        self.line([(0, 0), (1, 0)], INK)
        for share, label in ticks:
            x, y = self.at(share, 0)
            turned = f"translate({x} {y + 16})" + (" rotate(-60)" if not title else "")
            anchor = "middle" if title else "end"
            self.add("text", label, transform=turned, fill=INK, text_anchor=anchor)
        self.add("text", title, x=self.at(0.5, 0)[0], y=self.height - 8, text_anchor="middle")

    def __html__(self) -> str:
        return tostring(self.root, "unicode")
