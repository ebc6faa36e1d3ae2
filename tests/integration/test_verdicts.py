"""Every figure and verdict of a run is true, up to its last step."""

import csv
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import gradcli as api
from gradcli.render.terminal import trend
from gradcli.runtime import accelerator
from gradcli.runtime.contents import read_fingerprint
from gradcli.runtime.readings import Readings


@pytest.fixture(autouse=True)
def _few_traced_steps(monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)


def saved(name="r.json"):
    return json.loads(Path(name).read_text())


def last_line(result):
    return result.err.splitlines()[-1]


GENERATED = """
import json
torch.manual_seed({seed})
truth, kept = [], []
def train(segment):
    model = nn.Sequential(nn.Linear(4, 5 + segment), nn.Tanh(), nn.Linear(5 + segment, 2))
    parts = [model[0], model[2]] if {two_optimizers} else [model]
    optimizers = [torch.optim.{optimizer}(p.parameters(), lr=0.02 / (1 + i)) for i, p in enumerate(parts)]
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda s: {schedule}) for each in optimizers]
    kept.extend([model] * {keep})
    for step in range({steps}):
        total = 0
        for part in range({passes}):
            x = torch.randn(8, 4)
            loss = (model(x) - x[:, :2] - torch.randn(8, 2)).square().mean() / {passes}
            loss.backward()
            total += loss.item()
        rates = {{id(p): g["lr"] for o in optimizers for g in o.param_groups for p in g["params"]}}
        rows = {{}}
        for name, p in model.named_parameters():
            g = p.grad.double()
            figures = dict(norm=g.norm(), mean=g.mean(), min=g.min(), max=g.max(), zeros=(g == 0).sum())
            rows[name] = {{k: v.item() for k, v in figures.items()}} | {{"lr": rates[id(p)]}}
        before = {{name: p.detach().clone() for name, p in model.named_parameters()}}
        if {clip}:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer, schedule in zip(optimizers, schedules):
            optimizer.step()
            schedule.step()
        for name, p in model.named_parameters():
            rows[name]["ratio"] = ((p.detach() - before[name]).norm() / before[name].norm()).item()
        truth.append(dict(loss=total, rows=rows, segment=segment))
        if segment == {models} - 1 and step == {steps} // 2:
            {leave}
        model.zero_grad()
try:
    for segment in range({models}):
        train(segment)
finally:
    print(json.dumps(truth))
"""
LEAVING = ["pass", "break", "raise SystemExit(0)", "raise OSError"]


@settings(
    max_examples=settings().max_examples // 5,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.fixed_dictionaries(
        {
            "seed": st.integers(0, 99),
            "models": st.sampled_from([1, 1, 3]),
            "steps": st.sampled_from([7, 40, 130, 300]),
            "passes": st.sampled_from([1, 1, 3]),
            "optimizer": st.sampled_from(["SGD", "Adam"]),
            "two_optimizers": st.booleans(),
            "schedule": st.sampled_from(
                ["1", "0.99**s", "min(1, (s + 1) / 20)", "1 / (1 + s % 9)"]
            ),
            "clip": st.booleans(),
            "keep": st.booleans(),
            "leave": st.sampled_from(LEAVING),
        }
    )
)
def test_every_figure_of_a_generated_loop_is_that_of_plain_autograd(gradcli, write, loop):
    write("train.py", GENERATED.format(**loop))
    result = gradcli("run --out r.json --out r.csv train.py")
    truth, report = result.json, saved()

    def near(value, rel=2e-4):
        return pytest.approx(value, rel=rel, abs=1e-7)

    def norm(step):
        return sum(row["norm"] ** 2 for row in truth[step]["rows"].values()) ** 0.5

    assert report["source"]["steps"] == len(truth)
    assert report["complete"] == (loop["leave"] != "raise OSError")
    assert [each for each in report["findings"] if each["severity"] != "info"] == []
    assert [point["step"] for point in report["curve"]] == list(range(len(truth)))
    for point, true in zip(report["curve"], truth):
        assert (point["loss"], point["grad_norm"]) == (
            near(true["loss"]),
            near(norm(point["step"])),
        )
        assert point["lr"] == near(max(row["lr"] for row in true["rows"].values()))
        assert point["segment"] == true["segment"]
    numbers = [step["step"] for step in report["steps"]]
    assert (numbers[0], numbers[-1]) == (0, len(truth) - 1)
    assert max(b - a for a, b in itertools.pairwise(numbers)) <= max(1, len(truth) / 20)
    for step in report["steps"]:
        true = truth[step["step"]]
        assert (step["loss"], step["grad_norm"]) == (near(true["loss"]), near(norm(step["step"])))
        assert [row["name"] for row in step["parameters"]] == list(true["rows"])
        for row in step["parameters"]:
            own = true["rows"][row["name"]]
            assert (row["grad"]["norm"], row["lr"]) == (near(own["norm"]), near(own["lr"]))
            for key in ("mean", "min", "max", "zeros"):
                assert row["grad"][key] in (None, near(own[key]))
            assert row["update_ratio"] in (None, near(own["ratio"], 1e-2))
    assert len(report.get("segments", [0])) == loop["models"]
    for segment in report.get("segments", ()):
        own = [number for number, each in enumerate(truth) if each["segment"] == segment["segment"]]
        assert (segment["first_step"], segment["last_step"]) == (own[0], own[-1])
        assert segment["last_loss"] == near(truth[own[-1]]["loss"])
    calls = {call["kind"]: call["per_step"] for call in report["loop"]}
    assert (calls["backward"], calls["update"]) == (loop["passes"], 1)
    with open("r.csv") as file:
        assert sorted({int(row["step"]) for row in csv.DictReader(file)}) == numbers
    assert f"Gradients at step {len(truth) - 1}" in result.err


CLASSIFIER = """
import sys
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.{optimizer}(model.parameters(), {lr})
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: {schedule})
for step in range({steps}):
    x = torch.randn(16, 8)
    y = x[:, :3].argmax(1)
    {each_step}
    optimizer.zero_grad()
    ({weight} * nn.functional.cross_entropy(model(x), y)).backward()
    optimizer.step()
    schedule.step()
"""


def classifier(gradcli, write, flags="--out r.json", **changes):
    usual = {
        "optimizer": "Adam",
        "lr": 0.01,
        "schedule": 1,
        "steps": 200,
        "each_step": "pass",
        "weight": 1,
    }
    write("train.py", CLASSIFIER.format(**usual | changes))
    return gradcli(f"run {flags} train.py")


def row_of(result, name):
    return next(line for line in result.err.splitlines() if line.startswith(name)).split()


def test_the_table_shows_the_last_step_and_names_the_step_of_an_earlier_figure(gradcli, write):
    kill = "model[0].bias.data[1:] -= 50 * (step == 50)"
    result = classifier(gradcli, write, each_step=kill, schedule="0.01 ** (s > 150)")
    assert "Gradients at step 199; the update ratio is from step " in result.err
    assert row_of(result, "0.weight")[4:6] == ["97%", "0.0001"]
    for name in ("r.md", "r.html"):
        gradcli(f"show r.json --out {name}")
        assert "Gradients at step 199" in Path(name).read_text()


def test_a_trend_covers_the_run_and_a_dead_network_is_no_pass(gradcli, write):
    result = classifier(gradcli, write, each_step="model[0].bias.data -= 50 * (step == 100)")
    picture = row_of(result, "0.weight")[-1]
    assert "0" not in picture[:4] and picture[4:] == "0000"
    assert last_line(result).startswith("1 warning, ") and result.status == 0


def test_a_trend_is_on_a_true_axis_and_keeps_a_nan():
    assert trend({0: 1.0, 1: 1.0, 2: 1.0, 50: 0.0, 99: 0.0}, 4) == "█ 00"
    assert trend({0: 1.0, 3: 0.0, 50: 0.0, 99: 0.0}, 2) == "█0"
    assert trend({0: 1.0, 1: torch.nan, 2: 1.0, 7: None}, 2) == "!·"


def test_the_outline_shows_a_peak_between_the_first_and_the_last_rate(gradcli, write):
    result = classifier(gradcli, write, steps=40, schedule="min(s / 10, (40 - s) / 30)")
    assert "lr from 0 to 0.000333, highest 0.01" in result.err


def test_a_loss_that_saturates_for_good_has_a_finding(gradcli, write):
    source = """
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for step in range(90):
        margin = weight.sum() + 300 * (step not in (0, 1, 70))
        optimizer.zero_grad()
        (-nn.functional.logsigmoid(margin)).backward()
        optimizer.step()
    """
    write("train.py", source)
    gradcli("run --out r.json train.py")
    (found,) = (each for each in saved()["findings"] if each["severity"] == "warning")
    assert (found["code"], found["step"]) == ("zero-gradient", 71)


def test_each_dead_relu_is_blamed_for_its_own_step(gradcli, write):
    source = """
    torch.manual_seed(0)
    a, b, c = model = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 1)])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(50):
        a.bias.data -= 50 * (step == 3)
        b.bias.data -= 50 * (step == 23)
        optimizer.zero_grad()
        first = a(torch.randn(16, 8)).relu()
        second = b(first).relu()
        (c(second) - 1).square().mean().backward()
        optimizer.step()
    """
    write("train.py", source)
    gradcli("run --out r.json train.py")
    found = [(f["step"], f["location"]["source"].split()[0]) for f in saved()["findings"]]
    assert found[:2] == [(3, "first"), (23, "second")]


@pytest.mark.parametrize("thread", [False, True])
def test_a_run_that_an_error_cuts_short_is_incomplete_in_every_format(gradcli, write, thread):
    source = f"""
    import threading
    def train():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1000):
            assert step < 6
            optimizer.zero_grad()
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
    threading.Thread(target=train).start() if {thread} else train()
    """
    write("train.py", source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("threading.excepthook", lambda _: None)
        result = gradcli("run --out r.json --out r.xml train.py")
    assert result.status == (2 if thread else 1) and not saved()["complete"]
    assert last_line(result).startswith("incomplete: ") and "after 6 steps" in last_line(result)
    assert '<error message="the run was cut short after 6 steps' in Path("r.xml").read_text()


def test_a_stop_by_max_steps_is_complete(gradcli, write):
    result = classifier(gradcli, write, "--max-steps 5 --out r.json")
    assert saved()["complete"] and last_line(result).startswith("passed: ")


@pytest.mark.parametrize(("models", "folded"), [(10, False), (11, True)])
def test_many_models_are_folded(gradcli, write, models, folded):
    loop = {
        "seed": 0,
        "steps": 3,
        "passes": 1,
        "optimizer": "SGD",
        "schedule": 1,
        "leave": "pass",
        "keep": True,
    }
    write("train.py", GENERATED.format(**loop, models=models, two_optimizers=False, clip=False))
    result = gradcli("run --out r.json --out r.md --out r.html train.py")
    assert ("A row of several models" in result.err) == folded
    assert f"the last of {models} models" in result.err
    assert Path("r.md").read_text().count("| Sequential |") == models
    assert "Models, in the order of training" in Path("r.html").read_text()


def test_a_fault_of_a_later_model_is_traced(gradcli, write):
    source = """
    for fold in range(2):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(40):
            hidden = model[0](torch.randn(8, 4))
            optimizer.zero_grad()
            model[1](hidden.detach() if fold else hidden).square().mean().backward()
            optimizer.step()
    """
    write("train.py", source)
    gradcli("run --out r.json train.py")
    (found,) = (each for each in saved()["findings"] if each["severity"] != "info")
    assert (found["code"], found["step"], found["location"]["line"]) == ("detached", 40, 9)


def test_terms_changes_no_figure(gradcli, write):
    def figures(flags):
        classifier(gradcli, write, f"{flags} --out r.json", steps=20, weight="1 / (y >= 0).sum()")
        return saved()["loop"], saved()["curve"], saved()["findings"]

    assert figures("--terms") == figures("")


def test_a_finding_that_was_just_shown_is_not_printed_again(gradcli, write):
    source = """
    import os
    os.makedirs("elsewhere")
    os.chdir("elsewhere")
    model = nn.Linear(2, 1)
    (model(torch.ones(1, 2)).sum() * 0 - 1).log().mul(torch.nan).backward()
    os.chdir("..")
    """
    write("train.py", source)
    result = gradcli("run --out r.txt train.py")
    assert result.err.count("error[non-finite]") == 1 and "ruled out" not in result.err
    assert "see above: the `non-finite` error at train.py:7" in result.err
    assert "error[non-finite]" in Path("r.txt").read_text()


def test_a_large_tensor_has_another_fingerprint_when_negated_or_flipped():
    tensor, found = torch.randn(512, 512), set()
    for each in (tensor, -tensor, tensor.flip(0), tensor.clone()):
        read_fingerprint(Readings(), each, found.add)
    assert len(found) == 3


@pytest.mark.parametrize(
    ("change", "step", "kind", "text"),
    [
        ({"each_step": "y = y.roll(int(step >= 120))"}, 120, None, "the loss is"),
        ({"schedule": "0.5 ** (s >= 70)"}, 70, "settings", "0.01 in A and 0.005 in B"),
        ({"weight": 4}, 0, None, "B's gradients are 4 times A's"),
        ({"optimizer": "SGD"}, 1, None, "optimizer differs: Adam against SGD"),
        ({"steps": 150}, 150, None, "B has ended, and A goes on to step 199"),
    ],
)
def test_two_saved_runs_are_compared_whole(gradcli, write, change, step, kind, text):
    classifier(gradcli, write, "--out a.json")
    classifier(gradcli, write, "--out b.json", **change)
    result = gradcli("diff a.json b.json --check --out d.json --out d.md --out d.html")
    found = saved("d.json")["first_difference"]
    assert (result.status, found["step"], found["kind"]) == (1, step, kind)
    assert saved("d.json")["agree_through"] == (step - 1 if step else None)
    assert text in result.out and text in Path("d.md").read_text()
    assert f"first difference (step {step})" in Path("d.html").read_text()


def test_two_equal_runs_agree_though_other_steps_were_traced(gradcli, write):
    classifier(gradcli, write, "--out a.json")
    classifier(gradcli, write, "--out b.json --trace-step 150-199")
    result = gradcli("diff a.json b.json --check --format json")
    assert (result.status, result.json["first_difference"]) == (0, None)
    assert result.json["agree_through"] == 199


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: -grad)


class Scaled(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.norm, self.kernel = nn.BatchNorm1d(8), kernel

    def forward(self, x):
        x = self.norm(self.stem(x))  # so that the gradient of the stem's bias is all rounding
        return self.head(x + 1e-6 * self.kernel(self.block(x)))


def test_a_small_block_is_held_to_its_own_rounding_error():
    torch.manual_seed(0)
    x, reference = torch.randn(16, 8), Scaled(torch.tanh)
    assert not api.diff(reference, Scaled(lambda h: 2 * (2 * h).sigmoid() - 1), x).differs
    result = api.diff(reference, Scaled(lambda h: Reversed.apply(h.tanh())), x)
    changed = {row.name for row in result.parameters if row.change != "same"}
    assert changed == {"block.weight", "block.bias"} and "Reversed" in result.divergence.op_b


@pytest.mark.parametrize("dumps", ["", "--save-grads"])
def test_a_small_block_is_not_hidden_in_saved_reports(gradcli, write, dumps):
    source = """
    class Net(nn.Module):
        def __init__(self, sign):
            super().__init__()
            self.stem, self.block, self.sign = nn.Linear(8, 8), nn.Linear(8, 8), sign
        def forward(self, x):
            return self.stem(x) + self.sign * 1e-7 * self.block(x)
    a, b = lambda: Net(1), lambda: Net(-1)
    """
    write("net.py", source)
    for side in "ab":
        gradcli(f"inspect net.py:{side} --input 4x8 --loss sum --out {side}.json {dumps}")
    assert gradcli("diff a.json b.json --check").status == 1


def test_tf32_is_off_while_two_models_are_compared(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    before = accelerator.tf32()
    with accelerator.without_tf32():
        assert not any(accelerator.tf32().values())
    assert accelerator.tf32() == before and before["convolution"]


FAULTY = """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x)
model = Net(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    x = torch.randn(4, 8) * (step != 4)
    z = model(x) / x.norm(dim=1, keepdim=True)
    z.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("absolute", [False, True])
def test_a_saved_step_opens_after_its_project_has_moved(gradcli, write, monkeypatch, absolute):
    write("project/train.py", FAULTY)
    monkeypatch.chdir("project")
    gradcli("run --fail-fast --save-fault fault train.py")
    step = Path("fault/step.json")
    assert str(Path.cwd()) not in step.read_text()
    if absolute:  # as the first release of the format wrote it
        data = json.loads(step.read_text().replace('"train.py"', f'"{Path.cwd()}/train.py"'))
        data["script"]["path"] = [str(Path.cwd())] * 2
        del data["project"], data["locals"]
        step.write_text(json.dumps(data))
    monkeypatch.chdir("..")
    shutil.move("project", "moved")
    (found,) = gradcli("inspect moved/fault/spec.yaml --format json").json["findings"]
    assert (found["location"]["file"], found["location"]["line"]) == ("moved/train.py", 10)


def test_a_variable_of_the_script_can_be_watched_in_a_saved_step(gradcli, write):
    write("train.py", FAULTY)
    gradcli("run --fail-fast --save-fault fault train.py")
    row = gradcli("inspect fault/spec.yaml --watch z --format json").rows("tensors")["z"]
    assert (row["location"]["line"], row["status"]) == (10, "non-finite")


@pytest.mark.parametrize("flags", ["", "--trace-step 20"], ids=["a short step", "a late trace"])
def test_accumulated_figures_are_from_before_the_clip(gradcli, write, flags):
    write(
        "train.py",
        """
        import json
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        truth = []
        for step in range(40):
            total = 0
            for x in torch.randn(2 if step == 30 else 4, 8, 4):
                loss = (model(x) - 9).square().mean()
                loss.backward()
                total += loss.item()
            truth += [total, nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()]
            optimizer.step()
            optimizer.zero_grad()
        print(json.dumps(truth))
        """,
    )
    truth = gradcli(f"run {flags} --out r.json train.py").json
    figures = [each for point in saved()["curve"] for each in (point["loss"], point["grad_norm"])]
    assert figures == pytest.approx(truth, rel=1e-4)


def test_a_buffer_that_collects_a_gradient_is_in_no_steps_norm(gradcli, write):
    write(
        "train.py",
        """
        import json
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(4, 1)
                self.register_buffer("zero", torch.tensor(0.0))
            def forward(self, x):
                return super().forward(x).square().mean() + self.zero.requires_grad_()
        model, truth = Net(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(30):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).backward()
            truth.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
            optimizer.step()
        print(json.dumps(truth))
        """,
    )
    truth = gradcli("run --out r.json train.py").json
    assert [point["grad_norm"] for point in saved()["curve"]] == pytest.approx(truth, rel=1e-4)
