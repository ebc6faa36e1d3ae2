"""Each threshold that decides why a run has failed, from both sides."""

from plain_learning import codes, figures, reasons, train

FLAT = [1.0] * 50
UNEXPLAINED = ["not-learning"]
BY_THE_RATE = ["learning-rate", "not-learning"]
BY_THE_DATA = ["data-scale", "not-learning"]
BY_THE_WEIGHTS = ["initialization", "not-learning"]


def peaking(at):
    """The losses of a run that does not learn, with one early peak."""
    return [1.0, 1.0, at] + [1.0] * 47


def test_blow_up_is_a_hundred_times_the_first_loss():
    assert codes(train([1, 5, 25] + [99] * 9)) == []
    assert codes(train([1, 5, 25] + [101] * 9)) == ["learning-rate"]


def test_loss_rise_is_a_doubling_in_each_step_of_a_rapid_blow_up():
    assert codes(train([1.9**step for step in range(12)])) == []
    assert codes(train([2.1**step for step in range(12)])) == ["learning-rate"]


def test_loss_rise_is_a_doubling_before_a_layer_collapses():
    collapsed = {"hidden": figures(across_samples=0.01)}
    assert codes(train(peaking(1.9), update=0.2, later=collapsed)) == UNEXPLAINED
    assert codes(train(peaking(2.1), update=0.2, later=collapsed)) == BY_THE_RATE


def test_slight_loss_rise_is_by_half_before_the_units_die():
    dead = {"activation": figures(dead=1.0)}
    assert codes(train(peaking(1.49), update=0.5, later=dead)) == UNEXPLAINED
    assert codes(train(peaking(1.51), update=0.5, later=dead)) == BY_THE_RATE


def test_one_bad_batch_multiplies_a_calm_loss_by_a_thousand():
    assert codes(train([1] * 10 + [990, 5000, 25000])) == ["learning-rate"]
    assert codes(train([1] * 10 + [1010, 5000, 25000])) == []


def test_rate_rise_by_half_is_blamed_for_a_late_blow_up():
    def found(rate):
        return codes(train([1] * 55 + [5, 25, 125], rates=[0.1] + [rate] * 57, sampled=()))

    assert found(0.149) == []
    assert found(0.151) == ["learning-rate"]


def test_whole_layer_is_dead_with_nine_tenths_of_its_units():
    def found(share):
        return codes(train(peaking(1.8), update=0.5, later={"activation": figures(dead=share)}))

    assert found(0.89) == UNEXPLAINED
    assert found(0.91) == BY_THE_RATE


def test_whole_layer_is_saturated_with_nine_tenths_of_its_units():
    def found(share):
        layers = {"activation": figures(saturated=share), "head": figures(across_samples=1e-7)}
        return codes(train(FLAT, first=layers, later=layers))

    assert found(0.89) == BY_THE_WEIGHTS
    assert found(0.91) == UNEXPLAINED


def test_overshoot_share_is_three_tenths_of_a_slow_blow_up():
    def found(flips):
        signs = [(-1) ** min(step, flips) for step in range(42)]
        return codes(train([1.2**step for step in range(42)], signs=signs, sampled=()))

    assert found(flips=11) == []
    assert found(flips=13) == ["learning-rate"]


def test_sweep_updates_beyond_five_make_a_drop_of_the_rate_no_collapse():
    def found(growing):
        rates = [0.01 * 2**step for step in range(growing)] + [1e-5] * 12
        return codes(train([1.0] * len(rates), rates=rates))

    assert found(growing=5) == ["no-update"]
    assert found(growing=6) == []


def test_large_update_is_three_tenths_of_the_weights():
    assert codes(train(peaking(10), update=0.29)) == UNEXPLAINED
    assert codes(train(peaking(10), update=0.31)) == BY_THE_RATE


def test_notable_update_is_a_tenth_of_the_weights_if_a_layer_collapses():
    collapsed = {"hidden": figures(across_samples=0.01)}
    assert codes(train(peaking(10), update=0.099, later=collapsed)) == UNEXPLAINED
    assert codes(train(peaking(10), update=0.101, later=collapsed)) == BY_THE_RATE


def test_collapsed_variety_is_a_tenth_of_the_first():
    def found(variety):
        layers = {"hidden": figures(across_samples=variety)}
        return codes(train(peaking(10), update=0.2, later=layers))

    assert found(0.099) == BY_THE_RATE
    assert found(0.101) == UNEXPLAINED


def test_loss_jump_is_four_times_the_usual_loss():
    assert codes(train(peaking(3.9), update=0.5)) == UNEXPLAINED
    assert codes(train(peaking(4.1), update=0.5)) == BY_THE_RATE


def test_large_input_is_above_fifty():
    assert codes(train(FLAT, inputs=(0, 49.5))) == UNEXPLAINED
    assert codes(train(FLAT, inputs=(0, 50.5))) == BY_THE_DATA


def test_small_input_range_is_below_two_hundredths():
    assert codes(train(FLAT, inputs=(0.5, 0.519))) == BY_THE_DATA
    assert codes(train(FLAT, inputs=(0.5, 0.521))) == UNEXPLAINED


def test_large_target_is_above_a_hundred():
    assert codes(train(FLAT, highest_target=99)) == UNEXPLAINED
    assert codes(train(FLAT, highest_target=101)) == BY_THE_DATA


def test_same_units_are_within_a_hundred_thousandth_of_their_size():
    def found(gap):
        layers = {"hidden": figures(across_units=gap)}
        return reasons(train(FLAT, first=layers, later=layers))

    assert "learning.identical" in found(0.99e-5)
    assert "learning.identical" not in found(1.01e-5)


def test_exploding_activations_have_a_spread_above_ten():
    losses = [20.0] + [1.0] * 49
    assert codes(train(losses, first={"head": figures(std=9.9)})) == UNEXPLAINED
    assert codes(train(losses, first={"head": figures(std=10.1)})) == BY_THE_WEIGHTS


def test_vanishing_activations_have_a_spread_below_a_hundred_thousandth():
    def found(spread):
        layers = {"head": figures(across_samples=spread)}
        return codes(train(FLAT, first=layers, later=layers))

    assert found(0.99e-5) == BY_THE_WEIGHTS
    assert found(1.01e-5) == UNEXPLAINED


def test_far_first_loss_is_four_times_a_constant_predictions():
    exploding = {"head": figures(std=100)}
    assert codes(train([3.9] + [1.0] * 49, first=exploding)) == UNEXPLAINED
    assert codes(train([4.1] + [1.0] * 49, first=exploding)) == BY_THE_WEIGHTS
