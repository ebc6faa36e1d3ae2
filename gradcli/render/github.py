"""Workflow commands, which GitHub Actions shows on the lines of a pull request."""

from __future__ import annotations

from gradcli.render import learning, words
from gradcli.render.repository import anchor, elsewhere
from gradcli.render.view import View
from gradcli.report.model import Report

LEVELS = {"error": "error", "warning": "warning", "info": "notice"}


def report(result: Report, view: View) -> str:
    lines = []
    for found in result.findings:
        place = anchor(result, found)
        properties = {"file": place.file, "line": str(place.line), "title": f"gradcli {found.code}"}
        text = "\n".join([words.headline(found), *elsewhere(result, found), *words.details(found)])
        lines.append(_command(LEVELS[found.severity], properties, text))
    for note in result.skipped:
        lines.append(
            _command("notice" if result.complete else "error", {"title": "gradcli note"}, note)
        )
    for label, text in learning.lines(result):
        lines.append(_command("notice", {"title": f"gradcli {label}"}, text))
    return "".join(f"{line}\n" for line in [*lines, words.verdict(result, view)])


def _command(level: str, properties: dict[str, str], message: str) -> str:
    pairs = (
        f"{key}={_data(value).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    return f"::{level} {','.join(pairs)}::{_data(message)}"


def _data(text: str) -> str:
    return words.printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
