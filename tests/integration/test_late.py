"""A fault in a step that was not traced is explained in the same run, which it does not disturb."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcli.diagnose.state.spikes import Spikes
from gradcli.loop.fast_path import FastPath

LOOP = """
import random
torch.manual_seed(0); random.seed(0)
SHIFT, calls = 0.5, []
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)
        self.codes = nn.Parameter(torch.ones(6), requires_grad=False)
    def forward(self, x):
        h = nn.functional.dropout(self.body(x + SHIFT), 0.2) * (1 + random.random())
        calls.append(self.norm(h).sum().item()); self.codes.data.mul_(0.99); print(len(calls))
        {forward}
        return self.head(h * self.codes)
model = Net()
optimizer = torch.optim.Adam([*model.body.parameters(), *model.head.parameters()], lr=0.001)
model.norm.requires_grad_(False)
for step in range(45):
    optimizer.zero_grad()
    for part in range({passes}):
        x, y, bad = torch.rand(6, 4) + 1, torch.randn(6, 2), (step, part) == (30, 0)
        {data}
        loss = {loss}
        loss.backward()
    optimizer.step()
print(model.state_dict(), torch.rand(1), random.random(), len(calls))
"""
FORWARD, DATA, LOSS = 14, 23, 24
MSE = "(model(x) - y).square().mean()"


@pytest.fixture
def late(gradcli, write, monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)

    def run(flags="", forward="", data="", loss=MSE, passes=1):
        write("train.py", LOOP.format(forward=forward, data=data, loss=loss, passes=passes))
        result = gradcli(f"run --out r.json {flags} train.py")
        report = json.loads(Path("r.json").read_text())
        late = [f for f in report["findings"] if f["step"] and f["code"] != "wrong-mode"]
        return result, late, report

    return run


def brief(found):
    return found["code"], found["step"], found["location"]["line"], found.get("samples")


ZERO_ROW = "if bad: x[2] = 0"
FAULTS = {
    "forward": (FORWARD, {"data": ZERO_ROW, "forward": "h = h / x.sum(1, keepdim=True)"}),
    "backward": (FORWARD, {"data": ZERO_ROW, "forward": "h = (h.exp() * x[:, :1]).sqrt()"}),
    "loss": (LOSS, {"data": ZERO_ROW, "loss": "(model(x).abs() * x[:, :2]).sqrt().mean()"}),
    "data": (DATA, {"data": "if bad: x[2, 1] = torch.inf"}),
    "target": (DATA, {"data": "if bad: y[2, 1] = torch.nan"}),
    "prepared": (DATA, {"data": "x[2] -= 2 * bad; x = x.log()"}),
    "operators": (LOSS, {"data": ZERO_ROW, "loss": "(1 - (model(x) ** 2 * x[:, :2]) ** 0.5).mean()"}),
    "transposed": (FORWARD, {"data": ZERO_ROW, "forward": "h = (h.T / x.sum(1)).T"}),
    "flattened": (LOSS, {"data": ZERO_ROW, "loss": "(model(x).sigmoid() * x[:, :2]).view(-1).log().sum()"}),
}  # fmt: skip


@pytest.mark.parametrize("passes", [pytest.param(1, marks=pytest.mark.thorough), 3])
@pytest.mark.parametrize("kind", FAULTS)
def test_a_late_nan_gets_its_line_and_sample(late, gradcli, kind, passes):
    line, parts = FAULTS[kind]
    result, (found,), _ = late("--save-fault kept", passes=passes, **parts)
    assert result.status == 1 and brief(found) == ("non-finite", 30, line, [2])
    assert "in the 5 steps before" in str(found["notes"])
    again = gradcli("check kept/spec.yaml --format json").json["findings"][0]
    assert (again["code"], again["samples"]) == ("non-finite", [2])
    assert again["location"]["line"] == line or kind in ("data", "target")


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        (12, {"data": "x[2] *= 1 + 3000 * bad"}),
        (LOSS, {"data": "y[2] *= 1 + 3000 * bad"}),
        (FORWARD, {"data": "x[2] /= 1 + 3000 * bad", "forward": "h = h / x.mean(1, keepdim=True)"}),
    ],
)
def test_a_spike_is_placed_and_the_replay_leaves_no_mark(late, capfd, line, parts):
    result, (found,), _ = late(**parts)
    assert result.status == 0 and brief(found) == ("spike", 30, line, [2])
    runpy.run_path("train.py")
    assert capfd.readouterr().out == result.out


def test_a_step_with_a_gradient_penalty_is_replayed(late):
    slope = "torch.autograd.grad(model(z := (x / 2).requires_grad_()).square().sum(), z, create_graph=True)[0]"
    _, (found,), _ = late(data=ZERO_ROW, loss=f"({slope} / x).mean()")
    assert brief(found)[:3] == ("non-finite", 30, LOSS)


def test_a_spike_from_the_weights_blames_no_op(late):
    _, (found,), _ = late(data="if bad: model.head.weight.data *= 30")
    assert "the weights that have changed" in str(found["notes"]) and "samples" not in found


@pytest.mark.parametrize(
    ("code", "line", "parts"),
    [
        ("detached", FORWARD, {"forward": "h = h.detach() if step >= 30 else h"}),
        ("zero-gradient", FORWARD, {"forward": "h = h * (step < 30) + 1"}),
        ("frozen", DATA, {"data": "if bad: model.body.requires_grad_(False)"}),
    ],
)
def test_a_gradient_lost_late_has_its_cause_at_its_step(late, code, line, parts):
    result, (found,), _ = late(**parts)
    assert result.status == 0 and brief(found) == (code, 30, line, None)
    assert late("--expect trains=body", **parts)[0].status == 1


def test_a_gradient_that_comes_back_is_no_finding(late):
    assert late(forward="h = h.detach() if 20 < step < 35 else h")[1] == []


def test_a_step_that_does_not_repeat_says_so(late, gradcli):
    _, (found,), _ = late(forward="h = h / (len(calls) != 31)")
    assert found["location"] is None and "another result" in str(found["notes"])
    gradcli(found["help"].split("`")[1].removeprefix("gradcli ").replace("run", "run --out r.json"))
    assert json.loads(Path("r.json").read_text())["findings"][0]["location"]["line"] == FORWARD


def test_a_saved_step_has_the_same_gradients_and_follows_an_edit(late, gradcli):
    *_, report = late("--trace-step 30 --save-fault kept", data="x[2] *= 1 + 3000 * bad")
    (step,) = (each for each in report["steps"] if each["step"] == 30)
    again = gradcli("inspect kept/spec.yaml --format json").json["steps"][0]
    assert again["grad_norm"] == pytest.approx(step["grad_norm"], rel=0.05)
    late("--save-fault kept", **FAULTS["forward"][1])
    assert gradcli("check kept/spec.yaml").status == 1
    script = Path("train.py")
    script.write_text(script.read_text().replace("keepdim=True)", "keepdim=True).clamp(min=1)"))
    assert gradcli("check kept/spec.yaml").status == 0


def test_what_cannot_be_saved_is_named_and_the_tensors_are_kept(gradcli, write):
    source = """
    def main():
        class Local(nn.Linear):
            pass
        Local(2, 1)(torch.zeros(3, 2)).mul(0).sqrt().sum().backward()
    main()
    """
    write("train.py", source)
    assert "Local` cannot be built from data" in gradcli("run --save-fault kept train.py").err
    result = gradcli("inspect kept/spec.yaml")
    assert result.status == 2 and "cannot be rebuilt" in result.err
    assert b"Local.weight" in Path("kept/step.safetensors").read_bytes()


def test_a_step_that_fails_for_what_it_lacks_names_that(late, gradcli):
    late(
        "--save-fault kept",
        data=f"model.act = lambda h: h\n        {ZERO_ROW}",
        forward="h = self.act(h) / x[:, :1]",
    )
    result = gradcli("check kept/spec.yaml")
    assert result.status == 2 and "<lambda>` cannot be built" in result.err
    assert "error: this step cannot be rebuilt" in result.err


def test_a_full_disk_loses_neither_the_training_nor_the_report(late, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("gradcli.drive.saving.save_file", full)
    result, (found,), report = late("--save-fault kept", **FAULTS["forward"][1])
    assert result.status == 1 and found["location"] and report["curve"][-1]["step"] == 44
    assert "No space left" in str(report["skipped"]) and not list(Path("kept").iterdir())


def test_a_folder_of_the_users_is_not_overwritten(gradcli, write):
    write("kept/spec.yaml", "model: resnet18")
    write("train.py", "")
    result = gradcli("run --save-fault kept train.py")
    assert result.status == 2 and "did not write" in result.err


def test_a_step_of_format_1_opens(gradcli):
    shutil.copytree(Path(__file__).parents[1] / "data/step-v1", "kept")
    (found,) = gradcli("check kept/spec.yaml --format json").json["findings"]
    assert brief(found) == ("non-finite", 0, 13, [3])


@given(st.randoms(use_true_random=True), st.sets(st.integers(3, 29), max_size=5))
def test_planted_spikes_are_counted_and_noise_is_not(random, planted):
    spikes, steps = Spikes(), sorted(10 * each for each in planted)
    for step in range(300):
        spikes.see(step, random.uniform(0.5, 2) * 0.99**step * (1000 if step in steps else 1))
    assert spikes.steps == steps and (spikes.main and spikes.main.step) == min(steps, default=None)


def test_jacobian_takes_one_pair(gradcli, net):
    result = gradcli("jacobian net.py --input 1x8 --wrt x --of hidden --of output")
    assert result.status == 2 and "--of is given 2 times" in result.err


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        ("F.cross_entropy(out, y)", "with every label ignored"),
        ("F.cross_entropy(out, y, reduction='sum') / (y >= 0).sum()", "with every label ignored"),
        ("F.ctc_loss(out[:, None].log_softmax(-1), torch.ones(1, 3), [2], [3])", "too short"),
    ],
)
def test_the_help_fits_the_loss(gradcli, write, loss, words):
    source = "F, out, y = nn.functional, nn.Linear(4, 3)(torch.ones(2, 4)), torch.full((2,), -100)"
    write("train.py", f"{source}\n({loss}).backward()")
    assert words in gradcli("run train.py").err


ROUTINE = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
for step in range(150):
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    optimizer.zero_grad()
    if step == 77:
        {event}
    (model(x) - y).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
"""


@pytest.mark.parametrize(
    ("flags", "event", "codes"),
    [
        ("", "pass", []),
        ("--max-steps 90 --trace-step 60", "pass", []),
        ("", "y[2] = 1e4", ["spike"]),
        ("--fail-fast", "x[2] = torch.nan", ["non-finite"]),
        ("", "model[0].requires_grad_(False)", ["frozen"]),
        ("", "model(x).sum().backward()", []),
        ("", "model[2] = nn.Linear(4, 1)", ["not-in-optimizer", "unused"]),
    ],
)
def test_passes_told_in_bulk_give_the_same_report(gradcli, write, monkeypatch, flags, event, codes):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    write("train.py", ROUTINE.format(event=event))
    taken, takes = [], FastPath.accepts
    monkeypatch.setattr(FastPath, "accepts", lambda *a: taken.append(takes(*a)) or taken[-1])
    reports = []
    for look_ahead in (40, 0):
        monkeypatch.setattr("gradcli.drive.schedule.LOOK_AHEAD", look_ahead)
        gradcli(f"run --out r.json {flags} train.py")
        reports.append(json.loads(Path("r.json").read_text()))
    assert reports[0] == reports[1] and sum(taken) > 30
    found = {each["code"] for each in reports[0]["findings"]} - {"not-learning"}  # of random data
    assert found <= set(codes) and bool(found) == bool(codes)


def test_a_write_to_a_slice_of_a_weight_is_no_crash(late, capfd):
    result, found, _ = late(
        "--save-fault kept", data="with torch.no_grad(): model.head.bias[:1].fill_(0.5)"
    )
    runpy.run_path("train.py")
    assert (result.status, found) == (0, []) and capfd.readouterr().out == result.out


def test_a_step_saved_under_lightning_opens(gradcli, write):
    source = """
    import lightning
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters()
            self.embed, self.rnn = nn.Embedding(5, 4, padding_idx=0), nn.LSTM(4, 4, batch_first=True)
        def forward(self, ids):
            return self.rnn(self.embed(ids))[0] / ids.sum()
        def training_step(self, batch):
            self.log("loss", loss := self(batch).square().mean())
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    data = [torch.full((3, 2), int(step != 2)) for step in range(3)]
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Net(), torch.utils.data.DataLoader(data, batch_size=None))
    """
    write("train.py", source)
    gradcli("run --save-fault kept train.py")
    assert json.loads(Path("kept/step.json").read_text())["missing"] == []
    found = gradcli("check kept/spec.yaml --format json").json["findings"][0]
    assert brief(found)[::2] == ("non-finite", 10)


@pytest.mark.parametrize("flags", ["", "--trace-step 20"])
def test_no_step_is_reported_from_a_part_of_its_passes(gradcli, write, monkeypatch, flags):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    source = """
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(25):
        optimizer.zero_grad()
        for part in range(3):
            out = model(torch.randn(5, 4))
            (out.square().mean() + out.abs().mean()).backward()
        print(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
        optimizer.step()
    """
    write("train.py", source)
    norms = gradcli(f"run --terms --out r.json {flags} train.py").out.split()
    steps = json.loads(Path("r.json").read_text())["steps"]
    assert sum(bool(step.get("terms")) for step in steps) == 10 + bool(flags)
    for step in steps:
        assert step["grad_norm"] == pytest.approx(float(norms[step["step"]]), rel=1e-5)
        values = [term["weight"] * term["value"] for term in step.get("terms", ())]
        assert not values or sum(values) == pytest.approx(step["loss"], rel=1e-5)


def test_a_saved_step_has_the_state_from_before_its_forward_pass(late, gradcli, capfd):
    spoils = "self.mean.add_(h.detach().mean(0)); h = h - self.mean"
    data = "step or model.register_buffer('mean', torch.zeros(6)); x[2] *= not bad; x = x / x.sum(1, keepdim=True)"
    result, (found,), _ = late("--save-fault kept", data=data, forward=spoils)
    runpy.run_path("train.py")
    assert capfd.readouterr().out == result.out
    again = gradcli("check kept/spec.yaml --format json").json["findings"][0]
    assert brief(found)[2:] == brief(again)[2:] == (DATA, [2])


def test_a_late_nan_shows_no_update_by_hand(late):
    *_, report = late("--fail-fast", **FAULTS["forward"][1])
    assert [call["name"] for call in report["loop"] if call["kind"] == "update"] == ["Adam"]


TWO_MODELS = """
torch.manual_seed(0)
actor, critic, x = nn.Linear(3, 3), nn.Linear(3, 1), torch.randn(8, 3)
first, second = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (critic, actor))
search = torch.optim.LBFGS(critic.parameters(), lr=0.01, max_iter=3)
def closure(scale=1):
    (loss := (critic(x) - 1).square().mean() * scale).backward()
    return loss.item()
for step in range(40):
    first.zero_grad()
"""
IRREGULAR = {
    "delayed": "closure(); first.step()\n    if step % 2: second.zero_grad(); critic(actor(x)).sum().backward(); second.step()",
    "short": "[closure(n + 1) for n in range(3 if step % 7 else 2)]; first.step()",
    "search": "search.step(lambda: search.zero_grad() or closure())",
}


@pytest.mark.parametrize("kind", IRREGULAR)
def test_the_curve_of_an_irregular_loop_is_the_same_traced_or_not(
    gradcli, write, monkeypatch, kind
):
    write("train.py", f"{TWO_MODELS}    {IRREGULAR[kind]}")

    def curve():
        gradcli("run --out r.json train.py")
        points = json.loads(Path("r.json").read_text())["curve"]
        return [point[key] for point in points for key in ("step", "loss", "grad_norm")]

    traced = curve()
    if kind == "delayed":  # the critic alone, though an optimizer that never steps holds it too
        assert traced[8] < traced[2] < traced[5]
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    assert len(traced) == 120 and None not in traced
    assert curve() == pytest.approx(traced, rel=1e-4)


def test_a_loss_that_reuses_its_values_many_times_is_replayed(gradcli, write):
    """Forty residual steps outside any module make a trillion paths through the tape."""
    write(
        "train.py",
        """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(131):
            h = model(torch.randn(8, 4))
            for _ in range(40):
                h = torch.maximum(h, h)
            loss = (h.square() + (1 if step < 130 else -99)).log().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """,
    )
    gradcli("run --out r.json train.py")
    (found,) = json.loads(Path("r.json").read_text())["findings"]
    assert (found["code"], found["step"], found["location"]["line"]) == ("non-finite", 130, 9)
