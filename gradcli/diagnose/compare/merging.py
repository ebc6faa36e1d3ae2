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
    Segment,
    Step,
    joint_norm,
    pooled,
    total_norm,
)

NEEDS_EVERY_RANK = ("zero-gradient", "vanishing", "no-update", "not-learning")
"""True of a shard or of one rank's batch, these say nothing about the model."""


MOST_SHARD_ROWS = 200_000  # that all ranks together hand in


def is_echo(found: Finding) -> bool:
    """It may be another rank's NaN, which has come with the average."""
    return found.code == "non-finite" and not found.location


def slimmed(report: Report) -> Report:
    """A rank's report as it is handed in: without what rank 0's report already says."""
    if not report.source.get("rank"):
        return report
    has_own_part = "part" in report.source

    def is_own(row: ParameterRow) -> bool:
        return has_own_part or row.shard or row.status in ("none", "non-finite")

    steps = [
        replace(step, parameters=list(filter(is_own, step.parameters)), tensors=[], terms=[])
        for step in report.steps
    ]
    rows = max((sum(has_own_part or r.shard for r in step.parameters) for step in steps), default=0)
    room = max(MOST_SHARD_ROWS // (2 * report.source["world"] * rows), 1) if rows else len(steps)
    return replace(report, steps=steps[:room] + steps[room:][-room:], loop=[])


def by_part(reports: dict[int, Report]) -> dict[str, dict[int, Report]]:
    """The ranks that hold each part of the model, as the stages of a pipeline do."""
    parts: dict[str, dict[int, Report]] = defaultdict(dict)
    for rank, report in reports.items():
        parts[report.source.get("part", "")][rank] = report
    return parts


def merge(reports: dict[int, Report], size: int) -> Report:
    first = max(reports.values(), key=lambda report: bool(report.loop))  # the one that is whole
    parts = by_part(reports)
    labels = [key if key.startswith("stage") else f"rank{min(part)}" for key, part in parts.items()]
    curve = _joined_curve([_curve(list(part.values())) for part in parts.values()])
    learnings = (report.learning for report in (first, *reports.values()) if report.learning)
    return Report(
        next((r.source for r in reports.values() if "saved_fault" in r.source), first.source)
        | {"ranks": size},
        _joined_steps(dict(zip(labels, map(_steps, parts.values())))),
        _findings(reports, list(parts.values())),
        list(dict.fromkeys(note for report in reports.values() for note in report.skipped)),
        complete=all(report.complete for report in reports.values()),
        backward_raised=any(report.backward_raised for report in reports.values()),
        loop=first.loop,
        curve=curve,
        learning=min(learnings, key=lambda each: each.verdict == "unknown", default=None),
        segments=[_segment(each, curve) for each in first.segments],
    )


def _steps(reports: dict[int, Report]) -> dict[int, Step]:
    """Of ranks that hold one part: the steps that all have kept, or any if there are none."""
    numbered = defaultdict(list)
    for report in reports.values():
        for step in report.steps:
            numbered[step.step].append(step)
    whole = {number: steps for number, steps in numbered.items() if len(steps) == len(reports)}
    return {number: _step(steps) for number, steps in sorted((whole or numbered).items())}


def _joined_steps(parts: dict[str, dict[int, Step]]) -> list[Step]:
    """Where two parts use one name, every name gets its part's label as a prefix."""
    first, *others = parts.values()
    joined = []
    for number, step in first.items():
        if not all(number in other for other in others):
            continue
        labelled = [(label, r) for label, part in parts.items() for r in part[number].parameters]
        rows = [row for _, row in labelled]
        if len({row.name for row in rows}) < len(rows):
            rows = [replace(row, name=f"{label}.{row.name}") for label, row in labelled]
        loss = _mean([part[number].loss for part in parts.values()])
        joined.append(replace(step, loss=loss, grad_norm=total_norm(rows), parameters=rows))
    return joined or list(first.values())


def _mean(losses: list[float | None]) -> float | None:
    known = [loss for loss in losses if loss is not None]
    return sum(known) / len(known) if known else None


def _shared_points(curves: list[list[Point]]) -> list[list[Point]]:
    """For each step that every curve has kept, its point on each."""
    by_step: dict[int, list[Point]] = defaultdict(list)
    for curve in curves:
        for point in curve:
            by_step[point.step].append(point)
    return [points for points in by_step.values() if len(points) == len(curves)]


def _joined_curve(curves: list[list[Point]]) -> list[Point]:
    joined = []
    for points in _shared_points(curves):
        norms = [point.grad_norm for point in points if point.grad_norm is not None]
        norm = joint_norm(norms) if len(norms) == len(points) else None
        joined.append(replace(points[0], loss=_mean([p.loss for p in points]), grad_norm=norm))
    return joined


def _curve(reports: list[Report]) -> list[Point]:
    """Of ranks that hold one part. Replicated gradients count once, and so does each shard."""
    last = (row for report in reports for step in report.steps[-1:] for row in step.parameters)
    shards = [row for row in last if row.shard and row.grad]
    whole = {row.name: math.prod(row.shape) for row in shards}
    held = sum(row.grad.size for row in shards if row.grad)
    copies = max(round(held / (sum(whole.values()) or 1)), 1)

    def norm(points: list[Point]) -> float | None:
        own, own_shards = points[0].grad_norm, points[0].shard_norm
        if own is None or own_shards is None or not math.isfinite(own):
            return own
        replicated = math.sqrt(max((own - own_shards) * (own + own_shards), 0.0))
        sharded = joint_norm([point.shard_norm or 0.0 for point in points]) / math.sqrt(copies)
        return joint_norm([replicated, sharded])

    return [
        replace(each[0], loss=_mean([p.loss for p in each]), grad_norm=norm(each), shard_norm=None)
        for each in _shared_points([report.curve for report in reports])
    ]


def _segment(segment: Segment, curve: list[Point]) -> Segment:
    """With the figures of all ranks, in the place of one's."""
    points = {point.step: point for point in curve}
    first, last = (
        points.get(n, Point(n, None, None)) for n in (segment.first_step, segment.last_step)
    )
    return replace(
        segment,
        first_loss=first.loss,
        last_loss=last.loss,
        first_grad_norm=first.grad_norm,
        last_grad_norm=last.grad_norm,
    )


def _step(steps: list[Step]) -> Step:
    fullest = max(steps, key=lambda step: len(step.parameters))
    named: dict[str, list[ParameterRow]] = {row.name: [] for row in fullest.parameters}
    for step in steps:
        for row in step.parameters:
            named.setdefault(row.name, []).append(row)
    rows = [_row(parts) for parts in named.values()]
    loss = _mean([step.loss for step in steps])
    overflowed = any(step.overflowed for step in steps)
    return replace(
        fullest, loss=loss, grad_norm=total_norm(rows), parameters=rows, overflowed=overflowed
    )


def _row(parts: list[ParameterRow]) -> ParameterRow:
    first = parts[0]
    grads = [part.grad for part in parts if part.grad]
    if not first.shard or not any(
        grad.size for grad in grads
    ):  # replicas agree, unless one has gone wrong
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


def _findings(reports: dict[int, Report], parts: list[dict[int, Report]]) -> list[Finding]:
    merged: dict[Hashable, Finding] = {}
    for rank, report in reports.items():
        for found in report.findings:
            first = merged.setdefault(identity(found), replace(found, ranks=[]))
            first.ranks.append(rank)
            first.step = min(first.step, found.step)
    findings = [
        found
        for found in merged.values()
        if any(part.keys() <= set(found.ranks) for part in parts)
        or found.code not in (*NEEDS_EVERY_RANK, "unmatched-allow")
    ]
    # One rank's fault reaches the others as a broken connection, or as an averaged NaN.
    if any(found.severity == "error" and found.code != "backward-error" for found in findings):
        findings = [found for found in findings if found.code != "backward-error"]
    if any(found.code == "non-finite" and found.location for found in findings):
        findings = [found for found in findings if not is_echo(found)]
    if any(found.code == "spike" and found.location for found in findings):
        findings = [found for found in findings if found.code != "spike" or found.location]
    return by_severity(findings)
