"""`%%gradcli` in a real kernel, and `gradcli run` of a saved notebook."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

CLASS = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 1)
    def forward(self, x):
        return self.b(self.a(x){})
"""
SETUP = "%load_ext gradcli\nimport torch, gradcli\nfrom torch import nn"
BUILD = "torch.manual_seed(0); model = Net()"
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
LOOP = """for step in range(12):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
"""
WATCHED = "%%gradcli\n" + LOOP
PATCHES = (
    "[torch.Tensor.backward, nn.Module._call_impl, nn.Module.__setattr__, torch.autograd.grad]"
)
CELLS = {
    "setup": f"{SETUP}\nbefore = {PATCHES}",
    "class": CLASS.format(".detach()"),
    "build": BUILD,
    "optimizer": OPTIMIZER,
    "broken": WATCHED,
    "fixed class": CLASS.format(""),
    "stale class": WATCHED,
    "build again": BUILD,
    "stale optimizer": WATCHED,
    "new optimizer": OPTIMIZER,
    "same class": "# only a comment is new\n" + CLASS.format(""),
    "healthy": WATCHED + "step",
    "interrupted": WATCHED + "    if step == 3: signal.raise_signal(signal.SIGINT)",
    "own line": "%%gradcli --fail-fast\nx = torch.ones(4)\n\n(model(x) - 9).sqrt().sum().backward()",
    "bad flag": "%%gradcli --trace-step soon\nraise SystemError",
    "record": "with gradcli.record() as recording:\n    exec(LOOP)\nrecording",
    "patches": f"before == {PATCHES} and not torch._C._len_torch_function_stack()",
}
CELLS["setup"] += f"\nimport signal\nLOOP = {LOOP!r}"


def notebook_of(sources):
    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What each cell shows, from one kernel."""
    notebook, home = notebook_of(CELLS.values()), tmp_path_factory.mktemp("kernel")
    environment = os.environ | {"IPYTHONDIR": str(home)}
    NotebookClient(notebook, allow_errors=True, timeout=120).execute(env=environment, cwd=home)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells)}


def shown(outputs, form="text/plain"):
    return "".join(each.get("data", {}).get(form, "") for each in outputs)


def test_a_finding_is_shown_once_below_the_cell_with_its_cell_and_line(outputs):
    for form in ("text/plain", "text/html"):
        text = shown(outputs["broken"], form)
        assert text.count("error[detached]") == 1 and "In[2]:6" in text
    assert "In[14]:4" in shown(outputs["own line"])


def test_an_instance_of_a_redefined_class_is_named(outputs):
    text = shown(outputs["stale class"])
    assert "warning[stale-class]" in text and "In[6]:5" in text


def test_an_optimizer_of_an_earlier_model_is_named(outputs):
    text = shown(outputs["stale optimizer"])
    assert "error[not-in-optimizer]" in text and "rerun the cell that creates the optimizer" in text
    assert "stale-class" not in text


def test_a_healthy_cell_passes_and_keeps_its_value(outputs):
    assert "passed: no findings; all 4 parameters" in shown(outputs["healthy"])
    assert outputs["healthy"][-1].data["text/plain"] == "11"


def test_an_interrupt_gives_the_report_so_far(outputs):
    assert "cut short after 4 steps" in shown(outputs["interrupted"])
    assert outputs["interrupted"][-1].ename == "KeyboardInterrupt"


def test_a_bad_flag_does_not_run_the_cell(outputs):
    assert "names no step" in str(outputs["bad flag"]) and "SystemError" not in str(
        outputs["bad flag"]
    )


def test_record_needs_no_model_and_displays_as_its_report(outputs):
    assert "passed: no findings; all 4 parameters" in shown(outputs["record"], "text/html")


def test_no_patch_is_left(outputs):
    assert shown(outputs["patches"]) == "True"


@pytest.mark.parametrize("encoding", [pytest.param("utf-8", marks=pytest.mark.thorough), "utf-16"])
def test_a_saved_notebook_runs_and_is_left_unchanged(encoding):
    cells = [SETUP, "!echo from a shell", "\n" + CLASS.format(".detach()"), BUILD, OPTIMIZER]
    notebook = notebook_of([*cells, "%%time\n" + LOOP])
    notebook.cells.insert(1, nbformat.v4.new_markdown_cell("# no code"))
    Path("My Notebook.IPYNB").write_bytes(saved := nbformat.writes(notebook).encode(encoding))
    command = [sys.executable, "-m", "gradcli", "run", "--out", "r.json", "My Notebook.IPYNB"]
    result = subprocess.run(command, capture_output=True, text=True)
    (found,) = json.loads(Path("r.json").read_text())["findings"]
    assert (result.returncode, result.stdout.strip()) == (1, "from a shell")
    place = found["location"]
    assert (place["file"], place["cell"], place["line"]) == ("My Notebook.IPYNB", 3, 7)
    assert "My Notebook.IPYNB:cell 3:7" in result.stderr
    assert Path("My Notebook.IPYNB").read_bytes() == saved


def test_a_damaged_notebook_and_a_missing_ipython_are_explained(gradcli, monkeypatch):
    Path("cut.ipynb").write_text('{"cells": [')
    assert "is not a notebook, or is damaged" in gradcli("run cut.ipynb").err
    Path("whole.ipynb").write_text(nbformat.writes(notebook_of(["1"])))
    monkeypatch.setitem(sys.modules, "IPython", None)
    result = gradcli("run whole.ipynb")
    assert result.status == 2 and "pip install ipython" in result.err
