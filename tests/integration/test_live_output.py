"""What is written while the job runs: TensorBoard's files, and the HTML report."""

import json
import sys
import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TRAIN = """
import pathlib, time
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(120):
    optimizer.zero_grad()
    model[1](model[0](torch.randn(8, 4)).detach()).square().mean().backward()
    optimizer.step()
"""


def test_tensorboard_gets_the_curve_the_modules_and_the_findings(gradcli, write):
    write("train.py", TRAIN)
    gradcli("run --tensorboard runs/first --out r.json train.py")
    board, report = EventAccumulator("runs/first").Reload(), json.loads(Path("r.json").read_text())
    for figure in ("loss", "grad_norm", "lr"):
        written = [each.value for each in board.Scalars(f"gradcli/{figure}")]
        assert written == pytest.approx([point[figure] for point in report["curve"]], rel=1e-6)
    assert [each.step for each in board.Scalars("gradcli/grad_norm/1")][-2:] == [50, 100]
    assert board.Scalars("gradcli/update_ratio/1")[0].value > 0
    (text,) = board.Tensors("gradcli/findings/detached/text_summary")[:1]
    assert b"train.py:8" in text.tensor_proto.string_val[0]


def test_a_writer_that_fails_does_not_stop_the_job(gradcli, write):
    write("train.py", "open('runs', 'w').close()\n" + TRAIN + "print('the end')")
    result = gradcli("run --tensorboard runs --fail-on never train.py")
    assert (result.status, result.out) == (0, "the end\n")
    assert "not all figures were written for TensorBoard" in result.err


def test_a_missing_tensorboard_is_explained_before_the_job_starts(gradcli, write, monkeypatch):
    write("train.py", "print('started')")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    result = gradcli("run --tensorboard runs train.py")
    assert (result.status, result.out) == (2, "") and "pip install tensorboard" in result.err


def test_the_html_report_is_there_while_the_job_runs(gradcli, write):
    waits = "while not pathlib.Path('r.html').exists(): time.sleep(0.01)\n"
    write("train.py", TRAIN + waits + "print('refresh' in pathlib.Path('r.html').read_text())")
    assert gradcli("run --out r.html train.py").out == "True\n"
    assert "refresh" not in Path("r.html").read_text()


def test_a_disk_that_hangs_does_not_hold_the_job_up(gradcli, write, monkeypatch):
    disk_answers = threading.Event()
    monkeypatch.setattr("gradcli.cli.progress.write_text", lambda *_: disk_answers.wait(60))
    monkeypatch.setattr(sys, "disk_answers", disk_answers, raising=False)
    write(
        "train.py", TRAIN + "import sys; print(sys.disk_answers.is_set()); sys.disk_answers.set()"
    )
    assert gradcli("run --out r.json train.py").out == "False\n"
