"""Merge the reports of a distributed run.

Ranks meet through files, never through a collective, so a rank that dies cannot block the others.
"""

from __future__ import annotations

import hashlib
import math
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path

from gradcli.errors import GradcliError
from gradcli.report.codec import dumps, load_report, report_data
from gradcli.report.disk import write_text
from gradcli.report.findings import by_severity, identity
from gradcli.report.model import Finding, GradStats, ParameterRow, Report, Step, pooled, total_norm

NEEDS_EVERY_RANK = ("zero-gradient", "vanishing", "no-update")
"""True of a shard or of one rank's batch, these say nothing about the model."""


@dataclass
class Meeting:
    rank: int
    size: int
    folder: Path

    @classmethod
    def from_environment(cls) -> Meeting | None:
        if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
            return None
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
        keys = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
        run = repr([*map(os.environ.get, keys), os.getppid() * one_node])
        parent = (
            Path(tempfile.gettempdir()) if one_node else Path.cwd()
        )  # which nodes tend to share
        folder = parent / f".gradcli-{hashlib.sha256(run.encode()).hexdigest()[:16]}"
        meeting = cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), folder)
        folder.mkdir(mode=0o700, exist_ok=True)
        meeting._path(meeting.rank, final=True).unlink(missing_ok=True)
        return meeting

    def _path(self, rank: int, final: bool) -> Path:
        return self.folder / f"{rank}.{'final' if final else 'partial'}.json"

    def leave(self, report: Report, final: bool) -> None:
        if self.folder.exists():
            write_text(self._path(self.rank, final), dumps(report_data(report)))

    def has_left(self, rank: int, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while self.folder.exists() and not self._path(rank, final=True).exists():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    def gather(self, own: Report, patience: float) -> Report:
        deadline = time.monotonic() + patience
        reports, late = {self.rank: own}, []
        for rank in range(self.size):
            if rank != self.rank:
                final = self.has_left(rank, deadline - time.monotonic())
                late += [] if final else [rank]
                try:
                    reports[rank] = load_report(self._path(rank, final))
                except GradcliError:
                    continue
        merged = merge(dict(sorted(reports.items())), self.size)
        for rank in late:
            known = "only its last periodic save is" if rank in reports else "nothing from it is"
            merged.skipped.append(f"rank {rank} did not finish in time; {known} included")
            merged.complete = False
        return merged

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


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
    )


def _step(steps: list[Step]) -> Step:
    named = defaultdict(list)
    for step in steps:
        for row in step.parameters:
            named[row.name].append(row)
    rows = [_row(parts) for parts in named.values()]
    losses = [step.loss for step in steps if step.loss is not None]
    loss = sum(losses) / len(losses) if losses else None
    return Step(steps[0].step, loss, total_norm(rows), rows, steps[0].tensors)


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
