"""Watching changes nothing: not a script's results, its files, its memory or its signals."""

import gc
import json
import runpy
import shutil
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import gradcli as api
from gradcli.runtime.landlock import forbid_writes

HIDDEN_STATE = {
    "deque": "self.bank.append(s); h = h + torch.stack(list(self.bank)).mean(0)",
    "iterator": "h = h + 0.1 * next(self.cycle)",
    "generator": "h = h + 0.1 * next(self.stream)",
    "argument": "cache.keys = torch.cat([cache.keys, s[None]])[-9:]; h = h + cache.keys.mean(0)",
    "namespace": "config.step += 1; h = h * min(1, config.step / 9)",
    "global": "globals()['calls'] += 1; h = h + 0.001 * calls",
    "class": "Net.count += 1; h = h + 0.001 * Net.count",
    "closure": "h = h + 0.001 * self.tick()",
    "slots": "self.slots.n += 1; h = h + 0.001 * self.slots.n",
    "numpy": "self.centre += 0.1 * s.numpy(); h = h - 0.01 * torch.tensor(self.centre)",
    "numpy rng": "h = h * float(self.rng.uniform(0.9, 1.1) + 0.01 * numpy.random.rand())",
    "python rng": "h = h * (1 + 0.01 * random.random())",
    "torch rng": "h = h + 0.01 * torch.randn(8, generator=self.generator) + 0.01 * torch.randn(8)",
    "out": "h = h - torch.lerp(self.average, s, 0.1, out=self.average)",
    "batch norm": "h = h + 0.01 * self.norm(h)",
    "in place": "self.body.bias.data.clamp_(-0.3, 0.3)",
    "queue": "h = h + 0.001 * work.get(timeout=5)",
    "print": "print('forward', s[0].item())",
    "open file": "log.write(f'{s[0].item()}\\n')",
    "new file": "open('out/appended', 'a').write('x')",
    "logging": "logging.getLogger('own').warning('forward')",
    "checkpoint": "self.saves += 1; torch.save(self.saves, f'out/{self.saves % 3}.pt')",
    "hook": "h = h * 1; h.register_hook(lambda g: norms.append(g.norm().item()))",
}
STATEFUL = """
import collections, itertools, logging, os, queue, random, types, numpy
torch.manual_seed(0), random.seed(0), numpy.random.seed(0), os.mkdir("out")
config, calls, norms, work = types.SimpleNamespace(step=0), 0, [], queue.Queue()
log, handler = open("out/log", "w"), logging.FileHandler("out/logged")
logging.getLogger("own").handlers, logging.getLogger("own").propagate = [handler], False
for number in range(34 * {passes}):
    work.put(number)
class Slots:
    __slots__ = ("n",)
def counter(n=0):
    def tick():
        nonlocal n
        return (n := n + 1)
    return tick
class Net(nn.Module):
    count = saves = 0
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 1)
        self.bank, self.cycle = collections.deque(maxlen=5), itertools.cycle(torch.randn(7, 8))
        self.stream, self.tick, self.slots = (i % 3 for i in itertools.count()), counter(), Slots()
        self.centre, self.average, self.slots.n = numpy.zeros(8, "f"), torch.zeros(8), 0
        self.rng, self.generator = numpy.random.default_rng(0), torch.Generator().manual_seed(1)
    def forward(self, x, cache):
        h = self.body(x)
        s = h.detach().mean(0).tanh()
        {effects}
        return self.head(h)
model, cache = Net(), types.SimpleNamespace(keys=torch.zeros(1, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train():
    for step in range(34):
        optimizer.zero_grad()
        for part in range({passes}):
            x, y = torch.randn(6, 8), torch.randn(6, 1)
            y[2] += {fault} if (step, part) == ({step}, 0) else 0
            (model(x, cache) - y).square().mean().backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
def results():
    log.close(), handler.close()
    print({{name: each.tolist() for name, each in model.state_dict().items()}}, norms, calls, config)
    print(Net.count, model.tick(), model.centre, work.qsize(), next(model.stream), torch.rand(1))
    print(random.random(), numpy.random.rand(), model.rng.random(), model.average, len(cache.keys))
if __name__ == "__main__":
    train(), results()
"""


@pytest.fixture(autouse=True)
def _few_traced_steps(monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)


def take_files():
    files = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    shutil.rmtree("out")
    return files


def saved():
    return json.loads(Path("r.json").read_text())


@settings(
    max_examples=settings().max_examples // 8,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    kinds=st.lists(st.sampled_from(list(HIDDEN_STATE)), min_size=3, max_size=9, unique=True),
    fault=st.sampled_from(["1e4", "torch.nan"]),
    step=st.integers(24, 33),
    passes=st.sampled_from([1, 2]),
)
def test_a_model_with_hidden_state_trains_as_under_python(
    gradcli, write, capfd, kinds, fault, step, passes
):
    effects = "\n        ".join(HIDDEN_STATE[kind] for kind in kinds)
    write("train.py", STATEFUL.format(effects=effects, fault=fault, step=step, passes=passes))
    watched, watched_files = gradcli("run --out r.json train.py"), take_files()
    runpy.run_path("train.py", run_name="__main__")
    assert (watched.out, watched_files) == (capfd.readouterr().out, take_files())
    (found,) = (each for each in saved()["findings"] if each["code"] in ("spike", "non-finite"))
    assert found["code"] == ("spike" if fault == "1e4" else "non-finite")
    assert found["location"] or "queue" in kinds, found  # which is empty after the last step


@pytest.mark.parametrize("replay", [False, True])
def test_record_replays_only_when_asked_and_then_on_a_copy(write, capfd, replay):
    shared = () if not replay else ("iterator", "generator")  # which cannot be copied
    effects = "\n        ".join(text for kind, text in HIDDEN_STATE.items() if kind not in shared)
    write("train.py", STATEFUL.format(effects=effects, fault="1e4", step=30, passes=1))
    runpy.run_path("train.py", run_name="__main__")
    plain = capfd.readouterr().out, take_files()
    script = {"__name__": "script"}
    exec(compile(Path("train.py").read_text(), "train.py", "exec"), script)
    with api.record(script["model"], replay=replay) as recording:
        script["train"]()
    script["results"]()
    assert (capfd.readouterr().out, take_files()) == plain
    (found,) = recording.report.findings
    assert (found.location is not None, "replay=True" in str(found.notes)) == (replay, not replay)


LATE_NAN = """
import queue
class Net(nn.Linear):
    def forward(self, x):
        {effect}
        return super().forward(x / x.sum(1, keepdim=True))
def main():
    model = Net(4, 256)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(24):
        x = torch.rand(3, 4) * torch.tensor([[1], [step != 20], [1]])
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
main()
{then}
"""


def late_nan(gradcli, write, flags="", effect="pass", then=""):
    write("train.py", LATE_NAN.format(effect=effect, then=then))
    result = gradcli(f"run --out r.json {flags} train.py")
    return result, saved()["findings"][0]


def test_a_nan_is_shown_at_once_and_gets_its_line_when_the_model_is_gone(gradcli, write):
    result, found = late_nan(gradcli, write, then="import sys; print('end', file=sys.stderr)")
    during, _, after = result.err.partition("\nend\n")
    assert "(step 20)" in during and "Ctrl-C" in during and "ruled out" not in after
    assert (found["location"]["line"], found["samples"]) == (7, [1])


def test_record_replays_once_the_weights_are_lost_anyway():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with api.record(model) as recording:
        for step in range(22):
            optimizer.zero_grad()
            (model(torch.rand(3, 4)).abs() * (step != 20)).sqrt().mean().backward()
            optimizer.step()
    assert "sqrt()" in recording.report.findings[0].location.source


@pytest.mark.parametrize(
    ("budget", "flags", "placed"), [(6000, "", True), (4000, "", False), (0, "--fail-fast", True)]
)
def test_a_step_is_copied_only_within_the_budget(
    gradcli, write, monkeypatch, budget, flags, placed
):
    monkeypatch.setattr("gradcli.experiment.step.BUDGET_BYTES", budget)
    _, found = late_nan(gradcli, write, flags)
    assert bool(found["location"]) == placed
    assert ("were left for captured steps" in str(found["notes"])) != placed


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        ("while os.environ.get('ENDED'): pass", "did not end within"),
        ("os.environ.get('ENDED') and input()", "AttributeError|EOFError"),
        ("os.environ.get('ENDED') and os._exit(3)", "would start or end a process"),
        ("os.environ.get('ENDED') and exit(3)", "SystemExit"),
    ],
)
def test_a_replay_that_goes_astray_is_given_up(gradcli, write, monkeypatch, effect, reason):
    monkeypatch.setattr("gradcli.experiment.step.LEAST_SECONDS", 1)
    monkeypatch.setenv("ENDED", "")
    then = "import os; os.environ['ENDED'] = '1'"
    result, found = late_nan(gradcli, write, effect=f"import os\n        {effect}", then=then)
    assert result.status == 1 and found["location"] is None
    assert any(each in str(found["notes"]) for each in reason.split("|"))


def test_a_replay_starts_no_debugger(gradcli, write, monkeypatch):
    stops = []
    monkeypatch.setattr("sys.breakpointhook", lambda: stops.append(1))
    _, found = late_nan(gradcli, write, effect="x.all() or breakpoint()")
    assert len(stops) == 1 and found["location"]


@pytest.mark.parametrize("kept_bytes", [1 << 25, 0])
def test_a_spike_is_placed_even_if_no_earlier_batch_can_be_kept(
    gradcli, write, monkeypatch, kept_bytes
):
    monkeypatch.setattr("gradcli.trace.tape.KEPT_BYTES", kept_bytes)
    write("train.py", STATEFUL.format(effects="", fault="1e4", step=28, passes=2))
    gradcli("run --out r.json train.py")
    (found,) = saved()["findings"]
    assert (found["step"], found["samples"]) == (28, [2]) and "- y" in found["location"]["source"]


def train(model, steps=14, passes=1, make=lambda: torch.randn(4, 8)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(passes):
            (model(torch.randn(4, 8)) - make()).square().mean().backward()
        optimizer.step()


def alive(storages):
    return sum(not each.expired() for each in storages)


@pytest.mark.parametrize("in_evaluation", [False, True])
def test_the_tape_holds_data_only_within_its_budget(monkeypatch, in_evaluation):
    from torch.multiprocessing.reductions import StorageWeakRef

    monkeypatch.setattr("gradcli.trace.tape.KEPT_BYTES", 1 << 20)
    model, storages, most, errors = nn.Linear(8, 8), [], [0], []

    def quarter_megabyte():
        data = torch.randn(2048, 4, 8)
        storages.append(StorageWeakRef(data.untyped_storage()))
        most[0] = max(most[0], alive(storages))
        return data

    with api.record(model):
        train(model, 3, *([] if in_evaluation else [16, quarter_megabyte]))
        for _ in range(40 * in_evaluation):
            errors.append(nn.functional.mse_loss(quarter_megabyte(), quarter_megabyte()))
    assert len(storages) > 40 and most[0] <= 6


@pytest.mark.parametrize("fault", [1.0, 1e5, torch.nan])
def test_a_deleted_model_is_freed_even_after_a_fault(fault):
    with api.record(nn.Linear(1, 1)):
        model, scales = nn.Linear(8, 8), iter([1] * 25 + [fault, 1])
        train(model, 27, make=lambda: torch.randn(4, 8) * next(scales))
        weight = weakref.ref(model.weight)
        del model
        gc.collect()
        assert weight() is None


def test_weights_can_be_swapped_during_a_recording_and_after_it(monkeypatch):
    monkeypatch.setattr("torch.__future__._swap_module_params_on_conversion", True)
    model, best = nn.Linear(8, 8), nn.Linear(8, 8)
    with api.record(model) as recording:
        for _ in range(2):
            train(model, 30)
            model.load_state_dict(best.state_dict())
    model.load_state_dict(best.state_dict())
    assert recording.report.complete and torch.equal(model.weight, best.weight)


@pytest.mark.parametrize("width", [4, 512])
def test_every_storage_can_still_be_resized(width):
    """FSDP frees memory in that way, and torch forbids it once NumPy has seen a storage."""
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tensors = list(model.parameters())
    with api.record(model):
        for batch in torch.utils.data.DataLoader(torch.randn(12, width), 4):
            optimizer.zero_grad()
            output = model(batch)
            output.square().mean().backward()
            optimizer.step()
            tensors += [batch, output, model[0].weight.grad]
    api.inspect(model, batch)
    assert all(each.untyped_storage().resizable() for each in tensors)


@pytest.mark.parametrize("name", ["DataParallel", "OptimizedModule", "FullyShardedDataParallel"])
def test_a_class_may_have_the_name_of_one_of_torchs(name):
    model = type(name, (nn.Linear,), {})(8, 8)
    with api.record(model) as recording:
        train(model)
    assert recording.report.complete and not recording.report.findings


def test_a_fault_in_the_tape_spares_the_training(monkeypatch):
    monkeypatch.setattr("gradcli.trace.tape.RandomState", lambda: 1 / 0)
    with api.record(model := nn.Linear(8, 8)) as recording:
        train(model)
    assert not recording.report.complete and recording.report.source["steps"] == 14


@pytest.mark.parametrize("flag", ["--terms", "--verify"])
def test_a_custom_function_runs_no_more_often_than_under_python(gradcli, write, flag):
    source = """
    calls = []
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.view_as(x))
        backward = staticmethod(lambda _, grad: calls.append(1) or grad)
    model = nn.Linear(4, 4)
    for _ in range(3):
        out = Scale.apply(model(torch.randn(8, 4)))
        (out.square().mean() + 0.1 * out.abs().mean()).backward()
    print(len(calls))
    """
    write("train.py", source)
    assert gradcli(f"run {flag} --out r.json train.py").out == "3\n"
    assert all(term["grad_norm"] for term in saved()["steps"][0].get("terms", ()))


def test_a_file_that_the_script_puts_in_the_fault_folder_is_not_overwritten(gradcli, write):
    effect = (
        "import os; os.makedirs('job', exist_ok=True); open('job/spec.yaml', 'w').write('mine')"
    )
    late_nan(gradcli, write, "--save-fault job", effect)
    assert Path("job/spec.yaml").read_text() == "mine"
    assert "did not write" in str(saved()["skipped"])


def test_a_failed_save_leaves_the_earlier_step_whole(gradcli, write, monkeypatch):
    late_nan(gradcli, write, "--save-fault kept")
    earlier = {path.name: path.read_bytes() for path in Path("kept").iterdir()}
    monkeypatch.setattr("gradcli.drive.saving.save_file", lambda *_: open("/nowhere/full"))  # noqa: SIM115
    late_nan(gradcli, write, "--save-fault kept")
    assert {path.name: path.read_bytes() for path in Path("kept").iterdir()} == earlier != {}


def test_a_child_starts_even_if_no_folder_can_be_made(gradcli, write, monkeypatch):
    monkeypatch.setattr("tempfile.mkdtemp", lambda prefix: Path("/nowhere/full").mkdir())
    then = "import multiprocessing; p = multiprocessing.Process(target=abs, args=[1]); p.start(); p.join(); print(p.exitcode)"
    result, _ = late_nan(gradcli, write, then=then)
    assert result.out == "0\n" and "child process was not observed" in result.err


def test_a_replay_keeps_views_attributes_and_the_default_dtype(gradcli, write):
    source = """
    import contextvars
    gain = contextvars.ContextVar("gain")
    class Net(nn.Linear):
        def forward(self, x):
            self.cache[0] = x + torch.zeros(4) @ torch.eye(4).double()
            return super().forward(self.keys / self.keys.sum(1, keepdim=True)) * self.weight.gain * gain.get()
    def main():
        model = Net(4, 2)
        model.cache, model.weight.gain = torch.zeros(2, 3, 4), 0.5
        model.keys, optimizer = model.cache[0], torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(24):
            optimizer.zero_grad()
            model(torch.rand(3, 4) * torch.tensor([[1], [step != 20], [1]])).square().mean().backward()
            optimizer.step()
    gain.set(2), torch.set_default_dtype(torch.float64)
    try:
        main()
    finally:
        torch.set_default_dtype(torch.float32)
    """
    write("train.py", source)
    gradcli("run --out r.json train.py")
    assert "NaN in 4 of 12 elements" in str(saved()["findings"][0]["notes"])


@pytest.mark.parametrize("writer", ["native", "thread"])
def test_a_replay_writes_no_file_from_native_code_or_a_thread(write, writer):
    effects = {
        "native": "__import__('safetensors.torch').torch.save_file({'x': x}, 'last')",
        "thread": "__import__('threading').Thread(target=lambda: x.all() or open('last', 'a').write('!')).start()",
    }
    available = []
    thread = threading.Thread(target=lambda: available.append(forbid_writes()))
    thread.start(), thread.join()
    if writer == "native" and not available[0]:
        pytest.skip("this system has no Landlock")
    write("train.py", "torch.manual_seed(0)" + LATE_NAN.format(effect=effects[writer], then=""))
    runpy.run_path("train.py", run_name="__main__")
    time.sleep(0.1)
    plain = Path("last").read_bytes()
    Path("last").unlink()
    subprocess.run([sys.executable, "-m", "gradcli", "run", "--out=r.json", "train.py"])
    assert Path("last").read_bytes() == plain and saved()["findings"][0]["step"] == 20
