"""`--terms` gives plain autograd's figures, and `--verify` the loss's own slope."""

import copy
import csv
import io
import json
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcli as api


class Parts(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.body, self.head, self.combine = nn.Linear(4, 4), nn.Linear(4, 2), combine

    def parts(self, x):
        hidden = self.body(x).tanh()
        return self.head(hidden).square().mean(), hidden.abs().sum()

    def forward(self, x):
        return self.combine(*self.parts(x))


def added(fit, size):
    return fit / 2 + 0.1 * size


def in_place(fit, size):
    total = 0
    total += fit
    total += 0.2 * size
    return total / 2


def stacked(fit, size):
    return torch.stack([fit, size * 0.2]).mean()


def weighted(fit, size):
    return (torch.stack([fit, size]) * torch.tensor([0.5, 0.1])).sum()


def subtracted(fit, size):
    return -(-0.5 * fit - size / 10)


def flat_gradient(term, model):
    grads = torch.autograd.grad(term, model.parameters(), retain_graph=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def terms_of(model, *inputs, **options):
    report = api.inspect(model, *inputs, terms=True, **options)
    return {row.name: row for row in report.steps[0].terms}


@pytest.mark.parametrize("combine", [added, in_place, stacked, weighted, subtracted])
def test_the_figures_are_plain_autograds_however_the_sum_is_spelt(combine):
    model, x = Parts(combine), torch.randn(5, 4)
    rows = terms_of(model, x)
    fit, size = model.parts(x)
    terms = {"fit": (0.5, fit), "size": (0.1, size)}
    grads = {name: flat_gradient(weight * term, model) for name, (weight, term) in terms.items()}
    assert rows.keys() == terms.keys()
    for name, (weight, term) in terms.items():
        expected = weight, weight * term.item(), grads[name].norm().item()
        assert (rows[name].weight, rows[name].value, rows[name].grad_norm) == pytest.approx(
            expected, rel=1e-5
        )
        cosine = F.cosine_similarity(*grads.values(), dim=0).item()
        assert rows[name].cosine == pytest.approx(cosine, abs=1e-5)
    assert (rows["fit"].modules.keys(), rows["size"].modules.keys()) == ({"body", "head"}, {"body"})


def test_keys_name_terms_and_like_terms_are_one_row():
    def combine(fit, size):
        losses = {"task": fit, "decay": size.sqrt()}
        return sum(losses.values()) + sum(1e-3 * (size - i).abs() for i in range(200))

    model, x = Parts(combine), torch.randn(5, 4)
    rows = terms_of(model, x)
    assert [row.count for row in rows.values()] == [1, 1, 200] and {"task", "decay"} < rows.keys()
    assert sum(row.value for row in rows.values()) == pytest.approx(model(x).item(), rel=1e-5)


class Critics(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.q1, self.q2, self.loss = nn.Linear(4, 1), nn.Linear(4, 1), loss

    def forward(self, x, y):
        return self.loss(self.q1(x), self.q2(x), y)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (lambda a, b, y: torch.min(a, a).mean(), "mean(min(q1(), q1()))"),
        (lambda a, b, y: F.mse_loss(a, b.detach()), "mean(square(q1() - detach(q2())))"),
        (lambda a, b, y: (a * y).abs().sum(), "sum(abs((q1()[5x1] * y[5])[5x5]))"),
        (lambda a, b, y: (a - b).sum(1).exp().mean(), "mean(exp(sum(q1() - q2(), dim=1)))"),
        (lambda a, b, y: (1 / (1 - a)).mean(), "mean(1 / (1 - q1()))"),
    ],
)
def test_the_formula_says_what_was_computed(loss, formula):
    (row,) = terms_of(Critics(loss), torch.randn(5, 4), torch.randn(5)).values()
    assert row.formula == formula


SCRIPT = """
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
body, head = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), nn.Linear(4, 2)
model = nn.ModuleDict({{"body": body, "head": head}})
{setup}
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=64, enabled={scaled})
for step in range(3):
    x = torch.randn(5, 4, requires_grad=True)
    with torch.autocast("cpu", enabled={scaled}):
        hidden = {hidden}
        fit, size = head(hidden).float().square().mean(), hidden.float().abs().mean()
    scaler.scale(fit + 0.1 * size).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
print([p.tolist() for p in model.parameters()], torch.rand(1).item())
"""
DDP = """
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
body = nn.parallel.DistributedDataParallel(body)
"""


@pytest.mark.parametrize(
    ("hidden", "scaled", "setup"),
    [
        ("body(x)", False, ""),
        ("body(x)", True, ""),
        ("checkpoint(body, x, use_reentrant=False)", False, ""),
        ("checkpoint(body, x, use_reentrant=False)", True, ""),
        ("checkpoint(body, x, use_reentrant=True)", False, ""),
        ("body(x)", False, "head.weight.register_hook(lambda grad: print('hook'))"),
        ("body(x)", False, DDP),
    ],
    ids=["plain", "scaler", "checkpoint", "scaled checkpoint", "reentrant", "hook", "ddp"],
)
def test_training_is_bit_identical(gradcli, write, capfd, hidden, scaled, setup):
    ending = "torch.distributed.destroy_process_group()\n" * (setup == DDP)
    write("train.py", SCRIPT.format(hidden=hidden, scaled=scaled, setup=setup) + ending)
    result = gradcli("run --terms --out r.json train.py")
    runpy.run_path("train.py")
    assert (result.status, result.out) == (0, capfd.readouterr().out)
    for step in gradcli("show r.json --format json").json["steps"]:
        fit, size = step["terms"]
        assert (fit["weight"], size["weight"]) == pytest.approx((1, 0.1))
        assert fit["value"] + size["value"] == pytest.approx(step["loss"], rel=1e-5)
        a, b = fit["grad_norm"], size["grad_norm"]
        whole = (a**2 + b**2 + 2 * a * b * fit["cosine"]) ** 0.5
        assert whole == pytest.approx(step["grad_norm"], rel=2e-2 if scaled else 1e-4)


def test_a_loss_built_inside_a_transformers_model():
    import transformers

    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 16)
    heads = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 1)
    config = transformers.MixtralConfig(**sizes, **heads, output_router_logits=True)
    model, ids = transformers.MixtralForCausalLM(config).eval(), torch.randint(16, (2, 8))
    task, balance = terms_of(model, ids, kwargs={"labels": ids}).values()
    assert "cross_entropy(lm_head()" in task.formula and "lm_head" not in balance.modules
    assert task.value + balance.value == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_every_format_shows_the_terms(gradcli):
    vae = Path(__file__).parents[2] / "configs/models/vae.py"
    gradcli("inspect --input 8x16 --terms --steps 2 --out r.json", f"{vae}:VAE")
    for name in ("table", "markdown", "html"):
        shown = gradcli(f"show r.json --format {name}").out
        assert "dominates" in shown and "sum(square(decoder() - x))" in shown
    rows = csv.DictReader(io.StringIO(gradcli("show r.json --format csv").out))
    assert [r["weight"] for r in rows if r["name"] == "kl"] == ["0.1"] * 3


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout())

    def forward(self, x):
        Noisy.passes += 1
        hidden = self.net(x)
        return (hidden - hidden.detach().flip(0)).square().mean()


def test_verify_is_bounded_and_leaves_all_as_it_was():
    model, x, Noisy.passes = Noisy(), torch.randn(6, 4), 0
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = api.inspect(model, x, verify=True)
    assert not report.failures("warning") and not report.skipped and 4 < Noisy.passes <= 16
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_verify_sees_a_gradient_that_was_changed_out_of_sight():
    def combine(fit, size):
        fit.grad_fn.register_prehook(lambda grads: (grads[0] + 1,))
        return fit + size

    report = api.inspect(Parts(combine), torch.randn(5, 4), verify=True)
    assert [found.code for found in report.failures()] == ["wrong-backward"]


AGENT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
    def forward(self, x):
        return self.layer(x)
class Agent:
    def __init__(self):
        self.a, self.b, self.queue = Net(), Net(), torch.zeros(8, 4)
        self.optimizer = torch.optim.SGD([*self.a.parameters(), *self.b.parameters()], lr=0.1)
    def update(self, x, row):
        loss = (self.b(self.a(x)) @ self.queue.T).logsumexp(1).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            self.queue[row] = self.a(x)[0]
        return loss.item()
agent = Agent()
for step in range(8):
    logged = agent.update(torch.tensor([[step + 0.5] * 4]), step)
"""


def test_an_agent_with_a_queue_reads_as_one_step(gradcli, write):
    write("train.py", AGENT)
    gradcli("run --terms --out r.json train.py")
    report = gradcli("show r.json --format json")
    assert (
        report.json["steps"][-1]["terms"][0]["formula"]
        == "mean(logsumexp(agent.b() @ data[8x4].T, dim=1))"
    )
    assert {name.rpartition(".layer")[0] for name in report.rows()} == {"agent.a", "agent.b"}
    assert ".item()" not in str(report.json["findings"])


def test_a_replay_that_meets_the_terms_in_another_order_keeps_them_apart(
    gradcli, write, monkeypatch
):
    from gradcli.drive import terms

    split, measure_again = terms.split, terms.TermMeter.measure_again

    def in_reverse(*args):
        monkeypatch.setattr(terms, "split", lambda *given: split(*given)[::-1])
        measure_again(*args)

    monkeypatch.setattr(terms.TermMeter, "measure_again", in_reverse)
    write(
        "train.py",
        """
        model = nn.ModuleDict({"a": nn.Linear(4, 1), "b": nn.Linear(4, 1)})
        for weight in model.parameters():
            weight.register_hook(lambda grad: None)
        first = model.a(torch.randn(8, 4)).square().mean()
        second = model.b(torch.randn(8, 4)).abs().mean()
        (first + second).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        """,
    )
    gradcli("run --terms --out r.json train.py")
    rows = json.loads(Path("r.json").read_text())["steps"][0]["terms"]
    assert {row["name"]: list(row["modules"]) for row in rows} == {"first": ["a"], "second": ["b"]}
