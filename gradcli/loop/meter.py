"""Read a running loop's tensors when the step machine asks, and return what they hold as events."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.facts import events
from gradcli.facts.events import OptimizerInfo, ParamInfo
from gradcli.facts.stacks import Stack
from gradcli.loop.call import BackwardCall
from gradcli.loop.changes import ChangeDetector
from gradcli.loop.fast_path import FastReading
from gradcli.loop.layer_values import LayerValues
from gradcli.loop.loss_sampler import LossSampler
from gradcli.loop.measure import Measurer, PreparedPass
from gradcli.loop.misuse import Misuse
from gradcli.loop.models_in_turn import ModelsInTurn
from gradcli.loop.movement import Movement
from gradcli.loop.norms import NormReader
from gradcli.loop.registry import Registry, TrackedParam, held_by
from gradcli.loop.writes import last_write, only_constrains
from gradcli.runtime import accelerator, callsites, private
from gradcli.runtime.contents import read_has_nan, readable
from gradcli.runtime.heap import release_free_pages
from gradcli.runtime.stats import measure, unscaled
from gradcli.trace.recorder import Recorder
from gradcli.trace.tape import Tape

LARGE_MODEL = 1 << 25  # elements


class TensorMeter:
    """The `Meter` of a real loop. It remembers what tensors held, and nothing about steps."""

    def __init__(self, recorder: Recorder, tape: Tape, model: nn.Module | None) -> None:
        self.recorder, self.readings = recorder, recorder.tracer.readings
        self.registry = Registry(recorder, model)
        self.measurer = Measurer(self.registry)
        self.misuse = Misuse(self.registry)
        self.movement = Movement(self.readings)
        self.layer_values = LayerValues(recorder.tracer)
        self.losses = LossSampler(recorder.tracer, tape)
        self.on_pass: list[Callable[[BackwardCall], Iterable[events.Event]]] = []
        self.on_traced_pass: list[
            Callable[[BackwardCall, list[TrackedParam]], Iterable[events.Event]]
        ] = []
        self.on_use: list[Callable[[list[Tensor]], None]] = []  # before an unscale or a clip
        self.on_update: list[Callable[[Optimizer, bool], None]] = []  # True after its step
        self.device_troubles: dict[str, None] = {}
        self.in_other_thread = False  # the loop trains in another thread than the traced one
        self._changes = ChangeDetector(self.readings)
        self._norms = NormReader(self.registry, self.measurer.taken)
        self._models = ModelsInTurn(self.registry, tape)
        self._edited: dict[ParamInfo, Stack] = {}  # gradients, by hand, since the last backward
        self._unapplied: set[ParamInfo] = set()  # gradients that a backward made since an update
        self._saw_auxiliary_pass = False
        self._scale = 1.0  # that the gradients of the last measured pass still hold
        self._thread = threading.get_ident()
        recorder.watcher.module_names = self.registry.paths_of

    @property
    def is_tracing(self) -> bool:
        return self.recorder.on

    @property
    def has_seen_gradients(self) -> bool:
        return bool(self._changes.seen)

    def begin_pass(self, traced: bool) -> None:
        self.recorder.begin(probed=traced, keep_leaves=True)
        self.layer_values.begin_pass(traced)
        if self.recorder.annotator and not traced:  # its edges would keep a model alive
            self.recorder.annotator.let_go()

    # Changes to weights and gradients.

    def changes(self, everything: bool, by_hand: bool, zero_grad: Stack) -> list[events.Event]:
        """Compare weights and gradients with their last fingerprints: all, or one that moves.

        `by_hand` is False while an optimizer's step runs, and `zero_grad` is a call that just ran.
        """
        among = None if everything else self._changes.sample()
        changed, touched_at = self._changes.detect(among), self.misuse.last_touched
        found: list[events.Event] = []
        if changed.gone:
            found.append(events.ParamsDeleted(changed.gone))
        if changed.rewritten:
            self._edited |= dict.fromkeys(changed.rewritten, touched_at)
            found.append(events.GradModified(changed.rewritten, stack=touched_at))
        if changed.moved:
            found.append(self._weights_modified(changed.moved, by_hand))
        sample_is_gone = among is not None and len(changed.gone) == len(among)
        if zero_grad or changed.cleared or sample_is_gone:
            found.append(
                events.GradCleared(changed.cleared, zero_grad or touched_at, not zero_grad)
            )
        return found

    def _weights_modified(self, moved: list[ParamInfo], by_hand: bool) -> events.ParamModified:
        tracer, seen = self.recorder.tracer, self._changes.seen
        tensors = {each: t for each in moved if (t := seen[each].tensor()) is not None}
        written_at = next(filter(None, (last_write(tracer, t) for t in tensors.values())), ())
        unread = (each for each in tensors if not (each.optimizers or each in self.misuse.read))
        constrained = {each for each in unread if only_constrains(tracer, tensors[each])}
        return events.ParamModified(moved, written_at, by_hand, constrained)

    def measured_again(self, event: events.GradModified) -> events.GradModified:
        """Add the figures of the gradients that the script has edited before any update."""
        seen, edited = self._changes.seen, self._unapplied.intersection(event.parameters)
        tensors = {each: seen[each].tensor() for each in edited}
        grads = {e: t.grad for e, t in tensors.items() if t is not None and t.grad is not None}
        stats = measure(list(grads.values()), self.recorder.watcher.values)
        return replace(event, combined={e: unscaled(s, self._scale) for e, s in zip(grads, stats)})

    def catch_up(self) -> events.ParamModified:
        """The weights that have moved in steps which were not measured."""
        return events.ParamModified(self._changes.detect().moved, by_hand=False)

    def weights_with_nan(self) -> list[ParamInfo]:
        found: dict[ParamInfo, list[bool]] = {}
        for param, seen in self._changes.seen.items():
            if (tensor := seen.tensor()) is not None:
                read_has_nan(self.readings, tensor, partial(found.__setitem__, param))
        self.readings.fetch()
        return [param for param, (has_nan,) in found.items() if has_nan]

    def final_gradients(self) -> events.FinalGradients:
        held = ((param, t.grad) for t, param in self.registry.params.items() if t.is_leaf)
        grads = {param: grad for param, grad in held if grad is not None}
        stats = measure(list(grads.values()), self.recorder.watcher.values)
        return events.FinalGradients(dict(zip(grads, stats)))

    # Models that are trained one after another.

    def model_switch(self, call: BackwardCall, always: bool) -> events.ModelSwitch | None:
        return self._models.switch(lambda: self.measurer.leaves(call.roots), always)

    def begin_segment(self, call: BackwardCall) -> set[ParamInfo]:
        """Leave the models so far aside, and return the parameters of the pass's own."""
        self.registry.park()
        self._changes.seen.clear()
        self._norms.forget_model()
        self.losses.restart()
        self.measurer.forget_traces()
        return {each.param for each in self.registry.take(self.measurer.leaves(call.roots))}

    def resumes_model(self, optimizer: Optimizer) -> bool:
        """Take an earlier model in again, if that is what this optimizer steps."""
        parked = self.registry.parked_in(optimizer)
        return bool(parked and self.registry.take(parked))

    # A backward pass.

    def unseen_pass(self, scaler: object) -> BackwardCall:
        """A stand-in for the backward pass behind gradients that were simply found in `.grad`."""
        return BackwardCall([], scaler)

    def prepare(self, call: BackwardCall) -> PreparedPass:
        """Find the parameters, and note the gradients that they have before the pass."""
        if not call.roots:
            return PreparedPass(self.registry.take(()))
        self.in_other_thread = threading.get_ident() != self._thread
        traced = self.recorder.on and not (self.in_other_thread or self.recorder.tracer.exhausted)
        return self.measurer.before(call.roots, traced)

    def holders_reached(
        self, call: BackwardCall, prepared: PreparedPass | None
    ) -> set[events.Holders]:
        """For each parameter in the pass's graph, the optimizers that hold it."""
        leaves = prepared.leaves if prepared else self.measurer.leaves(call.roots)
        reached = filter(None, map(self.registry.params.get, leaves))
        return {frozenset(each.optimizers) for each in reached if each.optimizers}

    def note_if_auxiliary(self, call: BackwardCall, prepared: PreparedPass | None) -> None:
        """Mark a pass that reaches no weight, such as the inner one of a gradient cache."""
        if not (prepared or self._saw_auxiliary_pass) or not (call.roots and call.has_graph):
            return
        leaves = prepared.leaves if prepared else self.measurer.leaves(call.roots)
        held = {id(t) for each, _ in self.registry.optimizers.items() for t in held_by(each)}
        weights = (
            t for t in (*leaves, *call.roots) if isinstance(t, nn.Parameter) or id(t) in held
        )
        is_hooked = any(map(private.gradient_hooks, (*leaves, *call.roots)))
        call.is_auxiliary = bool(held) and next(weights, None) is None and not is_hooked
        self._saw_auxiliary_pass |= call.is_auxiliary

    def before_pass(self, call: BackwardCall) -> Iterator[events.Event]:
        """Once it is known which step the pass belongs to."""
        for listener in self.on_pass:
            yield from listener(call)

    def before_measured_pass(
        self, call: BackwardCall, prepared: PreparedPass
    ) -> Iterator[events.Event]:
        """While the pass's graph is whole."""
        if prepared.traced:
            for listener in self.on_traced_pass:
                yield from listener(call, prepared.members)

    def follow_gradients(self, prepared: PreparedPass | None) -> None:
        """Just before the pass, so that a gradient is seen even if a hook takes it away."""
        taken = self.measurer.taken
        if prepared:
            on_cpu = (each.tensor for each in prepared.members if each.tensor.is_cpu)
            if sum(math.prod(private.shape_of(each)) for each in on_cpu) > LARGE_MODEL:
                release_free_pages()
            plain = (each for each in prepared.members if not each.param.sharded)
            taken.before_backward(((each.tensor, each.param) for each in plain), measured=True)
        elif taken.any_taken:
            taken.before_backward(self.registry.params.items(), measured=False)

    @property
    def allows_fast_path(self) -> bool:
        return not (self.measurer.taken.any_taken or self._saw_auxiliary_pass)

    def device_failed(self, call: BackwardCall) -> bool:
        """Whether the pass's error is the device's, as when it runs out of memory."""
        if call.error and (trouble := accelerator.trouble(call.error)):
            self.device_troubles[f"in a backward pass, {trouble.message}; {trouble.help}"] = None
            self.measurer.forget_traces()
            return True
        return False

    def measure(
        self, call: BackwardCall, prepared: PreparedPass | None, kept: bool
    ) -> events.Backward:
        """Measure every gradient. They are not `kept` if an optimizer has used them up."""
        prepared = prepared or PreparedPass(self.registry.take(self.measurer.leaves(call.roots)))
        event = self.measurer.after(prepared, call, kept, self._norms.nonfinite_loss)
        leaves = {each.param: each.tensor for each in prepared.members if each.tensor.is_leaf}
        self._changes.follow({each: t for each, t in leaves.items() if event.rows[each].grad})
        self._norms.note_measured({each for each, row in event.rows.items() if row.status == "ok"})
        self._unapplied.update(each for each, row in event.rows.items() if row.grad)
        self._edited, self._scale = {}, event.scale or 1.0
        self.misuse.backward_ended(event.trace if prepared.traced else None)
        if not prepared.traced:
            self.measurer.forget_traces()
        return event

    def summarize(self, call: BackwardCall, deferred: bool) -> events.BackwardSummary:
        """Read only the loss and the norms. If that is `deferred`, the result has no norms."""
        if self.registry.outdated:
            self.registry.take(self.measurer.leaves(call.roots))
        if call.roots:
            self._edited = {}
            self.measurer.forget_traces()
        return self._norms.summarize(call, deferred)

    def begin_fast_path(self) -> None:
        self._norms.begin_fast_path()

    def read_fast(self, call: BackwardCall) -> FastReading | None:
        return self._norms.read_fast(call)

    # Between a backward pass and its update.

    def unscaled(self, optimizer: Optimizer) -> events.GradUnscale:
        held = self.registry.holdings(optimizer)
        self._changes.detect(held)
        self._scale = 1.0
        return events.GradUnscale(held.keys(), callsites.loop_call())

    def measured_clip(self, clip: events.GradClip, tensors: list[Tensor]) -> events.GradClip:
        """Add which parameters were clipped, and whether that changed any gradient."""
        params = list(filter(None, map(self.registry.params.get, tensors)))
        nonzero = {each for each, seen in self._changes.seen.items() if seen.grad is not None}
        found = self._changes.detect(params)
        changed = bool(found.rewritten or nonzero.intersection(found.cleared))
        return replace(clip, parameters=params, changed=changed)

    def read_clip(
        self, clip: events.GradClip, norm: Any, emit: Callable[[events.Event], None]
    ) -> None:
        """The norm that a clip returns comes with the next read of the device, and costs none."""
        if (limit := clip.limit) is not None and isinstance(norm, Tensor) and readable(norm):
            self.readings.add(norm, lambda found: emit(replace(clip, changed=found[0] > limit)))
        else:
            emit(clip)

    # An update.

    @property
    def gradients_are_taken(self) -> bool:
        return self.measurer.taken.any_taken

    def scale_has_fallen(self, call: BackwardCall) -> bool:
        """Since the last measured pass."""
        return call.loss_scale is not None and float(call.loss_scale) < self._scale

    def optimizers_that_skipped(self) -> list[Optimizer]:
        """After an overflow: all of them, if the script has thrown its gradients away."""
        held = (tensor.grad for tensor, _ in self.registry.params.items() if tensor.is_leaf)
        stats = measure([grad for grad in held if grad is not None])
        if any(each.status == "non-finite" for each in stats):
            return []
        self.measurer.taken.updated()
        return list({info: each for each, info in self.registry.optimizers.items()}.values())

    def info_of(self, optimizer: Optimizer) -> OptimizerInfo:
        return self.registry.info_of(optimizer)

    def has_gradients(self, optimizer: Optimizer) -> bool:
        """Zeros do not count at first: a step with them only makes an optimizer's state."""
        grads = [tensor.grad for tensor in held_by(optimizer) if tensor.grad is not None]
        if grads and not self.has_seen_gradients:
            return any(stats.status != "zero" for stats in measure(grads))
        return bool(grads)

    def read_early(self, optimizer: Optimizer, measured: bool) -> None:
        """Read gradients that an optimizer is about to use up, while backward still runs."""
        grads = {id(each): each.grad for each in held_by(optimizer) if each.grad is not None}
        if measured:
            self.recorder.read_stats(grads)
        else:
            self._norms.include(grads.values())

    def assigned_gradients(
        self, optimizer: Optimizer, edited: Collection[ParamInfo]
    ) -> list[events.Event]:
        """Measure gradients that no backward made, as when they are copied from another model."""
        held = {each: tensor for each, (tensor, _) in self.registry.holdings(optimizer).items()}
        changed = (held.keys() - self._changes.seen.keys()).union(edited) - self._unapplied
        grads = {each: t.grad for each, t in held.items() if each in changed and t.grad is not None}
        if not grads:
            return []
        self._changes.follow({each: held[each] for each in grads})
        stats = zip(grads, measure(list(grads.values()), self.recorder.watcher.values))
        # Zeros are what `zero_grad` may have left.
        return [events.GradModified(grads.keys(), {e: s for e, s in stats if s.status != "zero"})]

    def pre_step(self, optimizer: Optimizer, measured: bool) -> events.OptimizerPreStep:
        """The learning rates; in a measured step, also those that are tensors, by parameter."""
        self.measurer.taken.updated()
        for listener in self.on_update:
            listener(optimizer, False)
        given = [group.get("lr") for group in optimizer.param_groups]
        rates = [float(each) if isinstance(each, int | float) else math.nan for each in given]
        info = self.registry.info_of(optimizer)
        if not measured:
            return events.OptimizerPreStep(info, rates)
        for number, rate in enumerate(given):
            if isinstance(rate, Tensor):
                into = slice(number, number + 1)
                self.readings.add(rate.detach().view(()), partial(rates.__setitem__, into))
        self.readings.fetch()
        held = self.registry.holdings(optimizer)
        for each in held.keys() & self._edited.keys():
            self.movement.note_mask(held[each][0], self._edited[each])
        listed = [id(tensor) for tensor in held_by(optimizer)]
        twice = len(set(listed)) < len(listed)
        repeated = [e for e, (tensor, _) in held.items() if twice and listed.count(id(tensor)) > 1]
        by_param = {each: rates[number] for each, (_, number) in held.items()}
        return events.OptimizerPreStep(info, rates, by_param, repeated)

    def post_step(self, optimizer: Optimizer, looks_for_moves: bool) -> events.OptimizerPostStep:
        held, stack = self.registry.holdings(optimizer).keys(), callsites.loop_call()
        info, name = self.registry.info_of(optimizer), type(optimizer).__name__
        if not info.creation_seen and info.created:
            info.created, info.creation_seen = stack, True
        self._unapplied.difference_update(held)
        moved = self._changes.detect(held).moved if looks_for_moves else []
        if self.recorder.on:
            for tensor in held_by(optimizer):
                self.recorder.tracer.note_write(tensor, "optimizer.step", stack)
        stateful = any(map(_remembers, optimizer.state.values()))
        return events.OptimizerPostStep(info, stack, held, moved, name, stateful)

    def release(self) -> None:
        """Drop every weak reference to a tensor, which `torch.utils.swap_tensors` would refuse."""
        self.registry.release()
        self._norms.release()
        self._changes.seen.clear()
        self.recorder.tracer.known.clear()


def _remembers(state: Any) -> bool:
    """Whether an optimizer keeps more of a parameter than a count of its steps."""
    kept = state.items() if isinstance(state, dict) else ()
    return any(isinstance(value, Tensor) and key != "step" for key, value in kept)
