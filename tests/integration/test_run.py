import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

LOOP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range({steps}):
    optimizer.zero_grad()
    out = model(torch.randn(8, 4))
    loss = {loss}
    loss.backward()
    print(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
    optimizer.step()
"""


@pytest.fixture
def loop(write):
    return lambda steps=5, loss="out.square().mean()", then="": write(
        "train.py", LOOP.format(steps=steps, loss=loss) + then
    )


def saved():
    return json.loads(Path("r.json").read_text())


def test_norms_are_taken_before_clipping_and_steps_can_be_compared(gradcli, loop):
    loop(steps=1000)
    result = gradcli(
        "run --max-steps 10 --watch out --watch 0 --watch output --out r.json train.py"
    )
    steps = saved()["steps"]
    assert result.status == 0
    assert [step["grad_norm"] for step in steps] == pytest.approx(
        list(map(float, result.out.split()))
    )
    assert [[row["name"] for row in step["tensors"]] for step in steps] == [
        ["0", "output", "out"]
    ] * 10
    assert "4 changed" in gradcli("diff r.json@0 r.json@9").out


@pytest.mark.parametrize("target", ["app/train.py", "-m app.train"])
def test_the_script_runs_as_python_would_run_it(gradcli, write, target):
    write("app/sub/keep", "")
    write(
        "app/train.py",
        "import os, sys\nprint(__name__, sys.argv[1:], sys.path[0])\nos.chdir('app/sub')\nsys.exit(7)",
    )
    here = Path.cwd()
    result = gradcli(f"run --out r.json {target} --epochs 2 --out x --help")
    folder = here if target.startswith("-m") else here / "app"
    assert result.out == f"__main__ ['--epochs', '2', '--out', 'x', '--help'] {folder}\n"
    assert result.status == 7 and (here / "r.json").exists()


def test_no_backward_does_not_pass(gradcli, write):
    write("train.py", "nn.Linear(2, 2)(torch.ones(2))")
    result = gradcli("run --fail-on never train.py")
    assert result.status == 2 and "no backward pass" in result.err
    assert gradcli("run missing.py").status == gradcli("run -m missing").status == 2


@pytest.mark.parametrize(
    ("error", "status"), [("ValueError('own')", 1), ("KeyboardInterrupt", 130)]
)
def test_the_report_survives_the_scripts_error(gradcli, loop, error, status):
    loop(then=f"raise {error}")
    result = gradcli("run --out r.json train.py")
    assert result.status == status and len(saved()["steps"]) == 5
    assert 'train.py", line 13' in result.err and "gradcli/" not in result.err


def test_the_number_of_recorded_steps_is_bounded(gradcli, loop, monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MEASURE_EVERY", 4)
    loop(steps=600)
    gradcli("run --out r.json train.py")
    numbers = [step["step"] for step in saved()["steps"]]
    assert numbers[:10] == list(range(10)) and numbers[-1] > 590 and len(numbers) <= 201


@pytest.mark.parametrize("fused", [False, True])
def test_scaled_gradients_are_unscaled_and_skips_counted(gradcli, write, fused):
    write(
        "train.py",
        f"""
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), fused={fused})
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for _ in range(16):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(8, 4)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            print(nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), loss.item())
            scaler.step(optimizer)
            scaler.update()
        """,
    )
    result = gradcli("run --fail-on warning --out r.json train.py")
    printed = torch.tensor([list(map(float, line.split())) for line in result.out.splitlines()])
    last = saved()["steps"][-1]
    assert result.status == 0 and [last["step"], last["grad_norm"], last["loss"]] == pytest.approx(
        [15, *printed[-1].tolist()]
    )
    assert saved()["source"]["scaler_skips"] == (~printed[:, 0].isfinite()).sum() > 0


@pytest.mark.parametrize("steps", [3, 520])
def test_several_models_are_named_by_variable_and_share_a_step(gradcli, write, steps):
    write(
        "train.py",
        f"""
        class Agent:
            def __init__(self):
                self.actor, self.critic = nn.Linear(2, 2), nn.Linear(2, 1)
        agent, alpha = Agent(), torch.ones((), requires_grad=True)
        first = torch.optim.SGD(agent.critic.parameters(), lr=0.01)
        second = torch.optim.SGD([*agent.actor.parameters(), alpha], lr=0.0001)
        for step in range({steps}):
            first.zero_grad()
            agent.critic(torch.randn(2)).square().backward()
            first.step()
            if step % 2 == 0:
                second.zero_grad()
                (alpha * agent.critic(agent.actor(torch.randn(2)))).backward()
                second.step()
        """,
    )
    assert gradcli("run --fail-on warning --out r.json train.py").status == 0
    names = {row["name"] for row in saved()["steps"][0]["parameters"]}
    assert {"agent.actor.weight", "agent.critic.bias", "alpha"} < names
    assert saved()["source"]["steps"] == steps


def test_a_fault_in_an_observer_spares_the_training_and_fails_the_gate(gradcli, loop, monkeypatch):
    monkeypatch.setattr("gradcli.trace.recorder.read_stats", lambda *args: 1 / 0)
    loop()
    result = gradcli("run --out r.json train.py")
    assert result.status == 2 and len(result.out.split()) == 5
    assert "ZeroDivisionError" in saved()["skipped"][0]


def test_one_call_of_scale_may_serve_two_backwards(gradcli, write):
    write(
        "train.py",
        """
        model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
        for loss in scaler.scale([model(torch.ones(1)).sum(), model(torch.ones(1)).sum()]):
            loss.backward()
        """,
    )
    gradcli("run --out r.json train.py")
    assert saved()["steps"][0]["grad_norm"] == 2


@pytest.mark.parametrize(("count", "status"), [(1, 0), (2, 2)])
def test_one_training_thread_is_followed_and_two_are_left_alone(gradcli, write, count, status):
    write(
        "train.py",
        f"""
        import threading
        together = threading.Barrier({count})
        def train():
            model = nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(20):
                optimizer.zero_grad()
                model(torch.randn(2)).square().backward()
                optimizer.step()
                together.wait(30)
            print("done")
        threads = [threading.Thread(target=train) for _ in range({count})]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        """,
    )
    result = gradcli("run train.py")
    assert (result.status, result.out.count("done")) == (status, count)
    assert ("several threads" in result.err) == (count > 1)


def test_an_optimizer_that_wraps_another_makes_one_step(gradcli, write):
    write(
        "train.py",
        """
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {})
                self.base = torch.optim.SGD(self.param_groups, lr=0.1)
        model = nn.Linear(4, 1)
        optimizer = Wrapper(model.parameters())
        for _ in range(3):
            loss = model(torch.ones(4)).square()
            loss.backward()
            optimizer.base.step()
            optimizer.zero_grad()
            print(loss.item())
        """,
    )
    losses = list(map(float, gradcli("run --out r.json train.py").out.split()))
    assert [step["loss"] for step in saved()["steps"]] == losses


def test_a_printed_finding_that_clears_itself_is_withdrawn(gradcli, loop):
    loop(steps=20, loss="(out if step > 14 else model[2](torch.ones(8))).square().mean()")
    result = gradcli("run train.py")
    assert result.status == 0
    assert result.err.index("error[") < result.err.index("ruled out 1 finding printed above")


@pytest.mark.parametrize(("action", "lines"), [("default", [7, 8]), ("ignore", [])])
def test_a_warning_from_an_op_keeps_its_line_and_its_filter(gradcli, write, action, lines):
    write(
        "train.py",
        f"""
        import warnings
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("default"), warnings.filterwarnings("{action}", module="__main__")
            for _ in range(2):
                nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2))
                nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2))
        print([each.lineno for each in seen])
        """,
    )
    assert gradcli("run train.py").out == f"{lines}\n"


def test_a_warning_from_backward_keeps_its_line(gradcli, write):
    write(
        "train.py",
        """
        import warnings
        weight = torch.ones(2, requires_grad=True)
        weight.register_hook(lambda grad: warnings.warn("from a hook", stacklevel=4))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            weight.sum().backward()
        print([each.filename == __file__ for each in seen])
        """,
    )
    assert gradcli("run train.py").out == "[True]\n"


@pytest.mark.parametrize("loss", ["model(x).sum() * 0", "model(x).sum().detach().requires_grad_()"])
def test_steps_are_counted_by_updates_when_gradients_are_zero_or_missing(gradcli, write, loss):
    write(
        "train.py",
        f"""
        model, x = nn.Linear(8, 1), torch.ones(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            for _ in range(4):
                ({loss}).backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    gradcli("run --out r.json train.py")
    assert (saved()["source"]["steps"], saved()["source"]["backward_passes"]) == (5, 20)


@pytest.mark.parametrize("words", ["site-packages/app/train.py", "-m app.train"])
def test_the_script_is_the_users_wherever_it_lies(gradcli, write, monkeypatch, words):
    write("site-packages/app/__init__.py", "")
    write(
        "site-packages/app/train.py",
        "w = torch.randn(3, requires_grad=True) * 0.1\nw.sum().backward()\nprint(w.grad)",
    )
    monkeypatch.syspath_prepend("site-packages")
    sys.path.insert(0, "")  # the entry that `run` replaces
    result = gradcli(f"run {words}")
    sys.modules.pop("app", None)
    assert result.status == 1 and "error[non-leaf]" in result.err


def test_a_dispatch_mode_hides_no_pass_and_sees_none_of_our_ops(gradcli, write):
    write(
        "train.py",
        """
        from torch.utils._python_dispatch import TorchDispatchMode
        class Count(TorchDispatchMode):
            ops = 0
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                Count.ops += 1
                return func(*args, **(kwargs or {}))
        model = nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(6):
            with Count():
                optimizer.zero_grad()
                model(torch.ones(4, 8) / (step != 3)).square().mean().backward()
                optimizer.step()
        print(Count.ops)
        """,
    )
    result = gradcli("run --out r.json train.py")
    (found,) = saved()["findings"]
    assert (found["code"], found["step"], found["location"]["line"]) == ("non-finite", 3, 14)
    assert int(result.out) == runpy.run_path("train.py")["Count"].ops


@pytest.mark.parametrize(
    "then",
    [
        "model[0].weight.data.fill_(torch.nan)",
        "model[0].weight.grad.fill_(torch.nan)\noptimizer.step()\nnn.init.zeros_(model[0].weight)",
    ],
)
@pytest.mark.parametrize("steps", [5, 120])
def test_a_nan_that_no_seen_backward_made_does_not_pass(gradcli, loop, then, steps):
    loop(steps, then=then)
    assert gradcli("run --out r.json train.py").status == 1
    first, *others = saved()["findings"]
    assert (first["code"], first["subjects"]) == ("non-finite", ["0.weight"])
    assert all("stepped twice" in found["message"] for found in others)


def test_a_forward_pass_in_another_thread_is_not_called_unused(gradcli, net, write):
    write(
        "train.py",
        net.read_text()
        + """
from concurrent.futures import ThreadPoolExecutor
model = Net(cut=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with ThreadPoolExecutor(1) as pool:
    pool.submit(model, torch.ones(4, 8)).result().sum().backward()
optimizer.step()
""",
    )
    assert gradcli("run --out r.json train.py").status == 1
    (found,) = saved()["findings"]
    assert found["code"] == "no-gradient" and "was not traced" in found["notes"][1]


def test_a_frozen_layer_is_one_note_however_late_it_is_measured(gradcli, loop, monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MEASURE_EVERY", 110)
    path = loop(steps=115)
    path.write_text(
        path.read_text().replace("optimizer =", "model[0].requires_grad_(False)\noptimizer =")
    )
    gradcli("run --out r.json train.py")
    assert [(f["code"], f["location"]["line"]) for f in saved()["findings"]] == [("frozen", 5)]


@pytest.mark.parametrize("kind", ["ShardedGradScaler", "Own"])
def test_a_scalers_subclass_is_unscaled_too(gradcli, write, kind):
    write(
        "train.py",
        f"""
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        class Own(torch.amp.GradScaler):
            def scale(self, loss):
                self._lazy_init_scale_growth_tracker(loss.device)
                return loss * self._scale
        model, scaler = nn.Linear(1, 1, bias=False), {kind}("cpu")
        scaler.scale(model(torch.full((1,), 3.0)).sum()).backward()
        """,
    )
    assert gradcli("run --out r.json train.py").status == 0
    assert saved()["steps"][0]["grad_norm"] == 3


@pytest.mark.parametrize("junk", ["torch.empty_like(out)", "torch.full_like(out, torch.nan)"])
def test_the_warm_up_of_a_graph_is_no_training(gradcli, loop, junk):
    path = loop()
    warm_up = (
        f"out = model(torch.ones(4))\ntorch.autograd.grad(out, [*model.parameters()], {junk})\n"
    )
    path.write_text(path.read_text().replace("for step", warm_up + "for step"))
    assert gradcli("run --out r.json train.py").status == 0
    assert saved()["source"]["backward_passes"] == 5


@pytest.mark.parametrize(("passes", "bad"), [(4, 0), (4, 3), (2, 1)])
@pytest.mark.parametrize("fault", ["out * torch.nan", "out + torch.inf"])
def test_a_late_nan_in_any_micro_batch_is_caught_at_its_step(
    gradcli, write, monkeypatch, passes, bad, fault
):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    write(
        "train.py",
        f"""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for step in range(125):
            for micro in range({passes} if step == 120 else 4):
                out = model(torch.ones(2))
                ({fault} if (step, micro) == (120, {bad}) else out).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    assert gradcli("run --out r.json train.py").status == 1
    assert [(f["code"], f["step"]) for f in saved()["findings"]] == [("non-finite", 120)]


def test_a_long_table_is_folded_and_the_finding_comes_last(gradcli, write):
    source = """
    body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
    model = nn.ModuleDict({"body": body, "idle": nn.Linear(4, 4)})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(12):
        optimizer.zero_grad()
        x = torch.randn(4, 4)
        sum(layer(x) * (1e-4 if i == 7 else 1) for i, layer in enumerate(body)).square().sum().backward()
        optimizer.step()
    """
    write("train.py", source)
    lines = gradcli("run --max-steps 11 train.py").err.splitlines()
    rows = {line.split()[0]: line for line in lines if line.startswith(("body", "idle"))}
    assert rows.keys() == {"body", "body.7.weight", "idle.weight", "idle.bias"}
    assert "(79)" in rows["body"] and " low " in rows["body.7.weight"]
    assert any(line.startswith("see above: the `unused` error") for line in lines[-12:])
    assert gradcli("run --all --max-steps 2 train.py").err.count("\nbody.") == 80


def test_gradcli_debug_prints_the_events_and_the_schedules_choices(gradcli, loop, monkeypatch):
    monkeypatch.setattr("gradcli.drive.schedule.MOST_TRACED", 10)
    loop(steps=14)
    assert "gradcli[" not in gradcli("run train.py").err
    monkeypatch.setenv("GRADCLI_DEBUG", "1")
    printed = gradcli("run train.py").err
    assert "gradcli[events] step 0: GradClip stack=train.py:11 by=norm limit=0.01" in printed
    assert "gradcli[schedule] step 10: tracing stops" in printed
    assert printed.count("gradcli[steps]") == 14
    monkeypatch.setenv("GRADCLI_DEBUG", "event")
    result = gradcli("run train.py")
    assert (result.status, result.out) == (2, "") and "`events`" in result.err


def test_every_patch_is_listed_and_taken_away(gradcli, loop):
    from gradcli.runtime.patching import patched

    owners = [torch, torch.Tensor, torch.nn.Module, torch.autograd, torch.optim.Optimizer, sys]
    loop(loss="out.sqrt().mean()")
    gradcli("run --verify train.py")
    before = [{k: v for k, v in vars(each).items() if callable(v)} for each in owners]
    gradcli("run --verify train.py")
    assert all(vars(each)[k] is v for each, was in zip(owners, before) for k, v in was.items())
    with pytest.raises(AssertionError, match="PATCHES"), patched(torch, "relu", None):
        pass


@pytest.mark.parametrize(
    ("write_to_it", "codes"),
    [
        ("scale.clamp_(max=2.0)", ["not-in-optimizer"]),
        ("scale.data = scale.data.clamp(max=2.0)", ["not-in-optimizer"]),
        ("scale -= 0.01 * scale.grad", []),
        ("scale -= 0.01 * scale.grad.item()", []),
        ("scale.lerp_(model.bias[0], 0.1)", []),
    ],
)
def test_a_write_trains_a_weight_only_if_it_takes_other_numbers(gradcli, write, write_to_it, codes):
    write(
        "train.py",
        f"""
        model, scale = nn.Linear(4, 1), nn.Parameter(torch.tensor(3.0))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            optimizer.zero_grad(); scale.grad = None
            (model(torch.randn(8, 4)) * scale).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                {write_to_it}
        """,
    )
    gradcli("run --out r.json train.py")
    assert [found["code"] for found in saved()["findings"]] == codes


@pytest.mark.parametrize(("keep", "status"), [("random.random() < 0.5", 0), ("random.random() < 0", 1)])  # fmt: skip
def test_a_branch_that_python_zeroes_at_random_is_retried(gradcli, write, keep, status):
    source = f"""
    import random
    class Net(nn.ModuleList):
        def __init__(self):
            super().__init__(nn.Linear(4, 4) for _ in range(6))
        def forward(self, x):
            return self[0](x) + sum(float({keep}) * layer(x) for layer in list(self)[1:])
    """
    write("net.py", source)
    result = gradcli("check net.py --input 2x4 --fail-on warning")
    assert result.status == status and "[zero-gradient]" in result.out
