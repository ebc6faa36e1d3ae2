"""How long the rules of a run wait: one step fewer than each limit, and then the limit itself."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from plain import Run, at

from gradcli.facts import events


@pytest.mark.parametrize(
    ("steps", "verdict"), [(9, []), (10, [("detached", "error", ["body"], 0)])]
)
def test_patience_holds_back_a_missing_gradient_while_the_script_runs(steps, verdict):
    run = Run("body", "head")
    run.steps(steps, body="detached")
    run.backward(body="detached")  # a step is over once the next one begins
    assert run.verdict(end=False) == verdict


@pytest.mark.parametrize(("updates", "reasons"), [(9, []), (10, ["unmoved.rate-zero"])])
def test_patience_holds_back_weights_that_stand_still_while_the_script_runs(updates, reasons):
    run = Run("w")
    for _ in range(updates):
        run.backward()
        run.update(rate=0, moves=False)
        run.clear()
    assert run.reasons(end=False) == reasons


@pytest.mark.parametrize(("steps", "reasons"), [(1, []), (2, ["order.clip-late"])])
def test_habit_takes_a_second_clip_after_the_update(steps, reasons):
    run = Run("w")
    for _ in range(steps):
        run.backward()
        run.update()
        run.on_event(events.GradClip(at(40), "norm", 1.0, 1, [run.params["w"]], changed=True))
        run.clear()
    assert run.reasons() == reasons


@pytest.mark.parametrize(
    ("fate", "code"), [("detached", "detached"), ("zero", "zero-gradient"), ("frozen", "frozen")]
)
@pytest.mark.parametrize(("steps", "is_reported"), [(4, False), (5, True)])
def test_streak_makes_a_lost_gradient_a_finding(fate, code, steps, is_reported):
    run = Run("body", "head")
    run.steps(3)
    run.steps(steps, body=fate)
    assert run.verdict() == ([(code, "info", ["body"], 3)] if is_reported else [])


@pytest.mark.parametrize(
    ("steps", "verdict"), [(7, []), (8, [("zero-gradient", "info", ["body"], 8)])]
)
def test_streak_over_earlier_zeros_asks_more_after_four_zeros_that_passed(steps, verdict):
    run = Run("body", "head")
    run.steps(2)
    run.steps(4, body="zero")
    run.steps(2)
    run.steps(steps, body="zero")
    assert run.verdict() == verdict


def untraced_steps(run, number, idle=()):
    """Steps that show no more than which parameters got no gradient."""
    for _ in range(number):
        summary = events.BackwardSummary(idle=[run.params[name] for name in idle])
        run.on_event(events.BackwardStarts(), summary)
        run.on_event(events.OptimizerPreStep(run.optimizer, [0.1]))
        run.on_event(events.OptimizerPostStep(run.optimizer))


@pytest.mark.parametrize(
    ("steps", "verdict"), [(11, []), (12, [("detached", "info", ["body"], 8)])]
)
def test_streak_over_earlier_gaps_asks_more_after_a_gap_of_four_steps(steps, verdict):
    run = Run("body", "head")
    run.steps(2)
    untraced_steps(run, 4, idle=["body"])
    untraced_steps(run, 2)
    untraced_steps(run, steps, idle=["body"])
    run.steps(1, body="detached")
    assert run.verdict() == verdict


@pytest.mark.parametrize(("steps", "severity"), [(49, "info"), (50, "error")])
def test_short_run_excuses_an_expert_that_was_never_chosen(steps, severity):
    run = Run("stem", "a.w", "b.w", "c.w")
    for step in range(steps):
        resting = "a.w" if step % 2 else "b.w"
        run.steps(1, **{resting: "unused", "c.w": "unused"})
    assert run.verdict() == [("unused", severity, ["c.w"], 0)]


@pytest.mark.parametrize(("passes", "reasons"), [(2, []), (3, ["unmoved.nothing-writes"])])
def test_unwritten_passes_show_that_nothing_updates_the_weights(passes, reasons):
    run = Run("w", optimizer=False)
    for _ in range(passes):
        run.backward()
        run.clear()
    assert run.reasons() == reasons


@pytest.mark.parametrize(("passes", "reasons"), [(499, []), (500, ["unmoved.never-stepped"])])
def test_unstepped_passes_are_too_many_for_accumulation(passes, reasons):
    run = Run("w")
    for _ in range(passes):
        run.backward()
    assert run.reasons(end=False) == reasons


@pytest.mark.parametrize(("steps", "reasons"), [(2, []), (3, ["unintended.masked"])])
def test_masked_steps_show_that_a_mask_does_not_hold_its_weights(steps, reasons):
    run = Run("w")
    mask = events.GradMask(at(40), pattern=7, zeros=2, moved=2)
    for _ in range(steps):
        run.steps(1)
        run.on_event(events.WeightMovement({}, {run.params["w"]: mask}))
    assert run.reasons() == reasons


@pytest.mark.parametrize(("steps", "is_reported"), [(2, False), (3, True)])
def test_masked_steps_show_that_zeroing_a_gradient_does_not_hold_its_weights(steps, is_reported):
    run = Run("body", "head")
    both = list(run.params.values())
    for _ in range(steps):
        run.backward()
        run.on_event(events.GradCleared([run.params["body"]], at(40), by_hand=True))
        run.on_event(events.OptimizerPreStep(run.optimizer, [0.1], dict.fromkeys(both, 0.1)))
        run.on_event(events.OptimizerPostStep(run.optimizer, at(41), holds=both, moved=both))
        run.clear()
    assert ("unintended.zeroed" in run.reasons()) == is_reported


@pytest.mark.parametrize(("steps", "reasons"), [(5, []), (6, ["retained.collected"])])
def test_retained_growth_steps_make_kept_losses_a_leak(steps, reasons):
    run = Run("w")
    run.steps(steps)
    run.on_event(events.GraphsRetained(at(40), steps, held_by_tensors=steps))
    assert run.reasons() == reasons


@pytest.mark.parametrize(("kept", "codes"), [(5, []), (6, ["graph-retained"])])
def test_retained_growth_steps_start_the_search_in_a_real_loop(gradcli, write, kept, codes):
    write(
        "train.py",
        f"""
        model, losses = nn.Linear(2, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range({kept} + 1):
            optimizer.zero_grad()
            loss = model(torch.ones(4, 2)).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss)
        """,
    )
    gradcli("run --out report.json train.py")
    report = json.loads(Path("report.json").read_text())
    assert [found["code"] for found in report["findings"]] == codes


@pytest.mark.parametrize(("rebuilds", "reasons"), [(1, []), (2, ["omitted.in-forward"])])
def test_rebuilt_steps_show_a_layer_that_is_made_anew_each_time(rebuilds, reasons):
    run = Run("body", "head")
    run.params["head"] = events.ParamInfo("head", model="Linear", drawn_at_random=True)
    run.steps(1)
    for _ in range(rebuilds):
        run.params["head"] = replace(run.params["head"])  # another tensor of the same name
        run.steps(1)
    assert run.reasons() == reasons
