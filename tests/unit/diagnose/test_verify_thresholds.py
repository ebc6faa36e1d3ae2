"""What `--verify` takes for a wrong backward: a measurement on either side of each limit."""

import pytest
from plain import Program, at

from gradcli.diagnose.compare import slopes
from gradcli.diagnose.pass_rules import diagnose
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts.trace import Elementwise, FiniteDifferences, HookEffect, Tampering

WRONG, MEANT = ["custom.differs"], ["custom.meant"]


def reasons_with(**facts):
    """The reason keys for a healthy pass of which these facts are known."""
    program = Program()
    trace = program.trace(program.weight("w"), **facts)
    return [reason for cause in diagnose(Flow(trace)) for reason in cause.reasons]


# Writes and hooks.


@pytest.mark.parametrize(("gap", "reasons"), [(0.99e-3, []), (1.01e-3, ["tampered.write"])])
def test_tampered_gap_separates_rounding_from_a_write(gap, reasons):
    assert reasons_with(tamperings=[Tampering("write", at(20), [], gap)]) == reasons


def reasons_for_hook(cosine, only_shrinks, negatives_before, negatives_after):
    effect = HookEffect(cosine, only_shrinks, negatives_before, negatives_after, positives_after=8)
    return reasons_with(tamperings=[Tampering("hook", at(20), [], effect=effect)])


@pytest.mark.parametrize(("cosine", "reasons"), [(0.99989, ["tampered.hook"]), (0.99991, [])])
def test_hook_scales_cosine_separates_turning_a_gradient_from_scaling_it(cosine, reasons):
    found = reasons_for_hook(cosine, only_shrinks=False, negatives_before=8, negatives_after=8)
    assert found == reasons


@pytest.mark.parametrize(("lost", "reasons"), [(4, []), (5, ["tampered.hook"])])
def test_hook_few_negatives_may_all_be_lost_to_a_mask(lost, reasons):
    found = reasons_for_hook(0.7, only_shrinks=True, negatives_before=lost, negatives_after=0)
    assert found == reasons


# Custom functions.


def reasons_for_function(claimed, measured, unmoved_share=0.0, elementwise=None):
    """`claimed` is its backward's slope, and `measured` has the slope at each step size."""
    facts = FiniteDifferences(
        function="Custom",
        backward=at(20),
        argument="x",
        source=None,
        has_grad=True,
        claimed=[claimed] * 4,
        measured=[[slope] * 4 for slope in measured],
        unmoved_share=unmoved_share,
        elementwise=elementwise,
    )
    return reasons_with(disagreements=slopes.disagreements([[facts]]))


def elementwise(distance=1.0, distinct_inputs=1.0, distinct_outputs=1.0):
    """Of a function that changes its argument, and whose backward is the identity."""
    return Elementwise(
        is_identity=False,
        distance=distance,
        keeps_or_flattens=False,
        distinct_inputs=distinct_inputs,
        distinct_outputs=distinct_outputs,
        passes_gradient_on=True,
        reverses_gradient=False,
    )


@pytest.mark.parametrize(
    ("claimed", "agrees"), [(98.99, False), (99.01, True), (100.99, True), (101.01, False)]
)
def test_slope_agreement_decides_whether_a_backward_matches(claimed, agrees):
    assert slopes.agree([100.0], [claimed]) == agrees


@pytest.mark.parametrize(("claimed", "reasons"), [(0.851, []), (0.849, WRONG)])
def test_slope_rounding_limits_what_unsteady_slopes_excuse(claimed, reasons):
    assert reasons_for_function(claimed, measured=[1.0, 1.1]) == reasons


@pytest.mark.parametrize(("last", "reasons"), [(1.149, WRONG), (1.151, MEANT)])
def test_slope_rounding_tells_a_rounded_forward_from_one_made_of_steps(last, reasons):
    assert reasons_for_function(5.0, measured=[0.0, 0.0, 1.0, last]) == reasons


@pytest.mark.parametrize(("share", "reasons"), [(0.69, WRONG), (0.71, MEANT)])
def test_flat_share_makes_a_function_one_of_steps(share, reasons):
    assert reasons_for_function(5.0, [0.0, 0.0, 1.0, 1.0], unmoved_share=share) == reasons


@pytest.mark.parametrize(("second", "reasons"), [(1.000099, MEANT), (1.000101, WRONG)])
def test_slope_settled_is_asked_of_a_quantiser_whose_levels_move(second, reasons):
    quantiser = elementwise(distinct_outputs=0.01)
    assert reasons_for_function(5.0, [1.0, second], elementwise=quantiser) == reasons


@pytest.mark.parametrize(
    ("outputs", "inputs", "reasons"),
    [(0.099, 1.0, MEANT), (0.101, 1.0, WRONG), (0.01, 0.49, WRONG), (0.01, 0.51, MEANT)],
)
def test_quantised_distinct_shares_tell_a_quantiser(outputs, inputs, reasons):
    function = elementwise(distinct_inputs=inputs, distinct_outputs=outputs)
    assert reasons_for_function(5.0, [1.0, 1.0], elementwise=function) == reasons


@pytest.mark.parametrize(("distance", "reasons"), [(0.19, MEANT), (0.21, WRONG)])
def test_straight_through_distance_makes_the_identity_a_fair_backward(distance, reasons):
    assert reasons_for_function(5.0, [1.0, 1.0], elementwise=elementwise(distance)) == reasons
