"""Clipping, learning rates, freezing and ranks: an input on either side of each limit."""

import pytest
from plain import Run, at

from gradcli.diagnose.compare import ranks
from gradcli.facts import events
from gradcli.facts.replicas import Replica, ReplicatedGroup


def clip(run, limit, changed):
    run.on_event(events.GradClip(at(40), "norm", limit, 1, [run.params["w"]], changed))


@pytest.mark.parametrize(("limit", "reasons"), [(9_900.0, ["order.clip-late"]), (10_100.0, [])])
def test_clip_only_measures_excuses_a_clip_after_the_update(limit, reasons):
    run = Run("w")
    for _ in range(3):
        run.backward()
        run.update()
        clip(run, limit, changed=False)
        run.clear()
    assert run.reasons() == reasons


@pytest.mark.parametrize(("scale", "reasons"), [(1590.0, []), (1610.0, ["order.clip-scaled"])])
def test_clip_scaled_too_excuses_a_clip_of_scaled_gradients(scale, reasons):
    run = Run("w")
    for _ in range(3):
        run.backward(scale=scale)
        clip(run, 100.0, changed=True)
        run.update()
        run.clear()
    assert run.reasons() == reasons


@pytest.mark.parametrize(
    ("late_rate", "reasons"), [(0.99e-4, ["unmoved.collapsed"]), (1.01e-4, [])]
)
def test_rate_collapse_separates_a_decay_from_the_end_of_training(late_rate, reasons):
    run = Run("w")
    for rate in [0.1] * 2 + [late_rate] * 15:
        run.backward()
        run.update(rate=rate)
        run.clear()
    assert run.reasons() == reasons


@pytest.mark.parametrize(
    ("attribute", "reasons"),
    [
        ("required_grid", []),  # a likeness of 0.846
        ("requires_grad_now", ["unintended.misspelt"]),  # 0.867
        ("requires_gradients", ["unintended.misspelt"]),
    ],
)
def test_misspelt_likeness_separates_a_slip_from_another_attribute(attribute, reasons):
    run = Run("w")
    run.params["w"].false_flags = (events.FalseFlag(attribute, at(40)),)
    run.steps(2)
    assert run.reasons() == reasons


def replica(digest, norm):
    """A rank whose one weight starts as on the others, and has this norm a step later."""
    group = ReplicatedGroup("wrapped", [], [], digests={"0": 0, "1": digest})
    return Replica({"model": group}, {"w": "model"}, figures={"1": {"w": [norm]}})


@pytest.mark.parametrize(("norm", "codes"), [(100.000099, []), (100.000101, ["ranks-diverge"])])
def test_rank_rounding_separates_rounding_from_divergence(norm, codes):
    causes = ranks.check({0: replica(1, 100.0), 1: replica(2, norm)})
    assert [cause.code for cause in causes] == codes
