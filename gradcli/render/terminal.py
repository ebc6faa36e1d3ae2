"""Rich building blocks. Text goes in as `Text`, so nothing in it is ever read as markup."""

from __future__ import annotations

import io
import math
import random
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

from gradcli.render.view import View
from gradcli.render.words import on_one_line
from gradcli.report.model import Location

_user_state = random.getstate()  # importing rich draws from the user's stream
from rich.cells import cell_len  # noqa: E402
from rich.console import Console  # noqa: E402
from rich.text import Text  # noqa: E402

random.setstate(_user_state)

PROSE_WIDTH, NARROWEST_PROSE = 100, 24
COMMAND = re.compile(r"`(gradcli|torchrun|accelerate|pip|--)[^`\n]*`")
GLUE = "\ue000"  # stands for a space in a command, which must stay whole to be pasted
LEVELS = "▁▂▃▄▅▆▇█"
ASCII = str.maketrans(LEVELS + "─·", "_.-=+*%#-.")
STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "info": "bold cyan",
    "ok": "green",
    "none": "bold red",
    "non-finite": "bold red",
    "zero": "yellow",
    "frozen": "dim",
    "same": "dim",
    "lost": "bold red",
    "gained": "green",
}
"""By severity, status or kind of change."""

Cell = str | tuple[str, str]
"""Text, or text and its style."""


class Page:
    """Lines of styled text for a terminal, wrapped to its width."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.lines: list[Text] = []

    def line(self, *cells: Cell) -> None:
        parts = [(cell, "") if isinstance(cell, str) else cell for cell in cells]
        line = Text.assemble(*((on_one_line(text), style) for text, style in parts))
        line.rstrip()
        # A CI runner takes a line that starts so for a command.
        is_command = line.plain.lstrip().startswith(("::", "##"))
        self.lines.append(Text("\\") + line if is_command else line)

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.line()

    def paragraph(self, label: Cell, text: str, style: str = "", indent: int | None = None) -> None:
        """Wrapped under its label. Piped text stays on one line, for `grep`."""
        hang = len(label if isinstance(label, str) else label[0])
        width = min(self.view.width, PROSE_WIDTH) if self.view.width else 1 << 20
        wrapper = textwrap.TextWrapper(width, " " * hang, " " * (indent or hang))
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        text = COMMAND.sub(lambda match: match[0].replace(" ", GLUE), text)
        lines = (line for part in text.split("\n") for line in wrapper.wrap(part))
        first, *rest = [line.replace(GLUE, " ") for line in lines] or [""]
        self.line(label, (first[hang:], style))
        for line in rest:
            self.line((line, style))

    def excerpt(self, place: Location) -> None:
        self.line(
            ("  --> ", "blue"), str(place), (f" ({place.label})" if place.label else "", "dim")
        )
        if not place.source:
            return
        gutter, source = f"{place.line:>5} | ", "    " + place.source.strip()
        if self.view.width and len(gutter + source) > self.view.width:
            source = source.strip()
            room = max(self.view.width - len(gutter), NARROWEST_PROSE)
            if len(source) > room:
                source = source[: room - 3] + "..."
        self.line((gutter, "blue"), source)

    def table(
        self,
        titles: Sequence[str],
        rows: Iterable[Sequence[Cell]],
        right: Collection[int],
        wraps_last: bool = False,
    ) -> None:
        """Add a table, with the columns in `right` aligned to the right.

        A name too long for the first column gets a line of its own, and is never cut.
        """
        body = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
        if wraps_last and self.view.width:
            body = _with_last_wrapped(titles, body, self.view.width)
        head = [(title, "bold") for title in titles]
        widths = [
            max(cell_len(on_one_line(text)) for text, _ in column) for column in zip(head, *body)
        ]
        room = self.view.width or 1 << 20
        space = 2 if sum(widths) + 2 * (len(widths) - 1) <= room else 1
        rest = sum(widths[1:]) + space * (len(widths) - 1)
        widths[0] = max(min(widths[0], room - rest), len(titles[0]))
        for row in (head, *body):
            if cell_len(on_one_line(row[0][0])) > widths[0]:
                self.line(row[0])
                row = [("", ""), *row[1:]]
            cells: list[Cell] = []
            for index, ((text, style), width) in enumerate(zip(row, widths)):
                padding = " " * (width - cell_len(on_one_line(text)))
                cells += [padding, (text, style)] if index in right else [(text, style), padding]
                cells.append(" " * space)
            self.line(*cells)
            if row is head:
                self.line(("─" * min(widths[0] + rest, room), "dim"))

    def text(self) -> str:
        if self.view.color:
            file = io.StringIO()
            console = Console(
                file=file, force_terminal=True, color_system="standard", no_color=False
            )
            console.print(Text("\n").join(self.lines), soft_wrap=True)
            result = file.getvalue()
        else:
            result = "".join(f"{line.plain}\n" for line in self.lines)
        return result.translate(ASCII) if self.view.ascii else result


def _with_last_wrapped(
    titles: Sequence[str], body: list[list[tuple[str, str]]], width: int
) -> list[list[tuple[str, str]]]:
    """The same rows, with further ones for the part of each last cell that does not fit."""
    used = sum(
        2 + max(cell_len(title), *(cell_len(row[index][0]) for row in body))
        for index, title in enumerate(titles[:-1])
    )
    wrapped = []
    for *cells, (text, style) in body:
        for line in textwrap.wrap(text, max(width - used, NARROWEST_PROSE)) or [""]:
            wrapped.append([*cells, (line, style)])
            cells = [("", "")] * len(cells)
    return wrapped


def log_span(values: Iterable[float | None], least: float) -> tuple[float, float]:
    """The powers of ten that the values span, at least `least` apart."""
    logs = [math.log10(value) for value in values if value and math.isfinite(value)] or [0.0]
    return min(min(logs), max(logs) - least), max(logs)


def level(value: float, span: tuple[float, float], levels: int) -> int:
    return round((math.log10(value) - span[0]) / (span[1] - span[0]) * (levels - 1))


def sparkline(values: Sequence[float | None], width: int) -> str:
    """On a log scale; `·` is no gradient, `0` is zero, `!` is NaN or Inf."""
    if len(values) > width:
        edges = [round(index * len(values) / width) for index in range(width + 1)]
        values = [max(values[start:end], key=_prominence) for start, end in pairwise(edges)]
    span = log_span(values, least=0.5)

    def mark(value: float | None) -> str:
        if not value:
            return "·" if value is None else "0"
        return LEVELS[level(value, span, len(LEVELS))] if math.isfinite(value) else "!"

    return "".join(map(mark, values))


def trend(values: Mapping[int, float | None], width: int) -> str:
    """A sparkline over equal stretches of steps.

    The first bar is the first step, and each other bar the latest step of its stretch. A NaN
    or an Inf anywhere in a stretch shows in its bar.
    """
    first, last = min(values), max(values)
    width = min(width, last + 1 - first)
    columns: dict[int, float | None] = {}
    for step, value in values.items():
        index = (step - first) * width // (last + 1 - first)
        before = columns.get(index)
        if step == last or before is None:
            columns[index] = value
        elif value is None or not math.isfinite(before):
            continue
        elif index > 0 or not math.isfinite(value):
            columns[index] = value
    marks = dict(zip(columns, sparkline(list(columns.values()), width)))
    return "".join(marks.get(index, " ") for index in range(width))


def _prominence(value: float | None) -> float:
    return -1.0 if value is None else value if math.isfinite(value) else math.inf
