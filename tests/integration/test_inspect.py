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


def test_float16_is_scaled_as_real_training_scales_it(gradcli, write):
    write(
        "net.py",
        """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1))
        def small(output): return 1e-5 * output.float().square().mean()
        def large(output): return 100 * output.float().square().mean()
        """,
    )
    for loss in ("small", "large"):
        flags = f"inspect net.py:model --input 2x3x32x32 --loss net.py:{loss} --steps 1 --watch 0"
        half, full = (gradcli(f"{flags} --format json {more}") for more in ("--autocast fp16", ""))
        assert half.findings == [] and (half.json["source"]["loss_scale"] == 65536) == (
            loss == "small"
        )
        for kind, name in (("parameters", "0.weight"), ("tensors", "0")):
            norms = [result.rows(kind)[name]["grad"]["norm"] for result in (half, full)]
            assert norms[0] == pytest.approx(norms[1], rel=0.01)


@pytest.mark.parametrize(
    "where", ["def _apply(self, *_): full()", "def forward(self, x): full()", "backward"]
)
def test_running_out_of_memory_is_no_finding(gradcli, write, where):
    hooked = "def forward(self, x): y = super().forward(x); y.register_hook(full); return y"
    write(
        "net.py",
        f"""
        def full(*_): raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")
        class Net(nn.Linear):
            {hooked if where == "backward" else where}
        model = Net(8, 2)
        """,
    )
    result = gradcli("check net.py --input 4x8")
    assert result.status == 2 and "the device ran out of memory" in result.err
    assert "smaller input" in result.err and "2 GiB" in result.err and "Traceback" not in result.err


def test_an_offloaded_model_is_left_where_it_is(gradcli, write):
    from gradcli import inspect

    write(
        "net.py",
        """
        import accelerate
        def make():
            model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2))
            places = {"0": "disk", "1": "cpu"}
            return accelerate.dispatch_model(model, places, offload_dir="off", main_device="cpu")
        """,
    )
    assert gradcli("check net.py:make --input 4x8 --fail-on warning").status == 0
    model = runpy.run_path("net.py")["make"]()
    report = inspect(model, X, loss="sum")
    model(X).sum().backward()
    assert report.steps[0].parameters[2].norm == pytest.approx(model[1].weight.grad.norm().item())


KERNELS = {
    "asserts its dtype": ("assert x.dtype != torch.float64; y = x.tanh()", "float32"),
    "adds atomically": (
        "Tanh.n += 1; y = (x * (1 + torch.finfo(x.dtype).eps * (Tanh.n % 2))).tanh()",
        "float32",
    ),
    "takes only bfloat16": ("assert x.dtype == torch.bfloat16; y = x.tanh()", "bfloat16"),
    "takes only float16": ("assert x.dtype == torch.float16; y = x.tanh()", "float16"),
    "casts to bfloat16": ("y = x.bfloat16().tanh()", "float32"),
    "rounds to float16": ("y = x.half().tanh().to(x.dtype)", "float32"),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("slope", "wrong"), [("1 - y * y", False), ("1 - y", True), ("2 - 2 * y * y", True)]
)
def test_kernels_of_low_precision_are_verified(gradcli, write, request, kernel, slope, wrong):
    forward, dtype = KERNELS[kernel]
    write(
        "net.py",
        f"""
        class Tanh(torch.autograd.Function):
            n = 0
            def forward(ctx, x):
                {forward}
                ctx.save_for_backward(y)
                return y
            def backward(ctx, grad):
                (y,) = ctx.saved_tensors
                return grad * ({slope})
        class Net(nn.Linear):
            def forward(self, x): return Tanh.apply(super().forward(x).to(torch.{dtype})).float()
        model = Net(8, 8)
        """,
    )
    for seed in range(5 if request.config.getoption("--thorough") else 2):
        result = gradcli(f"check net.py:model --input 4x8 --verify --seed {seed} --format json")
        assert result.findings == [("wrong-backward", "error")] * wrong
        assert all(note.startswith("the whole gradient") for note in result.json["skipped"])
