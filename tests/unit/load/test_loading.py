import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

TENSORS = json.loads((Path(__file__).parents[2] / "data/torchvision-tensors.json").read_text())


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        "googlenet",
        "efficientnet_b0",
        "quantized_shufflenet_v2_x0_5",
        "lraspp_mobilenet_v3_large",
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        "mc3_18",
        "raft_small",
    ],
)
def test_one_torchvision_model_per_family(gradcli, name, monkeypatch):
    monkeypatch.setattr("torch.hub.download_url_to_file", lambda *a, **k: pytest.fail("a download"))
    result = gradcli(f"check {name} --format json")
    assert result.status == 0 and len(result.rows()) == TENSORS[name]


def test_an_unused_output_is_named(gradcli):
    result = gradcli("check googlenet --output logits --format json")
    notes = " ".join(note for found in result.json["findings"] for note in found["notes"])
    assert result.findings == [("dead-end", "error")] * 2
    assert "`output.aux_logits1`" in notes and "`output.aux_logits2`" in notes


@pytest.mark.parametrize(
    "model", ["pkg/nets.py:Net", "pkg/nets.py:build", "pkg/nets.py:one", "pkg.nets:build"]
)
def test_model_forms_and_imports(gradcli, write, model):
    write("pkg/__init__.py", "")
    write("pkg/sizes.py", "WIDTH = 5")
    write(
        "pkg/nets.py",
        """
        from .sizes import WIDTH
        class Net(nn.Linear):
            def __init__(self): super().__init__(8, WIDTH)
        def build(): return Net()
        one = Net()
        """,
    )
    assert gradcli(f"inspect {model} --input 4x8 --format json").rows()["bias"]["shape"] == [5]


@pytest.mark.parametrize(
    "save",
    [
        lambda state: torch.save(state, "w.pt"),
        lambda state: torch.save(
            {"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}}, "w.pt"
        ),
        lambda state: torch.save(
            {"state_dict": {f"net._orig_mod.{k}": v for k, v in state.items()}}, "w.pt"
        ),
        lambda state: save_file(state, "w.safetensors"),
    ],
)
def test_weights_load(gradcli, net, save):
    state = runpy.run_path("net.py")["Net"]().state_dict()
    state["head.weight"].zero_()
    state["head.bias"].fill_(2)
    save(state)
    result = gradcli(
        "inspect net.py --input 4x8 --loss sum --format json --weights", next(Path().glob("w.*"))
    )
    assert result.json["steps"][0]["loss"] == 24


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_weights_never_run_code_and_must_fit(gradcli, net):
    torch.save({"enc.weight": Trap()}, "evil.pt")
    assert "pickled" in gradcli("check net.py --input 4x8 --weights evil.pt").err
    assert not Path("ran").exists()
    torch.save({"enc.weight": torch.ones(2), "extra": torch.ones(1)}, "other.pt")
    error = gradcli("check net.py --input 4x8 --weights other.pt").err
    assert all(word in error for word in ("`head.bias`", "`extra`", "enc.weight: 2, not 8x8"))


@pytest.mark.parametrize(
    "source",
    [
        "def data(): return X, Y",
        "def data(): return {'x': X, 'label': Y, 'index': 7}",
        "data = torch.utils.data.TensorDataset(X, Y)",
        "data = torch.utils.data.DataLoader(list(zip(X, Y)), batch_size=4)",
    ],
)
def test_batch_forms(gradcli, net, write, source):
    write("data.py", f"X, Y = torch.ones(4, 8), torch.tensor([0, 1, 2, 0])\n{source}")
    header = gradcli("check net.py --batch data.py:data --loss cross_entropy --format json").json[
        "source"
    ]
    assert (header["input"], header["target"]) == ("x=4x8", "4:int64")


FILES = {
    "exits.py": "import sys\nsys.exit(3)",
    "parses.py": "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()",
    "typo.py": "def f(:",
    "two.py": "class A(nn.Module): pass\nclass B(nn.Module): pass",
    "embed.py": "model = nn.Sequential(nn.Embedding(7, 2))",
    "empty.py": "model = nn.ReLU()",
    "lost.yaml": "seed: 1\nmodel: net.py:Nett",
}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("resnet81", ["`resnet18`"]),
        ("resnet18 --weights IMAGENET1K_V9", ["`IMAGENET1K_V1`"]),
        ("lost.yaml", ["lost.yaml:2", "`Net`"]),
        ("nett.py", ["no such file", "`net.py`"]),
        ("no.such:Net", ["no module named"]),
        ("two.py", ["`A` and `B`"]),
        ("exits.py", ["sys.exit", "exits.py:4", "__main__"]),
        ("parses.py", ["parses command-line arguments"]),
        ("typo.py", ["SyntaxError", "typo.py:3"]),
        ("net.py", ["no input given", "forward(x)"]),
        ("net.py --arg widht=3", ["`width`"]),
        ("net.py --input 4x9", ["net.py:11", "`enc` (Linear) was given 4x9"]),
        ("net.py --input 4x8 --input 4", ["the model takes (x)"]),
        ("net.py --input 4x8 --loss cross_entropy", ["--target 4:int64:0..3"]),
        ("net.py --input 4x8 --output logits", ["no `logits`"]),
        ("net.py --input 999999x999999x999", ["GiB"]),
        ("net.py --input 4x8 --device cuda:99", ["cuda"]),
        ("net.py --input 4x8 --steps 1 --optimizer adamm", ["`adam`"]),
        ("net.py --input 4x8 --format xml", ["--format"]),
        ("net.py --input 4x8 --out nowhere/r.json", ["no folder"]),
        ("embed.py --input 4", ["SHAPE:int64:0..7"]),
        ("empty.py:model --input 4", ["no parameters"]),
        ("resnet18 --input 1x3x32x32", ["`layer4.0.bn1`", "batch of 2"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(gradcli, net, write, command, words):
    for name, text in FILES.items():
        write(name, text)
    result = gradcli(f"check {command} --out report.json")
    assert (result.status, result.out) == (2, "")
    assert all(word.lower() in result.err.lower() for word in words), result.err
    assert "Traceback" not in result.err and "gradcli/" not in result.err
    assert not list(Path().glob("*.json")) and not list(Path().glob(".*"))
