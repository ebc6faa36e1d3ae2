"""Fold the events of a run into steps and histories. Events are not kept, so memory stays flat."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from gradcli.diagnose.analyze_backward import analyze_backward, explain_again
from gradcli.diagnose.cause import Cause, cause
from gradcli.diagnose.pass_rules import custom, jump, leaks
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.state.clips import Clips
from gradcli.diagnose.state.curve import Curve, thinned
from gradcli.diagnose.state.faults import SettledFaults
from gradcli.diagnose.state.fetches import FetchLog
from gradcli.diagnose.state.forward import ForwardLog
from gradcli.diagnose.state.history import (
    GradContribution,
    Occurrence,
    ParamHistory,
    StatusSpan,
    extend,
)
from gradcli.diagnose.state.inputs import InputGradients
from gradcli.diagnose.state.kept_steps import KeptSteps, step_of
from gradcli.diagnose.state.losses import LossLog
from gradcli.diagnose.state.missing_grad_streaks import MissingGradStreaks
from gradcli.diagnose.state.misuses import MOST_LINES, Misuses
from gradcli.diagnose.state.modes import ModeLog
from gradcli.diagnose.state.outline import LoopOutline
from gradcli.diagnose.state.replays import Replays
from gradcli.diagnose.state.replicas import ReplicaLog
from gradcli.diagnose.state.retention import RetentionLog
from gradcli.diagnose.state.segments import Segments
from gradcli.diagnose.state.spikes import Spikes
from gradcli.diagnose.state.steps import NO_PASSES, GradOutcome, OpenStep
from gradcli.diagnose.state.updates import UpdateLog
from gradcli.facts import events, ops
from gradcli.facts.events import OptimizerInfo, ParamInfo
from gradcli.facts.probes import ProbeResults
from gradcli.facts.records import StepRecord
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Value, differentiated
from gradcli.report.model import GradStats, ParameterRow, Point, Step, joint_norm

MOST_RETIRED, MOST_OPTIMIZERS = 5000, 1000
SAME_NORM = 1e-5  # a gradient whose norm has changed by more has been clipped or unscaled since
IDLE = ("none", "zero", "frozen")


MOST_TRACED_SPANS = 4


class Timeline:
    """All that the rules know of a run. The step machine tells it where each step ends."""

    def __init__(self, bounded: bool = True) -> None:
        """Unless it is `bounded`, the figures of every measured step are kept."""
        self.step = OpenStep(0)
        self.record = KeptSteps(bounded)
        self.sinks: list[Callable[[StepRecord], None]] = [self._summarize]
        """Each is given the record of every step, as that ends."""
        self.named: dict[str, ParamHistory] = {}  # the latest to have each name
        self.retired: deque[ParamHistory] = deque(maxlen=MOST_RETIRED)
        self.optimizers: list[OptimizerInfo] = []  # in order of creation
        self.updates: Counter[OptimizerInfo] = Counter()
        self.updated_at: dict[OptimizerInfo, Stack] = {}
        self.faults = SettledFaults()
        self.outline, self.clips, self.handling = LoopOutline(), Clips(), UpdateLog()
        self.inputs, self.misuses, self._curve = InputGradients(), Misuses(), Curve()
        self.spikes, self.missing_grad_streaks = Spikes(), MissingGradStreaks()
        self.replays, self.retention = Replays(), RetentionLog()
        self.replicas, self.distributed = ReplicaLog(), False
        self.scale: list[StatusSpan] = []  # whether gradients vanish or explode
        self.wasted: deque[GradContribution] = deque(maxlen=200)
        self.applied_as_made: set[Stack] = set()  # backward calls whose gradients went in unchanged
        self.passes = self.traced_steps = self.scaler_skips = 0
        self.traced_spans: list[range] = []  # the first few stretches of traced steps
        self.end: events.RunEnd | None = None
        self.has_own_scale = False  # the script scales its loss without a GradScaler
        self.compiled = False  # compiled code has run, which cannot be traced inside
        self.segments = Segments()
        self.earlier_causes: list[
            tuple[Cause, list[ParamHistory]]
        ] = []  # of models before this one
        self.losses, self.forward = LossLog(), ForwardLog()
        self.modes, self.fetches = ModeLog(), FetchLog()
        self.probes: ProbeResults | None = None
        self.takes_turns = False  # a step has had a backward pass after an update, as in a GAN
        self.updated_by_hand_at: Stack = ()
        self._last_pass_measured = False
        self._last_applied: StepRecord | None = None
        self._final_gradients: dict[str, GradStats] = {}

    @property
    def histories(self) -> list[ParamHistory]:
        return [*self.retired, *self.segments.parked.values(), *self.named.values()]

    @property
    def finished(self) -> bool:
        return bool(self.end and self.end.finished)

    @property
    def step_count(self) -> int:
        return self.step.number + bool(self.step.passes)

    def steps(self) -> list[Step]:
        """They end with the last step, and have the last one that was applied."""
        if self.inputs.rows and not self.passes:
            return [Step(0, None, None, [], list(self.inputs.rows.values()))]
        latest = []
        if (record := self._last_applied) and record.segment == self.segments.number:
            latest.append(step_of(record, self.named.values()))
        if self.step.passes:
            latest.append(self.step.record() or self._unmeasured(self.step))
        return self.record.with_latest(latest)

    def _unmeasured(self, step: OpenStep) -> Step:
        """The last step's gradients may still be there at the end, and then have all figures."""
        result = step_of(step.step_record(), self.named.values())
        for row in result.parameters:
            stats = self._final_gradients.get(row.name)
            if stats and row.norm is not None and _same_norm(stats.norm or 0.0, row.norm):
                row.grad, row.status = stats, stats.status
        return result

    def curve(self) -> list[Point]:
        """Without the steps that a GradScaler skipped."""
        step = self.step
        if self.end or not step.passes or step.overflowed:
            return thinned(self._curve.points)
        return thinned([*self._curve.points, _point(step.step_record())])

    @property
    def model_curve(self) -> list[Point]:
        """The finished steps of the model that is being trained."""
        points = self._curve.points
        return points[bisect_left(points, self.segments.number, key=lambda p: p.segment) :]

    def is_input(self, param: ParamInfo) -> bool:
        """Whether a tensor is differentiated at, as in an attack, and is not trained."""
        return any(history.data for history in self._known([param]))

    def keep_step(self) -> None:
        """Never thin the running step out of the report."""
        self.step.notable = True

    def advance(self, event: events.Event) -> None:
        step = self.step
        self.outline.on_event(event)
        if self.distributed or type(event) is events.WeightChecksums:
            self.distributed = True
            self.replicas.on_event(event, step.number)
        match event:
            case events.BackwardStarts():
                self.takes_turns |= bool(step.stepped)
                step.received_grad = {each for holders in event.feeds for each in holders}
            case events.StepEnd():
                self._next_step(event.carried_passes)
            case events.BackwardSummary():
                self._summary(event)
            case events.OptimizerPreStep():
                self._pre_step(event)
            case events.OptimizerPostStep():
                self._post_step(event)
            case events.Backward():
                self._backward(event)
                self.misuses.on_event(event, step.number)
            case events.DeferredSummary(summary):
                step.add_summary(self._without_inputs(summary))
            case events.LossReevaluated():
                step.loss = None
            case events.PassesDiscarded():
                self.step = OpenStep(step.number, step.segment)
                self.scaler_skips += 1
                self._forget_gradients()
            case events.StepsRestarted():
                self._restart()
            case events.SegmentStart():
                self._next_segment()
            case events.FinalGradients(stats):
                self._final_gradients = {param.name: each for param, each in stats.items()}
            case events.WeightMovement():
                step.note_movement(event)
            case events.TermsMeasured(rows):
                step.terms[len(step.stepped)] = list(rows)
            case events.GradCleared(parameters, stack, by_hand):
                for history in self._known(parameters):
                    self.wasted += history.clear(Occurrence(step.number, stack, by_hand))
            case events.GradClip(parameters=clipped) if clipped is not None:
                self._clip(event, list(self._known(clipped)))
            case events.GradUnscale(parameters):
                for history in self._known(parameters):
                    history.rewritten = True
            case events.SchedulerStep(optimizer, _, stack, adapts) if optimizer:
                rate = self.handling.rates[optimizer]
                rate.stepped_at, rate.adapts = stack, adapts
            case events.GraphsCounted(alive):
                self.retention.counted(alive)
            case events.GraphsRetained():
                self.retention.searched(event, step.number)
            case events.InputGradient():
                self.inputs.on_event(event, step.number)
            case events.GradModified():
                self._rewrite(event)
            case events.ParamModified():
                self._write(event.updated)
                if event.by_hand and self.passes:
                    self.updated_by_hand_at = self.updated_by_hand_at or event.stack
            case events.LossesSampled():
                self.losses.add(event, step.number)
            case events.ModelCalled():
                # A step ends only at the next backward pass, after that pass's forward.
                self.modes.add(event, step.number + bool(step.stepped))
            case events.BatchFetched():
                self.fetches.add(event)
            case events.Probed(results):
                self.probes = results
            case events.ClassRedefined(name, stack):
                found = cause("stale-class", "notebook.redefined", at=stack, name=name)
                self.faults.settle(found, step.number)
            case events.LeakFound(leak):
                self.faults.settle(leaks.explain(leak), 0)
            case events.GradRead(parameter):
                self.misuses.on_event(event, step.number)
                self._read(parameter)
            case events.ParamsDeleted(parameters):
                for history in self._known(parameters):
                    history.forget()
            case events.OptimizerCreated(optimizer) if optimizer not in self.optimizers:
                self._add(optimizer)
            case events.NonLeafGradRead() | events.HooksBypassed():
                self.misuses.on_event(event, step.number)
            case events.RetryResult(names, larger_batch):
                for history in map(self.named.__getitem__, names):
                    history.skipped_at_random = True
                    history.needs_more_data = larger_batch
            case events.StepCaptured() | events.ReplayRefused() | events.NonFiniteReplayed():
                self.replays.on_event(event)
            case events.SpikeReplayed(number, trace, ordinary):
                self.replays.on_event(event)
                if self.spikes.main and self.spikes.main.step == number:
                    self.spikes.main.cause = jump.explain(trace, ordinary)
            case events.CompiledPassReplayed(trace):
                explain_again(trace, self.named)
            case events.FunctionsVerified(number, trace):
                for found in custom.check(Flow(trace)):
                    self.faults.settle(found, number)
            case events.TermsReplayed():
                self._replace_terms(event)
            case events.RunEnd():
                self.end = event
                self.clips.settle()
                if step.passes:
                    self._publish()
                self._close()

    def _replace_terms(self, event: events.TermsReplayed) -> None:
        measured = {(row.name, row.location, row.value): row for row in event.rows}
        ended = (each.terms for each in self.record.measured if each.step == event.step)
        running = self.step.terms.values() if self.step.number == event.step else ()
        for rows in (*ended, *running):
            rows[:] = [measured.get((row.name, row.location, row.value), row) for row in rows]

    def _known(self, parameters: Iterable[ParamInfo]) -> Iterator[ParamHistory]:
        return (h for each in parameters if (h := self.named.get(each.name)) and h.of is each)

    def _history(self, param: ParamInfo, row: ParameterRow) -> ParamHistory:
        if resumed := self.segments.parked.pop(param, None):
            self.retired.extend(filter(None, [self.named.get(param.name)]))
            self.named[param.name] = resumed
        earlier = self.named.get(param.name)
        if earlier and earlier.of is param:
            earlier.row = row
            return earlier
        history = self.named[param.name] = ParamHistory(param, row)
        if earlier:
            held = bool(earlier.of.optimizers)
            history.rebuilt = 0 if earlier.moved or held else earlier.rebuilt + 1
            if history.rebuilt and earlier.first:
                first = earlier.first_built
                history.first_built = earlier.first.step if first is None else first
            history.supplants = earlier.supplants or held
            history.data = earlier.data and not param.optimizers
            if earlier.passes > 1:
                self.retired.append(earlier)
        return history

    def _add(self, optimizer: OptimizerInfo) -> None:
        self.optimizers.append(optimizer)
        if len(self.optimizers) > MOST_OPTIMIZERS:
            oldest = self.optimizers.pop(0)
            self.updates.pop(oldest, None)
            self.updated_at.pop(oldest, None)
            self.handling.rates.pop(oldest, None)

    def _count_pass(self) -> None:
        self.passes += 1
        self.step.passes += 1

    def _summary(self, event: events.BackwardSummary) -> None:
        self.step.add_summary(self._without_inputs(event))
        self._count_pass()
        if self._last_pass_measured:
            self.clips.settle()
            self._forget_gradients()
        if event.finite:
            self.faults.stayed_finite(self.step.number)
        if event.idle is not None:
            self.missing_grad_streaks.see(event.idle, self.step.number)
        if event.revived:
            for history in self._known(event.revived):
                history.note(self.step.number, "ok", None)

    def _forget_gradients(self) -> None:
        self._last_pass_measured = False
        self.clips.forget_gradients()
        for history in self.named.values():
            history.forget()

    def _backward(self, event: events.Backward) -> None:
        self._count_pass()
        self.compiled = event.compiled
        rows = {self._history(param, row): row for param, row in event.rows.items()}
        if event.trace.values and not event.trace.failure:
            self.forward.add(event.trace, self.step.number)
            self.fetches.backward(event.trace, self.step.number)
        captured = self.step.number in self.replays.waiting
        analyze_backward(event, rows, self.step, self.faults, list(self._curve.latest), captured)
        if event.kept and not self.step.overflowed:
            idle = (h.of for h, row in rows.items() if h.passes and row.status in IDLE)
            self.missing_grad_streaks.see(list(idle), self.step.number)
        if self.step.overflowed:
            self._forget_gradients()
        self._last_pass_measured = True
        for history in self.named.values():
            history.is_gone = history not in rows

        received_grad = [
            h for h, row in rows.items() if row.status == "ok" and row.grad and row.grad.size
        ]
        managed = [history.name for history in received_grad if history.of.optimizers]
        made = Occurrence(self.step.number, event.stack)
        # Where the script is not traced, it may use the gradients out of sight.
        share = GradContribution(
            made, managed, len(managed), self.faults.has_nonfinite or not event.trace.values
        )
        share.unseen = share.used
        share.read = any(map(_is_hooked, differentiated(event.trace.roots)))
        self.clips.settle(set(received_grad) if event.kept else ())
        self.clips.scale = None if event.has_own_scale else event.scale
        self.has_own_scale |= event.has_own_scale
        for history in received_grad:
            history.receive(
                share
                if history.of.optimizers
                else GradContribution(made, [], 0, True, unseen=True),
                event.kept and not history.of.is_taken,
            )
        for history, row in rows.items():
            history.grad_shape = row.grad.shape if row.grad else history.grad_shape
            history.is_void = row.status in ("zero", "non-finite")
            if row.status == "zero":
                history.cleared = None  # the next update finds nothing, and no clearing is to blame

    def _clip(self, event: events.GradClip, histories: list[ParamHistory]) -> None:
        if not self.step.overflowed:
            self.clips.clipped(event, histories, self.step.number)
        if event.changed:
            for history in histories:
                history.rewritten |= bool(history.pending)

    def _rewrite(self, event: events.GradModified) -> None:
        for history in self._known(event.parameters):
            history.applied, history.rewritten = False, True
            grad, earlier = event.assigned.get(history.of), self.step.latest.get(history)
            if earlier and earlier.row.status == "ok" and history.of in event.combined:
                earlier.row.grad = event.combined[history.of]
            elif grad and earlier and not earlier.row.grad:
                row = replace(earlier.row, grad=grad, status=grad.status)
                self.step.latest[history] = GradOutcome(row)
                if not history.of.is_master and self._stands_for_others(history):
                    for other in self.named.values():  # some may have been given only zeros
                        if other.of.optimizers == history.of.optimizers:
                            other.of.is_master = not (other.of.is_registered or other.passes)

    def _stands_for_others(self, history: ParamHistory) -> bool:
        """An optimizer holds it in the place of a model's weights, whose gradients it is given."""
        if history.of.is_registered or not history.of.optimizers or history.passes:
            return False
        return any(
            other.of.is_registered and not other.of.optimizers and outcome.row.grad
            for other, outcome in self.step.latest.items()
        )

    def _read(self, parameter: ParamInfo | None) -> None:
        if parameter is None:  # what an adversarial or a saliency pass is run for
            for history in self.named.values():
                history.use()
        for history in self._known(filter(None, [parameter])):
            for share in history.pending:
                share.read = True

    def _write(self, parameters: Iterable[ParamInfo]) -> None:
        for history in self._known(parameters):
            history.moved = True
            history.use()
            if not history.data and not any(self.updates[each] for each in history.of.optimizers):
                history.apply()

    def _pre_step(self, event: events.OptimizerPreStep) -> None:
        step, optimizer = self.step, event.optimizer
        self.updates[optimizer] += 1
        step.learning_rates[optimizer] = event.group_rates
        if event.rate is not None:
            optimizer.rate = event.rate
            self.handling.follow_rate(optimizer, event.rate, self.step.number)
        if not event.rates or step.overflowed:
            return
        histories = list(self._known(event.rates))
        self.handling.apply(optimizer, histories, self.step.number)
        for history in histories:
            if (
                self.updates[optimizer] == 1 and not history.updates
            ):  # earlier writes were no update
                history.stale = history.carried = None
            if history in self.step.latest and not math.isnan(rate := event.rates[history.of]):
                self.step.latest[history].row.lr = rate
            if not history.rewritten and len(self.applied_as_made) < MOST_LINES:
                self.applied_as_made.update(share.made.stack for share in history.pending)
            if history.pending and history.of in event.listed_twice:
                history.listed_twice = history.listed_twice or Occurrence(
                    step.number, optimizer.created
                )
            history.optimize(event.rates[history.of])

    def _post_step(self, event: events.OptimizerPostStep) -> None:
        step, optimizer = self.step, event.optimizer
        self.updates[optimizer] = self.updates[optimizer] or 1
        if not self.passes:
            return  # a step before any backward, as to set a warm-up going
        self.scaler_skips += step.overflowed and not step.stepped
        step.stepped.add(optimizer)
        step.since_update = NO_PASSES
        if step.latest:
            self.updated_at[optimizer] = event.stack
            moved = {history: history.row.status for history in self._known(event.moved)}
            self.handling.update(event, moved, self.updates[optimizer], step.number)
            for history in moved:
                history.moved = True
            for history in self._known(event.holds):
                earlier, now = step.applied.get(history), step.latest.get(history)
                if now and (earlier is None or (now.row.grad and not earlier.row.grad)):
                    step.applied[history] = now

    def _without_inputs(self, summary: events.BackwardSummary) -> events.BackwardSummary:
        """As in a measured step, inputs and buffers count only if nothing else has a gradient."""
        norms = summary.norms or {}
        trained = {p: norm for p, norm in norms.items() if p.optimizers or not self.is_input(p)}
        return replace(summary, norms=trained) if 0 < len(trained) < len(norms) else summary

    def _restart(self) -> None:
        self.step.number = self.traced_steps = 0
        self.traced_spans.clear()
        self.record.clear()
        self.segments.kept.clear()
        self._last_applied = None
        self._curve, self.losses = Curve(), LossLog()
        self.outline.restart()
        self.scale.clear()
        self.faults.restart()
        for share in self.wasted:
            share.made = share.made._replace(step=0)
        for history in self.named.values():
            history.restart()

    def _next_step(self, carried_passes: int) -> None:
        ended, following = self.step, OpenStep(self.step.number + 1, self.step.segment)
        if carried_passes:
            ended.hand_on(following, carried_passes)
        self._publish()
        if ended.latest or ended.traced:
            self._close()
        if step := ended.record():
            self.record.keep(step, ended.notable)
        elif ended.norms is not None:
            self.record.offer(ended.number, lambda: self._unmeasured(ended))
        self.step = following

    def _next_segment(self) -> None:
        if record := self._last_applied:  # each model's last step is kept, while there is room
            kept = (each for each in self.record.measured[-1:] if each.step == record.step)
            self.record.pin(next(kept, None) or step_of(record, self.named.values()))
        self.clips.settle()
        self._forget_gradients()
        self.segments.park(self.named)
        self.named, self.step.segment = {}, self.segments.number
        self.missing_grad_streaks, self.scale = MissingGradStreaks(), []
        self.losses, self.forward, self.takes_turns = LossLog(), ForwardLog(), False
        self.spikes.forget_level()
        self.outline.forget_model()
        self._curve.latest.clear()
        self.faults.has_nonfinite = False

    def _publish(self) -> None:
        self.outline.step_ends()
        record = self.step.step_record()
        for sink in self.sinks:
            sink(record)

    def _summarize(self, record: StepRecord) -> None:
        self.segments.add(record, self.named)
        self.modes.step_ended(record)
        if not record.skipped:
            self._last_applied = record
            self._curve.add(_point(record))
            if record.grad_norm is not None:
                self.spikes.see(record.step, record.grad_norm)
                self.missing_grad_streaks.see_norm(record.grad_norm, self.step.traced)

    def _count_traced(self, number: int) -> None:
        self.traced_steps += 1
        spans = self.traced_spans
        if spans and spans[-1].stop == number:
            spans[-1] = range(spans[-1].start, number + 1)
        elif len(spans) < MOST_TRACED_SPANS:
            spans.append(range(number, number + 1))

    def _close(self) -> None:
        step = self.step
        if step.traced:
            self._count_traced(step.number)
        turns = len(self.optimizers) > 1
        for history, (row, why, _) in (step.latest | step.applied).items():
            due = not turns or not step.stepped.isdisjoint(history.of.optimizers)
            history.note(step.number, row.status, why, due)
            if row.status in IDLE and self.missing_grad_streaks.lasting(history.of, step.number):
                history.date_back(self.missing_grad_streaks.since[history.of])
        # Gradients vanish in a step only if they do in each of its phases.
        found = list(filter(None, step.scale.values()))
        worst = next((each for each in found if each.code == "exploding"), None)
        worst = worst or (found[-1] if found and len(found) == len(step.scale) else None)
        if step.scale:
            extend(self.scale, step.number, worst.code if worst else "ok", worst)


def _is_hooked(value: Value) -> bool:
    """Whether the script sees this activation's gradient, as for the gradient of each sample."""
    return (bool(value.hooked) and not value.leaf) or value.op == ops.MODULE_BACKWARD_HOOK


def _same_norm(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=SAME_NORM)


def _point(record: StepRecord) -> Point:
    point = Point(record.step, record.loss, record.grad_norm, record.highest_rate, record.segment)
    if shards := [norm for param, norm in record.grad_norms.items() if param.sharded]:
        point.shard_norm = joint_norm(shards)
    return point
