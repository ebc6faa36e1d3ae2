"""`diff` of two models, or of one under two settings: the same weights, inputs and seed."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from gradcli.diagnose.compare.first_divergence import first_divergence
from gradcli.diagnose.compare.gradients import Side, compare
from gradcli.diagnose.compare.tolerance import Tolerance
from gradcli.drive.loading import Progress, loaded
from gradcli.drive.variant import PassResult, Variant
from gradcli.errors import GradcliError, listing
from gradcli.experiment.changes import DisableDropout, SmoothKinks, jittered, zeros_filled
from gradcli.experiment.isolate import data_replaced
from gradcli.load.batches import Batch
from gradcli.load.imports import look_first_in
from gradcli.load.job import Job
from gradcli.load.pairing import paired_buffers, paired_parameters
from gradcli.report.comparison import Comparison, Divergence
from gradcli.report.dump import InMemory
from gradcli.report.model import Report, Step
from gradcli.report.names import unwrapped
from gradcli.runtime import accelerator
from gradcli.runtime.boundary import outermost
from gradcli.runtime.collector import collector_paused
from gradcli.runtime.stats import as_array
from gradcli.spec.model import Spec
from gradcli.spec.versus import Versus
from gradcli.trace.recorder import Recorder

JITTERED_PASSES = 3  # of each side
OTHER_DRAWS = "the two draw their dropout in other ways, at the same rates; it was left out of both"
ZEROS = "weights that are all zero would hide a difference, so both got random numbers there"
KINKS = (
    "the gradients differ by {:.1e} where rounding crosses a kink, as of a ReLU; "
    "the figures are with every kink smoothed, in both"
)


@dataclass
class Request:
    """The settings and the tolerances of a comparison of two models."""

    versus: Versus
    rtol: float | None
    atol: float | None

    def __post_init__(self) -> None:
        if min(self.rtol or 0, self.atol or 0) < 0:
            raise GradcliError(
                "a tolerance cannot be negative", "give `rtol` and `atol` of 0 or more"
            )


def diff_specs(a: Spec, b: Spec, request: Request, progress: Progress) -> Comparison:
    if "meta" in (a.device, b.device):
        raise GradcliError("the meta device has no numbers to compare", "use --device cpu")
    recorders = Recorder(), Recorder()
    with ExitStack() as stack:
        path = [os.getcwd(), *sys.path]
        progress(f"loading {a.model}")
        first = stack.enter_context(loaded(a, recorders[0]))
        first.batches = repeat(next(first.batches))
        look_first_in(path)  # and not in A's folder
        progress(f"loading {b.model}")
        second = stack.enter_context(loaded(replace(b, weights=None), recorders[1]))
        if second.model is first.model:
            second.model = copy_of(first.model)
        progress("comparing")
        return outermost(diff_jobs, first, second, request, recorders)


def copy_of(model: Any) -> Any:
    try:
        return copy.deepcopy(model)
    except Exception as error:
        raise GradcliError(
            f"the model cannot be copied: {str(error).partition('. ')[0]}",
            "build the model twice, and compare the two",
        ) from None


@collector_paused()
def diff_jobs(a: Job, b: Job, request: Request, recorders: tuple[Recorder, Recorder]) -> Comparison:
    batch = next(a.batches)
    sides = Variant(a, recorders[0], Versus()), Variant(b, recorders[1], request.versus)
    for side in sides:
        side.make_whole(batch)
    pairs = paired_parameters(a.model, b.model)
    with ExitStack() as stack:
        stack.enter_context(accelerator.without_tf32())
        twins = stack.enter_context(_given_weights(sides[0], sides[1], pairs))
        pair = _Pair(sides, batch, pairs, request)
        result, gap = pair.without_noise()
        if not result.differs and _zero_in_both(result):
            if stack.enter_context(zeros_filled(*twins)):
                result, gap = pair.without_noise()
                result.differences.append(ZEROS)
            _require_signal(result)
        if result.differs and request.versus.accumulate == 1:
            result.divergence = pair.first_divergence(result, gap)
        elif result.differs and pair.both_drew:
            result.differences.append("the model draws other random numbers in each micro-batch")
    result.pairs = {own: name for name, own in pairs.items() if name != own}
    result.differences += sides[1].notes
    result.of_models = True
    return result


def _zero_in_both(result: Comparison) -> list[str]:
    return [row.name for row in result.parameters if row.status_a == row.status_b == "zero"]


def _require_signal(result: Comparison) -> None:
    """Zero equals zero, whatever the two compute."""
    if not result.differs and not any(row.norm_a for row in result.parameters):
        raise GradcliError(
            "every gradient is zero in both, so nothing was compared", "`gradcli check` says why"
        )
    if idle := _zero_in_both(result):
        result.differences.append(f"zero in both, which shows nothing: {listing(idle)}")


@contextmanager
def _given_weights(
    a: Variant, b: Variant, pairs: dict[str, str]
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Give B the weights of A inside the block, and restore its own afterwards.

    Running statistics, and buffers that are random or loaded, are copied too. A buffer that the
    model computes, such as a mask, stays B's own, so that a bug in it shows.
    """
    ours, theirs = (
        {n: e.tensor for e in side.passes.entries for n in (e.name, *e.aliases)} for side in (a, b)
    )
    given = [(ours[own], theirs[name]) for name, own in pairs.items()]
    twins = list(given)
    for name, source, target in paired_buffers(a.job.model, b.job.model):
        made = a.recorder.tracer.known.get(source)
        learnt = "running_" in name or a.job.spec.weights or made is None or made.random
        if learnt:
            given.append((source, target))
    sources = {id(target): source for source, target in given}
    pairs_of_data = []
    for tensor in (*b.job.model.parameters(), *b.job.model.buffers()):
        new = sources.get(id(tensor))
        data = tensor.data if new is None else new.detach().to(tensor, copy=True)
        pairs_of_data.append((tensor, b.cast(data)))
    with data_replaced(pairs_of_data):
        yield twins


class _Pair:
    """The two sides of a comparison, and the passes that it makes of them."""

    def __init__(
        self, sides: tuple[Variant, Variant], batch: Batch, pairs: dict[str, str], request: Request
    ) -> None:
        self.sides, self.batch, self.pairs = sides, batch, pairs
        self.without_dropout = self.both_drew = False
        dtypes = {name for side in sides for name in side.dtypes(batch)}
        self.tolerance = Tolerance.of(request.rtol, request.atol, dtypes)

    def without_noise(self) -> tuple[Comparison, float | None]:
        """Compare the models. If they differ, try again without dropout, or with kinks smoothed.

        Two right implementations may draw dropout in other ways, or round across a ReLU's kink.
        """
        first = result, gap = self.compare(None, None)
        with suppress(GradcliError):  # a checkpoint's second run is not changed alike
            if result.differs and gap is not None and self.both_drew:
                a, b = DisableDropout(), DisableDropout()
                compared_again = self.compare(a, b)
                if a.rates and sorted(a.rates * self.sides[1].versus.accumulate) == sorted(b.rates):
                    first, self.without_dropout = compared_again, True
                    if not first[0].differs:
                        first[0].differences.append(OTHER_DRAWS)
            if first[0].differs and not (
                first[0].outputs_differ or first[0].factor or self.without_dropout
            ):
                smoothed = self.compare(SmoothKinks(), SmoothKinks())
                if not smoothed[0].differs:
                    smoothed[0].differences.append(KINKS.format(first[0].gradient_gap or 0))
                    return smoothed
        return first

    def compare(self, *modes: Any) -> tuple[Comparison, float | None]:
        """Run both once. Return the comparison, and the outputs' relative gap unless they agree."""
        a, b = (side.run(self.batch, mode) for side, mode in zip(self.sides, modes))
        self.both_drew = a.drew and b.drew
        if self.sides[1].versus.compile:  # which turns a missing gradient into zeros
            missing = {row.name: row for row in a.rows if not row.grad}
            b.rows = [missing.get(r.name, r) if r.status == "zero" else r for r in b.rows]
        noise = cache(lambda: self._rounding_errors((a, b), modes))
        result = compare(self._side(0, a), self._side(1, b), self.tolerance, noise)
        gaps = [_gap(x, y) for x, y in zip(a.outputs, b.outputs)] if a.outputs else []
        gap = max(gaps, default=0.0) if len(a.outputs) == len(b.outputs) else 1.0
        result.output_gap = gap if self.sides[1].versus.accumulate == 1 else None
        result.outputs_differ = bool(result.output_gap and gap > self.tolerance.of_outputs)
        result.judge()
        # Gradients can show what is within the outputs' tolerance, and well above their rounding.
        return result, gap if gap > self.tolerance.of_outputs / 5 else None

    def _rounding_errors(self, results: Sequence[PassResult], modes: Any) -> dict[str, float]:
        """How far each gradient moves when the weights move by no more than their rounding."""
        errors: dict[str, float] = {}
        for side, result, mode, names in zip(self.sides, results, modes, ({}, self.pairs)):
            for seed in range(JITTERED_PASSES):
                with jittered(side.job.model, side.dtypes(self.batch), seed):
                    again = side.run(self.batch, mode and type(mode)())
                for name in result.grads.keys() & again.grads.keys():
                    gaps = abs(as_array(result.grads[name]) - as_array(again.grads[name]))
                    own = names.get(name, name)
                    errors[own] = max(errors.get(own, 0.0), float(gaps.max(initial=0.0)))
        return {unwrapped(name): error for name, error in errors.items()} | errors

    def _side(self, index: int, outcome: PassResult) -> Side:
        side, names = self.sides[index], self.pairs if index else {}
        rows = [replace(row, name=names.get(row.name, row.name)) for row in outcome.rows]
        grads = {names.get(name, name): as_array(grad) for name, grad in outcome.grads.items()}
        step = Step(0, None, None, rows)
        return Side(side.label, Report({}, [step], []), step, InMemory(grads))

    def first_divergence(self, result: Comparison, gap: float | None) -> Divergence:
        wrong = [row.name for row in result.parameters if row.change != "same"]
        if self.sides[1].versus.compile:  # which cannot be traced
            return Divergence("backward" if gap is None else "forward", None, None)
        traces = []
        for side in self.sides:
            with DisableDropout() if self.without_dropout else nullcontext():
                traces.append(side.fingerprinted(self.batch, insides=gap is not None))
        theirs = [name for name, own in self.pairs.items() if own in wrong]
        return first_divergence(traces[0], traces[1], gap, self.tolerance.rtol, (wrong, theirs))


def _gap(a: Tensor, b: Tensor) -> float:
    """The largest difference, relative to the largest magnitude. A NaN in both is none."""
    if a.shape != b.shape or not a.numel():
        return float(a.shape != b.shape)
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    x, y = (each.to_dense().cpu().to(wide) for each in (a, b))
    finite = x.isfinite() & y.isfinite()
    if not (finite | (x == y) | (x.isnan() & y.isnan())).all():
        return 1.0
    x, y = x.where(finite, 0), y.where(finite, 0)
    return float((x - y).abs().max()) / (float(torch.maximum(x.abs(), y.abs()).max()) or 1.0)
