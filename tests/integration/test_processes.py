"""What only shows in a process of its own: imports, signals, workers and ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

GRADCLI = [sys.executable, "-m", "gradcli"]


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=200, **options)


def imported(*words):
    lines = run(sys.executable, "-X", "importtime", "-m", "gradcli", *words).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_heavy_libraries_load_only_when_needed(net):
    first = imported("inspect", "net.py", "--input", "4x8", "--out", "r.json")
    assert "torch.nn" in first and not {"torchvision.models", "jinja2"} & first
    Path("bad.yaml").write_text("modle: x")
    for command in (
        "--help",
        "check bad.yaml",
        "show r.json",
        "diff r.json r.json",
        "init resnet18",
    ):
        modules = imported(*command.split())
        assert "typer" in modules and "torch.nn" not in modules


def test_torchvision_loads_the_compiler_only_when_it_asks_it_something():
    program = """
import sys
from gradcli.cli.process import main
assert main(["check", "resnet18"]) == 0 and "torch._dynamo" not in sys.modules
answer = sys.modules["torchvision.ops.roi_align"].is_compile_supported("cpu")
assert answer == sys.modules["torch._dynamo"].utils.is_compile_supported("cpu")
"""
    result = run(sys.executable, "-c", program)
    assert result.returncode == 0, result.stderr


def test_exit_handlers_open_files_and_a_closed_pipe(net):
    extra = (
        "import atexit\natexit.register(print, 'bye')\nlog = open('log', 'w')\nlog.write('kept')\n"
    )
    net.write_text(net.read_text() + extra)
    result = run(*GRADCLI, "check", "net.py", "--input", "4x8", "--format", "json")
    assert json.loads(result.stdout)["findings"] == [] and "bye" in result.stderr
    assert Path("log").read_text() == "kept"

    reading, writing = os.pipe()
    os.close(reading)
    closed = subprocess.run([*GRADCLI, "explain"], stdout=writing, stderr=subprocess.PIPE)
    assert (closed.returncode, closed.stderr) == (0, b"")


def test_workers_and_settings_made_before_torch_is_imported():
    Path("train.py").write_text(
        """
import os, sys
print("numpy" in sys.modules or "torch" in sys.modules, file=sys.stderr)
os.environ["OMP_NUM_THREADS"] = "1"
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return torch.randn(2)
if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for start in ("fork", "spawn"):
        for x in torch.utils.data.DataLoader(Data(), 4, num_workers=1, multiprocessing_context=start):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    print(torch.get_num_threads(), model.weight.tolist())
"""
    )
    watched = run(*GRADCLI, "run", "train.py")
    assert (watched.returncode, watched.stdout) == (0, run(sys.executable, "train.py").stdout)
    assert watched.stdout.startswith("1 ") and watched.stderr.count("passed") == 1
    assert watched.stderr.startswith("False")  # NumPy's BLAS reads that variable on import too


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.thorough), signal.SIGKILL],
)
def test_the_report_survives_a_signal(gradcli, write, number):
    write(
        "train.py",
        f"""
        import os, time
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            model(torch.randn(2)).backward()
            optimizer.step()
        os.kill(os.getpid(), {int(number)})
        time.sleep(60)
        """,
    )
    result = run(*GRADCLI, "run", "--out", "r.json", "train.py")
    assert result.returncode == -number
    assert result.stderr.count("[stale-gradient]") == 1
    shown = gradcli("show r.json").out
    assert "[stale-gradient]" in shown and ("still running" in shown) == (number == signal.SIGKILL)


def test_live_reruns_on_every_save_and_survives_a_syntax_error(net, write):
    write("model.py", "from net import Net")
    healthy, log = net.read_text(), Path("log")
    with log.open("w") as file:
        words = [*GRADCLI, "check", "model.py:Net", "--input", "4x8", "--live"]
        live = subprocess.Popen(words, stdout=file, stderr=file)
    try:
        edits = [healthy.replace("cut=False", "cut=True "), "def f(:", healthy, None]
        for runs, edit in enumerate(edits, 1):
            deadline = time.monotonic() + 100
            while log.read_text().count("watching") < runs and time.monotonic() < deadline:
                time.sleep(0.05)
            if edit:
                net.write_text(edit)
    finally:
        live.terminate()
    outcomes = log.read_text().split("watching")
    assert all(
        word in text
        for word, text in zip(
            ["passed", "[detached]", "SyntaxError", "passed"], outcomes, strict=False
        )
    )
    assert len(outcomes) == 5


def test_a_thread_that_outlives_the_script_is_waited_for(write):
    write(
        "train.py",
        """
        import threading, time
        from concurrent.futures import ThreadPoolExecutor
        model = nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def train():
            for step in range(6):
                while step == 2 and threading.main_thread().is_alive():
                    time.sleep(0.01)
                optimizer.zero_grad()
                model(torch.ones(4, 8) / (step != 4)).square().mean().backward()
                optimizer.step()
        idle = ThreadPoolExecutor(1)
        idle.submit(int)
        threading.Thread(target=train).start()
        """,
    )
    result = run(*GRADCLI, "run", "--out", "r.json", "train.py")
    (found,) = json.loads(Path("r.json").read_text())["findings"]
    assert (result.returncode, found["code"], found["step"]) == (1, "non-finite", 4)
    assert found["location"] is None and "main thread" in found["help"]


def test_training_in_a_forked_child_does_not_pass_unseen(write):
    write(
        "train.py",
        """
        import os
        torch.set_num_threads(1)
        model = nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        model(torch.ones(8)).sum().backward()
        os.wait() if os.fork() else os._exit(optimizer.step() or 0)
        """,
    )
    result = run(*GRADCLI, "run", "train.py")
    assert result.returncode == 2 and "child process trained too" in result.stderr


@pytest.mark.skipif(sys.version_info[:2] == (3, 13), reason="it counts on a stack of full size")
def test_a_deep_graph_is_freed_without_overflowing_the_stack():
    Path("deep.py").write_text(
        """
import threading, torch, gradcli
class Net(torch.nn.Linear):
    def forward(self, x):
        for _ in range(6000):
            x = x + self.bias
        return x
def observe():
    model = Net(4, 4)
    print(gradcli.inspect(model, torch.ones(4), watch=["x"]).steps[0].grad_norm > 0)
    with gradcli.record(model) as recording:
        model(torch.ones(4)).sum().backward()
    print(recording.report.steps[0].grad_norm)
gradcli.inspect(torch.nn.Linear(1, 1), torch.ones(1))
threading.stack_size(1 << 18)  # so small that 6,000 ops do what 100,000 do to the main thread
threading.Thread(target=observe).start()
"""
    )
    result = run(sys.executable, "deep.py")
    assert (result.returncode, result.stdout.split()) == (0, ["True", "12000.0"]), result.stderr


DISTRIBUTED = """
import os, sys
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
mode, rank = sys.argv[1], int(os.environ.get("RANK", 0))
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 5), nn.Linear(5, 1)
    def forward(self, x):
        h = self.body(x)
        return self.head(h.detach() if mode.endswith("cut") and (rank or "fsdp" in mode) else h)
torch.manual_seed(0)
model, x = Net(), torch.randn(8, 4)
if mode != "single":
    dist.init_process_group("gloo")
    x = x.chunk(2)[rank]
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    if mode == "fsdp1":
        model = dist.fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = fully_shard(model, mesh=mesh) if "fsdp" in mode else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    if mode == "dies" and rank == 1 and step == 1:
        os.kill(os.getpid(), 9)
if mode != "single":
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture
def torchrun(write):
    write("train.py", DISTRIBUTED)

    def launch(mode):
        if "fsdp" in mode and torch.__version__ < "2.7":
            pytest.skip("FSDP2 needs a GPU in this torch")
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m gradcli run"
        words = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *flags.split(),
            "--fail-on",
            "warning",
        ]
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        result = run(*words, "--out", "r.json", "train.py", mode, env=os.environ | loopback)
        return result, json.loads(Path("r.json").read_text())

    return launch


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("ddp", marks=pytest.mark.thorough),
        "fsdp",
        pytest.param("fsdp1", marks=pytest.mark.thorough),
    ],
)
def test_the_merged_report_equals_a_single_processs(gradcli, torchrun, mode):
    result, report = torchrun(mode)
    assert result.returncode == 0 and result.stderr.count("passed:") == 1, result.stderr
    assert len(report["steps"]) == 4
    gradcli("run --out single.json train.py single")
    assert gradcli("diff r.json single.json --check --rtol 1e-4").status == 0
    single = json.loads(Path("single.json").read_text())["curve"]
    assert report["curve"] == [pytest.approx(point, rel=1e-4) for point in single]


@pytest.mark.parametrize(
    ("mode", "ranks"),
    [("ddp-cut", [1]), pytest.param("fsdp-cut", [0, 1], marks=pytest.mark.thorough)],
)
def test_a_missing_gradient_is_named_with_its_rank(torchrun, mode, ranks):
    result, report = torchrun(mode)
    (found,) = report["findings"]
    assert (found["code"], found["ranks"], found["location"]["line"]) == ("detached", ranks, 13)
    assert result.returncode != 0
    if mode == "ddp-cut":
        assert result.stderr.index("[detached]") < result.stderr.index(
            "Expected to have finished reduction"
        )


def test_a_rank_that_dies_causes_no_hang(torchrun):
    result, report = torchrun("dies")
    assert result.returncode != 0 and not report["complete"]
    assert any("rank 1 did not finish" in note for note in report["skipped"])
