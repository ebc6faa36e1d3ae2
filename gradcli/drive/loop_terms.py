"""`--terms` in a running loop. A term is differentiated at once only if that runs no user code."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from gradcli.drive.terms import TermKey, TermMeter
from gradcli.experiment.replay import named_parameters, played_forward
from gradcli.experiment.run import Refused, run
from gradcli.experiment.sandbox import Sandbox
from gradcli.experiment.step import CapturedStep, Capturer, LiveStep
from gradcli.facts import events
from gradcli.loop.call import BackwardCall
from gradcli.loop.registry import TrackedParam
from gradcli.loop.steps import CurrentStep
from gradcli.report.model import TermRow
from gradcli.runtime import private
from gradcli.trace.recorder import Recorder
from gradcli.trace.tape import Tape

ROOM_BYTES = 64 << 20  # for captured steps; past it, only the latest one is added


@dataclass
class _Postponed:
    """The passes of one update, whose terms are to be differentiated after the script's end."""

    step: int
    captured: CapturedStep
    rows: dict[Hashable, TermRow]
    keys: list[list[TermKey]]
    names: set[str]  # of the parameters
    scale: float


class LoopTerms:
    """Measures each traced pass's terms. Where it cannot, it captures the step for later."""

    def __init__(self, recorder: Recorder, tape: Tape, capturer: Capturer) -> None:
        self.recorder, self.tape, self.capturer = recorder, tape, capturer
        self._meter = TermMeter(recorder, in_replay=False)
        self._update: Hashable = None  # that the meter's passes lead up to
        self._postponed: dict[tuple[int, int], _Postponed] = {}

    def __bool__(self) -> bool:
        return bool(self._postponed)

    def measure(
        self, call: BackwardCall, members: list[TrackedParam], current: CurrentStep
    ) -> list[TermRow]:
        """Before a traced backward pass. The rows add up over the passes of one update."""
        recorder, step, phase = self.recorder, current.number, len(current.stepped)
        if not recorder.annotator or any(root.numel() != 1 for root in call.roots):
            return []
        if self._update != (step, phase) or current.grads_consumed:
            self._update, self._meter = (step, phase), TermMeter(recorder, in_replay=False)
        recorder.annotator.name(None, depth=8)
        models = {id(m): m for member in members for _, m, _ in member.entry.lineage[:1]}.values()
        tensors = {name: t for model in models for name, t in model.named_buffers()}
        learnt = [m for m in members if m.param.model is not None or m.param.optimizers]
        leaves_last = sorted(learnt or members, key=lambda member: member.tensor.is_leaf)
        tensors |= {member.param.name: member.tensor for member in leaves_last}
        scale = call.loss_scale
        factor = 1.0 if scale is None else float(scale)
        communicates = any(map(private.communicates, models))
        obstacle = "a further backward would make collectives" if communicates else ""
        trace = recorder.trace(call.roots, None, [])
        trace.start = 0
        rows = self._meter.measure(trace, tensors, factor, obstacle)
        if not communicates and any(row.note for row in rows):
            self._postpone(step, phase, set(tensors), factor)
        return rows

    def _postpone(self, step: int, phase: int, names: set[str], scale: float) -> None:
        meter, postponed = self._meter, self._postponed
        postponed.pop((step, phase), None)
        if sum(each.captured.size for each in postponed.values()) > ROOM_BYTES:
            postponed.pop(max((key for key in postponed if key[1] == phase), default=(0, -1)), None)
        passes = self.tape.latest(len(meter.keys))
        if len(passes) == len(meter.keys) and (captured := self.capturer.attempt(passes, None)):
            rows = {key: replace(row, note="") for key, row in meter.rows.items()}
            postponed[step, phase] = _Postponed(step, captured, rows, [*meter.keys], names, scale)

    def replay(self, sandbox: Sandbox) -> Iterator[events.TermsReplayed]:
        postponed, self._postponed = self._postponed, {}
        for each in postponed.values():
            measure = partial(run, each.captured, partial(_measure_again, each))
            rows = sandbox.call(measure, each.captured.deadline * len(each.rows))
            if not isinstance(rows, Refused):
                yield events.TermsReplayed(each.step, rows)


def _measure_again(postponed: _Postponed, step: LiveStep) -> list[TermRow]:
    recorder = Recorder(terms=True)
    meter, parameters = TermMeter(recorder, in_replay=True), dict[str, Tensor]()
    meter.rows = postponed.rows
    for taped, keys in zip(step.passes, postponed.keys):
        recorder.begin(probed=False)
        with played_forward(step, taped, recorder, {}) as roots, private.unobserved():
            leaves = [t for t, _ in recorder.tracer.known.items() if t.requires_grad and t.is_leaf]
            named = named_parameters(step, leaves)
            parameters |= {e.name: e.tensor for e in named if e.name in postponed.names}
            trace = recorder.trace(roots, None, [])
            meter.measure_again(trace, keys, parameters, postponed.scale)
    return meter.finished(parameters)
