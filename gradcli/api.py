"""The Python API: the command line's own passes, on a model that you already have."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from gradcli.diagnose.advice import Advice
from gradcli.diagnose.endings import with_ending
from gradcli.drive.comparing import Request, diff_jobs
from gradcli.drive.inspection import Inspection
from gradcli.drive.schedule import Schedule
from gradcli.drive.training import Training
from gradcli.errors import GradcliError, suggest
from gradcli.experiment.changes import eagerly
from gradcli.experiment.isolate import left_as_found
from gradcli.experiment.sandbox import Sandbox
from gradcli.facts.ending import Ending
from gradcli.launch.run_pair import diff_runs
from gradcli.load import devices
from gradcli.load.batches import Batch
from gradcli.load.job import Job
from gradcli.load.losses import Loss, load_loss
from gradcli.load.python import Function
from gradcli.render import COMPARISON_FORMATS, FORMATS, SUFFIXES, render
from gradcli.render.view import View
from gradcli.report import comparison
from gradcli.report import model as records
from gradcli.report.disk import write_text
from gradcli.report.fault import fault_folder
from gradcli.runtime import accelerator, pytree
from gradcli.runtime.boundary import outermost
from gradcli.runtime.collector import collector_paused
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.model import Spec
from gradcli.spec.parse import parse_keywords
from gradcli.spec.versus import parse_versus
from gradcli.trace.recorder import Recorder, recorder_for

NOT_ASKED = "`record` calls the model again only if it is given `replay=True`"

Allow = Sequence[str | Mapping[str, Any]]
Expect = Allow | Mapping[str, Any]


class _Rendered:
    _formats: Sequence[str] = FORMATS

    def render(self, format: str = "table") -> str:
        """In any of the command line's formats."""
        if format not in self._formats:
            raise GradcliError(f"unknown format `{format}`", suggest(format, self._formats))
        return render(cast(Any, self), format, View())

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


class Report(_Rendered, records.Report):
    """The gradients of each step, the findings, and what was skipped."""

    def _repr_html_(self) -> str:
        from gradcli.render.html import fragment

        return fragment(self)


class Comparison(_Rendered, comparison.Comparison):
    """Whether two models differ, in which gradients, and where they part."""

    _formats = COMPARISON_FORMATS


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
    )
    job = _job(model, spec, inputs, kwargs, target, loss)
    with _borrowed(job):
        if seed is not None:
            seed_everything(seed)
        return Report(**vars(outermost(Inspection(job, recorder_for(spec)).report)))


def diff(
    a: nn.Module | Callable[..., Any] | None = None,
    b: nn.Module | Callable[..., Any] | None = None,
    *inputs: Any,
    run: str | Sequence[str] = (),
    max_steps: int | None = None,
    lockstep: bool = False,
    vs: Mapping[str, Any] | None = None,
    loss: str | Callable[..., Tensor] = "auto",
    target: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    output: str | int | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Give `b` the weights of `a`, run both on these inputs, and compare their gradients.

    `vs` sets `autocast`, `dtype`, `device`, `compile` or `accumulate` for `b`, which may then be
    None for a copy of `a`. Afterwards both models are as they were.

    With `run`, one or two training commands are compared instead, as by `gradcli diff --run`.
    """
    if run and a is None and b is None:
        commands = [run] if isinstance(run, str) else run
        say = partial(print, "gradcli:", file=sys.stderr)
        return Comparison(**vars(diff_runs(commands, max_steps, lockstep, say)))
    if run or a is None or isinstance(a, str):
        raise GradcliError(
            "`diff` takes either two models or `run`", "write diff(run=['a.py', 'b.py --resume'])"
        )
    versus = parse_versus(vs or {})
    if versus.args or (b is None and not vs):
        raise GradcliError("`diff` needs a second model, already built", "pass it as `b`")
    if b is None or b is a or "device" in versus.settings:
        b = copy.deepcopy(a if b is None else b)
    if isinstance(b, nn.Module) and "device" in versus.settings:
        b.to(devices.resolve(versus.settings["device"]))
    spec = parse_keywords(loss=None if callable(loss) else loss, output=output, seed=seed)
    first = _job(a, spec, inputs, kwargs, target, loss)
    second = _job(b, versus.applied_to(spec), inputs, kwargs, target, loss)
    with _borrowed(first), _borrowed(second):
        request, recorders = Request(versus, rtol, atol), (Recorder(), Recorder())
        return Comparison(**vars(outermost(diff_jobs, first, second, request, recorders)))


def _job(model: Any, spec: Spec, inputs: Sequence[Any], kwargs: Any, target: Any, loss: Any) -> Job:
    if not callable(model):
        raise GradcliError(
            f"the model is a {type(model).__name__}",
            "pass an `nn.Module` or a function of tensors; a spec file goes to `gradcli check`",
        )
    if not isinstance(kwargs, Mapping | None):
        raise GradcliError("`kwargs` must be a mapping", "write it as in kwargs={'mask': mask}")
    module = model if isinstance(model, nn.Module) else Function(model)
    name = getattr(model, "__name__", type(model).__name__)
    spec = replace(spec, mode="train" if module.training else "eval")
    with torch.inference_mode(False):
        batch = Batch(*pytree.mapped(_own_copy, (list(inputs), dict(kwargs or {}), target)))
    if module is not model:
        batch.give_something_to_differentiate(module)
    tensors = [*module.parameters(), *batch.tensors(module).values()]
    tensors = [t for t in tensors if not t.is_meta] if devices.places_itself(module) else tensors
    device = tensors[0].device if tensors else torch.device("cpu")
    spec = replace(spec, model=name, device=str(device))
    if callable(loss):
        spec = replace(spec, loss=getattr(loss, "__name__", type(loss).__name__))
    objective = Loss(spec, loss) if callable(loss) else load_loss(spec, device)
    batch.target = batch.as_one() if objective.takes_batch and target is None else batch.target
    return Job(spec, module, repeat(batch), objective, device, name)


@contextmanager
def _borrowed(job: Job) -> Iterator[None]:
    others = [job.loss.function] if isinstance(job.loss.function, nn.Module) else []
    with (
        left_as_found(nn.ModuleList([job.model, *others])),
        eagerly() as job.compiled,
        torch.inference_mode(False),
        torch.enable_grad(),
        accelerator.troubles_explained(),
    ):
        yield


def _own_copy(tensor: Tensor) -> Tensor:
    """So that no gradient reaches the caller's tensor, or the graph that made it."""
    own = tensor.clone() if tensor.is_inference() else tensor.detach()
    return own.requires_grad_(tensor.requires_grad)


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
    if not report.complete or report.backward_raised or report.failures(fail_on):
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
        advice = Advice("pass `trace_step={}` to `record`", "leave the `with` block")
        report = self._training.report(self._source, self._allow, advice)
        return Report(**vars(with_ending(report, [report])))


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
    replay: bool = False,
    probe: bool = False,
    activations: bool = False,
) -> Iterator[Recording]:
    """Observe the training loop inside the `with` block, as `gradcli run` observes a script.

    A late NaN or spike is explained by calling a copy of the model again, when the block ends.
    Since the program goes on, that happens only with `replay=True`, or if the weights are already
    non-finite. `probe=True` also trains copies of the model then, as `--probe` does.
    """
    if not isinstance(model, nn.Module):
        raise GradcliError(
            f"the model is a {type(model).__name__}",
            "pass an `nn.Module`; several go in an `nn.ModuleList`",
        )
    recorder = recorder_for(
        parse_keywords(
            watch=watch, activations=activations, values=values, verify=verify, terms=terms
        )
    )
    steps = [trace_step] if isinstance(trace_step, int) else trace_step or ()
    asked = [steps] if isinstance(steps, range) else [range(step, step + 1) for step in steps]
    expected = parse_keywords(expect=expect).expect
    folder = None if save_fault is None else fault_folder(Path(save_fault))
    training = Training(recorder, Schedule(asked, None), expected, model, folder, probe)
    recording = Recording(training, {"command": "record", "model": type(model).__name__}, allow)
    ending = Ending()
    try:
        with training.observing():
            yield recording
    except BaseException as error:
        ending = Ending(interruption=f"the block raised {type(error).__name__}")
        raise
    finally:
        training.end(ending)
        if not (replay or (training.timeline.end and training.timeline.end.with_nan)):
            training.replays.give_up(NOT_ASKED)
        if training.has_replays:
            with Sandbox(owns_process=False) as sandbox:
                training.replay(sandbox)
        training.meter.release()
    if training.timeline.passes:
        training.require_matches()
