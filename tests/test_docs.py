"""The docs are true: their commands run, and print what is shown."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradcli.render.explain import findings_page
from gradcli.report.catalogue import catalogue

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"(?:\$ | +- run: | +entry: |scripts/|torchrun .* -m )?gradcli (.*)")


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
        buggy = words[0] in ("check", "run") and re.search("buggy|train.py|net.yaml", str(words))
        assert result.status == bool(buggy), (words, result.err)
        assert "\n".join(shown) in result.out + result.err


def test_the_python_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)
    exec(code, {})
    assert "2 parameters, all ok" in capsys.readouterr().out


def test_the_findings_page_is_the_catalogue():
    assert (ROOT / "docs/findings.md").read_text() == findings_page(), "run scripts/findings-page"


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
