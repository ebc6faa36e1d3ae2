"""The Python API: the command line's own passes, on a model that you already have."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradcli.drive.comparing import Request, copy_of, diff_jobs
from gradcli.drive.inspection import Inspection
from gradcli.errors import GradcliError
from gradcli.experiment.changes import eagerly
from gradcli.experiment.isolate import left_as_found
from gradcli.launch.run_pair import diff_runs
from gradcli.load import devices
from gradcli.load.batches import Batch
from gradcli.load.job import Job
from gradcli.load.losses import Loss, load_loss
from gradcli.load.python import Function
from gradcli.render import render
from gradcli.render.view import View
from gradcli.results import Allow, Comparison, Expect, Report
from gradcli.runtime import accelerator, pytree
from gradcli.runtime.boundary import outermost
from gradcli.runtime.collector import collector_paused
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.model import Spec
from gradcli.spec.parse import parse_keywords
from gradcli.spec.versus import parse_versus
from gradcli.trace.recorder import Recorder, recorder_for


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
        if vs or (rtol, atol) != (None, None):
            raise GradcliError("`run` takes no `vs` and no tolerance", "leave them out")
        commands = [run] if isinstance(run, str) else run
        say = partial(print, "gradcli:", file=sys.stderr)
        return Comparison(**vars(diff_runs(commands, max_steps, lockstep, say)))
    if run or a is None or isinstance(a, str):
        raise GradcliError(
            "`diff` takes either two models or `run`", "write diff(run=['a.py', 'b.py --resume'])"
        )
    if max_steps or lockstep:
        raise GradcliError("`max_steps` and `lockstep` need `run`", "leave them out")
    if isinstance(b, Tensor):
        raise GradcliError(
            "the second argument of `diff` is the other model", "write diff(a, None, x, vs={...})"
        )
    versus = parse_versus(vs or {})
    if versus.args or (b is None and not vs):
        raise GradcliError("`diff` needs a second model, already built", "pass it as `b`")
    if b is None or b is a or "device" in versus.settings:
        b = copy_of(a if b is None else b)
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
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise GradcliError("the model is a class", f"pass an instance, as in {model.__name__}()")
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
