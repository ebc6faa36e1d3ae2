"""Tracing is paid for in time, and what a late trace would find is still found."""

import copy
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradcli as api
from gradcli.drive import schedule
from gradcli.trace import tape


def traced_steps(monkeypatch, traced_seconds, other_seconds, steps=130):
    now, plan, traced, found = [1.0], schedule.Schedule([], None), True, []
    monkeypatch.setattr(schedule, "FREE_SECONDS", 0.4)
    monkeypatch.setattr(schedule.time, "monotonic", lambda: now[0])
    for step in range(steps):
        now[0] += traced_seconds if traced else other_seconds
        found += [step] * traced
        plan.note_pass(step, traced)
        traced = plan.traces(step)
    return found


@pytest.mark.parametrize(
    ("traced", "other", "steps"),
    [
        (0.004, 0.001, list(range(101))),
        (0.05, 0.02, [*range(11), 24, 25, 49, 50, 99, 100]),
        (3.0, 1.0, [0, 1, 2, 3, 99, 100]),
    ],
)
def test_the_traced_steps_follow_their_time(monkeypatch, traced, other, steps):
    assert traced_steps(monkeypatch, traced, other) == steps


LOOP = """
model, kept = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(120):
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    optimizer.zero_grad()
    loss = (model(x) - {target}).square().mean()
    loss.backward()
    optimizer.step()
    {last}
"""


@pytest.mark.parametrize(
    ("target", "last", "codes"),
    [
        ("y", "pass", []),
        ("(y[:, 0] if step > 60 else y)", "pass", ["loss-broadcast"]),
        ("y", "kept.append(loss)", ["graph-retained"]),
    ],
)
def test_faults_are_found_when_tracing_is_dear(gradcli, write, monkeypatch, target, last, codes):
    monkeypatch.setattr(schedule, "FREE_SECONDS", -1.0)
    write("train.py", LOOP.format(target=target, last=last))
    gradcli("run --out r.json train.py")
    findings = json.loads(Path("r.json").read_text())["findings"]
    assert [each["code"] for each in findings if each["severity"] != "info"] == codes


@pytest.mark.parametrize("tick", [1e-7, 1e-2], ids=["fast machine", "slow machine"])
@pytest.mark.parametrize(
    ("calls", "work", "rests"),
    [
        (90, [0], False),
        (110, [0], True),
        (110, [14], True),
        (110, [18], False),
        (110, [0, 99], False),
    ],
)
def test_the_tape_rests_in_a_loop_of_many_small_calls(monkeypatch, tick, calls, work, rests):
    """The clock ticks once for each reading, so a call takes four ticks, two of them the tape's.

    `work` lists the script's further ticks for each call; the steps cycle through that list.
    """
    clock = itertools.count()
    monkeypatch.setattr(schedule, "MOST_TRACED", 3)
    monkeypatch.setattr(tape, "time", SimpleNamespace(perf_counter=lambda: tick * next(clock)))
    cell, unpatched = nn.Linear(2, 2), nn.Module._call_impl
    optimizer = torch.optim.SGD(cell.parameters(), lr=1e-3)
    with api.record(cell):
        for step in range(9):
            state = torch.ones(2)
            for _ in range(calls):
                state = cell(state)
            for _ in range(calls * work[step % len(work)]):
                next(clock)
            optimizer.zero_grad()
            state.sum().backward()
            optimizer.step()
        assert (nn.Module._call_impl is unpatched) == rests
        cell.eval()
        assert nn.Module._call_impl is not unpatched


@pytest.mark.parametrize("steps", [1, 8])
def test_a_deepcopy_does_not_walk_its_memo(monkeypatch, steps):
    class Memo(dict):
        def items(self):
            pytest.fail("each copied tensor would pay for all the earlier ones")

    monkeypatch.setattr(schedule, "MOST_TRACED", 3)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with api.record(model) as recording:
        for _ in range(steps):
            model.zero_grad()
            model(torch.randn(4, 2)).sum().backward()
        twin = copy.deepcopy(model, Memo())
    assert twin[0].weight.equal(model[0].weight) and recording.report.complete
