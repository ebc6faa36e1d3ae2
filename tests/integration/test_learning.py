"""Whether a run has learned, why not, and what `--probe` adds."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradcli as api
from gradcli.loop import shuffling
from gradcli.loop.loss_nodes import MEAN, LossCall


@pytest.fixture(autouse=True)
def _few_traced_steps(monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 11)


SCRIPT = """
F = nn.functional
torch.manual_seed(0)
y = torch.randint(4, (6400,))
x = torch.randn(4, 8)[y] + 0.5 * torch.randn(6400, 8)
model = nn.Sequential({layers})
{setup}
optimizer = torch.optim.{optimizer}(model.parameters(), lr={lr})
for step in range({steps}):
    rows = torch.randint(6400, ({batch},))
    xb, yb = x[rows], y[rows]
    {before}
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{after}
"""
USUAL = {
    "layers": "nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)",
    "optimizer": "Adam",
    "lr": 0.01,
    "steps": 60,
    "batch": 64,
    "loss": "F.cross_entropy(model(xb), yb)",
    **dict.fromkeys(("setup", "before", "after"), "pass"),
}
MISALIGNED = "y = y.flip(0)"
DEEP = "nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)"
DROPOUT = "nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 4)"
NORM = "nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)"


@pytest.fixture
def run(gradcli, write):
    """The result has the saved report, and each finding as its code, severity and line's text."""

    def run(flags="", source=SCRIPT, **changes):
        write("train.py", source.format(**USUAL | changes))
        result = gradcli(f"run --out r.json {flags} train.py")
        result.report = json.loads(Path("r.json").read_text())
        result.learning = result.report.get("learning")
        result.found = {
            (f["code"], f["severity"]): f["location"] and f["location"]["source"].strip()
            for f in result.report["findings"]
        }
        assert "observer failed" not in result.err
        return result

    return run


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(model(xb), yb, reduction='sum')",
        "F.cross_entropy(model(xb), yb.masked_fill(rows % 3 > 0, -100))",
        "(F.cross_entropy(model(xb), yb, reduction='none') * (rows % 2)).mean()",
        "F.cross_entropy(model(xb), F.one_hot(yb, 4).float())",
        "-model(xb).log_softmax(1).gather(1, yb[:, None]).mean()",
        "nn.BCEWithLogitsLoss()(model(xb), F.one_hot(yb, 4).float())",
        "F.huber_loss(model(xb), F.one_hot(yb, 4).float())",
        "((model(xb) - F.one_hot(yb, 4).float()) ** 2).mean()",
        "nn.L1Loss()(model(xb), 2 * F.one_hot(yb, 4) - 1.0 + torch.randn(64, 4) / 9)",
    ],
)
def test_each_known_loss_tells_learning_from_misaligned_labels(run, loss):
    healthy, broken = run(loss=loss), run(loss=loss, setup=MISALIGNED)
    assert (healthy.learning["verdict"], healthy.found) == ("learned", {})
    assert healthy.err.splitlines()[-1].startswith("passed")
    assert list(broken.found) == [("not-learning", "info")] and broken.status == 0
    assert "has not learned so far" in broken.err.splitlines()[-1]


def test_the_reported_loss_is_the_mean_of_the_last_quarter(run):
    result = run()
    first, last = result.learning["steps"]
    losses = [point["loss"] for point in result.report["curve"][first : last + 1]]
    assert (first, last) == (45, 59)
    assert result.learning["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


@given(st.lists(st.integers(-1, 4), min_size=2, max_size=40).filter(lambda y: max(y) >= 0))
def test_shuffling_permutes_the_labels_that_count(labels):
    y = torch.tensor(labels)
    scores = torch.arange(5.0).log_softmax(0).expand(len(y), 5)
    call = LossCall("cross-entropy", scores, y, None, MEAN, ignore_index=-1)
    count, loss, shuffled, chance, total = shuffling.of_labels(call, torch.tensor(2.0), None)[:5]
    true = nn.functional.nll_loss(scores, y, ignore_index=-1).item()
    assert count == (y >= 0).sum() and chance.item() == pytest.approx(math.log(5))
    # Predictions that ignore the sample lose nothing by a permutation.
    assert [loss.item(), shuffled.item(), total.item() / 2] == pytest.approx([true] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "verdict", "status", "reason"),
    [
        ({"steps": 19}, "unknown", 2, "too short"),
        ({"steps": 20}, "learned", 0, "went from"),
        ({"steps": 49, "setup": MISALIGNED}, "unknown", 2, "too few"),
        ({"steps": 50, "setup": MISALIGNED}, "not-learned", 1, "chance for 4 classes"),
        ({"steps": 200, "batch": 1}, "learned", 0, "went from"),
        ({"loss": "model(xb).exp().mean()"}, "unknown", 2, "not a standard one"),
        (
            {"loss": "(F.cross_entropy(model(xb), yb, reduction='none') * torch.randn(64)).mean()"},
            "unknown",
            2,
            "policy gradient",
        ),
        (
            {"before": "optimizer.param_groups[0]['lr'] = 1e-8 * (step + 1)", "setup": MISALIGNED},
            "unknown",
            2,
            "warming up",
        ),
    ],
)
def test_expect_learns_gates_on_the_verdict(run, changes, verdict, status, reason):
    result = run("--expect learns", **changes)
    assert (result.learning["verdict"], result.status) == (verdict, status)
    assert reason in result.learning["reason"]


@pytest.mark.parametrize(
    ("changes", "code", "line"),
    [
        ({"lr": 2, "layers": DEEP, "setup": "x = x.sigmoid()"}, "learning-rate", "optimizer ="),
        (
            {"optimizer": "SGD", "lr": 5, "loss": "F.mse_loss(model(xb), xb[:, :4])"},
            "learning-rate",
            "optimizer =",
        ),
        (
            {"setup": "x = x + 1e4", "layers": "nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)"},
            "data-scale",
            "loss =",
        ),
        ({"loss": "F.mse_loss(model(xb), 1e6 + 1e5 * xb[:, :4])"}, "data-scale", "loss ="),
        (
            {
                "setup": "[nn.init.normal_(p, std=2) for p in model.parameters()]",
                "layers": DEEP,
                "lr": 1e-3,
            },
            "initialization",
            "[nn.init",
        ),
        (
            {"setup": "[nn.init.constant_(p, 0.1) for p in model.parameters()]"},
            "initialization",
            "[nn.init",
        ),
    ],
)
def test_the_cause_of_a_failed_run_comes_first(run, changes, code, line):
    result = run(**changes)
    assert next(iter(result.found)) == (code, "warning")
    assert result.found[code, "warning"].startswith(line)
    for effect in result.report["findings"][1:]:
        assert f"`{code}`" in effect["help"]


@pytest.mark.parametrize(
    "changes",
    [
        {"setup": "x = 40 * x"},
        {"setup": f"x = 300 * x; {MISALIGNED}", "layers": NORM},
        {"setup": MISALIGNED, "lr": 0.1, "layers": "nn.Linear(8, 4)", "batch": 4},
        {"setup": f"nn.init.zeros_(model[2].weight); {MISALIGNED}"},
    ],
)
def test_no_cause_is_named_without_evidence(run, changes):
    assert all(severity == "info" for _, severity in run(**changes).found)


VALIDATE = "if step == 9: model.eval(); torch.no_grad()(model)(xb)"
TEST = "with torch.no_grad(): model(x).argmax(1)"


@pytest.mark.parametrize(
    ("changes", "severity", "line"),
    [
        ({"layers": DROPOUT, "before": VALIDATE}, "warning", "if step == 9"),
        ({"layers": DROPOUT, "before": VALIDATE, "steps": 13}, None, ""),
        ({"layers": DROPOUT, "before": VALIDATE + "; model.train()"}, None, ""),
        ({"layers": DROPOUT, "setup": "model.eval()"}, None, ""),
        ({"layers": DROPOUT, "after": TEST}, "warning", "with torch.no_grad"),
        ({"layers": DROPOUT, "after": f"model.eval()\n{TEST}"}, None, ""),
        ({"layers": DROPOUT, "after": f"for _ in range(3):\n    {TEST}"}, None, ""),
        (
            {
                "setup": "model[0].register_forward_hook(lambda m, x, h: F.dropout(h, 0.1))",
                "after": f"model.eval()\n{TEST}",
            },
            "warning",
            "model[0].register",
        ),
        ({"layers": NORM, "setup": "model[1].requires_grad_(False).eval()"}, None, ""),
        ({"layers": NORM, "setup": "model[1].requires_grad_(False)"}, "info", "loss ="),
        (
            {"layers": NORM, "setup": "model[1].requires_grad_(False).eval()\nmodel.train()"},
            "warning",
            "model.train()",
        ),
    ],
)
def test_wrong_modes(run, changes, severity, line):
    found = {
        key[1]: at
        for key, at in run(**{"steps": 14} | changes).found.items()
        if key[0] == "wrong-mode"
    }
    assert list(found) == ([severity] if severity else [])
    assert found.get(severity, "").startswith(line)


TOKENS = """
F = nn.functional
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 9))
optimizer = torch.optim.Adam(model.parameters(), 0.05)
for step in range(20):
    for part in range(2):
        text = torch.randint(9, (4, 12))
        labels = {labels}
        logits = model(text[:, :10])
        (F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction={reduction!r}) / 2).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
UNEVEN = "text[:, 1:11].masked_fill(torch.arange(10) < {} * part, -100)"


@pytest.mark.parametrize(
    ("labels", "reduction", "message"),
    [
        ("text[:, 1:11]", "mean", None),
        ("text[:, :10]", "mean", "is the input token itself"),
        ("text[:, 2:]", "mean", "shifted twice"),
        ("torch.full((4, 10), -100)", "sum", "every label is ignored"),
        (UNEVEN.format(2), "mean", "averages over its own labels"),
        (UNEVEN.format(1), "mean", None),
        (UNEVEN.format(5), "sum", None),
    ],
)
def test_the_labels_of_a_language_model(run, labels, reduction, message):
    found = run(source=TOKENS, labels=labels, reduction=reduction).report["findings"]
    assert [message in each["message"] for each in found] == [True] * bool(message)


def test_a_loss_that_is_only_logged_is_a_note_and_no_backward_is_a_warning(run):
    logged = "F.cross_entropy(out := model(xb), yb) + 0 * F.mse_loss(out, xb[:, :4]).isnan()"
    assert not run(loss=logged.replace(".isnan()", ""), steps=8).found
    source = SCRIPT.replace(
        "    loss.backward()", "    F.mse_loss(out, xb[:, :4]).item(), loss.backward()"
    )
    result = run(source=source, loss="F.cross_entropy(out := model(xb), yb)", steps=8)
    assert list(result.found) == [("unused-loss", "info")]
    assert ("unused-loss", "warning") in run(source=SCRIPT.replace("loss.backward()", "")).found


@pytest.mark.parametrize(
    ("options", "repeats"),
    [("batch_size=8", True), ("batch_size=8, shuffle=True", False), ("batch_size=64", False)],
)
def test_a_loader_that_is_restarted(run, options, repeats):
    loader = f"loader = torch.utils.data.DataLoader(list(zip(x[:64], y)), {options})"
    found = run(setup=loader, before="xb, yb = next(iter(loader))", steps=8).found
    assert found == (
        {("repeated-data", "warning"): "xb, yb = next(iter(loader))"} if repeats else {}
    )


def test_forward_values_are_in_every_format(run, gradcli):
    setup = "model[0].bias.data[:4] = -99"
    after = "print(torch.relu(model[0](xb)).mean().item())"
    result = run(
        "--activations --out r.csv --out r.md --out r.html", setup=setup, steps=1, lr=0, after=after
    )
    value = result.report["steps"][0]["tensors"][1]["value"]
    assert (value["dead"], value["min"]) == (0.25, 0)
    assert value["mean"] == pytest.approx(float(result.out))
    assert [each["role"] for each in result.learning["data"]] == ["input", "target"]
    for text in (result.err, *(Path(f"r.{end}").read_text() for end in ("csv", "md", "html"))):
        assert "saturated" in text
    for format in ("markdown", "html", "junit", "sarif", "github"):
        assert "cannot tell whether" in gradcli(f"show r.json --format {format}").out


@pytest.mark.parametrize(
    ("changes", "answers", "conclusion"),
    [
        ({"setup": MISALIGNED, "batch": 16}, [True, True, False, True], "labels still match"),
        ({"optimizer": "SGD", "lr": 1e-4}, [True, True, True, True], "another rate"),
        (
            {"setup": "model[0].register_forward_pre_hook(lambda m, x: 0 * x[0] + 1)"},
            [False, False, False, True],
            "ignores the input",
        ),
    ],
)
def test_the_probes_tell_causes_apart(run, monkeypatch, changes, answers, conclusion):
    monkeypatch.setattr("gradcli.drive.probing.MOST_PASSES", 120)
    result = run("--probe", steps=64, **changes)
    assert [each["answer"] for each in result.learning["probes"]] == answers
    assert conclusion in result.learning["conclusion"] and "probe: fitting" in result.err
    assert (("learning-rate", "warning") in result.found) == answers[2]


def test_probes_leave_the_model_and_the_random_stream_alone(monkeypatch):
    monkeypatch.setattr("gradcli.drive.probing.MOST_PASSES", 20)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with api.record(model, probe=True) as recording:
        for x in torch.randn(5, 8, 4):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x[:, :2]).backward()
            optimizer.step()
        state = [each.clone() for each in (*model.state_dict().values(), torch.get_rng_state())]
    assert all(map(torch.equal, state, (*model.state_dict().values(), torch.get_rng_state())))
    assert len(recording.report.learning.probes) == 4 and model.training


@pytest.mark.parametrize("mixes", [False, True])
def test_expect_independent_works_on_a_step_of_a_script(run, mixes):
    hook = f"model[0].register_forward_hook(lambda m, x, h: h - h.mean({int(not mixes)}, True))"
    result = run("--expect independent=0", setup=hook, steps=3)
    assert result.status == int(mixes)
    assert result.found == ({("batch-mixing", "error"): hook} if mixes else {})


def test_check_refuses_expect_learns(gradcli, write):
    write("net.py", "model = nn.Linear(2, 2)")
    result = gradcli("check net.py:model --input 2x2 --expect learns")
    assert result.status == 2 and "gradcli run" in result.err
