"""The model's arguments and the loss's target: generated, or from the user's data."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from gradcli.errors import GradcliError
from gradcli.load import devices
from gradcli.load.objects import built
from gradcli.load.subject import Subject
from gradcli.load.tensors import Maker
from gradcli.load.usercode import resolve, users_errors
from gradcli.runtime import pytree
from gradcli.spec.model import TARGET, Inputs, Spec

DATASET_BATCH = 8
CHOSEN_BATCH = 2
TARGET_KEYS = ("target", "targets", "label", "labels", "y")


@dataclass
class Batch:
    """The arguments of one call of a model, and the target of its loss."""

    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None

    def named(self, model: nn.Module) -> dict[str, Any]:
        """The arguments under their names in the signature of `forward`."""
        names = [
            p.name
            for p in signature(model)
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        names += [f"input{index}" for index in range(len(names), len(self.args))]
        return dict(zip(names, self.args)) | self.kwargs

    def as_one(self) -> Any:
        """As a data loader would give it."""
        target = [] if self.target is None else [self.target]
        if self.kwargs and not self.args:
            return self.kwargs | dict(zip(["target"], target))
        parts = [*self.args, *self.kwargs.values(), *target]
        return parts[0] if len(parts) == 1 else tuple(parts)

    def left_out(self, model: nn.Module) -> list[str]:
        """The optional arguments that stay None."""
        given = {name for name, value in self.named(model).items() if value is not None}
        return [
            each.name
            for each in signature(model)
            if each.default is None and each.name not in given
        ]

    def tensors(self, model: nn.Module) -> dict[str, Tensor]:
        return dict(pytree.tensors(self.named(model)))

    def give_something_to_differentiate(self, function: nn.Module) -> None:
        """Where no parameter or input requires a gradient, let every floating input."""
        inputs = self.tensors(function).values()
        if not any(tensor.requires_grad for tensor in (*inputs, *function.parameters())):
            for tensor in inputs:
                tensor.requires_grad_(pytree.is_floating(tensor))

    def fresh(self, on_cpu: Collection[Tensor] = ()) -> Batch:
        """A copy for one pass, since models write to their inputs."""

        def copy(tensor: Tensor) -> Tensor:
            if any(tensor is each for each in on_cpu):
                return tensor.cpu()
            return tensor if tensor.requires_grad else tensor.clone()

        return Batch(*pytree.mapped(copy, (self.args, self.kwargs, self.target)))


def signature(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        return [inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)]


def _required(model: nn.Module) -> list[str]:
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in signature(model) if p.default is p.empty and p.kind not in starred]


def generated_batch(spec: Spec, subject: Subject, device: torch.device) -> Batch:
    inputs = spec.inputs or subject.inputs
    if inputs is None and (batch := drawn_batch(subject, CHOSEN_BATCH, device)):
        batch.target = spec.target and Maker(spec.seed, "target", device).make(spec.target)
        return batch
    if inputs is None and (needed := _required(subject.model)):
        flags = (
            " ".join(f"--input {name}=SHAPE" for name in needed) if needed[1:] else "--input SHAPE"
        )
        raise GradcliError(
            f"no input given for `forward({', '.join(needed)})`",
            f"pass {flags}, such as 4x8 or 4x16:int64:0..100, or `inputs:` in a spec",
        )
    inputs = inputs or Inputs()
    maker = Maker(spec.seed, "inputs", device)
    batch = Batch(maker.make(inputs.positional), maker.make(inputs.keywords))
    if spec.target is not None:
        batch.target = Maker(spec.seed, "target", device).make(spec.target)
    if spec.model.startswith("fn:"):
        batch.give_something_to_differentiate(subject.model)
    return _finished(batch, subject, device)


def drawn_batch(subject: Subject, size: int, device: torch.device) -> Batch | None:
    keywords = subject.draw and subject.draw(size)
    return _finished(Batch([], keywords), subject, device) if keywords else None


def batches_from(
    spec: Spec, subject: Subject, device: torch.device, whole: Literal["", "input", "target"]
) -> Iterator[Batch]:
    """`whole` says which of the two the item is given as, in one piece."""
    if isinstance(spec.batch, Mapping):
        items = _items(partial(built, spec.batch), spec.batch[TARGET])
    else:
        items = _items(resolve(spec.batch or ""), spec.batch or "")

    def batch(item: Any) -> Batch:
        found = Batch([item]) if whole == "input" else _split(item, subject.model)
        if whole == "target":
            found.target = item
        return _finished(found, subject, device)

    batches = map(batch, items)
    return chain([next(batches)], batches)


def _items(source: Any, name: str) -> Iterator[Any]:
    """Batches without end: a function is called again, and a loader starts over."""
    while True:
        with users_errors(f"reading a batch from `{name}`"):
            found = source() if callable(source) else source
            if isinstance(found, Dataset):
                found = DataLoader(found, batch_size=DATASET_BATCH)
            single = isinstance(found, Tensor | numpy.ndarray | Mapping | tuple | list)
            stream = iter(found if isinstance(found, Iterable) and not single else [found])
            item = next(stream, None)
        if item is None:
            raise GradcliError(
                f"`{name}` gives no batch", "return (inputs, target), or a DataLoader"
            )
        while item is not None:
            yield item
            with users_errors(f"reading a batch from `{name}`"):
                item = next(stream, None)


def _split(item: Any, model: nn.Module) -> Batch:
    """Tell the model's arguments from the target by what `forward` takes."""
    accepted = {parameter.name: parameter.kind for parameter in signature(model)}
    any_keyword = inspect.Parameter.VAR_KEYWORD in accepted.values()
    required = _required(model)

    def arguments(inputs: Any, target: Any = None) -> Batch:
        if isinstance(inputs, Mapping):
            taken = {key: value for key, value in inputs.items() if any_keyword or key in accepted}
            if taken and taken.keys() >= set(required):
                return Batch([], taken, target)
        spread = isinstance(inputs, tuple | list) and 1 < len(required) == len(inputs)
        return Batch(list(inputs) if spread else [inputs], {}, target)

    if isinstance(item, Mapping):
        key = next((key for key in TARGET_KEYS if key in item), None)
        return arguments(item, item[key] if key else None)
    if not isinstance(item, tuple | list):
        return Batch([item])
    if len(item) == 2 and (
        len(required) != 2 or arguments(item[0]).args[1:] or arguments(item[0]).kwargs
    ):
        if "targets" not in accepted or isinstance(item[1], Tensor):  # a detector takes both
            return arguments(*item)
        return Batch(list(item))
    if len(item) <= max(len(required), 1):
        return Batch(list(item))
    return Batch(list(item[:-1]), {}, item[-1])


def _finished(batch: Batch, subject: Subject, device: torch.device) -> Batch:
    def tensor(value: Any) -> Any:
        return torch.from_numpy(value) if isinstance(value, numpy.ndarray) else value

    args, kwargs = list(map(tensor, batch.args)), {k: tensor(v) for k, v in batch.kwargs.items()}
    if subject.complete:
        args, kwargs = subject.complete(args, kwargs)
    move = partial(devices.moved, device=device)
    kwargs = {key: move(value) for key, value in kwargs.items()}
    return Batch(list(map(move, args)), kwargs, move(tensor(batch.target)))
