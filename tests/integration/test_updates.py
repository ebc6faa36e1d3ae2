"""The step written out, how far weights move, and `--expect`."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import gradcli as api
from gradcli.loop import movement


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model):
    return (model(torch.randn(6, 4)) - 1).square().mean()


def ratios(model, before):
    return {
        name: ((p.double() - old.double()).norm() / old.double().norm()).item()
        for (name, p), old in zip(model.named_parameters(), before.parameters())
    }


def by_hand(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


@pytest.mark.parametrize("kind", ["AdamW", "LBFGS", "by hand"])
def test_update_ratio_is_the_real_change(kind):
    model, expected = network(), []
    optimizer = kind != "by hand" and getattr(torch.optim, kind)(model.parameters(), lr=0.01)

    def closure():
        model.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    with api.record(model) as recording:
        for _ in range(4):
            before = copy.deepcopy(model)
            optimizer.step(closure) if optimizer else (closure(), by_hand(model))
            expected.append(ratios(model, before))
    assert len(recording.report.steps) == 4
    for step, truth in zip(recording.report.steps, expected):
        assert {row.name: row.update_ratio for row in step.parameters} == pytest.approx(truth)
        assert {row.lr for row in step.parameters} == {0.01 if optimizer else None}


@pytest.mark.parametrize(("most", "tolerance"), [(1 << 22, 1e-6), (1 << 16, 0.03)])
def test_the_weights_of_a_large_model_are_sampled(monkeypatch, most, tolerance):
    monkeypatch.setattr(movement, "ALL_AT_ONCE", most)
    torch.manual_seed(0)
    model = nn.Linear(512, 256)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = model.weight.detach().clone()
    with api.record(model) as recording:
        model(torch.randn(8, 512)).square().mean().backward()
        optimizer.step()
    true = ((model.weight - before).norm() / before.norm()).item()
    found = recording.report.steps[0].parameters[0].update_ratio
    assert found == pytest.approx(true, rel=tolerance)
    assert tolerance < 0.01 or found != pytest.approx(true, rel=1e-6)


def test_a_layer_that_hardly_moves_stands_out_in_every_format():
    model = network()
    groups = [{"params": model[i].parameters(), "lr": lr} for i, lr in enumerate([1e-6, 0, 1e-2])]
    optimizer = torch.optim.Adam([*groups[::2], {"params": model[4].parameters()}], lr=1e-2)
    with api.record(model) as recording:
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    report = recording.report
    marked = [line.split()[0] for line in report.render().splitlines() if " slow" in line]
    assert marked == ["0.weight"] and not report.findings
    for name in ("markdown", "html"):
        assert " slow" in report.render(name) and "Adam updates 6 parameters" in report.render(name)
    assert report.render("csv").splitlines()[1].split(",")[-2] == "1e-06"


def test_the_outline_counts_a_run_longer_than_its_measured_steps(gradcli, write):
    write(
        "train.py",
        """
        torch.manual_seed(0)
        model, bit = nn.Linear(4, 1), 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 8)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        for step in range(300):
            optimizer.zero_grad()
            for _ in range(2):
                loss = (model(torch.randn(6, 4)) - torch.randn(6, 1)).square().mean()
                scaler.scale(loss / 2).backward(torch.tensor(0.5))
            scaler.unscale_(optimizer)
            bit += nn.utils.clip_grad_norm_(model.parameters(), 0.6).item() > 0.6
            scaler.step(optimizer)
            scaler.update()
            if step % 150 == 140:
                scheduler.step()
        print(bit / 300, optimizer.param_groups[0]["lr"])
        """,
    )
    active, rate = map(float, gradcli("run --out r.json train.py").out.split())
    loop = {row["kind"]: row for row in json.loads(Path("r.json").read_text())["loop"]}
    assert [(kind, row["location"]["line"], row["per_step"]) for kind, row in loop.items()] == [
        ("clear", 9, 1),
        ("backward", 12, 2),
        ("unscale", 13, 1),
        ("clip", 14, 1),
        ("update", 15, 1),
        ("schedule", 18, 2 / 300),
    ]
    assert (loop["backward"]["weight"], loop["update"]["lr"]) == (0.25, [0.1, rate])
    assert 0 < active < 1 and loop["clip"]["active"] == pytest.approx(active)


def test_a_hand_written_update_has_its_line():
    model = network()
    with api.record(model) as recording:
        for _ in range(3):
            loss_of(model).backward()
            by_hand(model)
            model.zero_grad()
    _, update, _ = recording.report.loop
    assert (update.kind, update.per_step, update.parameters) == ("update", 1, 6)
    assert "parameter -=" in update.location.source


@pytest.mark.parametrize(
    ("expect", "failures"),
    [
        (["trains=2.*", "frozen=0"], []),
        ({"trains": "*"}, [("frozen", ["0.weight", "0.bias"])]),
        ({"frozen": ["0", "4.bias"]}, [("unintended-update", ["4.bias"])]),
    ],
)
def test_expectations_get_one_verdict_from_a_pass_and_from_a_loop(expect, failures):
    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with api.record(model, expect=expect) as recording:
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    for report in (recording.report, api.inspect(model, torch.randn(6, 4), expect=expect)):
        assert [(found.code, found.subjects) for found in report.failures()] == failures


@pytest.mark.parametrize(
    ("expect", "message"),
    [("trains=haed.*", "matches no parameter"), ("train=head", "trains=GLOB, frozen=GLOB")],
)
def test_a_bad_expectation_exits_2(gradcli, net, write, expect, message):
    write("train.py", "from net import Net\nNet()(torch.randn(2, 8)).sum().backward()")
    for line in ("check --expect {} net.py --input 4x8", "run --expect {} train.py"):
        result = gradcli(line.format(expect))
        assert result.status == 2 and message in result.err


def test_a_spec_keeps_its_expectations(gradcli, net, write):
    write("net.yaml", "model: net.py\ninputs: 4x8\nexpect: {frozen: enc}")
    result = gradcli("check net.yaml --expect trains=head --format json")
    assert result.json["source"]["spec"]["expect"] == ["frozen=enc", "trains=head"]
    assert (result.status, result.findings) == (1, [("unintended-update", "error")])


@pytest.mark.parametrize(
    ("given", "asked", "status", "said"),
    [
        ("x", "x", 0, "only gradients of inputs"),
        ("x", "x[:, :1]", 1, "not computed from this very tensor"),
        ("x", "x.detach()", 1, "does not require a gradient"),
        ("x.detach()", "x, allow_unused=True", 1, "error[detached]: `x` gets no gradient"),
        ("x", "[x, torch.ones(1, requires_grad=True)], allow_unused=True", 0, "no findings"),
    ],
)
def test_gradients_of_inputs(gradcli, write, given, asked, status, said):
    write(
        "attack.py",
        f"""
        model, x = nn.Linear(4, 2), torch.randn(3, 4, requires_grad=True)
        torch.autograd.grad(model({given}).sum(), {asked})
        """,
    )
    result = gradcli("run attack.py")
    assert result.status == status and said in result.err


@pytest.mark.parametrize(("window", "codes"), [(None, ["graph-retained"]), (9, [])])
def test_a_window_of_recent_losses_is_not_a_leak(gradcli, write, window, codes):
    write(
        "train.py",
        f"""
        import collections
        model, recent = nn.Linear(4, 1), collections.deque(maxlen={window})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(20):
            optimizer.zero_grad()
            loss = model(torch.randn(6, 4)).square().mean()
            loss.backward()
            optimizer.step()
            recent.append(loss)
        """,
    )
    gradcli("run --terms --out r.json train.py")
    found = json.loads(Path("r.json").read_text())["findings"]
    assert [(f["code"], f["location"]["line"]) for f in found] == [(code, 11) for code in codes]


def test_perturbing_a_weight_between_two_passes_is_no_update():
    model = network()
    with api.record(model) as recording:
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            loss_of(model).backward()
            saved = model[0].weight.data.clone()
            model[0].weight.data += 0.1 * model[0].weight.grad.sign()
            loss_of(model).backward()
            model[0].weight.data = saved
            optimizer.step()
            optimizer.zero_grad()
    assert (recording.report.findings, len(recording.report.steps)) == ([], 12)


def test_a_new_optimizer_begins_a_new_step_and_a_line_search_is_its_own():
    def closure():
        model.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    model, x = network(), torch.randn(6, 4)
    with api.record(model) as recording:
        for _ in range(2):
            optimizer = torch.optim.LBFGS(model.parameters(), 1, 2, line_search_fn="strong_wolfe")
            optimizer.step(closure)
    updates = [call for call in recording.report.loop if call.kind == "update"]
    assert [(call.name, call.parameters) for call in updates] == [("LBFGS", 6)]
    assert len(recording.report.steps) == 2


def test_the_graphs_that_terms_keeps_are_not_the_scripts():
    def step():
        x = torch.randn(6, 4, requires_grad=True)
        (slope,) = torch.autograd.grad((u := model(x)).sum(), x, create_graph=True)
        optimizer.zero_grad()
        (slope.square().mean() + u.square().mean()).backward()
        optimizer.step()

    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with api.record(model, terms=True) as recording:
        for _ in range(7):
            step()
    assert recording.report.findings == []


def test_the_rate_that_gradcli_chose_breaks_no_expectation(gradcli, write):
    source = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.gain = nn.Linear(4, 2), nn.Parameter(torch.ones(2))
        def forward(self, x):
            return self.layer(x) * (1 + 1e-7 * self.gain)
    """
    write("net.py", source)
    line = "check net.py:Net --input 3x4 --steps 5 --expect trains=gain"
    assert gradcli(line).status == 0
    result = gradcli(f"{line} --lr 0.01")
    assert result.status == 1 and "lost to rounding" in result.out


def test_a_wasted_pass_names_all_that_it_would_have_trained():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    nn.init.zeros_(model[1].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with api.record(model) as recording:
        for _ in range(6):
            for _ in range(2):
                optimizer.zero_grad()
                (model(torch.randn(3, 4)) - 1).square().mean().backward()
            optimizer.step()
    (found,) = (f for f in recording.report.findings if f.code == "cleared-before-step")
    assert len(found.subjects) == 4


def test_a_clip_of_zeros_is_not_active():
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))
    nn.init.zeros_(model[1].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with api.record(model) as recording:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e3)
            optimizer.step()
    assert [call.active for call in recording.report.loop if call.kind == "clip"] == [0]
