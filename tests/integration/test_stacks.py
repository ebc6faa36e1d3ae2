"""Gradients that leave `.grad`, launchers other than torchrun, and loops that only look wrong."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from gradcli.runtime import contents
from gradcli.runtime.readings import Readings

MASTERS = """
import json
torch.manual_seed(0)
first, second = nn.Linear(8, 16), nn.Linear(16, 1)
weights, norms = [*first.parameters(), *second.parameters()], []
masters = [p.detach().clone().requires_grad_() for p in weights]
optimizer = torch.optim.AdamW(masters)
def take(p):
    p.main_grad += p.grad
    p.grad = None
for p in weights:
    p.main_grad = torch.zeros_like(p)
    if {hook}:
        p.register_post_accumulate_grad_hook(take)
for step in range(24):
    for _ in range({passes}):
        hidden = first(torch.randn(16, 8)).tanh(){cut}
        second(hidden).square().mean().backward()
    for p, master in zip(weights, masters):
        if p.grad is not None:
            take(p)
        master.grad = p.main_grad
    norms.append(torch.cat([each.grad.flatten() for each in masters]).norm().item())
    optimizer.step()
    with torch.no_grad():
        for p, master in zip(weights, masters):
            p.copy_(master)
            p.main_grad.zero_()
print(json.dumps(norms))
"""


@pytest.fixture
def run(gradcli, write, monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 11)

    def run(source):
        write("train.py", source)
        result = gradcli("run --fail-on warning --out r.json train.py")
        return result, json.loads(Path("r.json").read_text())

    return run


@pytest.mark.parametrize(("hook", "passes"), [(False, 1), (False, 2), (True, 1)])
def test_each_gradient_counts_once_under_its_own_name(run, hook, passes):
    result, report = run(MASTERS.format(hook=hook, passes=passes, cut=""))
    assert (result.status, report["findings"]) == (0, [])
    assert [point["grad_norm"] for point in report["curve"]] == pytest.approx(result.json, rel=1e-4)
    for step in report["steps"]:
        assert [row["name"].split(".")[0] for row in step["parameters"]] == [
            *["first"] * 2,
            *["second"] * 2,
        ]


def test_a_sum_that_a_hook_makes_out_of_sight_is_not_measured(run):
    result, report = run(MASTERS.format(hook=True, passes=2, cut=""))
    assert (result.status, report["findings"]) == (0, []) and "not measured" in result.err
    assert {point["grad_norm"] for point in report["curve"]} == {None}
    rows = [row for step in report["steps"] for row in step["parameters"]]
    assert {(row["status"], row["grad"]["norm"]) for row in rows} == {("ok", None)}


@pytest.mark.parametrize("hook", [False, True])
def test_a_detach_is_found_behind_master_weights(run, hook):
    _, report = run(MASTERS.format(hook=hook, passes=1, cut=".detach()"))
    (found,) = report["findings"]
    assert (found["code"], found["location"]["line"]) == ("detached", 18)


HEALTHY = {
    "a hook reads the first pass": """
    out.register_hook(lambda grad: kept.update(norms=grad.norm(dim=1)))
    each = (out - x).square().sum(1)
    each.sum().backward(retain_graph=True)
    optimizer.zero_grad()
    loss = (each * (1 / kept["norms"]).clamp(max=1)).mean()""",
    "a score function": """
    posterior = torch.distributions.Bernoulli(logits=out)
    z = posterior.sample()
    cost = (model(z) - x).square().sum(1)
    loss = (cost + cost.detach() * posterior.log_prob(z).sum(1)).mean()""",
    "a point mass": """
    loss = (out - x).square().mean() + (out == out).float().log().sum()""",
    "a constant that starts a stacked sum": """
    loss = torch.stack([model.zero.requires_grad_() + out.square().mean(), out.mean()]).sum()""",
    "a range test before the training": """
    optimizer.param_groups[0]["lr"] = 1e-8 * 10.0**step if step < 8 else 1e-6
    loss = (out - x).square().mean()""",
}


@pytest.mark.parametrize("body", HEALTHY.values(), ids=HEALTHY)
def test_an_odd_loop_is_no_fault(run, body):
    source = f"""
torch.manual_seed(0)
model, kept = nn.Linear(4, 4), {{}}
model.register_buffer("zero", torch.tensor(0.0))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    optimizer.zero_grad()
    out = model(x := torch.randn(8, 4)){body}
    loss.backward()
    optimizer.step()
"""
    result, report = run(source)
    assert result.status == 0, report["findings"]


RANK = """
import os, sys
if "together" in sys.argv:
    rank = int(os.environ.get("SLURM_PROCID") or os.environ["RANK"])
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
model = nn.Linear(8, 1)
model = nn.parallel.DistributedDataParallel(model) if "together" in sys.argv else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.arange(256.0).view(32, 8).sin(), batch_size=8)
for x in loader:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
print(sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("names", "how"),
    [
        pytest.param(("RANK", "WORLD_SIZE"), "together", marks=pytest.mark.thorough),
        (("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), "together"),
        pytest.param(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), "apart", marks=pytest.mark.thorough),
    ],
)
def test_ranks_of_any_launcher_give_one_report_if_they_share_a_group(write, names, how):
    write("train.py", RANK)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "gradcli",
                f"--local_rank={n}",
                "run",
                f"--out={n}.json",
                "train.py",
                how,
            ],
            env=os.environ | meeting | dict(zip(names, (n, "2"))),
            stdout=subprocess.PIPE,
            text=True,
        )
        for n in "01"
    ]
    assert [each.communicate(timeout=120)[0] for each in ranks] == [
        f"['--local_rank={n}', '{how}']\n" for n in "01"
    ]
    assert [each.returncode for each in ranks] == [0, 0]
    report = json.loads(Path("0.json").read_text())
    assert Path("1.json").exists() == (how == "apart") and report["complete"]
    codes = [found["code"] for found in report["findings"]]
    assert codes == (["repeated-data"] if how == "together" else [])


@pytest.mark.parametrize("ignored", [0, 6])
def test_ranks_that_average_over_unequal_numbers_of_labels(write, ignored):
    source = f"""
    def train(rank):
        torch.distributed.init_process_group("gloo", "file://" + PLACE, rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(4):
            labels = torch.randint(3, (8,))
            labels[: {ignored} * rank] = -100
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(torch.randn(8, 8)), labels).backward()
            optimizer.step()
    PLACE = __file__ + ".meeting"
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    write("train.py", source)
    subprocess.run([sys.executable, "-m", "gradcli", "run", "--out=r.json", "train.py"], check=True)
    codes = [found["code"] for found in json.loads(Path("r.json").read_text())["findings"]]
    assert codes == (["uneven-accumulation"] if ignored else [])


OWN_SCALE = """
import json
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer, scale, figures = torch.optim.AdamW(model.parameters(), 1e-2), {scale}, []
for _ in range(24):
    x = torch.randn(16, 8)
    with torch.autocast("cpu", torch.{dtype}):
        output = model(x)
    loss = (output.float() - x.sum(1, keepdim=True)).square().mean()
    (loss * scale).backward()
    grads = [p.grad.div_(scale) for p in model.parameters()]
    if all(grad.isfinite().all() for grad in grads) or {careless}:
        figures.append([loss.item(), torch.cat([g.flatten() for g in grads]).norm().item()])
        optimizer.step()
    else:
        scale /= 2
    optimizer.zero_grad()
print(json.dumps(figures))
"""


@pytest.mark.parametrize(
    ("scale", "dtype", "shown_factor"),
    [(2.0**17, "float16", 1), (128, "float16", 1), (64, "float16", 64), (256, "bfloat16", 256)],
)
def test_a_loss_scale_of_the_scripts_own_is_undone(run, scale, dtype, shown_factor):
    result, report = run(OWN_SCALE.format(scale=scale, dtype=dtype, careless=False))
    assert (result.status, report["findings"]) == (0, [])
    shown = [figure for p in report["curve"] for figure in (p["loss"], p["grad_norm"])]
    true = [shown_factor * figure for step in result.json for figure in step]
    assert shown == pytest.approx(true, rel=1e-4)
    assert report["source"]["scaler_skips"] == 24 - len(result.json)


def test_an_overflow_that_is_applied_is_a_fault(run):
    result, report = run(OWN_SCALE.format(scale=2.0**20, dtype="float16", careless=True))
    assert result.status == 1 and report["findings"][0]["code"] == "non-finite"


PROPOSALS = """
position, size = torch.tensor(1.5), 400.0
def energy_and_slope(position):
    position = position.detach().requires_grad_()
    energy = (-position).exp().square() + 8 * position
    return energy.detach(), torch.autograd.grad(energy, [position])[0]
for _ in range(12):
    before, slope = energy_and_slope(position)
    after, _ = energy_and_slope(proposal := position - size * slope)
    position, size = (proposal, size) if after < before or {accepts} else (position, size / 4)
"""


@pytest.mark.parametrize(("accepts", "severity"), [(False, "info"), (True, "error")])
def test_a_rejected_proposal_is_only_a_note(run, accepts, severity):
    _, report = run(PROPOSALS.format(accepts=accepts))
    assert {f["severity"] for f in report["findings"] if f["code"] == "non-finite"} == {severity}


def as_library(source):
    """Code that defines `source` as if it had been installed."""
    return f"""
import sys, sysconfig, types
library = sys.modules["some_library"] = types.ModuleType("some_library")
library.__file__ = sysconfig.get_path("purelib") + "/some_library.py"
vars(library).update(torch=torch, nn=nn)
exec(compile({source!r}, library.__file__, "exec"), vars(library))
"""


WRAPPER = """
class Engine(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
    def forward(self, x):
        return self.inner(x)
"""
TRAIN = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    ({output}).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("setup", "output", "first_name"),
    [
        (as_library(WRAPPER) + "model = library.Engine(nn.Linear(2, 2))", "model(x)", "weight"),
        (WRAPPER + "model = nn.Linear(2, 2); kept = [[[[Engine(model)]]]]", "model(x)", "weight"),
        (WRAPPER + "model = Engine(nn.Linear(2, 2))", "model(x)", "inner.weight"),
    ],
    ids=["a library's", "one with no name", "the user's own"],
)
def test_only_a_wrapper_that_the_user_knows_is_in_the_names(run, setup, output, first_name):
    _, report = run(setup + "\nx = torch.randn(4, 2)" + TRAIN.format(output=output))
    assert report["steps"][-1]["parameters"][0]["name"] == first_name


ENCODER = """
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pooler = nn.Linear(2, 2), nn.Linear(2, 2)
    def forward(self, x):
        hidden = self.body(x)
        return hidden, self.pooler(hidden)
"""


@pytest.mark.parametrize(
    ("output", "severity"),
    [("model[0](x)[0] + model[1](x)", "info"), ("(model[0](x), model[1](x))[1]", "error")],
)
def test_a_spare_output_of_a_library_is_no_fault(run, output, severity):
    setup = "model, x = nn.ModuleList([library.Encoder(), nn.Linear(2, 2)]), torch.randn(4, 2)"
    _, report = run(as_library(ENCODER) + setup + TRAIN.format(output=output))
    assert {(f["code"], f["severity"]) for f in report["findings"]} == {("dead-end", severity)}


GRADIENT_CACHE = """
import json
torch.manual_seed(0)
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.branch = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.main(x) + self.branch(x){cut}
encoder, losses = Encoder(), []
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
for _ in range(16):
    optimizer.zero_grad()
    x = torch.randn(8, 4)
    with torch.no_grad():
        cached = encoder(x)
    inner = cached.requires_grad_().square().mean()
    inner.backward()
    loss = inner.detach().requires_grad_()
    def replay(grad):
        with torch.enable_grad():
            (encoder(x) * cached.grad).sum().backward()
    loss.register_hook(replay)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(json.dumps(losses))
"""


def test_the_loss_of_a_gradient_cache_counts_once(run):
    result, report = run(GRADIENT_CACHE.format(cut=""))
    assert report["findings"] == []
    assert [point["loss"] for point in report["curve"]] == pytest.approx(result.json)


def test_a_detach_is_found_behind_a_gradient_cache(run):
    _, report = run(GRADIENT_CACHE.format(cut=".detach()"))
    assert [(f["code"], f["location"]["line"]) for f in report["findings"]] == [("detached", 10)]


def test_a_detach_is_found_behind_a_cast_to_a_subclass(run):
    setup = (
        "class Logits(torch.Tensor): pass\nmodel = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))"
    )
    output = "model[1](model[0](torch.randn(4, 2)).detach()).as_subclass(Logits)"
    _, report = run(setup + TRAIN.format(output=output))
    assert [found["code"] for found in report["findings"]] == ["detached"]


@pytest.mark.parametrize(
    ("scale", "codes"),
    [("torch.as_tensor(x.shape[1] ** 0.5)", []), ("torch.as_tensor(abs(own) + 1)", ["cut-path"])],
)
def test_a_number_must_be_seen_to_flow_back_for_a_cut_path(run, scale, codes):
    _, report = run(f"""
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(16, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        def closure(start):
            hidden = model[0](x)
            own = hidden.detach().numpy()
            model[1](hidden / {scale}).square().mean().backward()
        for _ in range(3):
            optimizer.zero_grad()
            closure(model[0].weight.detach().clone().numpy())
            optimizer.step()
        """)
    assert [found["code"] for found in report["findings"]] == codes


def test_a_weight_that_wraps_other_tensors_is_read_through_them():
    weight, found = TwoTensor(torch.ones(4), torch.ones(4)), []
    for _ in range(2):
        contents.read_fingerprint(Readings(), weight, found.append)
        contents.read_has_nan(Readings(), weight, found.extend)
        weight.a.fill_(torch.nan)
    assert found[0] != found[2] and found[1::2] == [False, True]


@pytest.mark.parametrize(
    ("loss", "formulas"),
    [
        ("(model(x).T.min(0)[0] - 1).square().mean()", ["mean(square(min(model().T, dim=0) - 1))"]),
        (
            "torch.stack([mse(e) for e in (model(x) - 1, model(x).sin())]).sum()",
            ["mean(square(model() - 1))", "mean(square(sin(model())))"],
        ),
        ("torch.zeros(1).add_(mse(model(x)))", ["mean(square(model()))"]),
        ("mse(model(x).as_subclass(Logits))", ["mean(square(model()))"]),
        (
            "-Normal(x, ExpTransform()(model(x))).log_prob(x).sum()",
            ["sum(log_prob(x, exp(model())))"],
        ),
    ],
)
def test_terms_have_their_own_rows_formulas_and_gradients(gradcli, write, loss, formulas):
    write(
        "train.py",
        f"""
        from torch.distributions import ExpTransform, Normal
        class Logits(torch.Tensor): pass
        mse = lambda error: error.square().mean()
        model, x = nn.Linear(2, 2), torch.randn(8, 2)
        ({loss}).backward()
        """,
    )
    gradcli("run --terms --out r.json train.py")
    (step,) = json.loads(Path("r.json").read_text())["steps"]
    assert [term["formula"] for term in step["terms"]] == formulas
    assert len({term["name"] for term in step["terms"]}) == len(formulas)
    assert sum(term["value"] for term in step["terms"]) == pytest.approx(step["loss"])
    assert all(term["grad_norm"] for term in step["terms"])


def test_importing_rich_draws_as_under_python(write):
    write(
        "train.py",
        """
        import random
        random.seed(0)
        import rich.console
        (nn.Linear(2, 2)(torch.ones(2)) * torch.nan).sum().backward()
        print(random.random())
        """,
    )
    alone, watched = (
        subprocess.run([sys.executable, *prefix, "train.py"], capture_output=True).stdout
        for prefix in ([], ["-m", "gradcli", "run"])
    )
    assert alone == watched != b""


RANKS = """
import json
from torch import distributed
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
import gradcli.drive.schedule
gradcli.drive.schedule.MOST_TRACED = 10
torch.use_deterministic_algorithms(True)
distributed.init_process_group("gloo")
rank, kind, norms = distributed.get_rank(), {kind!r}, []
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
if kind == "pipeline":
    model = nn.Sequential(model[2]) if rank else model[:2]
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
elif kind == "tensor":
    plan = {{"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
else:
    torch.manual_seed(rank)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
for _ in range(16):
    optimizer.zero_grad()
    x = torch.randn(16, 8)
    if kind == "pipeline":
        schedule.step(target=x) if rank else schedule.step(x)
    else:
        model(x).square().mean().backward()
    for p in model.parameters() if kind == "by hand" else ():
        distributed.all_reduce(p.grad.div_(2))
    grads = [p.grad.full_tensor() if kind == "tensor" else p.grad for p in model.parameters()]
    square = sum(grad.square().sum() for grad in grads)
    if kind == "pipeline":
        distributed.all_reduce(square)
    norms.append(square.sqrt().item())
    if kind == "by hand":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
if not rank:
    print(json.dumps(norms))
distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("pipeline", marks=pytest.mark.thorough),
        "tensor",
        pytest.param("by hand", marks=pytest.mark.thorough),
    ],
)
def test_the_norm_of_several_ranks_is_that_of_the_whole_update(write, kind):
    if kind == "pipeline" and torch.__version__ < "2.7":
        pytest.skip("this schedule hangs on gloo, also without gradcli")
    write("train.py", RANKS.format(kind=kind))
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{launcher} -m gradcli run --fail-on warning --out r.json train.py"
    words = [sys.executable, *command.split()]
    result = subprocess.run(words, capture_output=True, text=True, timeout=180)
    report, true = json.loads(Path("r.json").read_text()), json.loads(result.stdout)
    assert (result.returncode, report["findings"]) == (0, [])
    assert [point["grad_norm"] for point in report["curve"]] == pytest.approx(true, rel=1e-4)
    assert report["steps"][-1]["grad_norm"] == pytest.approx(true[-1], rel=1e-4)
    assert len({row["name"] for row in report["steps"][-1]["parameters"]}) == 4
