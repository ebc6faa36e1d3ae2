"""The whole run: its curve, and stopping or tracing it at a chosen point."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcli.diagnose.state.curve import MOST_POINTS, thinned
from gradcli.report.model import Point

LOOP = """
import json
torch.manual_seed(0)
first, second = nn.Linear(4, 4), nn.Linear(4, 1)
optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (first, second)]
scaler, truth = torch.amp.GradScaler("cpu", init_scale=32, enabled={scaled}), []
for step in range(150):
    losses, squares = [], 0
    for layer, optimizer in zip((first, second), optimizers):
        optimizer.zero_grad()
        for _ in range({passes}):
            x = torch.randn(6, 4) * ({factor} if step == 130 else 1)
            losses.append(second(first(x)).square().mean())
            scaler.scale(losses[-1]).backward()
        scaler.unscale_(optimizer)
        squares += sum(p.grad.square().sum().item() for p in layer.parameters())
        scaler.step(optimizer)
    scaler.update()
    truth.append([sum(loss.item() for loss in losses[:{passes}]), squares**0.5])
print(json.dumps(truth))
"""


def saved():
    return json.loads(Path("r.json").read_text())


@pytest.mark.parametrize(("scaled", "passes"), [(False, 1), (True, 3)])
def test_the_curve_has_every_step_as_the_script_sees_it(
    gradcli, write, monkeypatch, scaled, passes
):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    write("train.py", LOOP.format(scaled=scaled, passes=passes, factor=3))
    result = gradcli("run --out r.json --out r.html train.py")
    curve = saved()["curve"]
    assert [point["step"] for point in curve] == list(range(150)) and result.status == 0
    for point, truth in zip(curve, result.json):
        assert [point["loss"], point["grad_norm"]] == pytest.approx(truth, rel=1e-4)
    assert "steps 0 to 149" in result.err and "\ngrad norm  " in result.err
    assert "The whole run" in Path("r.html").read_text()


@settings(max_examples=10)
@given(st.randoms(use_true_random=True), st.integers(1990, 9000))
def test_thinning_keeps_the_ends_and_the_extremes(random, steps):
    points = [Point(step, random.gauss(0, 1), random.random()) for step in range(steps)]
    (spoilt := random.choice(points)).grad_norm = math.nan
    kept = thinned(thinned(points[: steps // 2]) + points[steps // 2 :])
    assert kept == points if steps <= MOST_POINTS else MOST_POINTS // 2 < len(kept) <= MOST_POINTS
    ends = (pick(points, key=lambda point: point.loss) for pick in (min, max))
    assert {each.step for each in (points[0], points[-1], spoilt, *ends)} <= {p.step for p in kept}


def test_fail_fast_stops_before_the_weights_are_spoilt(gradcli, write):
    write("train.py", LOOP.format(scaled=False, passes=1, factor="torch.nan"))
    result = gradcli("run --fail-fast --out r.json train.py")
    assert (result.status, result.out, saved()["curve"][-1]["step"]) == (1, "", 130)
    assert [(found["code"], found["step"]) for found in saved()["findings"]] == [
        ("non-finite", 130)
    ]


@pytest.mark.parametrize("flags", ["130 --trace-step 110", "110 --trace-step 128-131"])
def test_several_steps_can_be_traced(gradcli, write, flags):
    write("train.py", LOOP.format(scaled=False, passes=1, factor="torch.nan"))
    gradcli(f"run --trace-step {flags} --out r.json train.py")
    assert saved()["findings"][0]["location"] and 110 in [step["step"] for step in saved()["steps"]]


@pytest.mark.parametrize("text", ["-1", "9-3", "last"])
def test_a_bad_step_exits_2(gradcli, text):
    result = gradcli(f"run --trace-step={text} train.py")
    assert result.status == 2 and "FIRST-LAST" in result.err


def test_an_earlier_step_is_shown_without_what_came_later(gradcli, write):
    write(
        "train.py",
        """
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8):
            optimizer.zero_grad()
            (model(torch.ones(2)) * (torch.nan if step > 4 else 1)).backward()
            optimizer.step()
        """,
    )
    gradcli("run --out run.json train.py")
    text = gradcli("show run.json@2").out
    assert "nan" not in text.lower() and "Gradients at step 2" in text
    assert "goes on to step 7, and has 1 later finding" in " ".join(text.split())
