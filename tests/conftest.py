import gc
import json
import math
import os
import pickle
import random
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy
import pytest
import typer
from hypothesis import settings

from gradcli.cli.process import main
from gradcli.launch.supervisor import Supervisor

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=150)
typer.main.get_command = cache(typer.main.get_command)  # or it is rebuilt for thousands of calls


def pytest_addoption(parser):
    parser.addoption("--store", action="store_true", help="write the cases' reports anew")
    parser.addoption("--simulate", action="store_true", help="run tests/device on a simulated one")
    parser.addoption("--all-cases", action="store_true", help="run every case on the device")
    parser.addoption("--thorough", action="store_true", help="add slow variants and more examples")


def pytest_configure(config):
    settings.load_profile("thorough" if config.getoption("--thorough") else "seeded")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        slow = [item for item in items if item.get_closest_marker("thorough")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def findings(self):
        return [(found["code"], found["severity"]) for found in self.json["findings"]]

    def rows(self, kind="parameters", step=-1):
        return {row["name"]: row for row in self.json["steps"][step][kind]}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # `gradcli run` makes the process the script's own.
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr("concurrent.futures.thread._shutdown", False)  # as a script's end sets it
    monkeypatch.setattr("gradcli.drive.schedule.FREE_SECONDS", math.inf)  # so that no clock counts
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _small_heap():
    """Otherwise each collection searches the millions of objects that imported libraries hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def gradcli(capfd):
    """Run a command line in this process. A first string is split at spaces."""

    def run(line, *more):
        capfd.readouterr()
        status = main([*line.split(), *map(str, more)])
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture
def in_process(monkeypatch):
    """Each run of `diff --run` takes place in this process, which has imported torch already."""

    def call(words, **options):
        random.seed()
        numpy.random.seed()
        return Supervisor(pickle.loads(Path(words[-1]).read_bytes())).run(owns_process=False)

    monkeypatch.setattr("gradcli.launch.run_pair.subprocess.call", call)


@pytest.fixture
def write():
    """Write a file into the test's folder; a Python file gets the usual two imports."""

    def write(name, text):
        path = Path(name)
        path.parent.mkdir(exist_ok=True, parents=True)
        imports = "import torch\nfrom torch import nn\n" * name.endswith(".py")
        path.write_text(imports + textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def net(write):
    """net.py: `Net` is healthy unless `cut` detaches its encoder, on line 12."""
    return write(
        "net.py",
        """
        class Net(nn.Module):
            def __init__(self, width=8, cut=False):
                super().__init__()
                self.enc = nn.Linear(8, width)
                self.head = nn.Linear(width, 3)
                self.cut = cut

            def forward(self, x):
                hidden = self.enc(x).tanh()
                return self.head(hidden.detach() if self.cut else hidden)
        """,
    )
