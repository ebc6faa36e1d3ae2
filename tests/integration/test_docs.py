"""The docs are true: their commands run, and print what is shown."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from gradcli.report.catalogue import catalogue

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"(?:\$ | +- run: | +entry: |scripts/|torchrun .* -m )?gradcli (.*)")
PRINTS = {
    "inspect resnet18 --input": "62 parameters, all ok",
    "inspect resnet18 --out": "layer4.1.bn2.bias",
    "inspect configs/locals.yaml --watch wave": "it is not a leaf",
    "inspect configs/models/tagger.py": "mask=4x12:bool",
    "inspect configs/sequence.yaml --steps 20": "steps 0 to 20",
    "inspect timm:resnet18": "starts? at zero",
    "check configs/classifier.yaml configs": "passed  configs/sequence.yaml",
    "check configs/classifier.yaml": "passed: no findings; 62 parameters",
    "check configs/models/vae.py": r"warning\[dead-term\]",
    "check net.yaml": r"error\[detached\]",
    "check hf:distilbert": "passed: no findings; 16 parameters",
    "check hf:configs/llama-7b": "291 parameters, all ok",
    "check configs/models/buggy.py": r"error\[detached\]",
    "diff configs/models/port.py": "they part in forward",
    "run --fail-fast": r"error\[non-finite\]",
    "run": r"error\[stale-gradient\]",
    "diff configs/sequence.yaml": "of 11 parameters: 11 changed",
    "diff before.json@0": "of 11 parameters: 11 changed",
    "diff before.json after.json": "the same gradients",
    "diff report.json@0": "of 4 parameters: 4 changed",
    "show before.json --sort": r"(?m)^─+\n(.+ ok .+\n){5}\n",
    "show before.json --out": "11 parameters, all ok",
    "init": "wrote net.yaml",
    "explain non-finite": "Broken:",
}
"""By its first words, what a command prints where the page does not show it."""


def commands(page):
    """Each command in a code block, with the output shown beneath it."""
    found = []
    for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        for line in block.splitlines():
            if match := COMMAND.fullmatch(line):
                found.append((shlex.split(match[1], comments=True), []))
            elif kind == "console":
                found[-1][1].append(line)
    return found


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_every_command_runs_and_prints_what_is_shown(gradcli, page, monkeypatch):
    import transformers

    shutil.copytree(ROOT / "configs", "configs")
    monkeypatch.setenv("COLUMNS", "80")
    # Stand-ins for the hub and the endless loop. test_processes.py has the loop, and torchrun.
    transformers.GPT2Config(
        n_layer=1, n_embd=24, architectures=["GPT2LMHeadModel"]
    ).save_pretrained("distilbert/distilgpt2")
    monkeypatch.setattr("gradcli.cli.live.keep_running", lambda command, files: command())
    for words, shown in commands(page):
        result = gradcli("", *words)
        buggy = words[0] in ("check", "run") and re.search(
            "buggy|train.py|/late.py|net.yaml", str(words)
        )
        assert result.status == bool(buggy), (words, result.err)
        if shown:
            assert "\n".join(shown) in result.out + result.err
        else:
            pattern = next(
                text for start, text in PRINTS.items() if " ".join(words).startswith(start)
            )
            assert re.search(pattern, result.out + result.err), words
        for flag, name in pairwise(words):
            assert flag != "--out" or Path(name).stat().st_size


def test_the_python_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)
    exec(code, {})
    assert "2 parameters, all ok" in capsys.readouterr().out


def test_the_findings_page_is_the_catalogue():
    page = runpy.run_path(ROOT / "scripts/findings-page")["findings_page"]()
    assert (ROOT / "docs/findings.md").read_text() == page, "run scripts/findings-page"


def test_the_flags_page_is_the_command_line():
    page = runpy.run_path(ROOT / "scripts/flags-page")["flags_page"]()
    assert (ROOT / "docs/flags.md").read_text() == page, "run scripts/flags-page"


@pytest.mark.parametrize(
    "entry", [e for e in catalogue().values() if e.example], ids=lambda e: e.code
)
def test_each_example_shows_its_finding_and_its_fix(gradcli, write, entry):
    command = entry.command.removeprefix("gradcli ")
    assert entry.summary.split()[-1] in gradcli(f"explain {entry.code}").out
    write("example.py", entry.broken)
    broken = gradcli(command)
    assert broken.status == 1 and f"[{entry.code}]" in broken.out + broken.err
    write("example.py", entry.fixed)
    assert gradcli(command).status == 0


@pytest.mark.parametrize(
    "spec", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_each_config_works(gradcli, spec):
    assert gradcli("check", spec).status == (spec.stem == "buggy")


def test_version_and_completion(gradcli):
    assert re.fullmatch(r"gradcli \d+\.\d+\.\d+\n", gradcli("--version").out)
    words = {
        "_GRADCLI_COMPLETE": "complete_bash",
        "COMP_WORDS": "gradcli check --fail",
        "COMP_CWORD": "2",
    }
    done = subprocess.run(
        [sys.executable, "-m", "gradcli"], env=os.environ | words, capture_output=True
    )
    assert done.stdout.split() == [b"--fail-on"]


def test_every_file_that_the_architecture_names_exists():
    files = [path.as_posix() for path in (ROOT / "gradcli").rglob("*")] + ["/render/NAME.py"]
    files += [path.as_posix() for path in (ROOT / "tests").glob("*.py")]
    named = re.findall(r"`([\w/]+(?:\.py|\.yaml|/))`", (ROOT / "docs/architecture.md").read_text())
    missing = [name for name in named if not any(f"/{name}" in file for file in files)]
    assert len(named) > 40 and missing == []
