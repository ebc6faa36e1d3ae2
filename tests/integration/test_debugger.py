"""`--pdb` stops in the user's frame, at the line of the first error."""

import os
import subprocess
import sys

import pytest

MODEL = """
class Net(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.a, self.b, self.fault = nn.Linear(4, 4), nn.Linear(4, 1), fault
    def forward(self, x):
        for turn in range(3):
            hidden = self.a(x).sigmoid()
            root = (hidden - 9 * (self.fault == "nan" and turn == 1)).sqrt()
            x = root.detach() if self.fault == "detach" else root
        if self.fault == "in-place":
            x.mul_(2)
        return self.b(x)
"""
LOOP = """
import sys
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(140):
    model.fault = sys.argv[1] if step >= int(sys.argv[2]) else ""
    if model.fault != "stale":
        optimizer.zero_grad()
    output = model(torch.randn(8, 4))
    loss = (output.square() - 9 * (model.fault == "loss")).abs().mul(1 - 2 * (model.fault == "loss")).sqrt().mean()
    loss.backward()
    optimizer.step()
print("the end")
"""


@pytest.fixture
def stops(monkeypatch):
    """The line and the variables of each frame that `breakpoint` is called from."""
    found = []

    def hook():
        frame = sys._getframe(1)
        found.append((frame.f_lineno, frame.f_code.co_name, dict(frame.f_locals)))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return found


@pytest.mark.parametrize("command", ["inspect", "check"])
@pytest.mark.parametrize(("fault", "line"), [("nan", 10), ("detach", 11), ("in-place", 13)])
def test_one_pass(gradcli, write, stops, command, fault, line):
    write("net.py", MODEL)
    gradcli(f"{command} net.py:Net --arg fault={fault} --input 8x4 --pdb")
    ((number, function, variables),) = stops
    assert (number, function) == (line, "forward") and variables["hidden"].shape == (8, 4)
    assert fault != "nan" or variables["turn"] == 1


@pytest.mark.parametrize(
    ("fault", "step", "line", "name"),
    [
        ("nan", 0, 10, "hidden"),
        ("nan", 130, 10, "hidden"),
        ("loss", 130, 24, "output"),
        ("detach", 0, 11, "root"),
        ("stale", 0, 25, "loss"),
    ],
)
def test_a_script_is_stopped(gradcli, write, stops, fault, step, line, name):
    write("train.py", MODEL + LOOP)
    result = gradcli(f"run --pdb train.py {fault} {step}")
    ((number, _, variables),) = stops
    assert (result.status, number) == (1, line) and variables[name].numel()
    assert "the end" not in result.out


def test_a_healthy_script_runs_to_its_end(gradcli, write, stops):
    write("train.py", MODEL + LOOP)
    result = gradcli("run --pdb --fail-on warning train.py none 0")
    assert (result.status, result.out, stops) == (0, "the end\n", [])


def test_no_line_to_stop_at_is_said(gradcli, write, stops):
    write("net.py", MODEL)
    result = gradcli("check net.py:Net --input 8x4 --expect frozen=a --pdb")
    assert stops == [] and "has no line to stop at" in result.out


@pytest.mark.parametrize(
    ("setting", "text"),
    [("", "(Pdb) 1\n"), pytest.param("0", "PYTHONBREAKPOINT is 0", marks=pytest.mark.thorough)],
)
def test_the_real_debugger(write, setting, text):
    write("train.py", MODEL + LOOP)
    result = subprocess.run(
        [sys.executable, "-m", "gradcli", "run", "--pdb", "train.py", "nan", "2"],
        input="p turn\nup\np step\n",
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONBREAKPOINT": setting},
    )
    assert result.returncode == 1 and text in result.stdout + result.stderr
    assert setting or ("train.py(10)forward()" in result.stdout and "(Pdb) 2\n" in result.stdout)
