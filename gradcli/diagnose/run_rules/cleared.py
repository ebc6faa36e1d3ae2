"""Gradients that are cleared before any update has used them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gradcli.diagnose.cause import Cause, cause, merged
from gradcli.diagnose.thresholds import PATIENCE
from gradcli.diagnose.timeline import Timeline
from gradcli.facts.stacks import site


def check(timeline: Timeline) -> list[Cause]:
    """One finding for each line that clears, whichever way its harm shows."""
    found = [*_wasted_passes(timeline), *merged(_empty_updates(timeline))]
    return list({site(each.stack): each for each in found}.values())


def _empty_updates(timeline: Timeline) -> Iterator[tuple[str, Cause]]:
    enough = 1 if timeline.finished else 2
    working = {each for h in timeline.histories if h.updates for each in h.of.optimizers}
    for history in timeline.histories:
        if len(history.emptied) >= enough and history.of.optimizers and not history.updates:
            (step, stack, by_hand), optimizer = history.emptied[0], history.of.optimizers[0]
            if by_hand and optimizer in working:
                continue  # a few gradients set aside, as to hold a last layer still at first
            update = timeline.updated_at.get(optimizer, ())
            found = cause("cleared-before-step", at=stack or update, step=step, update=update)
            yield history.name, found.plus("cleared.before-update")


def _wasted_passes(timeline: Timeline) -> Iterator[Cause]:
    everyone = timeline.histories
    # A pass that is cut off from its aim is of no use, and the cut is the fault.
    missing_grad = any(h.of.optimizers and h.ends("none") and not h.reached for h in everyone)
    groups = defaultdict(list)
    if not missing_grad and any(h.updates for h in everyone):
        for share in timeline.wasted:
            # A pass may be run only to be read, but then its line does not also serve for updates.
            if not share.read or share.made.stack in timeline.applied_as_made:
                groups[site(share.cleared)].append(share)
    for shares in groups.values():
        # Leftovers at the end of an epoch, or a warm-up pass, are not a habit of the loop.
        habitual = 2 * len({share.made.step for share in shares}) > timeline.traced_steps
        if habitual and len(shares) > (1 if timeline.finished else PATIENCE):
            first, (step, backward, _) = shares[0], shares[0].made
            names = list(dict.fromkeys(name for share in shares for name in share.names))
            found = cause("cleared-before-step", at=first.cleared or backward, of=names, step=step)
            yield found.plus("cleared.whole-pass", backward=backward)
