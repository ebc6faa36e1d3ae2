"""The timeline and the rules of a run, on plain events. No torch is needed."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain import Run, at

from gradcli.diagnose.judge import findings
from gradcli.facts import events
from gradcli.facts.trace import Value
from gradcli.report.allow import Allowance


def test_a_step_holds_all_passes_before_its_update():
    run = Run("w")
    for _ in range(3):
        run.backward(loss=1.0), run.backward(loss=2.0), run.update(), run.clear()
    assert run.verdict() == []
    assert [(step.step, step.loss) for step in run.timeline.steps()] == [(0, 3), (1, 3), (2, 3)]


def test_two_optimizers_share_a_step():
    run = Run("d", "g")
    second = run.split_off("g")
    for _ in range(3):
        run.clear("d"), run.backward(g="detached"), run.update()
        run.clear("g"), run.backward(feeds=[{run.optimizer}, {second}]), run.update(second)
    assert (run.verdict(), run.timeline.step_count) == ([], 3)


def test_without_an_optimizer_a_write_ends_the_step():
    run = Run("w", optimizer=False)
    for _ in range(4):
        run.backward(), run.backward(), run.write("w"), run.clear()
    assert (run.verdict(), run.timeline.step_count) == ([], 4)


def test_passes_cleared_before_the_first_update_are_no_steps():
    run = Run("body", "head")
    run.backward(), run.clear(), run.backward(), run.clear()
    run.steps(3, body="detached")
    assert (run.verdict(), run.timeline.step_count) == ([("detached", "error", ["body"], 0)], 3)


@pytest.mark.parametrize(
    ("statuses", "verdict"),
    [
        ("xxxx", [("detached", "error", ["body"], 0)]),
        (".xxx", [("detached", "error", ["body"], 1)]),
        ("...xxxxx", [("detached", "info", ["body"], 3)]),
        ("...xx", []),
        ("xx..", []),
        (".x.x.x", []),
        ("0000", [("zero-gradient", "warning", ["body"], 0)]),
        ("00..", [("zero-gradient", "info", ["body"], 0)]),
        (".00000", [("zero-gradient", "warning", ["body"], 1)]),
        ("..00000", [("zero-gradient", "info", ["body"], 2)]),
        ("0.0.", []),
        ("0.0.0", []),
        ("ffff", [("frozen", "info", ["body"], 0)]),
        ("ff..", []),
    ],
)
def test_a_parameters_whole_history_decides(statuses, verdict):
    run = Run("body", "head")
    for mark in statuses:
        run.steps(1, body={"x": "detached", "0": "zero", "f": "frozen", ".": "ok"}[mark])
    assert run.verdict() == verdict


def test_a_missing_gradient_waits_while_the_script_runs():
    run = Run("body", "head")
    run.steps(5, body="detached")
    assert run.verdict(end=False) == []
    run.steps(7, body="detached")
    assert run.verdict(end=False) == [("detached", "error", ["body"], 0)]


def test_a_gradient_seen_in_a_gap_clears_the_suspicion():
    run = Run("body", "head")
    run.steps(3, body="unused")
    run.on_event(events.BackwardStarts(), events.BackwardSummary(revived=[run.params["body"]]))
    assert run.verdict() == []


@pytest.mark.parametrize(("turns", "severity"), [(["a", "b"], "info"), (["a", ""], "error")])
def test_an_unused_layer_is_excused_only_where_its_peers_take_turns(turns, severity):
    run = Run("stem", "a.w", "b.w", "c.w")
    for step in range(6):
        idle = {f"{name}.w": "unused" for name in "abc" if name != turns[step % 2]}
        run.steps(1, **idle)
    assert {found[:2] for found in run.verdict()} == {("unused", severity)}


def test_an_applied_gradient_that_grows_is_stale_but_not_across_a_gap():
    run = Run("w")
    run.backward(), run.update(), run.backward(), run.update()
    assert run.verdict() == [("stale-gradient", "error", ["w"], 1)]
    run = Run("w")
    run.backward(), run.update(), run.on_event(events.BackwardStarts(), events.BackwardSummary())
    run.backward(), run.update()
    assert run.verdict() == []


def test_an_update_that_finds_nothing():
    run = Run("w")
    for _ in range(3):
        run.backward(), run.clear(), run.update(moves=False)
    assert run.verdict() == [("cleared-before-step", "error", ["w"], 0)]


@pytest.mark.parametrize(
    ("read", "line", "codes"),
    [(False, 1, ["cleared-before-step"]), (True, 1, ["cleared-before-step"]), (True, 2, [])],
)
def test_a_cleared_pass_is_waste_unless_it_was_run_to_be_read(read, line, codes):
    run = Run("w")
    for _ in range(4):
        (
            run.backward(line=line),
            run.on_event(*[events.GradRead(run.params["w"])] * read),
            run.clear(),
        )
        run.backward(), run.update(), run.clear()
    assert [found[0] for found in run.verdict()] == codes


def test_a_parameter_that_no_optimizer_holds():
    run = Run("body", "head")
    run.params["head"].optimizers = []
    run.steps(3)
    assert run.verdict() == [("not-in-optimizer", "error", ["head"], 0)]


@pytest.mark.parametrize(
    ("rates", "alarms"), [([0, 0, 0], 1), ([1e-12] * 3, 1), ([0, 0, 1e-12], 0)]
)
def test_weights_that_never_move_outside_a_warm_up(rates, alarms):
    run = Run("w")
    for rate in rates:
        run.backward(), run.update(rate=rate, moves=False), run.clear()
    assert run.verdict() == [("no-update", "warning", ["w"], 0)] * alarms


def test_an_optimizer_with_nothing_but_frozen_parameters():
    run = Run("w")
    run.steps(2, w="frozen")
    assert run.verdict() == [("frozen", "error", ["w"], 0)]


def test_a_nan_is_one_finding_at_its_first_step():
    run = Run("w")
    run.steps(2), run.steps(3, w="non-finite")
    assert run.verdict() == [("non-finite", "error", ["w"], 2)]


def test_weights_that_end_as_nan():
    run = Run("w")
    run.steps(2), run.on_event(events.RunEnd(with_nan=[run.params["w"]]))
    assert run.verdict(end=False) == [("non-finite", "error", ["w"], 1)]


@pytest.mark.parametrize(("skips", "then", "alarms"), [(3, 2, 0), (8, 1, 0), (8, 0, 1)])
def test_a_scalers_overflows_are_a_fault_only_if_they_persist(skips, then, alarms):
    run = Run("w")
    for _ in range(skips):
        (
            run.backward(scale=1024.0, w="non-finite"),
            run.on_event(events.OptimizerPostStep(run.optimizer)),
            run.clear(),
        )
    run.steps(then)
    assert run.verdict() == [("non-finite", "error", ["w"], 0)] * alarms
    assert run.timeline.scaler_skips == skips


@pytest.mark.parametrize(
    ("sizes", "verdict"),
    [([1e9, 1e9], ("warning", 0)), ([1e9, 1], ("info", 0)), ([1, 1e9, 1], ("warning", 1))],
)
def test_exploding_gradients_over_the_steps(sizes, verdict):
    run = Run("w")
    for size in sizes:
        run.steps(1, w=size)
    assert run.verdict() == [("exploding", verdict[0], ["w"], verdict[1])]


def test_misuses_are_told_once_per_line():
    run, hidden = Run("w"), Value(1, "relu", at(4), (), True, (2,))
    for _ in range(2):
        run.steps(1)
        run.on_event(
            events.HooksBypassed("Net", at(3)),
            events.NonLeafGradRead("h", hidden, at(9), False, None),
        )
    assert [found[:2] for found in run.verdict()] == [
        ("non-leaf", "warning"),
        ("hook-bypassed", "warning"),
    ]


def test_an_allowance_splits_a_cause_before_it_is_worded():
    run = Run("a", "b", "c", "head")
    run.steps(1, a="detached", b="detached", c="detached"), run.verdict()
    found = findings(run.timeline, [Allowance(parameters=("b",), reason="as meant")])
    assert [(each.severity, each.message) for each in found] == [
        ("error", "2 parameters get no gradient"),
        ("info", "`b` gets no gradient"),
    ]


@given(st.lists(st.sampled_from(["ok", "zero", "unused", "detached", "frozen"]), max_size=60))
def test_a_history_is_bounded_and_a_healthy_end_raises_no_alarm(statuses):
    run = Run("body", "head")
    for status in [*statuses, "ok"]:
        run.steps(1, body=status)
    assert {found[1] for found in run.verdict()} <= {"info"}
    history = run.timeline.named["body"]
    assert len(history.spans) <= 16 and history.statuses.total() == len(statuses) + 1
    assert math.isfinite(run.timeline.steps()[-1].grad_norm)
