"""Calls that cannot do what they seem to. Each line is kept once, with its step."""

from __future__ import annotations

from gradcli.diagnose.state.history import Occurrence
from gradcli.facts import events
from gradcli.facts.stacks import site

MOST_LINES = 20


class Misuses:
    """The log of calls that cannot do what the script expects, such as reading a None `.grad`."""

    def __init__(self) -> None:
        self.self_seeded: dict[object, Occurrence] = {}
        self.empty_reads: dict[object, tuple[int, events.NonLeafGradRead]] = {}
        self.bypasses: dict[object, tuple[int, events.HooksBypassed]] = {}

    def on_event(self, event: events.Event, step: int) -> None:
        match event:
            case events.Backward(self_seeded=True) if len(self.self_seeded) < MOST_LINES:
                self.self_seeded.setdefault(site(event.stack), Occurrence(step, event.stack))
            case events.HooksBypassed() if len(self.bypasses) < MOST_LINES:
                self.bypasses.setdefault(site(event.stack), (step, event))
            case events.GradRead(_, made) if made:  # an empty read of it was only early
                self.empty_reads.pop(site(made), None)
            case events.NonLeafGradRead() if len(self.empty_reads) < MOST_LINES:
                earlier = self.empty_reads.get(key := site(event.value.stack))
                if earlier is None or earlier[1].after is None:
                    self.empty_reads[key] = step, event
