"""What became of the gradients that each line clips."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from gradcli.diagnose.state.history import GradContribution, ParamHistory
from gradcli.facts import events
from gradcli.facts.stacks import Stack

MOST_SITES = 40


@dataclass
class ClipSite:
    """A line that clips gradients, with a count of what became of them."""

    stack: Stack
    step: int
    limit: float | None = None
    scale: float | None = None
    names: list[str] = field(default_factory=list)
    changed: bool = False  # some gradient, ever
    fates: Counter[str] = field(default_factory=Counter)


class Clips:
    """The log of every line that clips, and of the gradients whose fate is still open."""

    def __init__(self) -> None:
        self.sites: dict[Stack, ClipSite] = {}
        self.scale: float | None = None  # of the last backward pass
        self._open: dict[Stack, dict[ParamHistory, list[GradContribution]]] = {}

    def clipped(self, event: events.GradClip, histories: list[ParamHistory], step: int) -> None:
        if event.stack not in self.sites and len(self.sites) >= MOST_SITES:
            return
        place = self.sites.setdefault(event.stack, ClipSite(event.stack, step))
        pending = {history: history.pending for history in histories if history.pending}
        place.limit, place.names = event.limit, [history.name for history in pending] or place.names
        place.changed |= bool(event.changed)
        if self.scale and any(not history.rewritten for history in pending):
            place.scale = self.scale
            place.fates["scaled"] += 1
        if pending:
            self._open[event.stack] = self._open.get(event.stack, {}) | pending
        elif any(history.rewritten and not history.applied for history in histories):
            place.fates["used"] += 1  # gradients that the script has made itself
        elif any(history.is_void for history in histories):
            pass  # it comes after a backward pass, which gave it nothing to clip
        elif any(history.applied for history in histories):
            place.fates["late"] += 1
        elif len(histories) == event.given or step:
            place.fates["early" if event.given else "nothing"] += 1

    def settle(self, received_grad: Collection[ParamHistory] = ()) -> None:
        """Before a backward pass adds to `fed`, and at the end."""
        for stack, clipped in list(self._open.items()):
            shares = [share for each in clipped.values() for share in each]
            waiting = [h for h, each in clipped.items() if each[-1] in h.pending]
            if any(history.spent is each[-1] for history, each in clipped.items()):
                fate = "used"
            elif waiting:
                fate = "summed" if any(history in received_grad for history in waiting) else ""
            else:
                fate = "used" if any(share.read or share.unseen for share in shares) else "dropped"
            if fate:
                self.sites[stack].fates[fate] += 1
                del self._open[stack]

    def forget_gradients(self) -> None:
        self._open.clear()
