"""What counts as a spike of the gradient norm and where it is placed, on either side of each limit."""

import json
from pathlib import Path

import pytest
from plain import Program, Run

from gradcli.diagnose.pass_rules import jump
from gradcli.facts.trace import TensorSummary


def run_with_norms(norms):
    run = Run("w")
    for norm in norms:
        run.steps(1, w=norm)
    return run


def spike_steps(norms):
    return [step for code, _, _, step in run_with_norms(norms).verdict() if code == "spike"]


@pytest.mark.parametrize(("calm", "steps"), [(49, []), (50, [51])])
def test_spike_window_forgets_an_earlier_high_norm(calm, steps):
    assert spike_steps([30.0, *[1.0] * calm, 30.0]) == steps


@pytest.mark.parametrize(("calm", "steps"), [(19, []), (20, [20])])
def test_spike_fewest_steps_make_a_level(calm, steps):
    assert spike_steps([*[1.0] * calm, 100.0]) == steps


@pytest.mark.parametrize(("norm", "steps"), [(9.9, []), (10.1, [25])])
def test_spike_above_median_separates_a_bump_from_a_jump(norm, steps):
    assert spike_steps([*[1.0] * 25, norm]) == steps


@pytest.mark.parametrize(("norm", "steps"), [(39.0, []), (41.0, [25])])
def test_spike_above_highest_asks_more_of_a_noisy_run(norm, steps):
    assert spike_steps([10.0, *[1.0] * 24, norm]) == steps


@pytest.mark.parametrize(("high", "stays"), [(9, False), (10, True)])
def test_spike_new_level_steps_make_a_jump_one_that_stays(high, stays):
    reasons = run_with_norms([1.0] * 25 + [100.0] * high).reasons()
    assert "spike.jump" in reasons
    assert ("spike.stays" in reasons) == stays


def replayed_pass(input_peak=1.0, **norms):
    """A pass with an input of this magnitude, whose parameters get gradients of these norms."""
    program = Program()
    hidden = program.op("", summary=TensorSummary(4, 0, low=0.0, high=input_peak))
    for name, norm in norms.items():
        hidden = program.op("linear", hidden, program.weight(name, norm))
    return program.trace(hidden)


@pytest.mark.parametrize(("norm", "reason"), [(2.9, "spike.weights"), (3.1, "spike.data")])
def test_spike_least_growth_of_the_norm_tells_the_batch_from_the_weights(norm, reason):
    cause = jump.explain(replayed_pass(input_peak=100.0, w=norm), replayed_pass(w=1.0))
    assert cause.reasons == (reason,)


@pytest.mark.parametrize(("peak", "reason"), [(2.9, "spike.unplaced"), (3.1, "spike.data")])
def test_spike_least_growth_of_a_tensor_makes_it_the_start(peak, reason):
    cause = jump.explain(replayed_pass(input_peak=peak, w=20.0), replayed_pass(w=1.0))
    assert cause.reasons == (reason,)


@pytest.mark.parametrize(("body", "named"), [(9.9, ("head",)), (10.1, ("body", "head"))])
def test_spike_subject_share_decides_which_parameters_are_named(body, named):
    trace = replayed_pass(body=body, head=99.5)  # the whole norm is about 100
    assert jump.explain(trace, None).subjects == named


@pytest.mark.parametrize(("replayed", "named"), [(99.0, []), (101.0, ["weight"])])
def test_spike_replay_share_decides_whether_a_replay_explains_the_spike(
    gradcli, write, replayed, named
):
    write(
        "train.py",
        f"""
        gains = iter([1.0] * 22 + [1000.0] + [1.0] * 2)

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(1))

            def forward(self, x):
                gain = next(gains, {replayed})  # a replay finds the iterator used up
                return self.weight * x * gain

        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for step in range(25):
            optimizer.zero_grad()
            model(torch.ones(1)).sum().backward()
            optimizer.step()
        """,
    )
    gradcli("run --out report.json train.py")
    (found,) = json.loads(Path("report.json").read_text())["findings"]
    assert (found["code"], found["step"], found["subjects"]) == ("spike", 22, named)
