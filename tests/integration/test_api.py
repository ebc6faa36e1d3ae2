import json
import random
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import gradcli


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.spare = nn.Linear(8, 8)
        self.calls = 0

    def forward(self, x, use_spare=True):
        self.calls += 1
        hidden = self.body(x) * (1 + random.random())
        return self.spare(hidden) if use_spare else hidden.round()


def test_inspect_reports_what_plain_autograd_would_get_next():
    model, x = Net(), torch.randn(4, 8)
    report = gradcli.inspect(model, x, loss=lambda out: out.square().sum(), watch=["hidden"])
    model(x).square().sum().backward()
    assert report.steps[0].parameters[0].norm == pytest.approx(
        model.body[0].weight.grad.norm().item()
    )
    assert report.steps[0].tensors[0].name == "hidden"
    assert "spare.weight" in repr(report) and "<script" not in report._repr_html_()
    report.save("r.json")
    assert json.loads(Path("r.json").read_text())["format"] == "gradcli-report"


@pytest.mark.parametrize("use_spare", [True, False])
def test_everything_is_left_as_it_was_found(use_spare):
    def everything():
        state = [t.clone() for t in (*model.state_dict().values(), grad, torch.get_rng_state())]
        hooks = [dict(m._forward_hooks) for m in model.modules()] + [
            dict(nn.modules.module._global_forward_hooks)
        ]
        patched = [
            nn.Parameter.__new__,
            nn.Module.__setattr__,
            torch.compile,
            vars(torch.autograd.Function)["apply"],
        ]
        modes = [m.training for m in model.modules()]
        return [t.tolist() for t in state], hooks, patched, modes, model.calls, random.getstate()

    model, x = Net(), torch.randn(4, 8, requires_grad=True)
    model.body[2].eval()
    grad = model.spare.bias.grad = torch.ones(8)
    before = everything()
    with torch.no_grad():
        gradcli.inspect(model, x, kwargs={"use_spare": use_spare}, watch=["body"], seed=5)
    assert everything() == before
    assert model.spare.bias.grad is grad and model.spare.weight.grad is None and x.grad is None


def test_assert_gradients():
    model, x = Net(), torch.randn(4, 8)
    assert not gradcli.assert_gradients(model, x).failures()
    with pytest.raises(AssertionError, match=r"(?s)error\[unused\].*self.spare = nn.Linear"):
        gradcli.assert_gradients(model, x, False)
    gradcli.assert_gradients(model, x, False, allow=["spare"])
    with pytest.raises(AssertionError, match=r"warning\[zero-gradient\]"):
        gradcli.assert_gradients(model, x, False, allow=[{"code": "unused"}], fail_on="warning")
    with pytest.raises(gradcli.GradcliError, match="`mse`"):
        gradcli.inspect(model, x, loss="mes")


@pytest.mark.parametrize("clear", [True, False])
def test_record_observes_a_loop(clear):
    model, original, norms = Net(), torch.autograd.backward, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradcli.record(model, watch=["loss"]) as recording:
        for _ in range(4):
            if clear:
                optimizer.zero_grad()
            loss = model(torch.randn(4, 8)).square().mean()
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
    report = recording.report
    assert [step.grad_norm for step in report.steps] == pytest.approx(norms)
    assert [[row.norm for row in step.tensors] for step in report.steps] == [[1]] * 4
    assert [found.code for found in report.failures()] == ["stale-gradient"] * (not clear)
    assert torch.autograd.backward is original


def test_a_recording_of_nothing_is_not_complete():
    with gradcli.record(Net()) as recording:
        pass
    assert not recording.report.complete


def test_functions_and_bound_methods_bring_their_modules():
    model, x = Net(), torch.randn(4, 8)
    assert len(gradcli.assert_gradients(lambda x: model(x), x).steps[0].parameters) == 6
    assert "self.spare.bias" in gradcli.inspect(model.forward, x, False).failures()[0].subjects
    assert gradcli.inspect(torch.sin, x, loss="sum").steps[0].tensors[0].norm == pytest.approx(
        x.cos().norm().item()
    )


def test_inference_mode_around_the_call_changes_nothing():
    model = Net()
    with torch.inference_mode():
        assert not gradcli.inspect(model, torch.randn(4, 8)).failures()


def test_a_loss_that_returns_a_number_is_cut_there():
    (found,) = gradcli.inspect(
        Net(), torch.randn(4, 8), loss=lambda out: out.sum().item()
    ).failures()
    assert found.code == "detached" and ".item()" in found.location.source


@pytest.mark.parametrize("steps", [500, "500-502", [numpy.int64(500)], range(500, 502)])
def test_a_step_to_trace_that_never_comes_is_noted(steps):
    model = nn.Linear(2, 1)
    with gradcli.record(model, trace_step=steps) as recording:
        model(torch.ones(2)).backward()
    assert "step 500 was not traced, since the run had 1 step" in recording.report.skipped
