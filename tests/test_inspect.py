import json
import runpy
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F

X = torch.linspace(-1, 1, 32).view(4, 8)


def reference(seed=0, **arguments):
    kind = runpy.run_path("net.py")["Net"]
    torch.manual_seed(seed)
    return kind(**arguments)


def assert_norms(result, model, step=-1):
    norms = {name: row["grad"]["norm"] for name, row in result.rows(step=step).items()}
    assert norms == pytest.approx(
        {n: p.grad.norm().item() for n, p in model.named_parameters()}, rel=1e-5
    )


def test_resnet18_shows_every_parameter_whole_at_80_columns(gradcli, monkeypatch):
    from torchvision.models import resnet18

    monkeypatch.setenv("COLUMNS", "80")
    result = gradcli("inspect resnet18 --input 1x3x64x64")
    lines = {line.split()[0]: line for line in result.out.splitlines() if line.strip()}
    for name, parameter in resnet18().named_parameters():
        assert "x".join(map(str, parameter.shape)) in lines[name]
    assert result.status == 0 and max(map(len, lines.values())) <= 80


@pytest.mark.parametrize(
    ("loss", "target", "plain"),
    [
        ("sum", None, lambda out, _: out.sum()),
        ("mean", None, lambda out, _: out.mean()),
        ("mse", X[:, :3], F.mse_loss),
        ("l1", X[:, :3], F.l1_loss),
        ("bce", X[:, :3].abs(), F.binary_cross_entropy_with_logits),
        ("cross_entropy", torch.tensor([0, 2, 1, 1]), F.cross_entropy),
        ("losses.py:cubed", X[:, :3], lambda out, target: (out - target).pow(3).sum()),
    ],
)
def test_each_loss_agrees_with_plain_autograd(gradcli, net, write, loss, target, plain):
    write("losses.py", "def cubed(output, target): return (output - target).pow(3).sum()")
    numpy.save("x.npy", X.numpy())
    torch.save(target, "y.pt")
    flags = [] if target is None else ["--target", "y.pt"]
    result = gradcli(f"inspect net.py --input x.npy --seed 3 --loss {loss} --format json", *flags)
    model = reference(seed=3)
    value = plain(model(X), target)
    value.backward()
    assert_norms(result, model)
    assert result.json["steps"][0]["loss"] == pytest.approx(value.item())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "LBFGS"])
def test_steps_agree_with_a_plain_loop(gradcli, net, write, name):
    write(
        "data.py",
        "def batches():\n    for i in range(2): yield torch.linspace(-1, i + 1, 32).view(4, 8), torch.ones(4, 3)",
    )
    flags = (
        f"--batch data.py:batches --loss mse --steps 3 --optimizer {name} --lr 0.01 --format json"
    )
    result = gradcli(f"inspect net.py {flags}")
    model = reference()
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
    for step in range(4):

        def closure(step=step):
            optimizer.zero_grad()
            loss = F.mse_loss(
                model(torch.linspace(-1, step % 2 + 1, 32).view(4, 8)), torch.ones(4, 3)
            )
            loss.backward()
            return loss

        closure()
        assert_norms(result, model, step)
        optimizer.step(closure)


def test_a_finding_carries_the_step_where_it_first_appeared(gradcli, write):
    write(
        "late.py",
        """
        class Late(nn.Linear):
            calls = 0
            def forward(self, x):
                self.calls += 1
                return super().forward(x) / max(3 - self.calls, 0)
        model = Late(2, 2)
        """,
    )
    findings = gradcli("check late.py --input 2 --steps 4 --format json").json["findings"]
    assert [(f["code"], f["step"], f["location"]["line"]) for f in findings] == [
        ("non-finite", 2, 7)
    ]


def test_the_seed_decides_every_number(gradcli, write):
    write(
        "noisy.py",
        """
        import random, numpy
        class Noisy(nn.LazyLinear):
            cls_to_become = None
            def forward(self, x):
                return super().forward(x) * random.random() * numpy.random.rand() * torch.rand(())
        """,
    )
    runs = [
        gradcli(f"inspect noisy.py --arg out_features=2 --input 4x8 --seed {s} --format json")
        for s in (1, 1, 2)
    ]
    assert runs[0].out == runs[1].out
    assert runs[0].rows() != runs[2].rows() and runs[0].rows()["weight"]["shape"] == [2, 8]


def test_inputs_of_every_kind_arrive(gradcli, write):
    write(
        "net.py",
        """
        class Net(nn.Linear):
            def forward(self, ids, pair, *, rate, mask, t):
                assert ids.dtype == torch.int64 and 5 <= ids.min() and ids.max() == 6
                assert pair[0].shape == (2, 3) and pair[1]["k"].tolist() == [1.0, 2.0]
                assert rate == "fast" and mask.dtype == torch.bool and t.dim() == 0
                assert self.bias is None and not self.training
                out = super().forward(pair[0])
                assert out.dtype == torch.bfloat16
                return {"a": [out], "b": out.detach()}
        """,
    )
    write(
        "spec.yaml",
        """
        model: net.py:Net
        args: {in_features: "3", out_features: 1, bias: no}
        inputs:
          - 50:int64:5..7
          - [2x3, {k: {values: [1, 2]}}]
          - {name: rate, value: fast}
          - mask=4:bool
          - t=scalar
        output: a.0
        mode: eval
        autocast: bf16
        """,
    )
    result = gradcli("check spec.yaml")
    assert result.status == 0, result.err


def test_the_default_loss_sees_through_softmax_and_prefers_the_models_own(gradcli, write):
    write(
        "net.py",
        """
        soft = nn.Sequential(nn.Linear(8, 4), nn.Softmax(-1))
        class Own(nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).sum(), "other": x}
        own = Own(8, 1)
        """,
    )
    assert (
        gradcli("inspect net.py:soft --input 4x8 --format json").rows()["0.weight"]["grad"]["rms"]
        > 1e-3
    )
    own = gradcli("inspect net.py:own --input 4x8 --format json")
    assert own.rows()["bias"]["grad"]["norm"] == 4 and "own" in own.json["source"]["loss"]


def test_tied_parameters_count_once_and_old_gradients_are_dropped(gradcli, write):
    write(
        "net.py",
        """
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        model(torch.ones(2)).sum().mul(1000).backward()
        """,
    )
    rows = gradcli("inspect net.py --input 1x2 --loss sum --format json").rows()
    assert list(rows) == ["0.weight", "0.bias", "1.bias"]
    assert rows["0.weight"]["aliases"] == ["1.weight"] and rows["1.bias"]["grad"]["max"] == 1


def test_a_large_gradient_measured_early_is_whole(gradcli, write, monkeypatch):
    monkeypatch.setattr("gradcli.drive.passes.MANY", 1)
    write(
        "net.py",
        """
        from torch.utils.checkpoint import checkpoint
        class Net(nn.Module):
            def __init__(self, reentrant=False):
                super().__init__()
                self.first, self.big, self.reentrant = nn.Linear(8, 1024), nn.Linear(1024, 1024), reentrant
            def forward(self, x):
                h = self.big(self.first(x))
                return checkpoint(self.big, h, use_reentrant=self.reentrant)
        """,
    )
    torch.save(X, "x.pt")
    model = reference()
    model(X).sum().backward()
    for reentrant in (False, True):
        flags = f"--arg reentrant={reentrant} --input x.pt --loss sum --format json"
        norm = gradcli(f"inspect net.py {flags}").rows()["big.weight"]["grad"]["norm"]
        assert norm == pytest.approx(model.big.weight.grad.double().norm().item(), rel=1e-5)


def test_exit_statuses_and_allow(gradcli, net, write):
    cut = "net.py --arg cut=true --input 4x8"
    commands = [
        "inspect",
        "inspect --fail-on error",
        "check",
        "check --fail-on never",
        "check --allow enc",
    ]
    assert [gradcli(f"{command} {cut}").status for command in commands] == [0, 1, 1, 0, 0]
    partly = gradcli(f"check {cut} --allow enc.bias --allow nothing.* --format json")
    assert partly.findings == [
        ("detached", "error"),
        ("detached", "info"),
        ("unmatched-allow", "info"),
    ]
    assert partly.json["findings"][0]["message"] == "`enc.weight` gets no gradient"
    write("other.yaml", "allow: [{code: unused, parameters: 'enc.*'}]")
    assert gradcli(f"check {cut} --spec other.yaml").status == 1


def test_backward_raising_exits_1_even_for_inspect(gradcli, write):
    write(
        "net.py",
        "class Net(nn.Linear):\n    def forward(self, x): return super().forward(x).exp().add_(1)\nm = Net(2, 2)",
    )
    result = gradcli("inspect net.py --input 2")
    assert result.status == 1 and "error[in-place]" in result.out and "Traceback" not in result.err


def test_what_the_model_prints_stays_out_of_the_result(gradcli, net):
    net.write_text("import os\nprint('hello')\nos.write(1, b'raw')\n" + net.read_text())
    result = gradcli("inspect net.py --input 4x8 --format json")
    assert result.json["format"] == "gradcli-report"
    assert "hello" in result.err and "raw" in result.err


def test_several_specs_with_files_of_one_name(gradcli, net, write):
    for folder, cut in (("a", "False"), ("b", "True")):
        write(f"{folder}/parts.py", net.read_text().replace("cut=False", f"cut={cut}"))
        write(f"{folder}/model.py", "from parts import Net")
        write(f"{folder}/spec.yaml", "model: model.py:Net\ninputs: [4x8]")
    write("broken.yaml", "modle: x")
    assert gradcli("check a/spec.yaml b/spec.yaml").status == 1
    result = gradcli("check broken.yaml a/spec.yaml b/spec.yaml --out all.json")
    assert result.status == 2
    assert "broken  broken.yaml\npassed  a/spec.yaml\nfailed  b/spec.yaml" in result.out
    assert [f["spec"] for f in json.loads(Path("all.json").read_text())["findings"]] == [
        "b/spec.yaml"
    ]


def test_meta_finds_the_cut_and_invents_no_numbers(gradcli, net, write):
    result = gradcli(
        "check net.py --arg cut=true --arg width=1000000000 --input 4x8 --device meta --format json"
    )
    assert result.status == 1 and result.json["findings"][0]["location"]["line"] == 12
    assert result.rows()["head.weight"]["grad"]["norm"] is None and result.json["skipped"]
    write(
        "needy.py",
        "class N(nn.Linear):\n    def forward(self, x): return x * int(x.sum() > 0)\nm = N(2, 2)",
    )
    needy = gradcli("check needy.py --input 2 --device meta")
    assert needy.status == 2 and "needs real values" in needy.err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flags", ["", "--arg cut=true", "--steps 2", "--watch hidden"])
def test_cuda_agrees_with_cpu(gradcli, net, flags):
    for device in ("cpu", "cuda"):
        gradcli(
            f"inspect net.py --input 4x8 --device {device} --out {device}.json --save-grads {flags}"
        )
    assert gradcli("diff cpu.json cuda.json --check --rtol 1e-3").status == 0
