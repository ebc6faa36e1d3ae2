import runpy
import sys
from pathlib import Path

import numpy
import pytest
import torch

CONFIGS = Path(__file__).parents[2] / "configs"
QUESTIONS = runpy.run_path(str(CONFIGS / "models/questions.py"))


def inspect(gradcli, spec, flags=""):
    return gradcli(f"inspect --values --format json {flags}", CONFIGS / spec)


def values(row):
    return torch.tensor(row["grad"]["values"])


def test_where_gradients_are_kept(gradcli):
    rows = inspect(gradcli, "leaves.yaml").rows("tensors")
    assert (rows["a"]["grad"]["values"], rows["b"]["grad"]["values"]) == (
        [6, 24, 96],
        [-6, -10, -14],
    )


def test_stacked_outputs_are_siblings(gradcli):
    x, y = torch.randn(8, 24, 3), torch.randn(8, 24, 16)
    torch.save(x, "x.pt"), torch.save(y, "y.pt")
    result = inspect(gradcli, "stacks.yaml", "--input x.pt --target y.pt")
    for name, variable in (("output.0", "u"), ("output.1", "v")):
        reason = result.rows("tensors")[name]["reason"]
        assert (
            "does not depend" in reason and "sibling" in reason and f"watch `{variable}`" in reason
        )

    torch.manual_seed(0)
    model, states = QUESTIONS["Stacks"](), []
    model.cell.register_forward_hook(lambda module, args, state: states.append(state[0]))
    expected = torch.autograd.grad(torch.nn.functional.mse_loss(model(x)[2], y), states)
    rows = [row for row in result.json["steps"][0]["tensors"] if row["name"] == "u"]
    assert [row["occurrence"] for row in rows] == list(range(24))
    assert all(torch.equal(values(row), grad) for row, grad in zip(rows, expected))
    assert gradcli("check", CONFIGS / "stacks.yaml").status == 0


def test_locals_and_the_output(gradcli):
    shifted = torch.cos(1.5 * torch.tensor([0.5, 1, 2])) - 0.5
    rows = inspect(gradcli, "locals.yaml").rows("tensors")
    assert all(torch.allclose(values(rows[name]), 2 * shifted) for name in ("wave", "shifted"))
    output = inspect(gradcli, "output.yaml").rows("tensors")["output"]
    assert output["grad"]["values"] == pytest.approx([1 / 3] * 3)
    assert not output["is_leaf"] and "PowBackward0" in output["notes"][0]


def test_broadcast_accumulation_and_the_jacobian(gradcli):
    row = inspect(gradcli, "broadcast.yaml").rows("tensors")["s"]
    assert row["grad"]["values"] == [2] and "(1,) to (2, 3)" in row["notes"][0]
    row = inspect(gradcli, "broadcast.yaml", "--passes 3").rows("tensors")["s"]
    assert row["grad"]["values"] == [6] and "accumulated over 3" in row["notes"][0]
    result = gradcli("jacobian --wrt s --format json", CONFIGS / "broadcast.yaml").json
    assert result == {"of": "output", "wrt": "s", "shape": [2, 3, 1], "values": [[[1]] * 3] * 2}


@pytest.mark.parametrize(
    "name", ["hidden", "Net.forward:hidden", "net.py:11", "enc", "e*", "x", "net.py:12"]
)
def test_every_way_to_name_a_tensor(gradcli, net, name):
    torch.save(x := torch.randn(4, 8), "x.pt")
    (row,) = (
        gradcli(f"inspect net.py --input x.pt --loss sum --values --format json --watch {name}")
        .rows("tensors")
        .values()
    )
    kind = runpy.run_path("net.py")["Net"]
    torch.manual_seed(0)
    model = kind()
    hidden = (before := model.enc(x.requires_grad_())).tanh()
    output = model.head(hidden)
    tensor = {"enc": before, "e*": before, "x": x, "net.py:12": output}.get(name, hidden)
    assert torch.equal(values(row), torch.autograd.grad(output.sum(), tensor)[0])


@pytest.mark.parametrize("shape", ["4x2", "3x4x2"])  # a linear layer returns a view for the second
def test_in_place_ops_do_not_falsify_a_row(gradcli, write, shape):
    write(
        "net.py",
        "class Net(nn.Linear):\n    def forward(self, x):\n        h = super().forward(x)\n        h *= 3\n        return h.mul_(2)\nm = Net(2, 2)",
    )
    rows = gradcli(f"inspect net.py --input {shape} --loss sum --watch h --format json").json[
        "steps"
    ][0]["tensors"]
    assert [(row["grad"]["min"], row["grad"]["max"]) for row in rows] == [(6, 6), (2, 2), (1, 1)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_locals_appear_once(gradcli, write, reentrant):
    write(
        "f.py",
        f"""
        from torch.utils.checkpoint import checkpoint
        def block(x):
            inner = x.sin()
            return inner * 5
        def f(x): return checkpoint(block, x * 1, use_reentrant={reentrant})
        """,
    )
    rows = gradcli(
        "inspect fn:f.py:f --input 3 --loss sum --watch inner --values --format json"
    ).json["steps"][0]["tensors"]
    assert [row["grad"]["values"] for row in rows if row["name"] == "inner"] == [[5, 5, 5]]


def test_reasons_activations_and_unknown_names(gradcli, net):
    cut = gradcli(
        "inspect net.py --arg cut=true --input 4x8 --watch hidden --activations --format json"
    )
    assert list(cut.rows("tensors")) == ["enc", "hidden", "head"]
    assert "`.detach()` at net.py:12" in cut.rows("tensors")["hidden"]["reason"]
    unknown = gradcli("inspect net.py --input 4x8 --watch hiden")
    assert unknown.status == 2 and "`hidden`" in unknown.err


def test_another_trace_function_is_put_back_and_otherwise_left_alone(gradcli, net):
    files, previous = [], sys.gettrace()

    def tracer(frame, event, arg):
        files.append(Path(frame.f_code.co_filename).name + frame.f_code.co_name)

    sys.settrace(tracer)
    try:
        gradcli("check net.py --input 4x8")
        undisturbed = "net.pyforward" in files
        watched = gradcli("inspect net.py --input 4x8 --watch hidden --format json")
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(previous)
    assert undisturbed and watched.rows("tensors")["hidden"]["status"] == "ok"


def test_jacobians_agree_with_autograd(gradcli, net):
    torch.save(x := torch.randn(20, 8), "x.pt")
    kind = runpy.run_path("net.py")["Net"]
    torch.manual_seed(0)
    model = kind()
    jacobian = torch.autograd.functional.jacobian
    result = gradcli("jacobian net.py --input x.pt --wrt x --out j.npy")
    assert "too large" in result.out and numpy.array_equal(numpy.load("j.npy"), jacobian(model, x))
    result = gradcli("jacobian net.py --input x.pt --of hidden --wrt enc.bias --format json")
    expected = jacobian(lambda bias: (x @ model.enc.weight.T + bias).tanh(), model.enc.bias)
    assert torch.allclose(torch.tensor(result.json["values"]), expected, atol=1e-6)
    assert "limit" in gradcli("jacobian net.py --input 9000x8 --wrt x").err
    assert "no gradient flows" in gradcli("jacobian net.py --arg cut=true --input 1x8 --wrt x").out
    assert "u@23" in gradcli("jacobian --wrt u", CONFIGS / "stacks.yaml").err


def test_attributes_custom_outputs_and_paths_in_a_spec(gradcli, write):
    write(
        "net.py",
        """
        class Result:
            def __init__(self, logits): self.logits = logits
        class Net(nn.Linear):
            def forward(self, x):
                self.features = super().forward(x)
                return Result(3 * self.features)
        model = Net(2, 2)
        """,
    )
    write(
        "specs/s.yaml",
        "model: ../net.py\ninputs: [2]\nloss: sum\nwatch: [self.features, output, ../net.py:7]",
    )
    rows = gradcli("inspect specs/s.yaml --format json").rows("tensors")
    assert {name: row["grad"]["max"] for name, row in rows.items()} == {
        "self.features": 3,
        "net.py:7": 3,
        "output.logits": 1,
    }
    assert "roots" not in gradcli("inspect specs/s.yaml --watch root").err
