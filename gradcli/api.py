"""The Python API: the command line's own passes, on a model that you already have."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradcli.drive.inspection import Inspection, collector_paused, recorder_for
from gradcli.drive.schedule import Schedule
from gradcli.drive.training import Training
from gradcli.errors import GradcliError, suggest
from gradcli.load import devices
from gradcli.load.batches import Batch
from gradcli.load.job import Job
from gradcli.load.losses import Loss, load_loss
from gradcli.load.python import Function
from gradcli.render import FORMATS, SUFFIXES, render, words
from gradcli.render.view import View
from gradcli.replay.eager import eagerly
from gradcli.replay.snapshot import left_as_found
from gradcli.report import model as records
from gradcli.report.disk import write_text
from gradcli.report.fault import fault_folder
from gradcli.runtime import accelerator, nest
from gradcli.runtime.boundary import outermost
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.parse import parse_keywords

Allow = Sequence[str | Mapping[str, Any]]
Expect = Allow | Mapping[str, Any]


class Report(records.Report):
    """The gradients of each step, the findings, and what was skipped."""

    def render(self, format: str = "table") -> str:
        """The report in any of the command line's formats."""
        if format not in FORMATS:
            raise GradcliError(f"unknown format `{format}`", suggest(format, FORMATS))
        return render(self, format, View())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the suffix names."""
        path = Path(path)
        if path.suffix.lower() not in SUFFIXES:
            raise GradcliError(
                f"the suffix of {path} names no format", suggest(path.suffix, SUFFIXES)
            )
        write_text(path, self.render(SUFFIXES[path.suffix.lower()]))

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        from gradcli.render.html import fragment

        return fragment(self)


@collector_paused()
def inspect(
    model: nn.Module | Callable[..., Any],
    *inputs: Any,
    loss: str | Callable[..., Tensor] = "auto",
    target: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    output: str | int | None = None,
    watch: Sequence[str] = (),
    allow: Allow = (),
    expect: Expect = (),
    values: bool = False,
    verify: bool = False,
    terms: bool = False,
    seed: int | None = None,
) -> Report:
    """Run `model(*inputs, **kwargs)` forward and backward, in the mode that it is in, and report.

    `loss` is a name as for `--loss`, or a function of `(output)` or `(output, target)`. The pass
    draws from the current random state unless `seed` is given. Afterwards the model's gradients,
    buffers, mode and hooks, and the random state, are as they were.
    """
    module = model if isinstance(model, nn.Module) else Function(model)
    name = getattr(model, "__name__", type(model).__name__)
    spec = parse_keywords(
        loss=None if callable(loss) else loss,
        output=output,
        watch=watch,
        allow=allow,
        expect=expect,
        values=values,
        verify=verify,
        terms=terms,
        seed=seed,
        mode="train" if module.training else "eval",
    )
    with torch.inference_mode(False):
        batch = Batch(*nest.mapped(_own_copy, (list(inputs), dict(kwargs or {}), target)))
    if module is not model:
        batch.give_something_to_differentiate(module)
    tensors = [*module.parameters(), *batch.tensors(module).values()]
    tensors = [t for t in tensors if not t.is_meta] if devices.places_itself(module) else tensors
    device = tensors[0].device if tensors else torch.device("cpu")
    spec = replace(spec, model=name, device=str(device))
    if callable(loss):
        spec = replace(spec, loss=getattr(loss, "__name__", type(loss).__name__))
    objective = Loss(spec, loss) if callable(loss) else load_loss(spec, device)

    others = [loss] if isinstance(loss, nn.Module) else []
    with (
        left_as_found(nn.ModuleList([module, *others])),
        eagerly() as compiled,
        _gradients_on(),
        accelerator.troubles_explained(),
    ):
        if seed is not None:
            seed_everything(seed)
        job = Job(spec, module, repeat(batch), objective, device, name, compiled=compiled)
        return Report(**vars(outermost(Inspection(job, recorder_for(spec)).report)))


def _own_copy(tensor: Tensor) -> Tensor:
    """So that no gradient reaches the caller's tensor, or the graph that made it."""
    copy = tensor.clone() if tensor.is_inference() else tensor.detach()
    return copy.requires_grad_(tensor.requires_grad)


@contextmanager
def _gradients_on() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def assert_gradients(
    model: nn.Module | Callable[..., Any],
    *inputs: Any,
    fail_on: Literal["error", "warning"] = "error",
    **options: Any,
) -> Report:
    """Like `inspect`, but raise `AssertionError` with the findings where `check` would fail."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    if fail_on not in ("error", "warning"):
        raise GradcliError(f"unknown `fail_on` level `{fail_on}`", "choose `error` or `warning`")
    report = inspect(model, *inputs, **options)
    view = View(brief=True, fail_on=fail_on)
    if not words.passed(report, view):
        raise AssertionError("\n" + render(report, "table", view))
    return report


class Recording:
    """What `record` yields."""

    def __init__(self, training: Training, source: dict[str, Any], allow: Allow) -> None:
        self._training, self._source = training, source
        self._allow = parse_keywords(allow=allow).allow

    @property
    def report(self) -> Report:
        """The report so far; after the block, the final one."""
        rerun = "pass `trace_step={}` to `record`"
        return Report(**vars(self._training.report(self._source, self._allow, rerun)))


@contextmanager
def record(
    model: nn.Module,
    *,
    watch: Sequence[str] = (),
    allow: Allow = (),
    expect: Expect = (),
    values: bool = False,
    verify: bool = False,
    terms: bool = False,
    trace_step: int | Iterable[int] | None = None,
    save_fault: str | os.PathLike[str] | None = None,
) -> Iterator[Recording]:
    """Observe the training loop inside the `with` block, as `gradcli run` observes a script."""
    recorder = recorder_for(parse_keywords(watch=watch, values=values, verify=verify, terms=terms))
    steps = [trace_step] if isinstance(trace_step, int) else trace_step or ()
    asked = [steps] if isinstance(steps, range) else [range(step, step + 1) for step in steps]
    expected = parse_keywords(expect=expect).expect
    folder = None if save_fault is None else fault_folder(Path(save_fault))
    training = Training(recorder, Schedule(asked, None), expected, model, folder)
    recording = Recording(training, {"command": "record", "model": type(model).__name__}, allow)
    finished = False
    try:
        with training.observing():
            yield recording
        finished = True
    finally:
        training.end(finished)
    if training.timeline.passes:
        training.require_matches()
