"""One report from those of all the processes that trained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcli.diagnose.compare import rank_data, ranks
from gradcli.diagnose.compare.merging import by_part, merge
from gradcli.diagnose.endings import with_ending
from gradcli.diagnose.judge import allowed
from gradcli.diagnose.wording import word
from gradcli.errors import numbered
from gradcli.facts.replicas import Replica
from gradcli.report.allow import Allowance
from gradcli.report.codec import decode
from gradcli.report.findings import by_severity, identity
from gradcli.report.model import Report

INTERNAL = ("rank", "world", "replica", "unfinished", "part")
"""Keys of `source` that only travel between processes."""


def whole(reports: list[Report], allow: Sequence[Allowance]) -> Report:
    """A script may run several jobs, or train in processes that are no ranks of any."""
    trained = [each for each in reports if each.source.get("backward_passes") or each.findings]
    trained = [each for each in trained if _says_something(each)]
    jobs: list[dict[int, Report]] = []
    for report in trained or reports[:1]:
        rank, world = report.source.get("rank", 0), report.source.get("world", 1)
        fitting = (j for j in jobs if rank not in j and _world(j) == world)
        if (job := next(fitting, None)) is None:
            jobs.append(job := {})
        job[rank] = report
    *others, last = (_of_job(dict(sorted(job.items())), allow) for job in jobs)
    findings = {identity(f): f for report in (last, *others[::-1]) for f in report.findings}
    notes = [note for report in (*others, last) for note in report.skipped]
    if others:
        notes.append(f"{len(jobs)} jobs trained apart: the findings are of all, the figures of one")
    report = replace(
        last,
        source={key: each for key, each in last.source.items() if key not in INTERNAL},
        findings=by_severity(findings.values()),
        skipped=list(dict.fromkeys(notes)),
        complete=all(report.complete for report in (*others, last)),
        backward_raised=any(report.backward_raised for report in (*others, last)),
    )
    return with_ending(report, reports)


def without_bystanders(reports: list[Report]) -> list[Report]:
    """Leave out the workers that were ended only because gradcli had stopped another one."""

    def is_bystander(report: Report) -> bool:
        ended = not report.source.keys().isdisjoint(("interruption", "terminated", "unfinished"))
        return ended and "rank" not in report.source and not report.failures("warning")

    return [each for each in reports if not is_bystander(each)]


def _says_something(report: Report) -> bool:
    alarms = any(found.severity != "info" for found in report.findings)
    return bool(report.source.get("backward_passes") or alarms)


def _world(job: dict[int, Report]) -> int:
    return int(next(iter(job.values())).source.get("world", 1))


def _of_job(job: dict[int, Report], allow: Sequence[Allowance]) -> Report:
    world = _world(job)
    report = merge(job, world) if world > 1 else job[0]
    for rank in (rank for rank, each in job.items() if each.source.get("unfinished")):
        who = f"rank {rank}" if world > 1 else "a child process"
        report.skipped.append(f"{who} did not finish; only its last periodic save is included")
        report.complete = False
    if unseen := [str(rank) for rank in range(world) if rank not in job]:
        report.skipped.append(
            f"no training was observed on {numbered('rank', unseen, most=16)}; "
            "start the job so that gradcli runs in every rank"
        )
        report.complete = False
    replicas = {
        r: decode(Replica, e.source["replica"]) for r, e in job.items() if "replica" in e.source
    }
    teams = [{r: replicas[r] for r in part if r in replicas} for part in by_part(job).values()]
    found = [each for team in teams for rule in (ranks, rank_data) for each in rule.check(team)]
    causes, used = allowed(found, allow, {})
    unmatched = tuple(f"the `allow` entry {each} " for each in used)
    report.findings = [f for f in report.findings if not f.message.startswith(unmatched)]
    report.findings += map(word, causes)
    return report
