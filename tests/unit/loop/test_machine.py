"""The step machine on plain data: a scripted meter stands in for the tensors."""

import math
import subprocess
import sys
from dataclasses import FrozenInstanceError, dataclass, is_dataclass
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain import row

from gradcli.facts import events
from gradcli.facts.trace import Trace
from gradcli.loop.fast_path import FastPathBudget, FastReading
from gradcli.loop.machine import Level, Phase, StepMachine


@dataclass
class Call:
    norm: float = 1.0
    reaches: tuple = ()  # optimizers
    error: Exception | None = None
    scaler: object = None
    has_own_scale: bool = False
    is_plain: bool = True
    switch: str | None = None


class Loop:
    """The meter, the planner and the hooks of a loop with one parameter."""

    is_tracing = False
    allows_fast_path = True

    def follow_gradients(self, prepared):
        pass

    def __init__(self, measured_steps=0, fast_passes=0, reads_every_pass=False):
        self.measured_steps, self.budget = measured_steps, FastPathBudget(fast_passes, 10.0)
        self.reads_every_pass = lambda passes: reads_every_pass
        self.optimizer, self.param = events.OptimizerInfo(), events.ParamInfo("w")
        self.events, self.reads, self.pending_changes, self.unseen = [], 0, [], Call()
        self.machine = StepMachine(self, self, self.events.append, lambda param: False)

    def measures(self, step):
        return step.number < self.measured_steps

    def traces(self, step):
        return False

    def fast_path_budget(self, step):
        return self.budget

    def changes(self, everything, by_hand, zero_grad):
        found, self.pending_changes = self.pending_changes, []
        return found

    def catch_up(self):
        return events.ParamModified([], by_hand=False)

    def prepare(self, call):
        return call

    def holders_reached(self, call, prepared):
        return {frozenset([each]) for each in call.reaches}

    def measure(self, call, prepared, kept):
        status = "ok" if math.isfinite(call.norm) else "non-finite"
        return events.Backward(Trace([], 0, [], 1.0, []), {self.param: row("w", status)}, kept=kept)

    def summarize(self, call, deferred):
        if deferred:
            return events.BackwardSummary(finite=False)
        self.reads += 1
        return events.BackwardSummary(math.isfinite(call.norm), norms={self.param: call.norm})

    def read_fast(self, call):
        return FastReading(1.0, [self.param], [call.norm])

    def unseen_pass(self, scaler):
        return self.unseen

    def info_of(self, optimizer):
        return optimizer

    def pre_step(self, optimizer, measured):
        return events.OptimizerPreStep(optimizer, [0.1])

    def post_step(self, optimizer, looks_for_moves):
        return events.OptimizerPostStep(optimizer)

    def has_gradients(self, optimizer):
        return True

    def nothing(self, *args, **kwargs):
        return ()

    begin_pass = before_pass = before_measured_pass = note_if_auxiliary = device_failed = nothing
    begin_fast_path = read_early = assigned_gradients = resumes_model = nothing

    def model_switch(self, call, always):
        return call.switch

    def begin_segment(self, call):
        return {self.param}

    def backward(self, *args, during=lambda: None, **facts):
        machine, call = self.machine, Call(*args, **facts)
        fast = machine.on_fast_path
        if not fast:
            machine.before_backward(call)
        machine.enter_backward(), during(), machine.leave_backward()
        if fast and machine.after_fast_backward(call):
            return
        if fast:
            machine.before_backward(call)
        machine.after_backward(call)

    def update(self, optimizer=None, closure=lambda: None):
        optimizer = optimizer or self.optimizer
        self.machine.enter_update(), closure()
        self.machine.gradients_taken(optimizer), self.machine.leave_update(optimizer)

    def story(self):
        """`B` is a measured pass, `b` a summarized one, `u` an update, and `|` a step's end."""
        self.machine.flush()
        marks = {"Backward": "B", "BackwardSummary": "b", "OptimizerPostStep": "u", "StepEnd": "|"}
        marks |= {"DeferredSummary": "d", "StepsRestarted": "0", "SegmentStart": "#"}
        return "".join(marks.get(type(event).__name__, "") for event in self.events)


def test_the_machine_imports_no_torch():
    program = "import sys, gradcli.loop.machine; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_every_event_is_frozen():
    assert all(is_dataclass(each) and each.__dataclass_params__.frozen for each in get_args(events.Event))  # fmt: skip
    with pytest.raises(FrozenInstanceError):
        events.StepEnd(0).step = 1


def test_the_phases_of_a_step_and_of_a_closure():
    loop, seen = Loop(), []

    def note():
        seen.append(loop.machine.phase)

    note(), loop.backward(during=note), note(), loop.update(), note()
    loop.update(closure=lambda: (note(), loop.backward(during=note), note()))
    loop.machine.switch_off(), loop.backward(), note()
    names = "READY BACKWARD PENDING STEPPED UPDATING BACKWARD UPDATING OFF"
    assert seen == [Phase[name] for name in names.split()]


def test_the_planner_chooses_the_level():
    loop, levels = Loop(measured_steps=2), []
    for _ in range(4):
        loop.backward(), levels.append(loop.machine.level), loop.update()
    assert loop.story() == "Bu|Bu|bu|bu" and levels == [Level.MEASURE] * 2 + [Level.FAST] * 2


def test_only_the_first_pass_with_a_nan_is_measured_after_all():
    loop = Loop()
    for norm in (1, math.nan, math.nan, 1, math.inf):
        loop.backward(norm), loop.update()
    assert loop.story() == "bu|Bu|bu|bu|Bu"


@pytest.mark.parametrize(("every_pass", "reads"), [(False, 1), (True, 3)])
def test_accumulation_waits_for_the_device_once_a_step(every_pass, reads):
    loop = Loop(reads_every_pass=every_pass)
    for _ in range(3):
        loop.reads = 0
        loop.backward(), loop.backward(), loop.backward(), loop.update()
    assert loop.reads == reads and loop.story() == "bbbu|bbbu|bbbu"


def test_an_update_that_comes_early_gets_its_read():
    loop = Loop()
    for passes in (3, 3, 2):
        [loop.backward() for _ in range(passes)], loop.update()
    assert loop.story() == "bbbu|bbbu|bbdu"


def test_optimizers_that_take_turns_share_a_step():
    loop, other = Loop(measured_steps=2), events.OptimizerInfo()
    for step in range(5):
        loop.backward(reaches=[loop.optimizer]), loop.update()
        if step != 3:
            loop.backward(reaches=[other]), loop.update(other)
    assert loop.story() == "BuBu|BuBu|bubu|bu|bubu"


def test_an_update_inside_backward_is_emitted_after_it():
    loop = Loop(measured_steps=9)
    for _ in range(2):
        loop.backward(during=loop.update)
    assert loop.story() == "Bu|Bu"
    assert not any(event.kept for event in loop.events if isinstance(event, events.Backward))


def test_gradients_that_no_seen_backward_made_count_as_a_pass():
    loop = Loop(measured_steps=9)
    loop.update(), loop.update()
    assert loop.story() == "Bu|Bu"


def test_a_skipped_update_ends_its_step():
    loop = Loop()
    loop.backward(math.inf, scaler=True), loop.machine.leave_update(loop.optimizer, skipped=True)
    loop.backward(scaler=True), loop.update()
    assert loop.story() == "Bu|bu"


def test_trial_passes_before_a_write_by_hand_are_no_steps():
    loop = Loop(measured_steps=9)
    cleared, written = events.GradCleared([loop.param]), events.ParamModified([loop.param])
    for changes in ([cleared], [written, cleared], [written, cleared], []):
        loop.backward()
        loop.pending_changes = changes
    assert loop.story() == "B|B0|B|B" and loop.machine.step.number == 2


@given(st.lists(st.tuples(st.sampled_from([1, 1, 1, 1, 0, 50, math.nan]), st.sampled_from([1, 1, 1, 2])), max_size=30))  # fmt: skip
def test_the_fast_path_changes_no_event(steps):
    plain, fast = Loop(measured_steps=1), Loop(measured_steps=1, fast_passes=4)
    for loop in (plain, fast):
        for norm, passes in [(1, 1)] * 6 + steps:
            [loop.backward(norm) for _ in range(passes)], loop.update()
    assert plain.story() == fast.story() and fast.reads < plain.reads


@pytest.mark.parametrize(("switch", "least"), [("new", 1), ("reset", 2), ("waiting", 10)])
def test_another_model_begins_a_segment_only_after_enough_steps(switch, least):
    for steps in (least - 1, least):
        loop = Loop()
        [(loop.backward(), loop.update()) for _ in range(steps)]
        loop.backward(switch=switch)
        assert loop.story() == "bu|" * steps + "#" * (steps == least) + "b"
