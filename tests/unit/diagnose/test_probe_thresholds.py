"""Each threshold that turns the results of `--probe` into answers, from both sides."""

from gradcli.diagnose.probes import add_probes
from gradcli.facts.probes import OneBatchTrial, ProbeResults, RateTrial
from gradcli.report.model import Learning


def answers(**results):
    learning = Learning("not-learned", "")
    add_probes(learning, ProbeResults(**results))
    return {probe.name: probe.answer for probe in learning.probes}


def on_one_batch(loss, with_other_inputs=20.0, in_eval_mode=0.0):
    """The loss was 10 at first."""
    return answers(one_batch=OneBatchTrial(0.01, 100, 10.0, loss, with_other_inputs, in_eval_mode))


def at_another_rate(loss, own, with_other_inputs):
    return answers(rates=[RateTrial(0.1, own, own), RateTrial(0.01, loss, with_other_inputs)])


def test_fits_one_batch_below_a_tenth_of_the_first_loss():
    assert on_one_batch(0.99)["one-batch"] is True
    assert on_one_batch(1.01)["one-batch"] is None


def test_fits_in_part_below_half_of_the_first_loss():
    assert on_one_batch(4.9)["one-batch"] is None
    assert on_one_batch(5.1)["one-batch"] is False


def test_better_rate_is_below_four_fifths_of_the_runs_own_loss():
    assert at_another_rate(0.79, own=1.0, with_other_inputs=5.0)["rate"] is True
    assert at_another_rate(0.81, own=1.0, with_other_inputs=5.0)["rate"] is False


def test_better_rate_is_below_four_fifths_of_the_loss_with_other_inputs():
    assert at_another_rate(0.79, own=5.0, with_other_inputs=1.0)["rate"] is True
    assert at_another_rate(0.81, own=5.0, with_other_inputs=1.0)["rate"] is False


def test_no_other_rate_is_advised_where_the_runs_own_fits_one_batch_as_well():
    def advised(own):
        return answers(rates=[RateTrial(0.1, own, 10.0), RateTrial(0.01, 0.1, 10.0)])["rate"]

    assert (advised(0.99), advised(1.01)) == (False, True)


def test_same_loss_is_within_a_thousandth_with_other_inputs():
    assert on_one_batch(1.0, with_other_inputs=1.00099)["input"] is False
    assert on_one_batch(1.0, with_other_inputs=1.00101)["input"] is True


def test_eval_gap_is_half_of_the_first_loss():
    assert on_one_batch(1.0, in_eval_mode=5.9)["eval-mode"] is True
    assert on_one_batch(1.0, in_eval_mode=6.1)["eval-mode"] is False
