"""Each threshold of the verdict on whether a model has learned, from both sides.

In all these runs, shuffled or constant predictions would get a loss of 1.
"""

import pytest
from plain_learning import codes, figures, reasons, train

from gradcli.diagnose.learning import learning_of

FLAT = [1.0] * 50


def falling(to, steps=50):
    return [1.0] * 5 + [to] * (steps - 5)


def verdict(losses, **facts):
    return learning_of(train(losses, **facts)).verdict


def test_fewest_steps_to_learn_are_twenty():
    assert verdict(falling(0.1, steps=19)) == "unknown"
    assert verdict(falling(0.1, steps=20)) == "learned"


def test_late_share_is_the_last_quarter_of_the_steps():
    losses, others = falling(0.1, steps=40), [0, 1, 2, 3, 4, 36, 37, 38, 39]
    assert verdict(losses, sampled=[*others, 29]) == "unknown"
    assert verdict(losses, sampled=[*others, 30]) == "learned"
    assert learning_of(train(losses)).steps == [30, 39]


def test_fewest_loss_samples_are_five_late_ones():
    losses, early = falling(0.1, steps=40), [0, 1, 2, 3, 4]
    assert verdict(losses, sampled=[*early, 36, 37, 38, 39]) == "unknown"
    assert verdict(losses, sampled=[*early, 35, 36, 37, 38, 39]) == "learned"


def test_learned_gain_is_three_percent_of_the_shuffled_loss():
    assert verdict(falling(0.971)) == "not-learned"
    assert verdict(falling(0.969)) == "learned"


def test_learned_gain_bounds_the_error_of_a_run_that_has_not_learned():
    # Over the 16 late steps, the standard errors are 0.029 and 0.031.
    assert verdict([0.888, 1.112] * 32) == "not-learned"
    assert verdict([0.880, 1.120] * 32) == "unknown"


def test_sure_errors_are_three():
    # Over the 16 late steps, a gain of 0.1 is 2.9 and 3.1 standard errors.
    assert verdict([1.0] * 48 + [0.767, 1.033] * 8) == "unknown"
    assert verdict([1.0] * 48 + [0.775, 1.025] * 8) == "learned"


def test_main_loss_share_is_six_tenths():
    assert verdict(FLAT, share=0.59) == "unknown"
    assert verdict(FLAT, share=0.61) == "not-learned"


def test_slight_loss_share_is_a_hundredth():
    assert verdict(falling(0.1), share=0.0099) == "unknown"
    assert verdict(falling(0.1), share=0.0101) == "learned"


def test_poor_loss_is_nine_tenths_of_a_constant_predictions():
    assert codes(train(falling(0.89), inputs=(0, 255))) == []
    assert codes(train(falling(0.91), inputs=(0, 255))) == ["data-scale"]


def test_good_loss_below_three_tenths_excuses_identical_units():
    layers = {"hidden": figures(across_units=0.0)}
    assert codes(train(falling(0.29), first=layers, later=layers)) == []
    assert codes(train(falling(0.31), first=layers, later=layers)) == ["initialization"]


@pytest.mark.parametrize("state", ["dead", "saturated"])
def test_notable_unit_share_is_half_of_a_layer(state):
    def noted(share):
        return reasons(train(FLAT, later={"activation": figures(**{state: share})}))

    assert noted(0.49) == {"learning.none", "learning.data"}
    assert noted(0.51) == {"learning.none", "learning.data", f"learning.{state}"}
