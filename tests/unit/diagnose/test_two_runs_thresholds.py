"""Each threshold of `diff --run`, from both sides, on digests written by hand."""

import math
from dataclasses import replace

import numpy
import pytest

from gradcli.diagnose.compare.digested_runs import RunComparer
from gradcli.facts.digests import DataDigest, PassDigest, StepDigest, UpdateDigest

WEIGHTS = numpy.array([1.0, 1.0])


def step(gap=0.0, dtype="float32", norm=1.0, **facts):
    """A step whose gradient is turned so that it lies `gap` away from that of `step()`."""
    angle = 2 * math.asin(gap / 2)
    usual = StepDigest(
        loss=1.0,
        dtypes={dtype},
        shapes={"w": (2,)},
        weights={"w": WEIGHTS},
        gradients={"w": norm * numpy.array([math.cos(angle), math.sin(angle)])},
        norms={"w": norm},
    )
    return replace(usual, **facts)


def compare(a, b, lockstep=False):
    def reader(steps):
        return lambda: (replace(each, step=number) for number, each in enumerate(steps))

    return RunComparer(reader(a), reader(b), lockstep).compare(("a", "b"), max_steps=100)


def outcome(a, b, lockstep=False):
    """The kind and the step of the first difference, or else how far the runs agree."""
    result = compare(a, b, lockstep)
    if found := result.first_difference:
        return found.kind, found.step
    return "agree" if result.agrees else ("undecided", result.undecided_from)


def with_gaps(gaps, dtype="float32", lockstep=False):
    """The outcome for runs that differ only in their gradients, by a gap for each step."""
    return outcome([step(0, dtype) for _ in gaps], [step(gap, dtype) for gap in gaps], lockstep)


def optimizer(rate=0.1, moment=1.0):
    state = {("w", "exp_avg"): numpy.full(2, moment)}
    return [UpdateDigest("Adam", (), (), {"w": {"lr": rate}}, state)]


@pytest.mark.parametrize(
    ("dtype", "below", "above"),
    [
        ("bfloat16", 0.049, 0.051),
        ("float16", 0.0099, 0.0101),
        ("tf32", 0.0099, 0.0101),
        ("float32", 0.99e-4, 1.01e-4),
        ("float64", 0.99e-9, 1.01e-9),
    ],
)
def test_rounding_explains_a_lasting_gap_up_to_the_usual_one(dtype, below, above):
    assert with_gaps([below] * 3, dtype) == "agree"
    assert with_gaps([above] * 3, dtype) == ("backward", 0)


@pytest.mark.parametrize(
    ("dtype", "below", "above"),
    [
        ("bfloat16", 0.19, 0.21),
        ("float16", 0.099, 0.101),
        ("tf32", 0.099, 0.101),
        ("float32", 0.019, 0.021),
        ("float64", 0.99e-4, 1.01e-4),
    ],
)
def test_rounding_explains_a_gap_in_a_single_step_up_to_that_of_a_kink(dtype, below, above):
    assert with_gaps([0, below, 0, 0], dtype, lockstep=True) == "agree"
    assert with_gaps([0, above, 0, 0], dtype, lockstep=True) == ("backward", 1)


@pytest.mark.parametrize(
    ("dtype", "below", "above"),
    [
        ("bfloat16", 0.049, 0.051),
        ("float16", 0.029, 0.031),
        ("tf32", 0.029, 0.031),
        ("float32", 0.0099, 0.0101),
        ("float64", 0.0099, 0.0101),
    ],
)
def test_rounding_that_has_slowly_grown_hides_faults(dtype, below, above):
    def growing_to(gap):
        return [gap / 1.8**to_go for to_go in range(30, -1, -1)]

    assert with_gaps(growing_to(below), dtype) == "agree"
    assert with_gaps(growing_to(above), dtype) == ("undecided", 30)


@pytest.mark.parametrize(
    ("dtype", "below", "above"),
    [
        ("bfloat16", 3.9e-3, 4.1e-3),
        ("float16", 4.9e-4, 5.1e-4),
        ("tf32", 4.9e-4, 5.1e-4),
        ("float32", 4.9e-6, 5.1e-6),
        ("float64", 0.99e-11, 1.01e-11),
    ],
)
def test_rounding_of_the_loss_does_not_blame_the_forward_pass(dtype, below, above):
    assert outcome([step(0, dtype)], [step(0.5, dtype, loss=1 - below)]) == ("backward", 0)
    assert outcome([step(0, dtype)], [step(0.5, dtype, loss=1 - above)]) == ("forward", 0)


def test_rounding_memory_is_twenty_steps():
    assert with_gaps([9e-5] + [0] * 19 + [1.5e-4] * 3) == "agree"
    assert with_gaps([9e-5] + [0] * 20 + [1.5e-4] * 3) == ("backward", 21)


def test_rounding_settled_after_five_steps_replaces_the_usual_gap():
    assert with_gaps([1e-6] * 4 + [0.01] * 3, "bfloat16") == "agree"
    assert with_gaps([1e-6] * 5 + [0.01] * 3, "bfloat16") == ("backward", 5)


def test_stands_out_at_twice_the_noise():
    assert with_gaps([8e-5] + [1.58e-4] * 3, lockstep=True) == "agree"
    assert with_gaps([8e-5] + [1.62e-4] * 3, lockstep=True) == ("backward", 1)


def test_jump_is_thirty_times_the_noise():
    assert with_gaps([1e-5] + [29.5e-5] * 3) == "agree"
    assert with_gaps([1e-5] + [30.5e-5] * 3) == ("undecided", 1)


def test_beyond_any_jump_is_a_thousand_times_the_noise():
    assert with_gaps([1e-6] + [990e-6] * 3) == ("undecided", 1)
    assert with_gaps([1e-6] + [1010e-6] * 3) == ("backward", 1)


def test_gross_gap_is_a_jump_to_three_tenths():
    assert with_gaps([0.001] + [0.29] * 3, "bfloat16") == ("undecided", 1)
    assert with_gaps([0.001] + [0.31] * 3, "bfloat16") == ("backward", 1)


def test_gross_gap_is_the_most_that_a_rough_factor_may_leave():
    assert compare([step()], [step(0.29, norm=4.0)]).factor == pytest.approx(4.0)
    assert compare([step()], [step(0.31, norm=4.0)]).factor is None


def test_gap_lasts_if_the_next_steps_keep_a_quarter_of_it():
    assert with_gaps([0.001, 0.00024, 0.00024]) == "agree"
    assert with_gaps([0.001, 0.00026, 0.00026]) == ("backward", 0)


def test_significant_share_is_a_thousandth_of_the_whole_gradient():
    def with_bias(gradient):
        whole = step(dtype="bfloat16")
        whole.shapes["bias"], whole.norms["bias"] = (1,), abs(gradient)
        whole.gradients["bias"] = numpy.array([gradient])
        return [whole]

    assert outcome(with_bias(0.00099), with_bias(-0.00099)) == "agree"
    assert outcome(with_bias(0.00101), with_bias(-0.00101)) == ("backward", 0)


def test_same_weights_are_within_a_hundred_thousandth():
    assert outcome([step()], [step(weights={"w": WEIGHTS * 1.0000099})]) == "agree"
    assert outcome([step()], [step(weights={"w": WEIGHTS * 1.0000101})]) == ("weights", 0)


def test_same_data_is_within_a_hundred_thousandth():
    def batch(value):
        summary = numpy.array([2 * value, 2 * value**2])
        return [PassDigest([DataDigest((2, 1), True, numpy.full(2, value), summary)])]

    a = [step(passes=batch(1.0))]
    assert outcome(a, [step(0.5, passes=batch(1.0000099))]) == ("backward", 0)
    assert outcome(a, [step(0.5, passes=batch(1.0000101))]) == ("batch", 0)


def test_same_setting_is_within_a_millionth():
    a = [step(updates=optimizer(rate=1.0))]
    assert outcome(a, [step(updates=optimizer(rate=1.00000099))]) == "agree"
    assert outcome(a, [step(updates=optimizer(rate=1.00000101))]) == ("settings", 0)


def test_same_update_moves_the_weights_within_a_thousandth():
    a = [step(updated={"w": WEIGHTS + 1.0})]
    assert outcome(a, [step(updated={"w": WEIGHTS + 0.99901})]) == "agree"
    assert outcome(a, [step(updated={"w": WEIGHTS + 0.99899})]) == ("update", 0)


def test_same_update_leaves_the_optimizers_state_within_a_thousandth():
    a = [step(updates=optimizer(moment=1.0))]
    assert outcome(a, [step(updates=optimizer(moment=0.99901))]) == "agree"
    assert outcome(a, [step(updates=optimizer(moment=0.99899))]) == ("optimizer-state", 0)


def test_constant_factor_may_leave_a_tenth_of_the_gap():
    # With the factor, the whole gap is 0.167.
    assert compare([step()], [step(0.0165, norm=1.2)]).factor == pytest.approx(1.2)
    assert compare([step()], [step(0.0170, norm=1.2)]).factor is None
