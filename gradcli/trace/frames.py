"""For `--pdb`: keep the variables that the user's frames had at each traced op.

Whether an op is at fault is known only later, when its frames have returned.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from gradcli.facts.stacks import Frame, location
from gradcli.facts.trace import Value
from gradcli.report.model import Location
from gradcli.runtime import callsites
from gradcli.trace.tracer import Tracer

MOST_VISITS = 256  # of one line in one pass


class KeptFrame(NamedTuple):
    """A frame's place and variables at one moment."""

    frame: Frame
    globals: dict[str, Any]
    variables: dict[str, Any]
    code: CodeType | None = None  # None for a line that a replay plays without its frame


@dataclass
class _Visit:
    """One op on a line, with the user's frames, innermost first."""

    frames: list[KeptFrame]
    results: list[Value] = field(default_factory=list)

    @property
    def is_suspect(self) -> bool:
        return any(v.hazard or (v.summary and not v.summary.finite) for v in self.results)


class FrameKeeper:
    """Keeps each line's visits in its latest pass, or in the first one that made a NaN there."""

    def __init__(self) -> None:
        self._visits: dict[tuple[str, int], tuple[object, list[_Visit]]] = {}
        self._latest: _Visit | None = None
        self._loop: list[KeptFrame] = []

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """For every tracer that is made inside, those of replays included."""
        Tracer.on_creation.append(self._listen_to)
        try:
            yield
        finally:
            Tracer.on_creation.remove(self._listen_to)

    def _listen_to(self, tracer: Tracer) -> None:
        tracer.on_operands.append(partial(self._before_op, tracer))
        tracer.on_value.append(self._made)

    def _before_op(self, tracer: Tracer, op: str, operands: list[Tensor]) -> None:
        self._latest = None
        if not (own := [frame for frame in callsites.here() if not frame.library]):
            return
        this_pass = id(tracer), tracer.start
        earlier_pass, visits = self._visits.get(own[0][:2], (this_pass, []))
        if earlier_pass != this_pass:
            visits = [each for each in visits if each.is_suspect][:1]
        if len(visits) < MOST_VISITS:
            frames = _user_frames() or [KeptFrame(own[0], {}, {"operands": operands})]
            visits.append(latest := _Visit(frames))
            self._latest = latest
        self._visits[own[0][:2]] = this_pass, visits

    def _made(self, value: Value, tensor: Tensor) -> None:
        if self._latest:
            self._latest.results.append(value)

    def keep_loop(self) -> None:
        """At a backward pass: the frames of the loop, for a fault that is in no op."""
        self._loop = _user_frames()

    def frames_at(self, place: Location) -> list[KeptFrame]:
        """The frames to stop in, innermost first. None are known for a line that never ran."""
        for (file, line), (_, visits) in self._visits.items():
            if str(location((Frame(file, line),))) == str(place):
                frames = next((each for each in visits if each.is_suspect), visits[0]).frames
                return frames if frames[0].code else self._in_loop(place, frames[0]) or frames
        return self._in_loop(place, None)

    def _in_loop(self, place: Location, played: KeptFrame | None) -> list[KeptFrame]:
        for depth, kept in enumerate(self._loop):
            frame = kept.frame._replace(line=place.line)
            lines = (line for _, _, line in kept.code.co_lines()) if kept.code else ()
            if str(location((frame,))) == str(place) and place.line in lines:
                variables = kept.variables | (played.variables if played else {})
                return [kept._replace(frame=frame, variables=variables), *self._loop[depth + 1 :]]
        return []


def _user_frames() -> list[KeptFrame]:
    own = (f for f in callsites.frames() if callsites.owner(f.f_code.co_filename) == "user")
    return [
        KeptFrame(
            Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name),
            frame.f_globals,
            callsites.variables_of(frame),
            frame.f_code,
        )
        for frame in own
    ]
