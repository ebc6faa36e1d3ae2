"""Gradients that overflow, are zero, vanish or explode: an input on either side of each limit."""

import math

import pytest
from plain import FINE, ZEROS, Program, Run

from gradcli.diagnose.pass_rules import diagnose
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts import events
from gradcli.facts.trace import TensorSummary


def reasons_of(trace):
    return [reason for cause in diagnose(Flow(trace)) for reason in cause.reasons]


# NaN and Inf.


def skipped_steps(run, number, loss=1.0):
    """Steps whose gradients overflow, so that a GradScaler leaves out the update."""
    for _ in range(number):
        run.backward(loss=loss, scale=1024.0, w="non-finite")
        run.on_event(events.OptimizerPostStep(run.optimizer))
        run.clear()


@pytest.mark.parametrize(("skips", "verdict"), [(7, []), (8, [("non-finite", "error", ["w"], 2)])])
def test_scaler_skips_at_end_are_a_fault(skips, verdict):
    run = Run("w")
    run.steps(2)
    skipped_steps(run, skips)
    assert run.verdict() == verdict


@pytest.mark.parametrize(("skips", "codes"), [(2, []), (3, ["non-finite"])])
def test_scaler_nonfinite_losses_are_a_fault_even_if_the_run_recovers(skips, codes):
    run = Run("w")
    skipped_steps(run, skips, loss=math.nan)
    run.steps(2)
    assert [code for code, *_ in run.verdict()] == codes


@pytest.mark.parametrize(
    ("part", "reason"), [(29_900.0, "nonfinite.elsewhere"), (30_100.0, "nonfinite.sum")]
)
def test_smallest_overflow_decides_whether_two_finite_parts_made_the_inf(part, reason):
    program = Program()
    weight = program.weight("w", "non-finite")
    uses = [program.op("linear", program.op(""), weight) for _ in range(2)]
    for use in uses:
        program.sends(use, FINE, None, TensorSummary(4, 0, low=0.0, high=part))
    assert reasons_of(program.trace(program.op("add", *uses))) == [reason]


# Zero gradients.


def trace_with_dropout_of_everything(elements):
    program, shape = Program(), (elements,)
    weight = program.weight("w", "zero", shape)
    dropped = program.op("dropout", weight, shape=shape, summary=TensorSummary(elements, elements))
    program.sends(dropped, FINE, ZEROS)
    return program.trace(dropped)


@pytest.mark.parametrize(("elements", "reason"), [(15, "zero.chance"), (16, "zero.dropout")])
def test_few_dropout_elements_may_all_be_dropped_by_chance(elements, reason):
    assert reasons_of(trace_with_dropout_of_everything(elements)) == [reason]


@pytest.mark.parametrize(
    ("elements", "steps", "reason"), [(9, 7, "zero.chance"), (8, 8, "zero.never-drawn")]
)
def test_many_draws_of_zero_are_no_chance(elements, steps, reason):
    run = Run("w")
    for _ in range(steps):
        trace = trace_with_dropout_of_everything(elements)
        rows = {run.params["w"]: trace.parameters[0].row}
        run.on_event(events.BackwardStarts(), events.Backward(trace, rows))
        run.update()
        run.clear()
    assert run.reasons() == [reason]


@pytest.mark.parametrize(("loss", "severity"), [(0.99e-6, "info"), (1.01e-6, "warning")])
def test_fitted_loss_excuses_gradients_that_have_all_become_zero(loss, severity):
    run = Run("w")
    run.steps(2)
    run.steps(5, loss=loss, w="zero")
    assert run.verdict() == [("zero-gradient", severity, ["w"], 2)]


# Vanishing and exploding gradients.


def stack_of_layers(program, sizes):
    """The output of linear layers whose weights' gradients have these RMS values."""
    hidden = program.op("")
    for index, size in enumerate(sizes):
        hidden = program.op("linear", hidden, program.weight(f"{index}.weight", size))
    return hidden


def causes_of_layers(*sizes):
    program = Program()
    return diagnose(Flow(program.trace(stack_of_layers(program, sizes))))


@pytest.mark.parametrize(("first", "codes"), [(0.99e-5, ["vanishing"]), (1.01e-5, [])])
def test_vanishing_ratio_separates_faded_from_vanished(first, codes):
    causes = causes_of_layers(first, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
    assert [cause.code for cause in causes] == codes


@pytest.mark.parametrize(("fourth", "last_named"), [(0.0099, "3.weight"), (0.0101, "2.weight")])
def test_faded_ratio_decides_which_layers_are_named(fourth, last_named):
    (cause,) = causes_of_layers(1e-6, 1e-5, 1e-4, fourth, 1e-1, 1.0)
    assert (cause.code, cause.subjects[-1]) == ("vanishing", last_named)


@pytest.mark.parametrize(("third", "codes"), [(0.0099, ["vanishing"]), (0.0101, [])])
def test_faded_ratio_must_remain_without_the_two_largest_drops(third, codes):
    assert [cause.code for cause in causes_of_layers(1e-10, 1e-6, third, 1.0)] == codes


@pytest.mark.parametrize(("size", "codes"), [(0.99e6, []), (1.01e6, ["exploding"])])
def test_exploding_rms_separates_large_from_exploding(size, codes):
    assert [cause.code for cause in causes_of_layers(size, size)] == codes


@pytest.mark.parametrize(("batch", "severity"), [(4, "info"), (5, "warning")])
def test_few_batch_norm_values_explain_exploding_gradients(batch, severity):
    program = Program()
    normalised = program.op("batch_norm", stack_of_layers(program, [1e9]), shape=(batch, 2))
    (cause,) = diagnose(Flow(program.trace(normalised)))
    assert (cause.code, cause.severity) == ("exploding", severity)


@pytest.mark.parametrize(
    ("steps", "reasons"), [(9, []), (10, ["scale.vanishing", "scale.through-time"])]
)
def test_many_recurrent_steps_make_a_single_drop_a_fading_through_time(steps, reasons):
    program = Program()
    hidden, cell = stack_of_layers(program, [1e-8]), program.weight("cell.weight", 1.0)
    for _ in range(steps):
        hidden = program.op("linear", hidden, cell)
    output = program.op("linear", hidden, program.weight("head.weight", 1.0))
    assert reasons_of(program.trace(output)) == reasons
