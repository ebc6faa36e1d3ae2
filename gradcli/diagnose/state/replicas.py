"""Fold one rank's events into the `Replica` that it hands in."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Hashable
from typing import Any

from gradcli.diagnose.state.fetches import FetchLog
from gradcli.diagnose.state.losses import LossLog
from gradcli.facts import events
from gradcli.facts.replicas import Place, RankAction, Replica, ReplicatedGroup
from gradcli.facts.stacks import Stack, shown_path

MOST_MARKS = 512  # steps; past that, every second one is dropped
LATEST = 3  # steps with each parameter's own figures, for ranks that end a little apart
MOST_ACTS = 100


class ReplicaLog:
    """The log of one rank's weight checksums, and of its actions that could set it apart."""

    def __init__(self) -> None:
        self._replica = Replica()
        self._stride = 1
        self._waiting: tuple[int, events.WeightChecksums] | None = None
        self._acts: dict[Hashable, RankAction] = {}
        self._unsynced: dict[
            str | None, events.GradSync
        ] = {}  # by the step's latest pass of a model
        self._sketched = -1

    def wants(self, step: int) -> bool:
        return step != self._sketched and not step % self._stride

    def on_event(self, event: events.Event, step: int) -> None:
        match event:
            case events.WeightChecksums():
                self._take_in()
                self._waiting, self._sketched = (step, event), step
            case events.GradSync():
                self._unsynced[event.model] = event
            case events.OptimizerPreStep(rate=rate):
                for model, sync in self._unsynced.items():
                    if sync.skipped:
                        self._act(sync.skipped, sync.stack, step, model or "")
                self._unsynced.clear()
                if rate is not None and not step % self._stride:
                    rates = self._replica.rates.setdefault(str(step), [])
                    if len(rates) < 4:
                        rates.append(rate)
            case events.GradClip() if event.changed is not False:
                self._act("clip", event.stack, step, limit=event.limit)
            case events.GradModified(stack=stack) if stack:
                self._act("edit", stack, step)
            case events.ParamModified(_, stack, True) if stack:
                self._act("write", stack, step)
            case events.OptimizerPostStep(_, stack) | events.SchedulerStep(_, _, stack) if stack:
                self._act(
                    "update" if isinstance(event, events.OptimizerPostStep) else "schedule",
                    stack,
                    step,
                )

    def _act(
        self, kind: str, stack: Stack, step: int, group: str = "", limit: float | None = None
    ) -> None:
        if act := self._acts.get(key := (kind, stack, group)):
            act.last = step
        elif len(self._acts) < MOST_ACTS:
            self._acts[key] = RankAction(kind, _place(stack), step, step, group, limit)  # type: ignore[arg-type]

    def _take_in(self) -> None:
        """A device's figures arrive later than their event."""
        if not self._waiting or len(self._waiting[1].figures) < len(self._waiting[1].homes):
            return
        (step, sketch), replica, self._waiting = self._waiting, self._replica, None
        numbers: dict[str, list[float]] = {}
        if step:
            for stack in sketch.writes:
                self._act("write", stack, step)
        for param in sorted(sketch.homes, key=lambda each: each.name):
            wrapping, peers, made, written = sketch.homes[param]
            if written and not step:
                self._act("write", written, step)
            owner = param.name if param.model is None else param.model
            key = replica.members[param.name] = f"{wrapping}:{owner}"
            if key not in replica.groups:
                replica.groups[key] = ReplicatedGroup(wrapping, peers, _place(made))
            numbers.setdefault(key, []).extend(sketch.figures[param])
        for key, each in numbers.items():
            replica.groups[key].digests[str(step)] = zlib.crc32(struct.pack(f"{len(each)}d", *each))
        replica.figures[str(step)] = {each.name: n for each, n in sketch.figures.items()}
        replica.figures = dict(list(replica.figures.items())[-LATEST:])
        if step >= MOST_MARKS * self._stride:
            self._stride *= 2
            tables: list[dict[str, Any]] = [group.digests for group in replica.groups.values()]
            for marks in (replica.rates, *tables):
                for mark in list(marks)[MOST_MARKS // 8 :]:  # the first ones stay
                    if int(mark) % self._stride:
                        del marks[mark]

    def result(self, fetches: FetchLog, losses: LossLog) -> Replica:
        self._take_in()
        data = self._replica.data
        for stack, used in list(fetches.used.items())[:1]:
            data.fetched_at = _place(stack)
            data.fingerprints = [each.fingerprint for each in used if each.fingerprint is not None]
        for series in [each for each in losses.series.values() if each.first.classes][:1]:
            data.loss_at = _place(series.first.stack)
            data.labels = [[point.labels, point.weight] for point in series.points[:MOST_ACTS]]
        self._replica.acts = list(self._acts.values())
        return self._replica


def _place(stack: Stack) -> Place:
    """With paths that mean the same on another machine."""
    return [
        [shown_path(frame.file), frame.line, frame.function, int(frame.library)] for frame in stack
    ]
