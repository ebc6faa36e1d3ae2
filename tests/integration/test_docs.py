"""The docs are true: their commands run, and print what is shown."""

import linecache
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
    "inspect resnet18": "all 62 parameters have gradients",
    "inspect configs/locals.yaml --watch wave": "it is not a leaf",
    "inspect configs/models/tagger.py": "mask=4x12:bool",
    "inspect configs/sequence.yaml --steps 20": "steps 0 to 20",
    "inspect timm:resnet18": r"starts?\sat\szero",
    "check configs/classifier.yaml configs": "passed  configs/sequence.yaml",
    "check configs/classifier.yaml": "passed: no findings; all 62 parameters",
    "check configs/models/vae.py": r"warning\[dead-term\]",
    "check configs/models/port.py": "passed: no findings",
    "check net.yaml": r"error\[detached\]",
    "check hf:distilbert": "passed: no findings; all 16 parameters",
    "check hf:configs/llama-7b": "all 291 parameters have gradients",
    "check configs/models/buggy.py": r"error\[detached\]",
    "diff configs/models/port.py": "the first difference is in the forward pass",
    "diff --run configs/models/resume.py --run": "the optimizer's state differs",
    "diff --run": "the runs agree",
    "run --fail-fast": r"error\[non-finite\]",
    "run --probe": "it fits one batch but not the data",
    "run configs/models/classifier.py": r"warning\[wrong-mode\]",
    "run --expect trains=head": r"error\[unregistered\]",
    "run": r"error\[stale-gradient\]",
    "diff configs/sequence.yaml": "11 parameters compared: 11 changed",
    "diff before.json@0": "11 parameters compared: 11 changed",
    "diff before.json after.json": "the same gradients",
    "show before.json --sort": r"(?m)^─+\n(.+ ok .+\n){5}update",
    "show before.json --out": "all 11 parameters have gradients",
    "init": "wrote net.yaml",
    "explain non-finite": "Broken:",
}
"""By its first words, what a command prints where the page does not show it."""


def code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(kind, block):
    """Each command in a code block, with the output shown beneath it."""
    found = []
    for line in block.splitlines():
        if match := COMMAND.fullmatch(line):
            found.append((shlex.split(match[1], comments=True), []))
        elif kind == "console":
            found[-1][1].append(line)
    return found


def apply_edit(block):
    """Make the change that a diff block shows, in the file that its first line names."""
    header, *lines = block.splitlines(keepends=True)
    path = Path(header.removeprefix("--- ").strip())
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    linecache.clearcache()


def check_command(gradcli, words, shown):
    folder = Path.cwd()
    result = gradcli("", *words)
    os.chdir(folder)  # a notebook runs in its own folder
    printed = result.out + result.err
    assert result.status == bool(re.search("^failed: ", printed, re.M)), (words, result.err)
    if shown:
        for excerpt in "\n".join(shown).split("\n...\n"):
            assert excerpt in printed
    else:
        pattern = next(text for start, text in PRINTS.items() if " ".join(words).startswith(start))
        assert re.search(pattern, printed), words
    for flag, name in pairwise(words):
        assert flag not in ("--out", "--tensorboard") or Path(name).stat().st_size


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(commands(*block) for block in code_blocks(page))],
    ids=lambda page: page.name,
)
def test_every_command_runs_and_prints_what_is_shown(gradcli, page, monkeypatch, in_process):
    shutil.copytree(ROOT / "configs", "configs")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    # Stand-ins for the hub, the endless loop and the debugger, which have tests of their own.
    if "hf:distilbert" in page.read_text():
        from transformers import GPT2Config

        config = GPT2Config(n_layer=1, n_embd=24, architectures=["GPT2LMHeadModel"])
        config.save_pretrained("distilbert/distilgpt2")
    monkeypatch.setattr("gradcli.cli.live.keep_running", lambda command, files: command())
    monkeypatch.setattr(sys, "breakpointhook", lambda: None)
    for kind, block in code_blocks(page):
        if block.startswith("--- "):
            apply_edit(block)
        for words, shown in commands(kind, block):
            check_command(gradcli, words, shown)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_exists(page):
    dead = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub("`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(link)
    assert dead == []


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []


def test_the_python_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)
    exec(code, {})
    assert "all 2 parameters have gradients" in capsys.readouterr().out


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
    files += [f"{path.as_posix()}/" for path in (ROOT / "tests").rglob("*")]
    named = re.findall(r"`([\w/]+(?:\.py|\.yaml|/))`", (ROOT / "docs/architecture.md").read_text())
    missing = [name for name in named if not any(f"/{name}" in file for file in files)]
    assert len(named) > 40 and missing == []
