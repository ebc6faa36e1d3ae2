"""The models that a run has trained one after another, as every format shows them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradcli.render.terminal import Page
from gradcli.report.model import Report, Segment

TITLE = "Models, in the order of training"
COLUMNS = ("model", "class", "steps", "numel", "lr", "first loss", "last loss", "last norm")
MOST_ROWS = 10


def rows(report: Report, every_row: bool) -> list[list[str]]:
    groups = [[each] for each in report.segments] if every_row else _folded(report.segments)
    return [_cells(group) for group in groups]


def _folded(segments: list[Segment]) -> list[list[Segment]]:
    """Of many models, the first, the last, the best and the worst keep a row of their own."""
    if len(segments) <= MOST_ROWS:
        return [[each] for each in segments]
    ranked = sorted(segments, key=_last_loss)
    alone = {each.segment for each in (segments[0], segments[-1], ranked[0], ranked[-1])}
    groups: list[list[Segment]] = []
    for each in segments:
        before = each.segment - 1
        if groups and groups[-1][-1].segment == before and alone.isdisjoint([before, each.segment]):
            groups[-1].append(each)
        else:
            groups.append([each])
    return groups


def _last_loss(segment: Segment) -> float:
    loss = segment.last_loss
    return math.inf if loss is None or math.isnan(loss) else loss


def _cells(group: list[Segment]) -> list[str]:
    first, last = group[0], group[-1]
    classes = list(dict.fromkeys(each.model for each in group))
    return [
        _range([first.segment, last.segment], "d"),
        classes[0] if len(classes) == 1 else f"{len(classes)} classes",
        _range([first.first_step, last.last_step], "d"),
        _range([each.elements for each in group], ",d"),
        _range([each.lr for each in group], ".2g"),
        _range([each.first_loss for each in group], ".3g"),
        _range([each.last_loss for each in group], ".3g"),
        _range([each.last_grad_norm for each in group], ".3g"),
    ]


def _range(values: Sequence[float | None], form: str) -> str:
    known = [each for each in values if each is not None]
    known.sort(key=lambda each: math.inf if math.isnan(each) else each)
    ends = dict.fromkeys(format(each, form) for each in known[:1] + known[-1:])
    return "..".join(ends) or "-"


def add_to(page: Page, report: Report) -> None:
    body = rows(report, page.view.every_row)
    if not body:
        return
    page.gap()
    page.line((TITLE, "dim"))
    page.table(COLUMNS, body, right=range(2, len(COLUMNS)))
    if len(body) < len(report.segments):
        page.line(
            ("A row of several models gives the range of each figure; --all lists them.", "dim")
        )
    if missing := report.segments[-1].segment + 1 - len(report.segments):
        page.line((f"{missing:,} more models in the middle of the run are not listed.", "dim"))
