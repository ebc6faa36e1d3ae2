"""Replicated weights that differ between ranks, and the line that let them."""

from __future__ import annotations

import linecache
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gradcli.diagnose.cause import Cause, cause, merged
from gradcli.diagnose.thresholds import RANK_ROUNDING
from gradcli.errors import numbered
from gradcli.facts.replicas import Place, RankAction, Replica, ReplicatedGroup
from gradcli.facts.stacks import Frame, Stack

CODE = "ranks-diverge"
WHY = {
    "replaced": "ranks.replaced",
    "unfrozen": "ranks.unfrozen",
    "converted": "ranks.converted",
    "outside": "ranks.outside",
    "no-sync": "ranks.no-sync",
    "bypass": "ranks.bypass",
    "edit": "ranks.edit",
    "write": "ranks.write",
}
"""The reason to give where all ranks do the same thing, and still drift apart."""


def check(replicas: Mapping[int, Replica]) -> list[Cause]:
    teams: dict[tuple[str, tuple[int, ...]], dict[int, Replica]] = {}
    for rank, replica in replicas.items():
        for key, group in replica.groups.items():
            teams.setdefault((key, tuple(group.peers)), {})[rank] = replica
    found = (each for (key, _), team in teams.items() for each in _judge(key, team))
    return merged((name, each) for each in found for name in each.subjects)


def _judge(key: str, team: dict[int, Replica]) -> Iterator[Cause]:
    groups = [replica.groups[key] for replica in team.values()]
    marks = sorted(set.intersection(*(set(group.digests) for group in groups)), key=int)
    apart = [len({group.digests[mark] for group in groups}) > 1 for mark in marks]
    if not any(apart) or not all(apart[(first := apart.index(True)) :]):
        return  # or they are brought together again, as in local SGD
    if not first and groups[0].wrapping in ("outside", "replaced"):
        return  # each rank has its own
    names, worst = _differing(key, team)
    if names:
        before, step = int(marks[max(first - 1, 0)]), max(int(marks[first]) - 1, 0)
        found = _why(key, groups[0], team, range(before, step + 1), from_the_start=not first)
        found = replace(found, step=step).of(names).plus("ranks.apart", share=worst, step=marks[-1])
        yield found.plus("ranks.between", before=before) if before < step else found


def _differing(key: str, team: dict[int, Replica]) -> tuple[list[str], float]:
    """At the latest step that all have reached, with the largest gap relative to the weight."""
    common = set.intersection(*(set(replica.figures) for replica in team.values()))
    tables = [replica.figures[max(common, key=int)] for replica in team.values() if common]
    gaps = {}
    if tables:
        for name in tables[0]:
            rows = [table[name] for table in tables if name in table]
            if next(iter(team.values())).members[name] == key and all(
                math.isfinite(sum(r)) for r in rows
            ):
                size = max(row[0] for row in rows)
                gaps[name] = max(max(column) - min(column) for column in zip(*rows)) / (size or 1)
    return [name for name, gap in gaps.items() if gap > RANK_ROUNDING], max(
        gaps.values(), default=0.0
    )


def _why(
    key: str, group: ReplicatedGroup, team: dict[int, Replica], steps: range, from_the_start: bool
) -> Cause:
    def during(act: RankAction) -> bool:  # a write is seen at the next backward pass
        own = act.kind not in ("no-sync", "bypass") or key == f"wrapped:{act.group}"
        return own and act.first <= steps[-1] + (act.kind == "write") and act.last >= steps[0]

    doers: dict[tuple[str, Stack], dict[int, RankAction]] = {}
    for rank, replica in team.items():
        for act in filter(during, replica.acts):
            doers.setdefault((act.kind, stack_of(act.place)), {})[rank] = act
    if from_the_start:
        written = next((stack for kind, stack in doers if kind == "write"), ())
        return cause(CODE, "ranks.from-the-start", at=written or stack_of(group.made))
    rates = (
        {tuple(r.rates.get(str(step), ())) for r in team.values()} for step in (steps[0], steps[-1])
    )
    other_rates = any(len(each - {()}) > 1 for each in rates)
    stacks = dict(reversed(doers.keys()))
    unsynced = group.wrapping not in ("wrapped", "outside") or stacks.keys() & {"no-sync", "bypass"}
    for (kind, stack), acts in doers.items():
        if len(acts) < len(team) and not (unsynced and kind == "clip"):
            if kind != "schedule" or other_rates:
                return cause(CODE, "ranks.only-some", at=stack, ranks=_listed(acts), kind=kind)
        elif len({act.limit for act in acts.values()}) > 1 and not unsynced:
            return cause(CODE, "ranks.limit", at=stack)
    if other_rates:
        return cause(CODE, "ranks.rate", at=stacks.get("schedule") or stacks.get("update", ()))
    wrapped = (g.wrapping != "outside" for r in team.values() for g in r.groups.values())
    if not any(wrapped) and "update" in stacks:
        return cause(CODE, "ranks.never-averaged", at=stacks["update"])
    if group.wrapping != "wrapped":
        return cause(CODE, WHY[group.wrapping], at=stack_of(group.made))
    for kind in ("bypass", "no-sync", "edit", "write"):
        if kind in stacks:
            at = _outside_the_model(stacks[kind]) if kind == "bypass" else stacks[kind]
            return cause(CODE, WHY[kind], at=at)
    return cause(CODE, "ranks.unknown", at=stacks.get("update", ()))


def _listed(ranks: Mapping[int, RankAction]) -> str:
    return numbered("rank", list(ranks))


def stack_of(place: Place) -> Stack:
    frames: Any = place
    return tuple(
        Frame(file, line, function, bool(library)) for file, line, function, library in frames
    )


def _outside_the_model(stack: Stack) -> Stack:
    """From the line that reaches into the wrapper, or else from the one that calls the model."""
    lines = [linecache.getline(frame.file, frame.line) for frame in stack]
    reaches = [i for i, line in enumerate(lines) if re.search(r"\.module\b|unwrap", line)]
    forwards = [i + 1 for i, frame in enumerate(stack) if frame.function == "forward"]
    return stack[(reaches or forwards[-1:] or [1])[0] :] or stack
