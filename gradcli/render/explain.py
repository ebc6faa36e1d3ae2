"""The catalogue of findings, for the terminal."""

from __future__ import annotations

from gradcli.render.terminal import STYLES, Page
from gradcli.render.view import View
from gradcli.report.catalogue import Entry, catalogue


def overview(view: View) -> str:
    page = Page(view)
    for entry in catalogue().values():
        page.paragraph((entry.code.ljust(21), STYLES[entry.severity]), entry.summary)
    page.gap()
    page.line("`gradcli explain CODE` says more, with an example.")
    return page.text()


def explanation(entry: Entry, view: View) -> str:
    page = Page(view)
    page.paragraph(
        (f"{entry.severity}[{entry.code}]: ", STYLES[entry.severity]), entry.summary, "bold", 2
    )
    page.gap()
    page.paragraph("", entry.explanation)
    if entry.help:
        page.gap()
        page.paragraph(("help: ", "bold green"), entry.help)
    if entry.example:
        for title, code in (("Broken:", entry.broken), ("Fixed:", entry.fixed)):
            page.gap()
            page.line((title, "bold"))
            for line in code.splitlines():
                page.line("    ", line)
    if entry.command:
        page.gap()
        page.line("Try it: ", entry.command)
    return page.text()
