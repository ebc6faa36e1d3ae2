"""Jobs of several processes, however they are started. All of them meet on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

GRADCLI = ["-m", "gradcli", "run", "--fail-on", "warning", "--out", "r.json"]
ENV = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback device")


def python(*words, **options):
    return subprocess.Popen(
        [sys.executable, *words], text=True, env=ENV, stdout=-1, stderr=-1, **options
    )


def finished(process, folder="."):
    out, err = process.communicate(timeout=200)
    assert Path(folder, "r.json").exists(), err
    return process.returncode, out, json.loads(Path(folder, "r.json").read_text())


def alarms(report):
    return {
        (f["code"], f["location"]["source"].partition("# ")[2], f["step"], *f.get("ranks", ()))
        for f in report["findings"]
        if f["severity"] != "info"
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


JOBS = """
import contextlib, os, sys, torch._dynamo, torch.distributed as dist, torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel as DDP
torch.set_num_threads(1)
def gathered(z, put_back):
    parts = [torch.empty_like(z) for _ in range(2)]
    dist.all_gather(parts, z)  # gather
    if put_back:
        parts[dist.get_rank()] = z
    return torch.cat(parts)
def train(rank, mode):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{mode}.meet", rank=rank, world_size=2)
    torch.manual_seed(rank if mode == "own head" else 0)
    inner = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    head = nn.Linear(4, 4)  # outside
    head.requires_grad_(mode in ("outside", "own head"))
    inner[0].requires_grad_(mode != "unfrozen")
    model = DDP(inner)  # unfrozen
    inner.requires_grad_()
    model = torch.compile(model, backend="eager") if mode == "compiled" else model
    if mode == "loaded" and rank == 0:
        inner[0].reset_parameters()  # loaded
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    torch.manual_seed(rank)
    for step in range(150 if mode == "restored" else 8):
        if mode == "restored" and (rank, step) == (0, 120):
            inner[0].load_state_dict(head.state_dict())  # restored
        optimizer.zero_grad()
        x = torch.randn(6, 4)
        with model.no_sync() if mode in ("no sync", "local") and step > 1 else contextlib.nullcontext():
            if mode == "bypass":
                z = model.module(x)  # bypass
            else:
                z = model(x)  # no sync
            keys = gathered(z, mode == "put back") if mode in ("gather", "put back") else z
            (head(z) @ keys.T - 1).square().mean().backward()
        if mode == "clip" and rank == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # clip
        optimizer.step()
        if mode == "schedule" and rank == 0:
            schedule.step()  # schedule
        for weight in model.parameters() if mode == "local" and step % 3 == 2 else ():
            dist.all_reduce(weight.data); weight.data /= 2
        if mode == "dies" and (rank, step) == (1, 2):
            os.kill(os.getpid(), 9)
    if rank == 0:
        print(mode, inner[0].weight.tolist(), flush=True)
    dist.barrier(); dist.destroy_process_group()
if __name__ == "__main__":
    for mode in sys.argv[2:]:
        mp.start_processes(train, (mode,), 2, start_method=sys.argv[1])
"""


def test_each_way_of_drifting_apart_gets_its_line_and_step(write):
    write("train.py", JOBS)
    steps = {"bypass": 0, "no sync": 2, "outside": 0, "clip": 0, "unfrozen": 0, "loaded": 0}
    steps |= {"schedule": 4, "restored": 119}  # a step lasts until the next one's backward
    status, _, report = finished(python(*GRADCLI, "train.py", "fork", "gather", *steps))
    expected = {("ranks-diverge", mode, step) for mode, step in steps.items()}
    assert status == 1 and alarms(report) == expected | {("cut-path", "gather", 0, 0, 1)}


def test_healthy_jobs_are_silent_and_undisturbed(write):
    write("train.py", JOBS)
    words = "train.py", "fork", "plain", "own head", "local", "put back"
    status, out, report = finished(python(*GRADCLI, *words))
    assert (status, alarms(report), report["source"]["ranks"]) == (0, set(), 2)
    for each in Path().glob("*.meet"):
        each.unlink()
    assert python(*words).communicate()[0] == out and out.count("\n") == 4


@pytest.mark.thorough
def test_the_look_behind_compile_waits_for_no_rank(write):
    cut = "inner[0].register_forward_hook(lambda _, __, out: out.detach())"
    source = JOBS.replace(
        "    model = DDP(inner)", f"    {cut}\n    model = DDP(inner, find_unused_parameters=True)"
    )
    write(
        "train.py", source.replace("dist.barrier(); dist.destroy_process_group()", "dist.barrier()")
    )
    status, _, report = finished(python(*GRADCLI, "train.py", "fork", "compiled"))
    assert status == 1 and report["findings"][0]["code"] == "detached"


def test_spawned_ranks_stop_at_the_step_limit(write):
    write("train.py", JOBS)
    status, out, report = finished(
        python(*GRADCLI, "--max-steps", "3", "train.py", "spawn", "a", "b")
    )
    assert (status, out, len(report["curve"]), report["source"]["ranks"]) == (0, "", 3, 2)


def test_a_child_that_dies_is_named(write):
    write("train.py", JOBS)
    status, _, report = finished(python(*GRADCLI, "train.py", "fork", "dies"))
    assert status and not report["complete"] and "rank 1 did not finish" in str(report["skipped"])


def test_a_process_that_does_not_train_is_not_observed(write):
    source = """
    import multiprocessing, subprocess, sys
    def probe(_):
        return torch._C._len_torch_function_stack(), "gradcli" in nn.Module.__setattr__.__code__.co_filename
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.map(probe, [0]), flush=True)
    subprocess.run([sys.executable, "-c", "import sys; print('gradcli' in sys.modules)"])
    nn.Linear(2, 1)(torch.ones(2)).sum().backward()
    """
    write("train.py", source)
    assert finished(python(*GRADCLI, "train.py"))[:2] == (0, "[(0, False)]\nFalse\n")


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_has_the_nan_of_rank_1_alone(write, strategy):
    source = f"""
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)
        def training_step(self, x, step):
            return (self.net(x).exp() * ((self.global_rank, step) != (1, 3))).sqrt().mean()  # root
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    if __name__ == "__main__":
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="{strategy}", max_steps=5, barebones=True)
        trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=4))
    """
    write("train.py", source)
    status, _, report = finished(python(*GRADCLI, "train.py"))
    assert (status, alarms(report)) == (1, {("non-finite", "root", 3, 1)})


ONE_JOB = """
import sys, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimizer.zero_grad()
    model.module(torch.randn(4, 4)).square().mean().backward()  # bypass
    optimizer.step()
dist.barrier(); dist.destroy_process_group()
"""


@pytest.mark.thorough
def test_two_nodes_with_no_shared_folder_give_one_report(write):
    port, agents = free_port(), []
    for node in "01":
        write(f"{node}/train.py", ONE_JOB)
        flags = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
        agents.append(
            python("-m", "torch.distributed.run", *flags.split(), *GRADCLI, "train.py", cwd=node)
        )
    status, _, report = finished(agents[0], "0")
    agents[1].kill(), agents[1].communicate()
    assert status == 1 and report["complete"] and alarms(report) == {("ranks-diverge", "bypass", 0)}
    assert [path.name for path in Path("1").iterdir()] == ["train.py"]


@pytest.mark.thorough
def test_accelerate_launches_it(write):
    write("train.py", ONE_JOB)
    flags = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    launch = "-m", "accelerate.commands.launch", *flags.split()
    status, _, report = finished(python(*launch, *GRADCLI, "--allow", "0", "train.py"))
    assert (status, report["source"]["ranks"]) == (0, 2)
    assert [(f["code"], f["severity"]) for f in report["findings"]] == [("ranks-diverge", "info")]


def test_a_rank_that_was_not_observed_fails_the_gate(gradcli, write, monkeypatch):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 3)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)
    write("train.py", "nn.Linear(2, 1)(torch.ones(2)).sum().backward()")
    result = gradcli("run train.py")
    assert result.status == 2 and "no training was observed on ranks 1, 2" in result.err
