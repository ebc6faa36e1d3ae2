"""Where a result goes: one format on a stream, and any number of files."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TextIO

from gradcli.cli.options import option, switch
from gradcli.errors import GradcliError, suggest
from gradcli.render import COMPARISON_FORMATS, FORMATS, SUFFIXES, render
from gradcli.render.view import ORDERS, View
from gradcli.report.comparison import Comparison
from gradcli.report.disk import require_writable, write_text
from gradcli.report.dump import DumpWriter, dump_path
from gradcli.report.model import FAILING, Report

FORMAT_HELP = (
    f"{', '.join(COMPARISON_FORMATS)}; for findings, also "
    f"{', '.join(each for each in FORMATS if each not in COMPARISON_FORMATS)}."
)


@dataclass
class Destination:
    """The flags that say in which format a result is printed, and where it is saved."""

    format: Annotated[str, option("FORMAT", FORMAT_HELP)] = "table"
    out: Annotated[
        list[Path] | None,
        option("FILE", "Also save the report, as in report.html or .json. Repeatable."),
    ] = None

    def check(
        self, formats: Collection[str] = FORMATS, suffixes: Mapping[str, str] = SUFFIXES
    ) -> None:
        """Refuse what cannot be written, before any work is done."""
        choice("--format", self.format, formats)
        for path in self.out or ():
            require_writable(path)
            if suffixes.get(path.suffix.lower()) not in formats:
                known = ", ".join(
                    suffix for suffix, format in suffixes.items() if format in formats
                )
                raise GradcliError(
                    f"--out: the suffix of {path} names no format", f"end it in one of {known}"
                )

    def save(self, result: Report | Comparison, view: View, dump: DumpWriter | None = None) -> None:
        plain = for_a_file(view)
        errors = []
        for path in self.out or ():
            format = SUFFIXES[path.suffix.lower()]
            try:  # a report and its dump take their places together, or neither does
                with dump.saving(dump_path(path)) if dump and format == "json" else nullcontext():
                    write_text(path, render(result, format, plain))
            except GradcliError as error:
                errors.append(error)
        if errors:
            raise GradcliError(errors[0].message, errors[0].help, [e.message for e in errors[1:]])

    def emit(
        self,
        result: Report | Comparison,
        view: View,
        stream: TextIO,
        dump: DumpWriter | None = None,
    ) -> None:
        try:
            self.save(result, view, dump)
        finally:  # a full disk must not cost the result
            write(stream, render(result, self.format, view_for(stream, view)))


@dataclass
class Rows:
    """The flags that choose and order the rows of a table."""

    filter: Annotated[
        list[str] | None, option("GLOB", "Show only these parameters. Repeatable.")
    ] = None
    sort: Annotated[str | None, option("KEY", f"Sort by {', '.join(ORDERS)}.")] = None
    top: Annotated[int | None, option("N", "Show N rows, by default the largest norms.", min=1)] = (
        None
    )
    depth: Annotated[
        int | None, option("N", "Group the parameters by module, N levels deep.", min=1)
    ] = None

    all: Annotated[
        bool, switch("--all", "List every parameter, and print info findings in full.")
    ] = False

    def view(self, fail_on: str) -> View:
        sort = self.sort and choice("--sort", self.sort, ORDERS)
        return View(
            self.filter or (),
            sort,
            self.top,
            self.depth,
            every_row=self.all,
            fail_on=choice("--fail-on", fail_on, FAILING),
        )


def choice(flag: str, value: str, known: Collection[str]) -> str:
    if value not in known:
        raise GradcliError(f"{flag}: unknown value `{value}`", suggest(value, known))
    return value


def for_a_file(view: View) -> View:
    """A file holds the whole report, whatever the terminal has shown."""
    return replace(
        view, width=None, color=False, ascii=False, brief=False, every_row=True, already_shown=()
    )


def view_for(stream: TextIO, view: View | None = None) -> View:
    terminal = stream.isatty()
    width = shutil.get_terminal_size().columns if terminal or os.environ.get("COLUMNS") else None
    color = (terminal and os.environ.get("TERM") != "dumb") or bool(os.environ.get("FORCE_COLOR"))
    return replace(
        view or View(),
        width=width and max(width, 40),
        color=color and not os.environ.get("NO_COLOR"),
        ascii=not (stream.encoding or "utf").lower().startswith("utf"),
    )


def write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        with suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):  # as under `| head`, which is no failure
            raise GradcliError(
                f"cannot write the output: {error.strerror}", "send it elsewhere"
            ) from None


def standard_error(stream: TextIO | None = None) -> TextIO:
    """A script may have closed `sys.stderr`, which leaves its descriptor open."""
    stream = stream or sys.stderr
    return open(2, "w", encoding=stream.encoding, closefd=False) if stream.closed else stream


def show_error(error: GradcliError) -> None:
    from gradcli.render.terminal import Page

    stream = standard_error()
    page = Page(view_for(stream))
    page.paragraph(("error: ", "bold red"), error.message, indent=2)
    for line in error.details:
        page.paragraph("  ", line) if line.startswith("note") else page.line("  ", line)
    if error.help:
        page.paragraph(("  help: ", "bold green"), error.help)
    with suppress(GradcliError):
        write(stream, page.text())


def exit_status(report: Report, fail_on: str) -> int:
    if not report.complete:
        return 2
    return int(report.backward_raised or bool(report.failures(fail_on)))
