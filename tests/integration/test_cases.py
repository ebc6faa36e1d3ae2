"""Every case under tests/cases gets its verdict, in the stored words."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

CASES = Path(__file__).parents[1] / "cases"
MEASURED = re.compile(r"(?<![\w.])-?\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)(?!\.?\w)")
PRINT_RESULTS = """
import torch
_models = [value for value in list(globals().values()) if isinstance(value, torch.nn.Module)]
print([p.tolist() for model in _models for p in model.parameters()], torch.rand(1).item())
"""


def programs(name):
    paths = sorted(CASES.glob(f"*/*/{name}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


@pytest.fixture
def check(gradcli, request):
    """Run a program's own command on a copy of it, and compare what is printed with its record."""

    def check(path, appended=""):
        source = path.read_text()
        if "torch.jit.script" in source and not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript compiler")
        Path(path.name).write_text(source + appended)
        _, command, *words = shlex.split(source.splitlines()[0].strip('"'))
        result = gradcli(f"{command} --fail-on warning --out report.json", *words)
        shown = gradcli("show report.json --fail-on warning").out
        printed = shown[
            re.search(
                r"^(\w+\[.+\]|note|learning|passed|failed):|^no findings|^\d+ \w+.*;",
                shown,
                re.M,
            ).start() :
        ]
        printed = re.sub(r"(?m)^  note: .*", lambda note: MEASURED.sub("#", note[0]), printed)
        printed = re.sub(r"(?m)^learning: .*\n", "", printed)  # short runs are near its thresholds
        if "# The counts vary" in source:  # between machines, or releases of torch
            printed = re.sub(r"\b\d+(?=, | of | more| and )|\d+(?= of )", "#", printed)
        stored = path.with_suffix(".txt")
        if request.config.getoption("--store"):
            stored.write_text(printed)
        assert printed == stored.read_text()
        return result, json.loads(Path("report.json").read_text())

    with torch.enable_grad():  # some programs leave gradients off
        yield check
    torch.compiler.reset()


@programs("bad.py")
def test_the_bug_is_found_at_its_line(check, path):
    result, report = check(path)
    marks = {
        (number, words[0]): words[1:]
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if (words := line.partition("# finds:")[2].split())
    }
    alarms = [found for found in report["findings"] if found["severity"] != "info"]
    places = [(found["location"] and found["location"]["line"], found["code"]) for found in alarms]
    assert result.status == 1 and marks
    assert sorted(places, key=str) == sorted(marks, key=str)
    for place, found in zip(places, alarms):
        assert set(marks[place]) <= {*found["subjects"], f"@{found['step']}"}
    labels = re.findall(r"^(?:error|warning)\[", result.out + result.err, re.M)
    live = len(alarms) * path.read_text().startswith('"""gradcli run')
    assert len(alarms) <= len(labels) <= len(alarms) + live, "as it comes, and at the end"


@programs("good.py")
def test_correct_code_is_silent_and_undisturbed(check, path, capfd):
    is_script = path.read_text().startswith('"""gradcli run')
    result, report = check(path, PRINT_RESULTS * is_script)
    assert result.status == 0, (report["findings"], report["skipped"], result.err[-600:])
    assert "warning[" not in result.err and "error[" not in result.err
    if is_script:
        torch.compiler.reset()
        runpy.run_path(path.name, run_name="__main__")
        assert capfd.readouterr().out == result.out
