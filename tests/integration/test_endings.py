"""A script ends, waits for its children and handles signals as it does under plain Python."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")

START = """
import atexit, multiprocessing, os, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
def train(steps=4, wait=0, at_step=lambda step: None, bad=None):
    time.sleep(wait)
    weight = nn.Parameter(torch.ones(2))
    for step in range(steps):
        (weight.abs() * (step != bad)).sqrt().sum().backward()
        weight.data -= 0.001 * weight.grad
        weight.grad = None
        at_step(step)
    print("trained", flush=True)
"""


@pytest.fixture
def run(write):
    def run(source, *flags):
        write("train.py", START + source)
        words = [sys.executable, "-m", "gradcli", "run", "--out", "r.json", *flags, "train.py"]
        result = subprocess.run(words, capture_output=True, text=True, timeout=100)
        return result, json.loads(Path("r.json").read_text())

    return run


def test_unjoined_children_and_open_pools_end_as_under_python(run):
    result, report = run(
        "pool = multiprocessing.Pool(1); pool.map(train, [4])\n"
        "multiprocessing.Process(target=train, args=(4, 1)).start()"
    )
    assert (result.returncode, result.stdout, report["complete"]) == (0, "trained\n" * 2, True)


@pytest.mark.parametrize(
    "source",
    [
        "with multiprocessing.Pool(2) as pool: pool.map(train, [9] * 4)",
        "multiprocessing.Process(target=train, args=[9]).start(); multiprocessing.Queue().get()",
    ],
)
def test_a_parent_that_waits_for_a_stopped_child_is_stopped(run, source):
    result, report = run(source, "--max-steps", "3")
    assert (result.returncode, result.stdout, report["source"]["steps"]) == (0, "", 3)


def test_a_child_that_trains_with_autograd_grad_is_observed(run):
    result, report = run(
        "def by_hand(model): torch.autograd.grad((model(torch.ones(2)) - 9).sqrt(), model.parameters())\n"
        "multiprocessing.Process(target=lambda: by_hand(nn.Linear(2, 1))).start(); train()"
    )
    assert result.returncode == 1 and [f["code"] for f in report["findings"]] == ["non-finite"]


def test_a_subprocess_that_trains_to_nan_is_seen_and_keeps_its_sitecustomize(run, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("where = 'mine'")
    Path("own.py").write_text(
        "import torch\nfrom sitecustomize import where\n"
        "(torch.nn.Linear(1, 1)(torch.ones(1)) - 9).sqrt().backward(); print(where)"
    )
    monkeypatch.setenv("PYTHONPATH", "site", prepend=os.pathsep)
    result, report = run("train(); os.system(f'{sys.executable} own.py')")
    assert (result.stdout, result.returncode) == ("trained\nmine\n", 1)
    assert [found["code"] for found in report["findings"]] == ["non-finite"]


def test_the_replay_waits_for_the_exit_handlers_and_writes_no_file(run):
    result, report = run(
        """
log = os.open("log", os.O_WRONLY | os.O_CREAT)
@torch.library.custom_op("own::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor: return 2 * x
class Net(nn.Linear):
    def forward(self, x):
        os.write(log, b"."), os.write(1, b"."), Counted.append(1)
        return super().forward(twice(x).log())
model, Counted = Net(2, 1), []
atexit.register(lambda: print(len(Counted)))
for step in range(105):
    model(torch.full((3, 2), float(step != 104))).sum().backward()
    model.weight.data -= 1e-3 * model.weight.grad; model.bias.data -= 1e-3 * model.bias.grad
    model.zero_grad()
"""
    )
    assert (result.stdout, Path("log").read_text()) == ("." * 105 + "105\n", "." * 105)
    assert "log()" in report["findings"][0]["location"]["source"]


def test_the_script_sees_default_handlers_and_can_bring_them_back(run):
    result, report = run(
        """
def save(number, frame):
    print("saved", signal.signal(number, previous) is save, flush=True)
    os.kill(os.getpid(), number)
print(signal.getsignal(signal.SIGHUP) is signal.SIG_DFL, signal.set_wakeup_fd(-1))
previous = signal.signal(signal.SIGTERM, save)
print(previous is signal.SIG_DFL)
train(9, at_step=lambda step: step == 5 and os.kill(os.getpid(), signal.SIGTERM))
"""
    )
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "True -1\nTrue\nsaved True\n")
    assert report["source"]["steps"] == 6


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_late_nan_gets_its_line_when_a_signal_ends_the_run(run, number):
    stop = f"lambda step: step == 110 and os.kill(os.getpid(), {int(number)})"
    result, report = run(f"train(200, at_step={stop}, bad=105)")
    assert result.returncode == -number and "sqrt" in report["findings"][0]["location"]["source"]


def test_a_script_that_is_stuck_outside_python_dies_of_sigterm(run):
    result, report = run(
        """
import ctypes, threading
train()
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
"""
    )
    assert (result.returncode, report["source"]["steps"]) == (-signal.SIGTERM, 4)
