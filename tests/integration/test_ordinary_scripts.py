"""Habits of real scripts that an observer could easily break."""

import mmap
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import MutableMapping
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import gradcli as api
from gradcli.runtime import contents, pytree
from gradcli.trace import probes


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def in_a_process(*words, **variables):
    command = [sys.executable, "-m", "gradcli", "run", *words]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | variables
    )


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it counts threads in /proc")
def test_set_up_starts_no_thread_pool_that_a_forked_child_would_hang_on(write):
    write(
        "train.py",
        """
        import numpy, os
        before = len(os.listdir("/proc/self/task"))
        data = torch.from_numpy(numpy.full((2000, 100), numpy.nan, "float32"))[:, :50]
        model = nn.Linear(784, 256)
        next(iter(torch.utils.data.DataLoader([torch.rand(50_000)], None)))
        print(len(os.listdir("/proc/self/task")) - before)
        """,
    )
    assert in_a_process("train.py", OMP_NUM_THREADS="2", MKL_NUM_THREADS="2").stdout == "0\n"


def test_a_module_is_still_main_in_its_exit_handlers(write):
    write(
        "train.py",
        """
        import atexit, pickle
        class Net(nn.Linear):
            pass
        model = Net(2, 1)
        model(torch.ones(2)).backward()
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(model)))))
        """,
    )
    result = in_a_process("-m", "train")
    assert (result.returncode, result.stdout) == (0, "<class '__main__.Net'>\n")


def test_a_script_gets_its_own_module_and_gradcli_the_standard_one(write):
    write("own/statistics.py", "own = True")
    write(
        "own/train.py",
        """
        import statistics
        nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))(torch.ones(2)).sum().backward()
        print(statistics.own)
        """,
    )
    result = in_a_process("own/train.py")
    assert (result.returncode, result.stdout) == (0, "True\n")


@pytest.mark.parametrize(
    "batch_of",
    [lambda: torch.randn(4, 8).share_memory_(), lambda: torch.randn(400, 8)[:4]],
    ids=["from a worker", "a crop"],
)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_no_more_of_a_batch_is_kept_than_its_numbers(batch_of, is_scaled):
    storages, kept = [], []

    def batches():
        for _ in range(5):
            batch = batch_of()
            storages.append(StorageWeakRef(batch.untyped_storage()))
            if is_scaled:
                kept.append(batch + 1)
            yield batch

    with api.record(model := nn.Linear(8, 1)):
        train(model, batches())
        assert all(each.expired() for each in storages)


@pytest.mark.parametrize("held_by", ["batch", "closure", "loss"])
def test_tensors_inside_other_objects_count_toward_the_budget(monkeypatch, held_by):
    monkeypatch.setattr("gradcli.trace.tape.KEPT_BYTES", 1 << 20)

    class Batch:
        def __init__(self, x):
            self.x = x

    class Net(nn.Linear):
        def forward(self, given):
            return super().forward(given.x if isinstance(given, Batch) else given())

    class Loss(nn.Module):
        def forward(self, output):
            return (output - self.target).square().mean()

    model, storages = Net(8, 1), []
    with api.record(model):
        for _ in range(20):
            large, small = torch.rand(10_000, 8), torch.rand(1, 8)
            storages.append(StorageWeakRef(large.untyped_storage()))
            given = {"batch": Batch(large), "closure": lambda x=large: x, "loss": Batch(small)}
            loss = Loss()
            loss.target = large if held_by == "loss" else 0
            loss(model(given[held_by])).backward()
        assert 1 < sum(not each.expired() for each in storages) <= 4


def test_a_file_that_is_given_to_the_model_stays_open():
    class Net(nn.Linear):
        def forward(self, arrays):
            return super().forward(torch.tensor(arrays["x"]))

    numpy.savez("data.npz", x=numpy.ones((4, 8), "float32"))
    with api.record(model := Net(8, 1)) as recording, numpy.load("data.npz") as arrays:
        train(model, [arrays] * 4)
    assert recording.report.source["steps"] == 4


@pytest.mark.parametrize("is_in_place", [False, True])
def test_large_data_is_read_where_an_op_goes_over_all_of_it(monkeypatch, is_in_place):
    monkeypatch.setattr(probes, "DATA_BUDGET", 0)
    array = numpy.ones((256, 256), "float32")
    array[3, 0] = 1 if is_in_place else numpy.nan
    with api.record(model := nn.Linear(256, 1)) as recording:
        data = torch.from_numpy(array)
        if is_in_place:
            data /= torch.zeros(256)
            data.add_(1)
        train(model, [data])
    (found,) = recording.report.findings
    expected = "division by 0" if is_in_place else "NaN in 1 of 65,536"
    assert expected in " ".join(found.notes)


@pytest.mark.parametrize("rows", [4, 100_000])
def test_a_late_nan_from_an_op_on_numpy_data_gets_its_line(monkeypatch, rows):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 4)

    def batches():
        for step in range(9):
            data = torch.from_numpy(numpy.full((rows, 8), -1 if step == 8 else 2, "float32"))
            for _ in range(100):
                data[:1].mean()
            yield data.log()

    with api.record(model := nn.Linear(8, 1)) as recording:
        train(model, batches())
    assert "data.log()" in recording.report.findings[0].location.source


def test_a_mapped_buffer_can_be_closed_after_its_step():
    with api.record(model := nn.Linear(8, 1)) as recording:
        for _ in range(3):
            with mmap.mmap(-1, 128) as buffer:
                train(model, [torch.from_numpy(numpy.frombuffer(buffer, "float32")).view(4, 8)])
    assert recording.report.complete


@pytest.mark.parametrize("rows", [50, 200])
def test_filling_a_data_set_does_not_read_it_for_each_row(monkeypatch, rows):
    monkeypatch.setattr(probes, "DATA_BUDGET", 1 << 18)
    read, summary = [], contents._summary
    monkeypatch.setattr(contents, "_summary", lambda *a: read.append(a[1]) or summary(*a))
    model = nn.Linear(256, 1)
    with api.record(model) as recording:
        data = torch.zeros(256, 256)
        for row in range(rows):
            data[row] = torch.nan if row == rows - 1 else 1
        train(model, [data[rows - 4 : rows]])
    assert sum(read) < 1.2 * probes.DATA_BUDGET
    (found,) = recording.report.findings
    assert "already holds" in found.notes[0]


def test_a_batch_of_the_scripts_own_mapping_is_left_as_it_is():
    class Batch(MutableMapping):
        def __init__(self, **items):
            self.inner = items

        def __getitem__(self, key):
            return self.inner[key]

        def __setitem__(self, key, value):
            self.inner[key] = value

        def __delitem__(self, key):
            del self.inner[key]

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return len(self.inner)

    batch = Batch(x=(x := torch.ones(2)))
    assert pytree.mapped(torch.neg, batch)["x"].tolist() == [-1, -1] and batch["x"] is x


def test_only_a_large_container_without_tensors_is_kept_uncopied():
    graph = {"x": torch.ones(1), "edges": [[node] for node in range(pytree.BULK)]}
    assert pytree.mapped(torch.neg, graph)["edges"] is graph["edges"]
    assert pytree.is_plain_bulk({node: [node + 1] for node in range(pytree.BULK)})
    assert not pytree.is_plain_bulk(list(range(pytree.BULK // 2)))
    assert not pytree.is_plain_bulk([torch.ones(1), *range(pytree.BULK)])


def test_an_error_from_a_signal_handler_reaches_the_script(monkeypatch):
    def out_of_time(*_):
        raise TimeoutError

    monkeypatch.setattr(contents, "_summary", lambda *_: signal.raise_signal(signal.SIGUSR1))
    earlier = signal.signal(signal.SIGUSR1, out_of_time)
    try:
        with pytest.raises(TimeoutError), api.record():
            torch.ones(2)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_a_recursive_model_goes_as_deep_as_under_python():
    class Tree(nn.Linear):
        depth = 0

        def forward(self, x, more):
            self.depth += 1
            return self(x, more - 1) if more else x @ self.weight

    model, x, limit = Tree(2, 2), torch.ones(2), sys.getrecursionlimit()
    with pytest.raises(RecursionError):
        model(x, limit)
    depth = model.depth * 19 // 20
    with api.record(model) as recording:
        for _ in range(2):
            model(x, depth).sum().backward()
    assert recording.report.complete and sys.getrecursionlimit() == limit


def test_a_patched_function_can_be_pickled():
    with api.record():
        assert pickle.loads(pickle.dumps(nn.utils.clip_grad_norm_)) is nn.utils.clip_grad_norm_


def test_passes_that_are_cleared_without_an_update_add_no_loss(monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 4)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with api.record(model) as recording:
        for step in range(40):
            optimizer.zero_grad()
            (loss := (model(torch.ones(2)) - 5).square().sum()).backward()
            if step < 20:
                optimizer.step()
    assert recording.report.steps[-1].loss == pytest.approx(loss.item())
    assert "no optimizer step followed the last 20 backward passes" in recording.report.skipped


@pytest.mark.parametrize(("loss_is_hooked", "verdict"), [(False, "learned"), (True, "unknown")])
def test_no_unpack_hook_runs_more_often_than_under_python(monkeypatch, loss_is_hooked, verdict):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 4)

    def unpacked():
        torch.manual_seed(0)
        model, calls = nn.Linear(4, 1), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(30, 16, 4):
            with torch.autograd.graph.saved_tensors_hooks(
                torch.detach, lambda tensor: calls.append(1) or tensor
            ):
                loss = nn.functional.mse_loss(output := model(x), x[:, :1])
            optimizer.zero_grad()
            (loss if loss_is_hooked else nn.functional.mse_loss(output, x[:, :1])).backward()
            optimizer.step()
        return len(calls)

    with api.record() as recording:
        watched = unpacked()
    assert (watched, recording.report.learning.verdict) == (unpacked(), verdict)


def test_the_rate_is_not_blamed_for_what_a_late_outlier_does():
    torch.manual_seed(0)
    data, labels = torch.randn(4800, 8), torch.randn(4800, 1)
    data[32 * 120] = 1 + 3e-4 * torch.randn(8)
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    with api.record(model) as recording:
        for x, y in zip(data.split(32), labels.split(32)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x / x.std(1, keepdim=True)), y).backward()
            optimizer.step()
    assert "learning-rate" not in [found.code for found in recording.report.findings]
