"""Everything that a pass needs, loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain, repeat

import torch
from torch import nn

from gradcli.errors import GradcliError
from gradcli.load import devices
from gradcli.load.batches import Batch, batches_from, drawn_batch, generated_batch
from gradcli.load.hub.probing import attempt
from gradcli.load.imports import Imports
from gradcli.load.lightning import TrainingStep, trains_by_step
from gradcli.load.losses import Loss, load_loss
from gradcli.load.subject import Subject
from gradcli.load.usercode import summary, users_errors
from gradcli.load.weights import load_weights
from gradcli.spec.model import Spec


@dataclass
class Job:
    """A model that is ready to run, with its batches, its loss and its device."""

    spec: Spec
    model: nn.Module
    batches: Iterator[Batch]
    loss: Loss
    device: torch.device
    description: str
    notes: list[str] = field(default_factory=list)
    compiled: list[object] = field(default_factory=list)  # what `torch.compile` was called on
    larger: Callable[[int], Batch | None] | None = None  # set where gradcli chose the inputs
    imports: Imports | None = None  # as the model's own code found them


@contextmanager
def blamed_on(spec: Spec, key: str) -> Iterator[None]:
    """Give an error the line of the spec key that caused it."""
    try:
        yield
    except GradcliError as error:
        raise (error.at(spec.lines[key]) if key in spec.lines else error) from None


def load_job(spec: Spec, device: torch.device) -> Job:
    with blamed_on(spec, "model"):
        subject: Subject = import_module(f"gradcli.load.{spec.source}").load(spec)
    model, imports = subject.model, Imports()
    if spec.weights and not subject.has_weights and device.type != "meta":
        with blamed_on(spec, "weights"):
            subject.notes += load_weights(model, spec.weights)
    for parameter in model.parameters():
        if parameter.is_leaf:
            parameter.grad = None
    model.train(spec.mode == "train")

    with blamed_on(spec, "loss"):
        loss = load_loss(spec, device)
    with blamed_on(spec, "batch" if spec.batch else "inputs"):
        batches = _batches(spec, subject, device, loss)
    model = subject.model
    if device.type == "meta":
        devices.strip(model)
    elif not devices.places_itself(model):
        with users_errors(f"moving the model to {device}"):
            model.to(device)
    if torch.get_default_device().type != "cpu":  # the model's file has set it, and relies on it
        torch.set_default_device(device)
    job = Job(
        spec, model, batches, loss, device, subject.description, subject.notes, imports=imports
    )
    if subject.draw and not (spec.inputs or spec.batch):
        job.larger = lambda size: drawn_batch(subject, size, device)
    return job


def _batches(spec: Spec, subject: Subject, device: torch.device, loss: Loss) -> Iterator[Batch]:
    """For a LightningModule, it makes the subject's model its `training_step`."""
    step = TrainingStep(subject.model) if trains_by_step(subject.model, spec) else None
    if step:
        step.training = subject.model.training
        by_step = replace(subject, model=step)
        if spec.batch:
            batches = batches_from(spec, by_step, device, "input")
        else:
            batches = repeat(Batch([generated_batch(spec, subject, device).as_one()]))
        first, has_forward = next(batches), "forward" in vars(type(subject.model))
        on_cpu = devices.moved(first.fresh().args, next(step.parameters(), torch.empty(0)).device)
        result = attempt(step, lambda: step(*on_cpu)) if has_forward else None
        if not isinstance(result, Exception):
            subject.model, subject.description = (
                step,
                f"{subject.description}, by its `training_step`",
            )
            return chain([first], batches)
        subject.notes.append(
            f"`training_step` was not run, since it raised {summary(result).splitlines()[0]}; "
            "give it its data with --batch, or --input and --target"
        )
    if spec.batch:
        return batches_from(spec, subject, device, "target" if loss.takes_batch else "")
    batch = generated_batch(spec, subject, device)
    batch.target = batch.as_one() if loss.takes_batch else batch.target
    return repeat(batch)
