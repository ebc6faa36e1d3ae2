"""Merge the reports of the ranks of a distributed run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from gradcli.report.findings import by_severity, identity
from gradcli.report.model import (
    Finding,
    GradStats,
    ParameterRow,
    Point,
    Report,
    Step,
    pooled,
    total_norm,
)

NEEDS_EVERY_RANK = ("zero-gradient", "vanishing", "no-update")
"""True of a shard or of one rank's batch, these say nothing about the model."""


def merge(reports: dict[int, Report], size: int) -> Report:
    first = next(iter(reports.values()))
    numbered = defaultdict(list)
    for report in reports.values():
        for step in report.steps:
            numbered[step.step].append(step)
    whole = {number: steps for number, steps in numbered.items() if len(steps) == len(reports)}
    return Report(
        first.source
        | {
            "ranks": size,
            "printed": [key for r in reports.values() for key in r.source.get("printed", ())],
        },
        [_step(steps) for _, steps in sorted((whole or numbered).items())],
        _findings(reports),
        list(dict.fromkeys(note for report in reports.values() for note in report.skipped)),
        complete=all(report.complete for report in reports.values()),
        backward_raised=any(report.backward_raised for report in reports.values()),
        loop=first.loop,
        curve=_curve(list(reports.values())),
    )


def _curve(reports: list[Report]) -> list[Point]:
    """The steps that every rank has kept. A sharded gradient has no norm on any one of them."""
    sharded = any(row.shard for step in reports[0].steps for row in step.parameters)
    losses: dict[int, list[float]] = defaultdict(list)
    for report in reports:
        for point in report.curve:
            losses[point.step] += [] if point.loss is None else [point.loss]
    return [
        Point(p.step, sum(each) / len(each), None if sharded else p.grad_norm)
        for p in reports[0].curve
        if len(each := losses[p.step]) == len(reports)
    ]


def _step(steps: list[Step]) -> Step:
    named = defaultdict(list)
    for step in steps:
        for row in step.parameters:
            named[row.name].append(row)
    rows = [_row(parts) for parts in named.values()]
    losses = [step.loss for step in steps if step.loss is not None]
    loss = sum(losses) / len(losses) if losses else None
    overflowed = any(step.overflowed for step in steps)
    return replace(
        steps[0], loss=loss, grad_norm=total_norm(rows), parameters=rows, overflowed=overflowed
    )


def _row(parts: list[ParameterRow]) -> ParameterRow:
    first = parts[0]
    grads = [part.grad for part in parts if part.grad]
    if not first.shard or not grads:  # replicas agree, unless one has gone wrong
        return next(
            (part for part in parts if part.status in ("none", "non-finite")),
            replace(first, shard=False),
        )
    # Under hybrid sharding, the first ranks hold one whole copy and the others repeat it.
    total = math.prod(first.shape)
    copy: list[GradStats] = []
    while grads and sum(grad.size for grad in copy) < total:
        copy.append(grads.pop(0))
    grad = pooled(copy, first.shape)
    return replace(
        first, grad=grad, status=grad.status, shard=sum(part.size for part in copy) != total
    )


def _findings(reports: dict[int, Report]) -> list[Finding]:
    merged: dict[Hashable, Finding] = {}
    for rank, report in reports.items():
        for found in report.findings:
            first = merged.setdefault(identity(found), replace(found, ranks=[]))
            first.ranks.append(rank)
            first.step = min(first.step, found.step)
    findings = [
        found
        for found in merged.values()
        if len(found.ranks) >= len(reports)
        or found.code not in (*NEEDS_EVERY_RANK, "unmatched-allow")
    ]
    # One rank's fault reaches the others as a broken connection, or as an averaged NaN.
    if any(found.severity == "error" and found.code != "backward-error" for found in findings):
        findings = [found for found in findings if found.code != "backward-error"]
    if any(found.code == "non-finite" and found.location for found in findings):
        findings = [found for found in findings if found.code != "non-finite" or found.location]
    return by_severity(findings)
