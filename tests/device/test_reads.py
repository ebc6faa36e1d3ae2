"""How often gradcli waits for the device, and what it does when it must not."""

import re
import sys

import pytest
import torch
from torch import nn
from torchvision.models import resnet18

import gradcli as api
from gradcli.runtime.readings import Readings


@pytest.fixture
def reads_per_step(device, count_reads):
    def train(model, x, steps, passes=1, on_cpu=False, scaled=False, **options):
        model, x = model.to(device), x.to(device)
        extra = [torch.zeros((), requires_grad=True)] * on_cpu
        optimizer = torch.optim.SGD([*model.parameters(), *extra], lr=1e-4)
        scaler, counts = torch.amp.GradScaler(x.device.type, enabled=scaled), []
        with api.record(model, **options) as recording:
            for _ in range(steps):
                with count_reads() as reads:
                    optimizer.zero_grad()
                    for _ in range(passes):
                        loss = model(x).square().add(1).sqrt().mean()
                        scaler.scale(loss * extra[0].exp() if extra else loss).backward()
                    scaler.step(optimizer)
                    scaler.update()
                counts.append(len(reads))
        assert recording.report.complete and not recording.report.failures("warning")
        return counts

    return train


def test_a_traced_step_of_resnet18(reads_per_step):
    counts = reads_per_step(resnet18(num_classes=2), torch.randn(4, 3, 32, 32), 2, watch=["*"])
    assert 0 < max(counts) <= 6


@pytest.mark.parametrize(
    "options", [{}, {"on_cpu": True}, {"passes": 4}, {"scaled": True}], ids=str
)
def test_traced_measured_and_other_steps(reads_per_step, monkeypatch, options):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    monkeypatch.setattr("gradcli.drive.schedule.MEASURE_EVERY", 20)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    counts = reads_per_step(model, torch.randn(2, 4), 26, **options)
    assert max(counts) <= 20 and min(counts[20:23]) > 2
    assert 0 < max(counts[12:20] + counts[24:]) <= 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA reports its peak memory")
def test_peak_memory_grows_by_little(device):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(64))).to(device)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(8, 2048).to(device)

    def peak():
        torch.cuda.reset_peak_memory_stats(device)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return torch.cuda.max_memory_allocated(device)

    alone = peak()
    with api.record(model):
        assert peak() < 1.08 * alone


def test_figures_from_a_side_stream_are_waited_for(sim, monkeypatch):
    class Stream:
        def wait_stream(self, other):
            waits.append((self, other))

    waits, side, main, readings, found = [], Stream(), Stream(), Readings(), []
    for stream in (side, main):
        monkeypatch.setattr(sim.module, "current_stream", lambda _, s=stream: s, raising=False)
        readings.add(torch.ones(1, device="sim"), found.extend)
    readings.fetch()
    assert (waits, found) == ([(main, side)], [1, 1])


def test_a_pass_of_inspect(sim, gradcli):
    sim.reads.clear()
    assert (
        gradcli("inspect resnet18 --input 2x3x32x32 --activations --values --device sim:0").status
        == 0
    )
    assert 0 < len(sim.reads) <= 2


@pytest.mark.parametrize("rate", [0.01, torch.tensor(0.01)])
@pytest.mark.parametrize("keep", [False, True])
def test_nothing_is_read_while_a_graph_is_captured(sim, monkeypatch, rate, keep):
    model, x = nn.Linear(8, 1).to("sim"), torch.randn(4, 8, device="sim")
    rate = rate.to("sim") if isinstance(rate, torch.Tensor) else rate
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, capturable=True, foreach=False)
    with api.record(model, watch=["output"]) as recording:
        for step in range(4):
            sim.reads.clear()
            monkeypatch.setattr(sim, "capturing", step == 3)
            optimizer.zero_grad(set_to_none=not keep)
            model(x).square().mean().sqrt().backward()
            optimizer.step()
        assert sim.reads == []
        sim.capturing = False
    report = recording.report
    assert report.findings == [] and any("replays were not checked" in s for s in report.skipped)


@pytest.mark.parametrize("command", ["check m.py --input 4x8 --device sim:0", "run m.py"])
def test_a_failed_kernel_is_named_and_not_blamed_on_a_line(
    sim, gradcli, write, monkeypatch, command
):
    monkeypatch.setattr(sim, "broken", False)
    write(
        "m.py",
        """
        import simulated
        class Net(nn.Linear):
            def forward(self, x):
                simulated.broken = True
                return super().forward(x)
        model = Net(8, 2)
        if __name__ == "__main__":
            model.to("sim")(torch.ones(8, device="sim")).sum().backward()
        """,
    )
    result = gradcli(command)
    assert result.status == 2 and "a kernel failed on the device" in result.err
    assert "out of range" in result.err and "Traceback" not in result.err


def test_no_random_state_is_read_in_a_graph_or_set_at_all(sim, monkeypatch):
    """Older releases refuse the first, and cuDNN seeds its RNN dropout anew after the second."""
    read, calls = sim.module.get_rng_state, []
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    monkeypatch.setattr(sim, "capturing", False)
    monkeypatch.setattr(sim.module, "get_rng_state", lambda _: 1 / 0 if sim.capturing else read())
    monkeypatch.setattr(sim.module, "set_rng_state", lambda *args: calls.append(args))
    model, x = nn.Linear(8, 8).to("sim"), torch.randn(4, 8, device="sim")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    with api.record(model, terms=True) as recording:
        for step in range(32):
            sim.capturing = step == 31
            optimizer.zero_grad()
            out = nn.functional.dropout(model(x * (1000 if step == 28 else 1)), 0.1)
            (out.square().mean() + out.abs().mean()).backward()
            optimizer.step()
        sim.capturing = False
    report = recording.report
    assert calls == [] and report.complete and [f.code for f in report.findings] == ["spike"]


def test_a_late_nan_is_replayed_on_the_device_from_a_copy_in_main_memory(sim, monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    model = nn.Linear(8, 8).to("sim")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with api.record(model) as recording:
        for step in range(16):
            optimizer.zero_grad()
            for part in range(3):
                x = torch.rand(4, 8) * torch.tensor([[1], [1], [(step, part) != (14, 1)], [1]])
                model(x.to("sim").log()).square().mean().backward()
            optimizer.step()
    (found,) = recording.report.findings
    assert (found.step, found.samples) == (14, [2]) and "log()" in found.location.source


def test_the_device_is_not_read_after_a_signal(sim):
    from gradcli.drive.schedule import Schedule
    from gradcli.drive.training import Training
    from gradcli.facts.ending import Ending
    from gradcli.trace.recorder import Recorder

    model = nn.Linear(8, 8).to("sim")
    training = Training(Recorder(), Schedule([], None), [], model)
    with training.observing():
        model(torch.ones(8, device="sim")).sum().backward()
    sim.reads.clear()
    training.end(Ending(interruption="it was ended by SIGTERM", by_signal=True))
    assert sim.reads == [] and training.timeline.step_count == 1


def test_the_launches_of_a_step(sim, monkeypatch):
    """An ordinary step takes ten more at most, and a traced one ten times as many."""
    launches, run = [], sim._run

    def counted(op, *args, **kwargs):
        launches.extend([op] * ("empty" not in op.name()))
        return run(op, *args, **kwargs)

    def steps(number):
        for _ in range(number):
            launches.clear()
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x).backward()
            optimizer.step()
            yield len(launches)

    monkeypatch.setattr(sim, "_run", counted)
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 3)
    blocks = (layer for _ in range(10) for layer in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()))
    model, x = nn.Sequential(*blocks).to("sim"), torch.randn(4, 8).to("sim")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    alone = max(steps(2))
    with api.record(model):
        recorded = list(steps(10))
    assert 2 * alone < max(recorded[:4]) <= 10 * alone
    assert alone < max(recorded[6:]) <= alone + 10


def test_no_whole_weight_or_activation_is_copied(sim, monkeypatch):
    sizes, run = [0], sim._run

    def measured(op, *args, **kwargs):
        result = run(op, *args, **kwargs)
        frame = sys._getframe(1).f_back  # none in the backward thread
        caller = frame.f_code.co_filename if frame else ""
        if isinstance(result, torch.Tensor) and re.search("gradcli/(runtime|loop)/", caller):
            with torch._C.DisableTorchFunction():
                sizes.append(result.numel())
        return result

    monkeypatch.setattr(sim, "_run", measured)
    model, x = nn.Linear(1024, 8192).to("sim"), torch.randn(1024, 1024).to("sim")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    with api.record(model):
        model(x).square().mean().backward()
        optimizer.step()
    assert 0 < max(sizes) < model.weight.numel()
