"""Train a copy of a captured model for a few steps, from the weights that the run began with."""

from __future__ import annotations

import inspect
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcli.experiment.changes import eagerly
from gradcli.experiment.step import LiveStep
from gradcli.facts.probes import OneBatchTrial, RateTrial
from gradcli.runtime import private, pytree
from gradcli.trace.entries import TapedPass, TapeEntry, calls_behind
from gradcli.trace.playback import Arguments, play

ONE_BATCH_RATES = (1e-3, 1e-2)  # of Adam
FITTED = 0.02  # of the first loss, at which training on one batch stops
HELD_OUT = 4  # one batch in so many


@dataclass
class OptimizerRecipe:
    """What it takes to make an optimizer again. Its groups name their parameters."""

    kind: type[Optimizer]
    groups: list[dict[str, Any]]

    @property
    def rate(self) -> float:
        return float(max(group["lr"] for group in self.groups))

    def build(self, parameters: dict[str, Tensor], factor: float) -> Optimizer:
        groups = []
        for group in self.groups:
            held = [parameters[name] for name in group["params"] if name in parameters]
            groups.append(group | {"params": held, "lr": factor * group["lr"]})
        return self.kind([each for each in groups if each["params"]])  # type: ignore[call-arg]


class Trainee:
    """The copy of a model, with the captured passes as its batches."""

    def __init__(self, step: LiveStep, first_weights: dict[str, Tensor]) -> None:
        self.step = step
        self.parameters = {n: each for n, each in step.parameters.items() if each.requires_grad}
        self._first_weights = first_weights
        self._passes = 0

    def _start_over(self) -> None:
        self._passes = 0
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(self._first_weights.get(name, parameter))

    def _loss(self, taped: TapedPass, other_inputs: TapedPass | None = None) -> Tensor:
        edit = None if other_inputs is None else _InputSwap(other_inputs)
        loss = self._play(taped, edit)
        if edit and not edit.changed:
            return torch.tensor(math.nan)
        return loss if self.step.scale is None else loss / self.step.scale.view(())

    def _play(self, taped: TapedPass, edit: Any) -> Tensor:
        with eagerly(), torch.enable_grad(), private.collectives_refused():
            roots = play(taped.roots, {}, self.step.attributes_by_id, edit=edit)
            seeds: list[Any] = list(taped.grad_outputs) or [1.0] * len(roots)
            return torch.stack([(root * seed).sum() for root, seed in zip(roots, seeds)]).sum()

    def _update(self, optimizer: Optimizer, taped: TapedPass) -> float:
        losses = []

        def closure() -> float:
            self._passes += 1
            optimizer.zero_grad()
            loss = self._loss(taped)
            loss.backward()
            losses.append(loss.item())
            return losses[-1]

        optimizer.step(closure)
        return losses[0]

    def _mean_loss(self, pairs: Iterable[tuple[TapedPass, TapedPass | None]]) -> float:
        return statistics.fmean(self._loss(taped, other).item() for taped, other in pairs)

    def fit_one_batch(self, most_passes: int) -> OneBatchTrial:
        """With Adam, so that the run's own rate has no say."""
        taped, other = self.step.passes[0], self.step.passes[-1]
        trials = []
        for rate in ONE_BATCH_RATES:
            self._start_over()
            optimizer = torch.optim.Adam(self.parameters.values(), rate)
            first = loss = self._update(optimizer, taped)
            while self._passes < most_passes and loss > FITTED * first:
                loss = self._update(optimizer, taped)
            loss, swapped = self._mean_loss([(taped, None)]), self._mean_loss([(taped, other)])
            without = None if math.isnan(swapped) else swapped
            trials.append(
                OneBatchTrial(rate, self._passes, first, loss, without, self._in_eval(taped))
            )
            if loss <= 2 * FITTED * first:
                break
        return min(trials, key=lambda trial: math.inf if math.isnan(trial.loss) else trial.loss)

    def _in_eval(self, taped: TapedPass) -> float:
        modes = [(each, each.training) for _, root in self.step.paths for each in root.modules()]
        for _, root in self.step.paths:
            root.eval()
        try:
            return self._mean_loss([(taped, None)])
        finally:
            for module, training in modes:
                module.training = training

    def try_rate(self, recipe: OptimizerRecipe, factor: float, most_passes: int) -> RateTrial:
        passes = self.step.passes
        held_out = passes[-max(1, len(passes) // HELD_OUT) :]
        training = passes[: -len(held_out)] or passes
        self._start_over()
        optimizer, loss = recipe.build(self.parameters, factor), 0.0
        while self._passes < most_passes and math.isfinite(loss):
            loss = self._update(optimizer, training[self._passes % len(training)])
        if not math.isfinite(loss):
            return RateTrial(factor * recipe.rate, math.inf, math.inf)
        return RateTrial(
            factor * recipe.rate,
            self._mean_loss((each, None) for each in held_out),
            self._mean_loss(zip(held_out, training * len(held_out))),
        )

    def model_call(self, taped: TapedPass) -> tuple[nn.Module, Arguments] | None:
        """The call of the module with the most weights, and the arguments that it is given."""
        main = _main_call(taped)
        found = []

        def keep(call: TapeEntry, arguments: Arguments) -> Arguments:
            if call is main:
                found.append((call.function, pytree.mapped(Tensor.detach, arguments)))
            return arguments

        self._play(taped, keep)
        return found[0] if found else None


def _module_calls(taped: TapedPass) -> list[TapeEntry]:
    return [call for call in calls_behind(taped.roots) if isinstance(call.function, nn.Module)]


def _main_call(taped: TapedPass) -> TapeEntry | None:
    def weights(call: TapeEntry) -> int:
        return sum(each.numel() for each in call.function.parameters())

    return max(_module_calls(taped), key=weights, default=None)


class _InputSwap:
    """Gives each model's first input to other samples, and leaves the targets where they are."""

    def __init__(self, other: TapedPass) -> None:
        self.changed = False
        calls = _module_calls(other)
        self._others = {
            id(call.function): _first_tensor(call.function, call.args, call.kwargs)
            for call in calls
        }

    def __call__(self, call: TapeEntry, arguments: Arguments) -> Arguments:
        module = call.function
        if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
            return arguments
        first = _first_tensor(module, *arguments)
        if first is None or not first.dim() or first.grad_fn is not None:
            return arguments
        swapped = first.roll(1, 0)
        other = self._others.get(id(module))
        if len(first) == 1 and other is not None and other.shape == first.shape:
            swapped = other
        if torch.equal(swapped, first):
            return arguments
        self.changed = True
        edited: Arguments = pytree.mapped(
            lambda each: swapped if each is first else each, arguments
        )
        return edited


def in_signature_order(module: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """So that a model's input comes before its mask and its labels."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    names = dict.fromkeys([*(code.co_varnames if code else ()), *kwargs])
    return {name: kwargs[name] for name in names if name in kwargs}


def _first_tensor(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    tensors = pytree.tensors((args, in_signature_order(module, kwargs)))
    return next((tensor for _, tensor in tensors), None)
