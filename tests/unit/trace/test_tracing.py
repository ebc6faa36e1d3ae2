import gc
import random
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import gradcli
from gradcli.trace.recorder import Recorder

STEPS = [
    "h = h.tanh()",
    "h = h + h.flip(0)",
    "h = torch.cat([h[:, 4:], h[:, :4]], dim=1)",
    "h = h.clone(); h[:, 0] += 1",
    "h = {'k': [h]}['k'][0].t().t()",
    "h = nn.functional.dropout(h, 0.1)",
    "out = torch.zeros(4, 8); out.view(-1).copy_(h.flatten()); h = out",
    "self.seen = h.detach().mean().item()",
    "h = h - h.max().detach()",
    "h = torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=False)",
]
CUTS = {
    "h = h.detach()": "detached",
    "h = h.data": "detached",
    "h = torch.tensor(h.tolist())": "detached",
    "h = torch.from_numpy(h.numpy(force=True) * 2)": "detached",
    "h = nn.Parameter(h)": "detached",
    "with torch.no_grad(): h = h * 2": "no-grad",
    "h = (h > h.median()).float()": "non-differentiable",
    "h = h.argsort().float()": "non-differentiable",
}


def random_network(seed, cut=None):
    """Returns the model, the cut's line, and the parameters before it."""
    rng = random.Random(seed)
    depth = rng.randint(2, 5)
    where = rng.randrange(depth - 1)
    lines = [
        "import torch, torch.utils.checkpoint",
        "from torch import nn",
        "class Net(nn.ModuleList):",
        "    def forward(self, h):",
    ]
    for index in range(depth):
        body = [f"h = self[{index}](h)", *rng.choices(STEPS, k=rng.randint(0, 3))]
        if cut and index == where:
            body.insert(rng.randint(1, len(body)), cut)
        lines += [f"        {line}" for line in body]
    path = Path(f"net{seed}.py").absolute()
    path.write_text("\n".join([*lines, "        return h\n"]))
    torch.manual_seed(seed)
    model = runpy.run_path(str(path))["Net"](nn.Linear(8, 8) for _ in range(depth))
    before = [f"{index}.{name}" for index in range(where + 1) for name in ("weight", "bias")]
    return model, cut and lines.index(f"        {cut}") + 1, before


@pytest.mark.parametrize("seed", range(80))
def test_a_random_cut_in_a_random_network_is_found(seed):
    cut = list(CUTS)[seed % len(CUTS)]
    model, line, before = random_network(seed, cut)
    findings = gradcli.inspect(model, torch.randn(4, 8)).findings
    assert [(f.code, f.location.line, f.subjects) for f in findings] == [(CUTS[cut], line, before)]


@pytest.mark.parametrize("probed", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_tracing_changes_no_bit(seed, probed):
    def run(model):
        model(torch.randn(4, 8)).square().sum().backward()
        return [p.grad for p in model.parameters()] + [torch.get_rng_state()]

    plain = run(random_network(seed)[0])
    model = random_network(seed)[0]
    recorder = Recorder(watch=["h"])
    recorder.begin(probed)
    with recorder.tracing():
        traced = run(model)
    assert all(map(torch.equal, plain, traced))
    assert recorder.watcher.rows and not recorder.tracer.guard.faults


@pytest.mark.parametrize("probed", [False, True])
def test_tracing_keeps_no_activation_alive(probed):
    recorder, layer = Recorder(), nn.Linear(8, 8)
    recorder.begin(probed)
    gc.disable()
    try:
        with recorder.tracing():
            hidden = layer(torch.randn(4, 8)).exp()
            references = weakref.ref(hidden), weakref.ref(hidden.untyped_storage())
            del hidden
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (torch.Tensor.detach, "detached"),
        pytest.param(torch.round, "zero-gradient", marks=pytest.mark.thorough),
        (lambda h: (h - h).sqrt(), "non-finite"),
    ],
)
def test_a_loop_of_ten_thousand_steps(fault, code):
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.start, self.step = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

        def forward(self):
            h = fault(self.start * 2)
            for _ in range(10_000):
                h = h + self.step
            return h

    findings = gradcli.inspect(Loop()).findings
    assert [(found.code, found.subjects) for found in findings] == [(code, ["start"])]


def test_evidence_names_the_operand_and_the_saver():
    def root(x):
        return (x * (torch.arange(64) >= 8)).abs().sqrt()

    def overwrite(x):
        saved = x.exp()
        return saved.mul_(2)

    x = torch.ones(64, requires_grad=True)
    assert "sqrt of 0 in 8 of 64 elements" in gradcli.inspect(root, x).findings[0].notes
    found = gradcli.inspect(overwrite, x).findings[0]
    assert ("mul_" in found.location.source, "exp" in found.related[0].source) == (True, True)


def test_a_nan_input_is_named():
    report = gradcli.inspect(nn.Linear(2, 2), torch.tensor([1.0, torch.nan]))
    assert "the input `input` already holds NaN in 1 of 2 elements" in report.findings[0].notes


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda layer, x: layer(x)[:, :1].softmax(-1), "dimension of size 1"),
        (
            lambda layer, x: nn.functional.cross_entropy(layer(x)[:, :1], x[:, 0].long() * 0),
            "size 1",
        ),
        (lambda layer, x: layer(x) * 0, "the number 0"),
        (lambda layer, x: layer(x).max(1).indices, "only the indices"),
        (lambda layer, x: x @ layer.state_dict()["weight"], "`state_dict()`"),
        (
            lambda layer, x: (layer(x) - x.masked_fill(x > 0, torch.nan)).square()[x <= 0],
            "holds NaN",
        ),
    ],
)
def test_the_note_names_the_real_cause(function, words):
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    model.forward = lambda x: function(model[0], x)
    (found,) = gradcli.inspect(model, torch.linspace(-1, 1, 16).view(4, 4)).findings
    assert words in " ".join(found.notes)


def test_writes_through_data_do_not_pile_up_on_a_parameter():
    recorder, weight = Recorder(), nn.Parameter(torch.ones(4))
    with recorder.tracing():
        for _ in range(200):
            weight.data.mul_(1)
    assert 0 < len(recorder.tracer.known.get(weight).sources) < 12
