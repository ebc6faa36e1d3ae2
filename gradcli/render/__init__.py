"""A report to one format each. A format's module is imported only when it is asked for."""

from __future__ import annotations

from importlib import import_module

from gradcli.render.view import View
from gradcli.report.comparison import Comparison
from gradcli.report.model import Report

SUFFIXES = {
    ".txt": "table",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
    ".sarif": "sarif",
    ".xml": "junit",
}
COMPARISON_FORMATS = ("table", "json", "csv", "markdown", "html")
FORMATS = (*COMPARISON_FORMATS, "sarif", "junit", "github")


def render(result: Report | Comparison, format: str, view: View) -> str:
    module = import_module(f"gradcli.render.{format}")
    function = module.report if isinstance(result, Report) else module.comparison
    text: str = function(result, view)
    return text
