"""The state of a training loop that someone else runs. It imports no torch.

The hooks tell the machine what the script does. The machine decides how closely to look, asks a
`Meter` to read the tensors, and emits events. Nothing else writes its state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from enum import Enum, IntEnum, auto
from typing import Any, Protocol

from gradcli.facts import events
from gradcli.facts.events import OptimizerInfo, ParamInfo
from gradcli.facts.stacks import Stack
from gradcli.loop.fast_path import FastPath, FastPathBudget, FastReading
from gradcli.loop.steps import CurrentStep, StepCounter

MOST_OPTIMIZERS = 100  # whose usual number of passes is remembered


class Phase(Enum):
    """Where the loop is."""

    READY = auto()  # no backward pass has run yet
    BACKWARD = auto()
    PENDING = auto()  # there are gradients that no optimizer has taken
    UPDATING = auto()
    STEPPED = auto()
    OFF = auto()  # for good: after the end, in a forked child, or when several threads train


class Level(IntEnum):
    """How closely a backward pass is looked at."""

    FAST = auto()  # the loss and the gradient norms are read
    MEASURE = auto()  # every gradient is measured, and followed to its update
    TRACE = auto()  # every op is recorded too


class Planner(Protocol):
    """What chooses the level. Its answers are all that flows back to the machine."""

    def measures(self, step: CurrentStep) -> bool:
        """Whether to measure the gradients of the step's next pass."""

    def traces(self, step: CurrentStep) -> bool:
        """After a backward pass: whether to trace the next forward pass."""

    def traces_new_model(self, step: CurrentStep) -> bool:
        """Whether to trace the next forward pass, since an optimizer has been given new weights."""

    def reads_every_pass(self, passes: int) -> bool:
        """Whether a fault must be seen at its own pass, in a step that accumulates so many."""

    def fast_path_budget(self, step: CurrentStep) -> FastPathBudget: ...


class Pass(Protocol):
    """A call of `backward`, which the machine hands on to the meter."""

    @property
    def error(self) -> Exception | None: ...

    @property
    def scaler(self) -> object: ...

    @property
    def has_own_scale(self) -> bool: ...

    @property
    def is_plain(self) -> bool:
        """It starts from one unscaled loss, and leaves its gradients in `.grad`."""


class Meter(Protocol):
    """What reads tensors. `TensorMeter` documents each method."""

    @property
    def is_tracing(self) -> bool: ...
    def begin_pass(self, traced: bool) -> None: ...
    def changes(self, everything: bool, by_hand: bool, zero_grad: Stack) -> list[events.Event]: ...
    def measured_again(self, event: events.GradModified) -> events.GradModified: ...
    def catch_up(self) -> events.ParamModified: ...
    def model_switch(self, call: Any, always: bool) -> events.ModelSwitch | None: ...
    def begin_segment(self, call: Any) -> set[ParamInfo]: ...
    def resumes_model(self, optimizer: Any) -> bool: ...
    def prepare(self, call: Any) -> Any: ...
    def holders_reached(self, call: Any, prepared: Any) -> set[events.Holders]: ...
    def note_if_auxiliary(self, call: Any, prepared: Any) -> None: ...
    def before_pass(self, call: Any) -> Iterable[events.Event]: ...
    def before_measured_pass(self, call: Any, prepared: Any) -> Iterable[events.Event]: ...
    def follow_gradients(self, prepared: Any) -> None: ...
    @property
    def allows_fast_path(self) -> bool: ...
    def device_failed(self, call: Any) -> bool: ...
    def measure(self, call: Any, prepared: Any, kept: bool) -> events.Backward: ...
    def summarize(self, call: Any, deferred: bool) -> events.BackwardSummary: ...
    def unseen_pass(self, scaler: object) -> Any: ...
    def begin_fast_path(self) -> None: ...
    def read_fast(self, call: Any) -> FastReading | None: ...
    @property
    def gradients_are_taken(self) -> bool: ...
    def scale_has_fallen(self, call: Any) -> bool: ...
    def optimizers_that_skipped(self) -> Iterable[Any]: ...
    def info_of(self, optimizer: Any) -> OptimizerInfo: ...
    def has_gradients(self, optimizer: Any) -> bool: ...
    def read_early(self, optimizer: Any, measured: bool) -> None: ...
    def assigned_gradients(self, optimizer: Any, edited: Collection[ParamInfo]) -> Any: ...
    def pre_step(self, optimizer: Any, measured: bool) -> events.OptimizerPreStep: ...
    def post_step(self, optimizer: Any, looks_for_moves: bool) -> events.OptimizerPostStep: ...


class StepMachine:
    """Turns the calls of a training loop into events, at the level that the planner asks for."""

    def __init__(
        self,
        meter: Meter,
        planner: Planner,
        emit: Callable[[events.Event], None],
        is_input: Callable[[ParamInfo], bool],
    ) -> None:
        self._meter, self._planner = meter, planner
        self._counter = StepCounter(emit, is_input)
        self._fast_path = FastPath(self._counter.advance)
        self.emit = self._fast_path.emit
        self.phase = self._phase_before_backward = Phase.READY
        self.level = Level.TRACE  # of the last backward pass
        self.traces_next = True
        self._saw_backward = self._saw_update = False
        self.is_distributed = False
        self._edits_gradients = False  # in a job of several ranks, so they are read after that

        # The running backward pass, and the last one:
        self._prepared: Any = None  # what the meter needs in order to measure it
        self._grads_taken_early = False  # by an optimizer that runs from a hook
        self._postponed: list[events.Event] = []
        self._last_pass_finite = True
        self._last_scaler: object = None
        self._last_holders: set[events.Holders] = set()
        self._optimizers_take_turns = False

        # Accumulation, under which only the pass before the update waits for the device:
        self._passes_since_update = 0
        self._last_optimizer: OptimizerInfo | None = None
        self._usual_passes: dict[OptimizerInfo | None, int] = {}  # after each optimizer's update
        self._reading_deferred = False

        # Updates:
        self._stepped_since_backward: set[OptimizerInfo] = set()
        self._moved_in_update: set[ParamInfo] | None = None  # None until gradients are taken up

    @property
    def step(self) -> CurrentStep:
        return self._counter.step

    @property
    def last_backward_measured(self) -> bool:
        return self.level is not Level.FAST

    @property
    def on_fast_path(self) -> bool:
        return self._fast_path.passes_left > 0

    def flush(self) -> None:
        """Emit the events that the fast path has held back."""
        self._fast_path.leave()

    def switch_off(self) -> None:
        self.phase = Phase.OFF

    def _enter(self, phase: Phase) -> None:
        if self.phase is not Phase.OFF:
            self.phase = phase

    def _measures(self) -> bool:
        self.flush()
        return self._meter.is_tracing or self._planner.measures(self.step)

    def detect_changes(self, everything: bool = True, zero_grad: Stack = ()) -> list[ParamInfo]:
        """Emit an event for each way in which weights and gradients have changed.

        `zero_grad` is the call that has just run, if any. Return the parameters whose gradient
        was edited.
        """
        edited: list[ParamInfo] = []
        for event in self._meter.changes(everything, self._moved_in_update is None, zero_grad):
            if isinstance(event, events.GradModified):
                edited += event.parameters
                if self.is_distributed and self.phase is not Phase.STEPPED:
                    event = self._meter.measured_again(event)
                    self._edits_gradients |= bool(event.combined)
            elif isinstance(event, events.ParamModified) and self._moved_in_update is not None:
                self._moved_in_update.update(event.parameters)
            self.emit(event)
        return edited

    # A backward pass.

    def before_backward(self, call: Pass) -> None:
        """Settle which step the pass belongs to, and prepare to measure it if that is planned."""
        meter, self._prepared, self._saw_backward = self._meter, None, True
        self.flush()
        if call.has_own_scale and self._passes_since_update:
            self._notice_skipped_update(call)
        if self.last_backward_measured:
            self.detect_changes()
        elif not self._saw_update:  # only a write by hand can show that a step is over
            self.detect_changes(everything=False)
        measures = self._measures()
        if measures and self._reading_deferred:  # a step whose first passes were not measured
            self._read_late()
        self._begin_segment(call, always=measures)
        prepared = meter.prepare(call) if measures else None
        meter.note_if_auxiliary(call, prepared)
        self.emit(events.BackwardStarts(self._holders_reached(call, prepared)))
        self._emit_all(meter.before_pass(call))
        if self._measures():  # a new step may have begun
            if not self.last_backward_measured:
                self.detect_changes()
            self._prepared = prepared or meter.prepare(call)
            self._emit_all(meter.before_measured_pass(call, self._prepared))
        meter.follow_gradients(self._prepared)

    def _notice_skipped_update(self, call: Pass) -> None:
        """A script with its own loss scale makes no call to say that it skips an update."""
        meter = self._meter
        if self.is_distributed and meter.gradients_are_taken:
            # Only some ranks see the overflow, so it counts as no step, to keep them all alike.
            usual = self._usual_passes.get(self._last_optimizer, math.inf)
            is_overdue = self._passes_since_update >= usual
            if is_overdue or (not self._saw_update and meter.scale_has_fallen(call)):
                self._passes_since_update = 0
                self.emit(events.PassesDiscarded())
        elif not self._last_pass_finite:
            for optimizer in meter.optimizers_that_skipped():
                self._count_update(info := meter.info_of(optimizer))
                self.emit(events.OptimizerPostStep(info))

    def _begin_segment(self, call: Pass, always: bool) -> set[ParamInfo] | None:
        """If the pass trains another model, begin a segment and return that model's parameters."""
        switch = self._meter.model_switch(call, always)
        if switch is None or not self._counter.begins_segment(switch):
            return None
        self.emit(events.SegmentStart(switch))
        self._last_holders, self._optimizers_take_turns = set(), False
        self._last_pass_finite = True
        return self._meter.begin_segment(call)

    def _emit_all(self, happened: Iterable[events.Event]) -> None:
        for event in happened:
            self.emit(event)

    def _holders_reached(self, call: Pass, prepared: Any) -> set[events.Holders]:
        """Where optimizers take turns, only the graph tells whether a pass begins a new step."""
        if not (prepared or self._optimizers_take_turns):
            return set()
        holders = self._meter.holders_reached(call, prepared)
        if holders:
            self._optimizers_take_turns |= bool(self._last_holders - holders)
            self._last_holders = holders
        return holders

    def enter_backward(self) -> None:
        self._phase_before_backward = self.phase
        self._enter(Phase.BACKWARD)

    def leave_backward(self) -> None:
        """A closure's backward pass returns to its optimizer's step."""
        in_closure = self._phase_before_backward is Phase.UPDATING
        self._enter(Phase.UPDATING if in_closure else Phase.PENDING)

    def after_backward(self, call: Pass) -> None:
        """Read the pass, emit it, and choose the level of the next one."""
        prepared, self._prepared = self._prepared, None
        self._passes_since_update += 1
        self._last_scaler = call.scaler
        event = self._read(call, prepared)
        if isinstance(event, events.BackwardSummary):
            self.level = Level.FAST
        else:
            self.level = Level.TRACE if event.trace.values else Level.MEASURE
        self._grads_taken_early = False
        self._stepped_since_backward = set()
        postponed, self._postponed = self._postponed, []
        self._emit_all([event, *postponed])

        self.traces_next = self._planner.traces(self.step)
        if self.last_backward_measured or self.traces_next:
            self._meter.begin_pass(traced=self.traces_next)
        elif call.is_plain and self._meter.allows_fast_path and self._has_one_pass_per_update():
            self._meter.begin_fast_path()
            self._fast_path.enter(self._planner.fast_path_budget(self.step))

    def _has_one_pass_per_update(self) -> bool:
        is_only_pass = self._passes_since_update == 1 and not self._optimizers_take_turns
        return is_only_pass and set(self._usual_passes.values()) == {1}

    def _read(self, call: Pass, prepared: Any) -> events.Backward | events.BackwardSummary:
        meter = self._meter
        if call.error and meter.device_failed(call):
            return events.BackwardSummary(finite=False)
        if not (prepared or call.error or self._grads_taken_early):
            usual = self._usual_passes.get(self._last_optimizer, 0)
            more_to_come = self._passes_since_update < usual
            defers = more_to_come and not self._planner.reads_every_pass(usual)
            defers = (defers or self._edits_gradients) and not call.has_own_scale
            if summary := self._summarize(call, defers):
                return summary
        if not (prepared or self.last_backward_measured):  # the weights have moved unseen meanwhile
            self.emit(meter.catch_up())
        event = meter.measure(call, prepared, kept=not self._grads_taken_early)
        has_nonfinite = any(row.status == "non-finite" for row in event.rows.values())
        self._last_pass_finite = not has_nonfinite and math.isfinite(event.trace.loss or 0.0)
        return event

    def _summarize(self, call: Pass, defer: bool) -> events.BackwardSummary | None:
        """Return None for a pass that must be measured after all, since it has a new NaN."""
        summary = self._meter.summarize(call, defer)
        # A model that was built long ago shows only by its first gradients.
        is_news = summary.revived and summary.norms and not self.step.stepped
        if is_news and (own := self._begin_segment(call, always=True)) is not None:
            norms = {each: norm for each, norm in (summary.norms or {}).items() if each in own}
            summary = replace(summary, norms=norms, idle=(), finite=_is_finite(summary.loss, norms))
        self._reading_deferred = summary.norms is None
        if not self._reading_deferred:
            if not summary.finite and (self._last_pass_finite or call.scaler):
                return None
            self._last_pass_finite = summary.finite
        return summary

    def after_fast_backward(self, call: Pass) -> bool:
        """Return False if the pass, which has run, must be looked at like any other."""
        if call.error or call.scaler or self._passes_since_update:
            return False
        reading = self._meter.read_fast(call)
        if reading is None:
            return False
        self._passes_since_update, self._stepped_since_backward = 1, set()
        if not self._fast_path.accepts(reading):
            self._passes_since_update = 0
            return False
        return True

    # An update.

    def optimizer_created(self, info: OptimizerInfo, has_new_weights: bool) -> None:
        self.emit(events.OptimizerCreated(info))
        is_idle = self.phase in (Phase.PENDING, Phase.STEPPED) and not self.traces_next
        if has_new_weights and is_idle and self._planner.traces_new_model(self.step):
            self.traces_next = True
            self._meter.begin_pass(traced=True)

    def fast_update(self, optimizer: OptimizerInfo, rates: list[float]) -> bool:
        """Return False unless this is the usual update after a pass on the fast path."""
        is_usual = optimizer is self._last_optimizer and self._passes_since_update == 1
        if not (is_usual and self.on_fast_path and self.phase is Phase.UPDATING):
            return False
        self._fast_path.emit(events.OptimizerPreStep(optimizer, rates))
        return True

    def leave_fast_update(self) -> None:
        assert self._last_optimizer
        self._passes_since_update = 0
        self._stepped_since_backward.add(self._last_optimizer)
        self._enter(Phase.STEPPED)
        self._fast_path.emit(events.OptimizerPostStep(self._last_optimizer))

    def cleared_without_update(self) -> None:
        """After a pass that was not measured. The next loss replaces that pass's."""
        if self._saw_update and not self._reading_deferred:
            self.emit(events.GradCleared(()))

    def before_gradients_change(self) -> None:
        """They are about to be unscaled or clipped, and their figures are those from before."""
        if self.last_backward_measured:
            self.detect_changes()
        elif self._reading_deferred:
            self._read_late()

    def enter_update(self) -> None:
        """An optimizer's `step` begins. Inside backward, it was called from a gradient hook."""
        if self.phase is not Phase.BACKWARD:
            self._enter(Phase.UPDATING)

    def gradients_taken(self, optimizer: object) -> None:
        """The optimizer takes up the gradients. With a closure, that happens several times."""
        meter = self._meter
        if self.phase is Phase.BACKWARD:  # they will be gone when backward returns
            self._grads_taken_early |= self._measures()
            meter.read_early(optimizer, self._grads_taken_early)
            return
        info = meter.info_of(optimizer)
        if meter.resumes_model(optimizer):
            self.flush()
            self._reading_deferred = True  # its gradients were not read with the pass
        if not self._saw_backward and meter.has_gradients(optimizer):
            self._emit_unseen_pass(None)
        elif self._reading_deferred or info in self._stepped_since_backward:
            self._read_late()
        if self.last_backward_measured:
            self.emit(events.OptimizerCreated(info))
            self._emit_all(meter.assigned_gradients(optimizer, self.detect_changes()))
        self.emit(meter.pre_step(optimizer, self.last_backward_measured))
        self._moved_in_update = self._moved_in_update or set()

    def _emit_unseen_pass(self, scaler: object, measured: bool = False) -> None:
        """The script has filled `.grad` itself, as from `torch.func.grad`."""
        call = self._meter.unseen_pass(scaler)
        self.emit(events.BackwardStarts())
        self._prepared = self._meter.prepare(call) if measured or self._measures() else None
        self.after_backward(call)

    def _read_late(self) -> None:
        """An update has come sooner than usual, or with gradients that no seen backward made."""
        was_deferred = self._reading_deferred
        summary = self._summarize(self._meter.unseen_pass(self._last_scaler), defer=False)
        if summary is None:
            self._emit_unseen_pass(self._last_scaler, measured=True)
        elif was_deferred:
            self.emit(events.DeferredSummary(summary))

    def leave_update(self, optimizer: object, skipped: bool = False) -> None:
        """An optimizer's `step` has returned, or a GradScaler has `skipped` it."""
        info, in_backward = self._meter.info_of(optimizer), self.phase is Phase.BACKWARD
        moved, self._moved_in_update = self._moved_in_update or set(), None
        if skipped and self._reading_deferred:
            self._read_late()
        if not in_backward:
            self._count_update(info)
            self._enter(Phase.STEPPED)
        self._saw_update = True
        self._stepped_since_backward.add(info)
        event = events.OptimizerPostStep(info)
        if self.last_backward_measured or self._meter.is_tracing:
            event = self._meter.post_step(optimizer, looks_for_moves=not (in_backward or skipped))
            if moved and not (in_backward or skipped):
                event = replace(event, moved=moved.union(event.moved))
        if in_backward:
            self._postponed.append(event)
        else:
            self.emit(event)

    def _count_update(self, optimizer: OptimizerInfo) -> None:
        if self._passes_since_update:
            if len(self._usual_passes) > MOST_OPTIMIZERS:
                self._usual_passes.clear()
            self._usual_passes[self._last_optimizer] = self._passes_since_update
        self._last_optimizer, self._passes_since_update = optimizer, 0


def _is_finite(loss: float | None, norms: Mapping[ParamInfo, float]) -> bool:
    return math.isfinite((loss or 0.0) + sum(norms.values()))
