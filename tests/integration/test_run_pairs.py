"""`diff --run`: the first step at which two runs differ, and the first thing in it."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradcli as api
from gradcli.diagnose.compare.rounding import Rounding

TRAIN = """
import os, random, sys
import numpy
from torch.nn import functional
given = dict(each.split("=") for each in sys.argv[1:])
def flag(name, default):
    return type(default)(given.get(name, default))
torch.manual_seed(flag("seed", 0))
x = torch.randn(512, 8)
y = (x[:, :3].argmax(1)).masked_fill(torch.rand(512) < 0.3, -100)
order = eval(flag("order", "range(512)"))
act = getattr(nn, flag("act", "GELU"))
model = nn.Sequential(nn.Linear(8, 32), act(), nn.Dropout(flag("dropout", 0.0)), nn.Linear(32, 3))
net, rank, world = model, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), flag("lr", 0.01))
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
parts = {"model": net, "optimizer": optimizer, "schedule": schedule}
start, forgets = flag("resume", 0), flag("forget", "")
if start:
    saved = torch.load("saved.pt")
    for name in [name for name in parts if name != forgets]:
        parts[name].load_state_dict(saved[name])
    if forgets != "random":
        torch.set_rng_state(saved["random"])
for step in range(start, flag("steps", 12)):
    if step == 6 and not (start or rank):
        states = {name: each.state_dict() for name, each in parts.items()}
        torch.save(states | {"random": torch.get_rng_state()}, "saved.pt")
    late = flag("late", "") if step >= flag("at", 4) else ""
    model.train(late != "eval")
    first = (step - start * (forgets == "position")) % 16 * 32
    rows = torch.tensor(list(order)[first : first + 32])
    optimizer.zero_grad()
    for part in rows.chunk(world)[rank * flag("share", 1)].chunk(flag("parts", 1)):
        with torch.autocast("cpu", torch.bfloat16, enabled=bool(flag("bf16", 0))):
            hidden = net[:3](x[part]) if late == "reverse" else None
            if hidden is not None:
                hidden = 2 * hidden.detach() - hidden  # the backward pass differs
            logits = model(x[part]) if hidden is None else net[3](hidden)
        smoothing = 0.03 * (late == "smooth")
        loss = functional.cross_entropy(logits.float(), y[part], reduction="sum", label_smoothing=smoothing)
        counted = {"all": y[rows], "own": y[part]}[flag("mean", "all")] >= 0
        (loss * world * flag("factor", 1.0) / counted.sum()).backward()
    if late == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    schedule.step()
    if late == "shrink":
        net[0].weight.data *= 0.9
"""


@pytest.fixture
def diff(write, in_process):
    write("train.py", TRAIN)
    return lambda *flags, **options: api.diff(run=[f"train.py {f}" for f in flags], **options)


@pytest.mark.parametrize(
    ("a", "b"),
    [("", "steps=12"), ("", "parts=4"), ("dropout=0.1", "dropout=0.1 resume=6"), ("", "late=eval")],
)
def test_equivalent_runs_agree(diff, a, b):
    result = diff(a, b)
    assert result.agrees and result.agree_through == 11, result


@pytest.mark.parametrize(
    ("forgets", "step", "kind", "text"),
    [
        ("model", 6, "weights", "model.state_dict()"),
        ("optimizer", 6, "optimizer-state", "no state for 4 parameters; A's has made 6 steps"),
        ("schedule", 7, "settings", "scheduler.state_dict()"),
        ("position", 6, "batch", "32 of 32 rows differ"),
        ("random", 6, "random-state", "torch.get_rng_state()"),
    ],
)
def test_a_resume_that_forgets_something(diff, forgets, step, kind, text):
    result = diff("dropout=0.1", f"dropout=0.1 resume=6 forget={forgets}")
    found = result.first_difference
    assert (found.step, found.step_b, found.kind) == (step, step - 6, kind)
    assert text in str(result)


@pytest.mark.parametrize(
    ("flags", "step", "kind", "text"),
    [
        ("seed=1", 0, "weights", "torch.manual_seed"),
        ("lr=0.02", 0, "settings", "`lr` is 0.01 in A, and 0.02 in B"),
        ("order=range(511,-1,-1)", 0, "batch", "rows differ"),
        ("act=ReLU", 0, "forward", "in B, `relu` in `1`"),
        ("factor=4", 0, "forward", "B's gradients are 4 times A's"),
        ("parts=4 mean=own factor=0.25", 0, "forward", "B has 4 backward passes"),
        ("late=smooth", 4, "forward", "label_smoothing"),
        ("late=reverse", 4, "backward", "the backward pass differs\n"),
        ("late=clip", 4, "update", "B by norm to 0.01"),
        ("late=shrink", 5, "weights", "`0.weight`"),
        ("steps=9", 9, None, "B has ended"),
    ],
)
def test_the_first_difference_is_named(diff, flags, step, kind, text):
    result = diff("", flags)
    assert (result.first_difference.step, result.first_difference.kind) == (step, kind), result
    assert result.agree_through == (step - 1 if step else None)
    assert text in str(result) and result.differs and not result.agrees


def test_a_backward_difference_is_at_the_line_that_causes_it(diff):
    found = diff("", "late=reverse at=0").first_difference
    assert "2 * hidden.detach() - hidden" in found.b.source
    assert found.subjects == ["0.weight", "0.bias"]


def test_a_mode_matters_where_it_has_an_effect(diff):
    found = diff("dropout=0.1", "dropout=0.1 late=eval").first_difference
    assert (found.step, found.kind) == (4, "mode")


def test_rounding_that_has_grown_is_neither_the_same_nor_different(diff, gradcli):
    a = "bf16=1 lr=0.1 steps=70"
    b = f"{a} parts=4 late=smooth at=60"
    result = gradcli("diff --check --format json --run", f"train.py {a}", "--run", f"train.py {b}")
    assert (result.status, result.json["first_difference"]) == (2, None)
    assert result.json["agree_through"] + 1 == result.json["undecided_from"] < 60
    assert diff(a, b, lockstep=True).first_difference.step == 60


@pytest.mark.parametrize(
    ("order", "source"),
    [
        ("numpy.random.permutation(512)", "numpy.random.seed"),
        ("random.sample(range(512),512)", "random.seed(0)"),
        ("numpy.random.default_rng().permutation(512)", "give it a seed"),
    ],
)
def test_one_run_names_its_source_of_chance(diff, order, source, monkeypatch):
    monkeypatch.setattr("torch.use_deterministic_algorithms", lambda *args, **kwargs: None)
    found = diff(f"'order={order}'").first_difference
    assert (found.step, found.kind) == (0, "batch") and source in found.help
    assert sum(note.startswith("the source") for note in found.notes) == 1


def test_every_format_shows_the_difference_and_check_fails(diff, gradcli):
    runs = "--run", "train.py", "--run", "train.py late=clip"
    result = gradcli("diff --check --out d.html --out d.md --out d.json --out d.csv", *runs)
    assert result.status == 1 and "^ step 4" in result.out
    assert "first difference (step 4)" in Path("d.html").read_text()
    assert "step 4: the update differs" in Path("d.md").read_text()
    assert gradcli("diff --check --max-steps 4", *runs).status == 0


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["--run", "train.py act=Nothing"], "A failed with exit status 1"),
        (["--run", "train.py steps=0"], "no backward pass"),
        (["--run", "train.py steps=6", "--run", "train.py resume=6"], "share no step"),
        (["--run", "train.py 'open"], "no closing quotation"),
        (["--run", "train.py", "--run", "trian.py"], "did you mean `train.py`"),
        (["--lockstep", "a", "b"], "need --run"),
    ],
)
def test_runs_that_cannot_be_compared_exit_2(diff, gradcli, words, text):
    diff("", "", max_steps=7)  # which leaves a checkpoint
    result = gradcli("diff", *words)
    assert result.status == 2 and text in result.err


@pytest.mark.thorough
def test_two_ranks_that_share_their_data_against_one_process(write):
    write("train.py", TRAIN + "print('the script speaks')")
    ranks = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1"
    runs = ["--run", "train.py", "--run", f"{ranks} --nproc-per-node 2 train.py share=0"]
    result = subprocess.run(
        [sys.executable, "-m", "gradcli", "diff", *runs], capture_output=True, text=True
    )
    assert "step 0: the batch differs" in result.stdout and "16 rows twice" in result.stdout
    assert "the script speaks" in result.stderr and "speaks" not in result.stdout


TRAINER = """
import sys, transformers
transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
model, kind = transformers.LlamaForCausalLM(config), sys.argv[1]
rows = [{"input_ids": row, "labels": row.masked_fill(row < 5, -100)} for row in torch.randint(20, (64, 6))]
if kind == "weights":
    model = model.from_pretrained("whole/checkpoint-3")
parts = 2 if kind == "parts" else 1
arguments = transformers.TrainingArguments(
    kind, max_steps=6, save_steps=3, per_device_train_batch_size=8 // parts, learning_rate=0.01,
    gradient_accumulation_steps=parts, report_to=[], use_cpu=True, disable_tqdm=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train("whole/checkpoint-3" if kind == "resumed" else None)
"""
LIGHTNING = """
import sys, lightning
lightning.seed_everything(0)
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    def training_step(self, x, index):
        return (self.net(x) - x[:, :1]).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
x, kind, saved = torch.randn(24, 4), sys.argv[1], "whole/epoch=0-step=3.ckpt"
task, parts = Task.load_from_checkpoint(saved) if kind == "weights" else Task(), 1 + (kind == "parts")
lightning.Trainer(
    max_epochs=2, accumulate_grad_batches=parts, logger=False, enable_progress_bar=False,
    callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(kind, save_top_k=-1)], accelerator="cpu",
).fit(task, torch.utils.data.DataLoader(x, 8 // parts), ckpt_path=saved if kind == "resumed" else None)
"""


@pytest.mark.parametrize("source", [TRAINER, LIGHTNING], ids=["Trainer", "Lightning"])
@pytest.mark.parametrize("kind", ["resumed", "parts", "weights"])
def test_runs_under_a_trainer(write, in_process, source, kind):
    write("train.py", source)
    result = api.diff(run=["train.py whole", f"train.py {kind}"])
    if kind == "weights":
        found = result.first_difference
        assert (found.step, found.step_b, found.kind) == (3, 0, "optimizer-state"), result
    else:
        assert result.agrees and result.agree_through == 5, result


def after(gaps, dtype="float32", lockstep=False):
    rounding = Rounding({dtype}, lockstep)
    for gap in gaps:
        rounding.accept(gap, 0.0)
    return rounding


@pytest.mark.parametrize(
    ("earlier", "gap", "later", "verdict"),
    [
        ([], 0.9e-4, 0.9e-4, "same"),
        ([], 1.1e-4, 1.1e-4, "different"),
        ([], 0.019, 1e-6, "undecided"),
        ([], 0.021, 1e-6, "different"),
        ([], 0.009, 0.002, "same"),
        ([], 0.009, 0.0023, "different"),
        ([1e-5], 2.9e-4, 2.9e-4, "same"),
        ([1e-5], 3.1e-4, 3.1e-4, "undecided"),
        ([1e-6], 0.9e-3, 1e-3, "undecided"),
        ([1e-6], 1.1e-3, 1e-3, "different"),
        ([5e-3], 0.009, 0.009, "same"),
        ([5e-3], 0.011, 0.011, "undecided"),
        ([5e-3], 0.29, 0.3, "undecided"),
        ([5e-3], 0.31, 0.3, "different"),
    ],
)
def test_each_limit_on_rounding(earlier, gap, later, verdict):
    assert after(earlier).verdict(gap, [later], same_weights=not earlier) == verdict


@pytest.mark.parametrize(
    ("steps", "gap", "verdict"), [(5, 0.0059, "same"), (5, 0.0061, "different"), (4, 0.04, "same")]
)
def test_lockstep_learns_the_rounding_of_a_coarse_dtype(steps, gap, verdict):
    rounding = after([0.003] * steps, "bfloat16", lockstep=True)
    assert rounding.verdict(gap, [gap], same_weights=True) == verdict


@given(st.lists(st.floats(0.5, 20), min_size=1, max_size=60))
def test_rounding_that_grows_by_steps_is_never_a_difference(factors):
    rounding, gap = after([1e-7]), 1e-7
    for factor in factors:
        gap = min(gap * factor, 1.0)
        verdict = rounding.verdict(gap, [gap], same_weights=False)
        assert verdict != "different"
        if verdict == "undecided":
            break
        rounding.accept(gap, 0.0)
