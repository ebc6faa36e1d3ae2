"""Read the cases under tests/cases. Each file's first lines explain its notation."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

IMPORTS = """\
import copy, math, random
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
"""
CLASS = """\
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)"""


@dataclass
class Case:
    name: str
    flags: list
    lines: list

    @property
    def has_bug(self):
        return any(line.startswith(("-", "+")) for line in self.lines)

    def source(self, buggy, prelude=""):
        result, indent = [*IMPORTS.splitlines(), *prelude.splitlines()], ""
        for line in self.lines:
            if line in ("init:", "forward:"):
                result += [] if indent else CLASS.splitlines()
                result += ["    def forward(self, x):"] * (line == "forward:")
                indent = "    "
            elif not line.startswith("+" if buggy else "-"):
                result.append(indent + (line[1:] if line.startswith(("-", "+", " ")) else line))
        return "\n".join(result) + "\n"


def read_cases(name):
    _, *blocks = re.split(
        r"^=== ", (Path(__file__).parent / "cases" / name).read_text(), flags=re.M
    )
    cases = []
    for block in blocks:
        title, *lines = block.strip().splitlines()
        name, *flags = shlex.split(title)
        cases.append(Case(name, flags, lines))
    return cases


def assert_diagnosed(source, report):
    """The warnings and errors are exactly the ones marked in the source."""
    marks = [
        (number, *line.partition("#!")[2].split())
        for number, line in enumerate(source.splitlines(), 1)
        if "#!" in line
    ]
    findings = [found for found in report["findings"] if found["severity"] != "info"]
    places = {
        (found["location"] and found["location"]["line"], found["code"]): found
        for found in findings
    }
    assert marks
    assert sorted(places, key=str) == sorted((mark[:2] for mark in marks), key=str)
    assert len(findings) == len(marks)
    for line, code, *subjects in marks:
        steps = [int(word[1:]) for word in subjects if word.startswith("@")]
        assert steps in ([], [places[line, code]["step"]])
        assert {word for word in subjects if word[0] != "@"} <= set(places[line, code]["subjects"])
