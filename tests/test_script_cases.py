import json
import runpy
from pathlib import Path

import pytest
import torch
from casefile import assert_diagnosed, read_cases

CASES = read_cases("scripts.txt")
PRELUDE = """
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)
    def forward(self, x):
        return self.head(self.body(x).tanh())
x = torch.randn(16, 4)
y = x[:, :1] - x[:, 1:2]
def mse(model):
    return F.mse_loss(model(x), y)
"""
EPILOGUE = """
models = [value for value in list(globals().values()) if isinstance(value, nn.Module)]
print([p.tolist() for model in models for p in model.parameters()], torch.rand(1).item())
"""


@pytest.fixture(autouse=True)
def _gradients_back_on():
    with torch.enable_grad():
        yield
    torch.compiler.reset()


def run(gradcli, source):
    Path("train.py").write_text(source)
    result = gradcli("run --fail-on warning --out report.json train.py")
    return result, json.loads(Path("report.json").read_text())


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.has_bug], ids=lambda case: case.name
)
def test_the_bug_is_found_at_its_line(gradcli, case):
    source = case.source(buggy=True, prelude=PRELUDE)
    result, report = run(gradcli, source)
    assert result.status == 1, result.err
    assert_diagnosed(source, report)
    assert result.err.count(f"[{report['findings'][0]['code']}]") == 1


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_correct_script_is_silent_and_undisturbed(gradcli, case, capfd):
    result, report = run(gradcli, case.source(buggy=False, prelude=PRELUDE) + EPILOGUE)
    assert result.status == 0, (report["findings"], report["skipped"], result.err[-600:])
    assert "warning[" not in result.err and "error[" not in result.err
    torch.compiler.reset()
    runpy.run_path("train.py", run_name="__main__")
    assert capfd.readouterr().out == result.out
