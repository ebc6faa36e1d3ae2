"""An ordinary project needs no glue, and each error gives the next command."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradcli as api

MODEL = """
import dataclasses, enum, pydantic
class Norm(enum.Enum):
    LAYER = "layer"
@dataclasses.dataclass
class Head:
    classes: int = 3
@dataclasses.dataclass
class Config:
    width: int
    head: "Head | None" = None
    norm: Norm = Norm.LAYER
class Checked(pydantic.BaseModel):
    width: int
class Net(nn.Module):
    def __init__(self, config: Config, checked: "Checked | None" = None, act=None):
        super().__init__()
        assert config.norm is Norm.LAYER and (checked is None or checked.width == config.width)
        self.body, self.act = nn.Linear(8, config.width), act or nn.Identity()
        self.head = nn.Linear(config.width, (config.head or Head()).classes)
    def forward(self, x):
        return self.head(self.act(self.body(x)))
def loader(size):
    return torch.utils.data.DataLoader([{"x": torch.ones(8), "weight": 2.0}] * 9, size)
def loss(output, batch):
    return (output.sum(1) * batch["weight"]).sum()
"""


@pytest.fixture
def project(write):
    write("pkg/__init__.py", "")
    return write("pkg/model.py", MODEL)


def test_mappings_become_configs_and_targets_objects(gradcli, write, project):
    spec = """
    model: ../pkg/model.py:Net
    args:
      config: {width: 4, head: {classes: 2}, norm: layer}
      checked: {width: "5"}
      act: {_target_: torch.nn.PReLU, num_parameters: 5}
    batch: {_target_: ../pkg/model.py:loader, size: 3}
    loss: ../pkg/model.py:loss
    """
    write("specs/net.yaml", spec)
    rows = gradcli("inspect specs/net.yaml --arg config.width=5 --format json").rows()
    assert rows["act.weight"]["shape"] == [5] and rows["head.weight"]["shape"] == [2, 5]
    assert rows["head.bias"]["grad"]["max"] == 6


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("check pkg.model:Net --input 4x8", "--arg 'config={}'"),
        ("check pkg.model:Net --input 4x8 --arg config={}", "{width: VALUE}"),
        ("check pkg.model:Net --input 4x8 --arg config.widht=3", "did you mean `width`"),
        ("check pkg.model:Net --arg config.width=3 --batch {size:", "--batch"),
        ("run pkg/train.py 3", "`gradcli run -m pkg.train 3`"),
        ("check pkg.model:Net --input 1,024x8", "write 1024 or 1x024"),
        ("check pkg.model:Net --allow unusd:a", "did you mean `unused`"),
    ],
)
def test_an_error_gives_the_next_command(gradcli, write, project, line, advice, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    write("pkg/train.py", "from . import model")
    result = gradcli(line)
    assert result.status and advice in (
        result.err if "`" in advice[0] else " ".join(result.err.split())
    )


def test_init_writes_what_the_constructor_needs(gradcli, project):
    assert "  config: {width: null}\n" in gradcli("init pkg/model.py:Net").out


def test_a_tuple_in_a_spec_is_one_shape(gradcli, write, net):
    write("net.yaml", "model: net.py\ninputs: [(4, 8)]")
    assert gradcli("inspect net.yaml --format json").json["source"]["input"] == "x=4x8"


def test_a_checkpoint_with_a_config_opens_and_runs_no_code(gradcli, write, net, monkeypatch):
    source = """
    import dataclasses, pathlib
    pathlib.Path("imported").touch()
    @dataclasses.dataclass
    class Config:
        folder: pathlib.Path
    """
    write("settings.py", source)
    monkeypatch.syspath_prepend(".")
    import settings

    weights = nn.ModuleDict({"enc": nn.Linear(8, 8), "head": nn.Linear(8, 3)}).state_dict()
    torch.save({"model": weights, "config": settings.Config(Path("runs"))}, "last.pt")
    del sys.modules["settings"]
    os.remove("imported")
    assert gradcli("check net.py --input 4x8 --weights last.pt").status == 0
    assert not Path("imported").exists()


TASK = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.enc, self.head = nn.Linear(8, 8), nn.Linear(8, 1)
    def forward(self, x):
        return self.enc(x)
    def training_step(self, batch, index):
        x, y = batch
        self.log("loss", loss := (self.head(self(x)) - y).square().mean())
        return {"loss": loss}
def data():
    return torch.randn(4, 8), torch.randn(4, 1)
"""


@pytest.mark.parametrize("flags", ["--input 4x8 --target 4x1", "--batch task.py:data"])
def test_a_lightning_module_runs_its_training_step(gradcli, write, flags):
    write("task.py", TASK)
    result = gradcli(f"check task.py:Task {flags} --format json")
    assert result.status == 0 and result.rows()["head.weight"]["status"] == "ok"


def test_a_training_step_that_cannot_take_the_inputs_says_so(gradcli, write):
    write("task.py", TASK)
    assert "`training_step` was not run" in gradcli("check task.py:Task --input 4x8").out


def test_an_expectation_of_the_output_says_how_to_reach_forward(gradcli, write):
    write("task.py", TASK)
    line = "check task.py:Task --batch task.py:data --expect independent=0"
    assert "add --loss sum" in gradcli(line).err
    assert gradcli(f"{line} --loss sum --allow unused:head").status == 0


ALLOWED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.head = nn.Linear(8, 8), nn.Linear(8, 1)
    def forward(self, x):
        return self.head(self.enc(x).detach())  {comment}
if __name__ == "__main__":
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("command", ["check {} m.py:Net --input 2x8", "run {} m.py"])
@pytest.mark.parametrize(
    ("comment", "flag", "reason"),
    [
        ("# gradcli: allow detached a linear probe", "", "a linear probe"),
        ("# noqa  # GRADCLI:allow unused, Detached", "", "by a comment on this line"),
        ("", "--allow detached:enc.*", "detached for `enc.*`"),
        ("", "--allow detached:*", "detached"),
        ("# gradcli: allow unused", "--allow unused:enc.*", None),
    ],
)
def test_a_finding_is_accepted_in_one_way(gradcli, write, command, comment, flag, reason):
    write("m.py", ALLOWED.format(comment=comment))
    result = gradcli(command.format(f"--out r.json {flag}"))
    found = json.loads(Path("r.json").read_text())["findings"][0]
    assert (result.status, found.get("allowed")) == (int(not reason), reason)
    assert ("1 allowed" in result.out + result.err) == bool(reason)


def test_the_api_accepts_it_too():
    class Net(nn.Linear):
        def forward(self, x):
            return x * self.bias.detach() + self.weight.sum()  # gradcli: allow detached

    assert api.assert_gradients(Net(2, 2), torch.ones(2)).findings[0].allowed
    model = nn.ModuleDict({"idle": nn.Linear(2, 2), "used": nn.Linear(2, 2)})
    model.forward = model["used"].forward
    api.assert_gradients(model, torch.ones(2), allow=["unused:idle"])


def test_the_api_raises_its_own_error():
    assert "assert_gradients" in dir(api)
    with pytest.raises(api.GradcliError, match="gradcli check"):
        api.assert_gradients("spec.yaml")
    with (
        pytest.raises(api.GradcliError, match="the model is a list"),
        api.record([nn.Linear(1, 1)]),
    ):
        pass


WORDS = """
import functools
def logged(function):
    return functools.wraps(function)(lambda *args: function(*args))
class Scorer(nn.Linear):
    @torch.no_grad()
    @logged
    def forward(self, x):
        return super().forward(x)
class Net(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.enc = way, nn.Linear(8, 8)
        self.part = {
            "optional": nn.Linear(8, 8), "decorated": Scorer(8, 8), "dropout": nn.Linear(8, 8),
            "experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(8)),
            "padding": nn.Embedding(3, 8, padding_idx=0), "code": nn.Embedding(1, 8), "softmax": nn.Linear(8, 8),
        }[way]
    def described(self, pixels):
        return self.part(pixels)
    def forward(self, x, pixels=None):
        h = self.enc(x)
        if self.way == "experts":
            return self.part[int(h[0].argmax())](h)
        if self.way == "padding":
            return h + self.part(torch.zeros(2, dtype=torch.long))
        if self.way == "code":
            return h + (self.part.weight - h).detach()
        if self.way == "dropout":
            return h + nn.functional.dropout(self.part(x), 0.9999)
        if self.way == "softmax":
            scores = self.part(x)[..., None].masked_fill(x[..., None] > 0, -torch.inf)
            return h * scores.softmax(-1).nan_to_num()[..., 0]
        if self.way == "decorated":
            return h + self.part(x)
        return h if pixels is None else h + self.described(pixels)
"""


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("optional", "add `--input pixels=SHAPE`"),
        ("experts", "no row of this batch was routed there"),
        ("softmax", "over a dimension of size 1"),
        ("padding", "is its `padding_idx`"),
        ("code", "gives its gradient to the other operand"),
        ("dropout", "at a `p` of 0.9999"),
        ("decorated", "@torch.no_grad()"),
    ],
)
def test_the_real_cause_is_given(gradcli, write, way, words):
    write("m.py", WORDS)
    result = gradcli(f"check m.py:Net --arg way={way} --input 2x8 --fail-on warning")
    assert result.status == 1 and words in result.out


LOOP = """
import os, signal, sys
model = nn.Linear(8, 2)
for _ in range({steps}):
    model(torch.ones(8)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step(), model.zero_grad()
{end}
"""
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@needs_full_device
def test_one_file_that_cannot_be_written_loses_nothing_else(gradcli, write, net):
    os.symlink("/dev/full", "full.md")
    write("train.py", LOOP.format(steps=2, end="sys.exit(3)"))
    result = gradcli("run --out full.md --out r.json train.py")
    assert result.status == 3 and "cannot write" in result.err and Path("r.json").exists()
    gradcli("inspect net.py --input 4x8 --out a.json --save-grads")
    dump = Path("a.safetensors").read_bytes()
    os.remove("a.json"), os.symlink("/dev/full", "a.json")
    assert gradcli("inspect net.py --input 4x8 --seed 1 --out a.json --save-grads").status == 2
    assert Path("a.safetensors").read_bytes() == dump


@needs_full_device
def test_a_full_stdout_is_a_short_error(gradcli, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        result = gradcli("explain detached")
    assert result.status == 2 and "No space left" in result.err and "Traceback" not in result.err


def test_a_script_that_dies_early_leaves_the_old_report(gradcli, write):
    write("train.py", LOOP.format(steps=0, end="raise ValueError"))
    Path("r.json").write_text("earlier")
    assert gradcli("run --out r.json train.py").status == 1
    assert Path("r.json").read_text() == "earlier"


def test_a_periodic_save_is_not_complete_and_a_closed_stderr_is_no_crash(
    gradcli, write, monkeypatch
):
    monkeypatch.setattr(sys, "stderr", open(2, "w", closefd=False))  # noqa: SIM115
    end = """
import time
deadline = time.monotonic() + 30
while not os.path.exists("r.json") and time.monotonic() < deadline:  # a thread writes it
    time.sleep(0.05)
print(open("r.json").read())
sys.stderr.close()
"""
    write("train.py", LOOP.format(steps=2, end=end))
    result = gradcli("run --out r.json train.py")
    assert result.status == 0 and not result.json["complete"] and "passed" in result.err


def test_a_large_file_that_is_no_report_is_not_read(gradcli, monkeypatch):
    with open("big.json", "wb") as file:
        file.truncate(1 << 30)
    monkeypatch.delattr("gradcli.report.codec.read_text")
    assert "not a gradcli report" in gradcli("show big.json").err


def test_nested_activations(gradcli, write):
    source = """
    model = nn.Sequential(nn.Linear(8, 2))
    x = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=torch.jagged)
    model(x).values().sum().backward()
    """
    write("train.py", source)
    assert gradcli("run --activations --out r.json train.py").status == 0
    (row,) = json.loads(Path("r.json").read_text())["steps"][0]["tensors"]
    assert row["grad"]["norm"] == pytest.approx(10**0.5)


@pytest.mark.parametrize("format", ["table", "csv", "markdown", "github"])
def test_no_name_starts_a_workflow_command(gradcli, write, format):
    source = """
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_parameter("a\\n::warning::b", nn.Parameter(torch.ones(1)))
    """
    write("m.py", source)
    assert not re.search(
        r"(?m)^\s*::warning", gradcli(f"inspect m.py --input 2x2 --format {format}").out
    )


def test_every_sarif_result_has_a_place_in_the_repository(gradcli, write):
    source = """
    import transformers
    def build():
        config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9)
        return transformers.BertModel(config)
    """
    write("m.py", source)
    flags = "--input 2x4:int64:1..9 --output last_hidden_state --allow nothing --format sarif"
    results = gradcli(f"check m.py:build {flags}").json["runs"][0]["results"]
    files = [r["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] for r in results]
    assert files == ["m.py"] * 2 and "at transformers/models/bert" in results[0]["message"]["text"]


def test_a_module_under_two_names_is_one_line():
    layer = nn.Linear(2, 2)
    lines = repr(api.inspect(nn.Sequential(layer, layer), torch.ones(2))).splitlines()
    assert [line for line in lines if line.startswith("tied")] == ["tied weights: 0 = 1"]


def test_a_checkpoint_of_a_larger_or_smaller_model(gradcli, write, net):
    write("whole.py", "from net import Net\ndef build():\n    return nn.Sequential(Net())")
    own = runpy.run_path("net.py")["Net"]().state_dict()
    torch.save(
        {f"net.{key}": each for key, each in own.items()} | {"betas": torch.ones(3)}, "large.pt"
    )
    torch.save(own, "own.pt")
    large, plain = (
        gradcli(f"inspect net.py:Net --input 2x8 --format json --weights {n}.pt")
        for n in ("large", "own")
    )
    assert large.rows() == plain.rows() and "only `net.*` was loaded" in str(large.json["skipped"])
    assert "fits `0` alone" in gradcli("check whole.py:build --input 2x8 --weights own.pt").err
