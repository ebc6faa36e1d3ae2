"""The whole result as strict JSON. Filters do not apply, so that a saved report stays whole."""

from __future__ import annotations

from gradcli.render.view import View
from gradcli.report.codec import dumps, report_data, to_data
from gradcli.report.comparison import Comparison
from gradcli.report.model import Report


def report(result: Report, view: View) -> str:
    return dumps(report_data(result))


def comparison(result: Comparison, view: View) -> str:
    return dumps({"format": "gradcli-diff", "version": 1, **to_data(result)})
