"""The data of data-parallel ranks: the same batches on all, or unequal numbers of labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.compare.ranks import stack_of
from gradcli.diagnose.run_rules.labels import are_uneven
from gradcli.diagnose.thresholds import HABIT
from gradcli.facts.replicas import Replica


def check(replicas: Mapping[int, Replica]) -> Iterator[Cause]:
    team = list(replicas.values())
    # Under tensor or pipeline parallelism, ranks share their batches on purpose.
    averaged = all(
        any(
            group.wrapping == "wrapped" and len(group.peers) in (0, len(team))
            for group in each.groups.values()
        )
        for each in team
    )
    if len(team) < 2 or not averaged:
        return
    batches = list(zip(*(each.data.fingerprints for each in team)))
    if len(batches) > HABIT and all(len(set(each)) == 1 for each in batches):
        at = stack_of(team[0].data.fetched_at)
        yield cause("repeated-data", "data.ranks", at=at, ranks=len(team), batches=len(batches))
    passes = [sorted(each) for each in zip(*(each.data.labels for each in team))]
    uneven = [(fewest, most) for fewest, *_, most in passes if are_uneven(fewest, most)]
    if len(uneven) >= HABIT and 2 * len(uneven) > len(passes):
        fewest, most = uneven[0]
        found = cause("uneven-accumulation", "labels.uneven", at=stack_of(team[0].data.loss_at))
        yield found.plus("labels.ranks", fewest=fewest[0], most=most[0], times=fewest[1] / most[1])
