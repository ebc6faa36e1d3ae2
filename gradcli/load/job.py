"""Everything that a pass needs, loaded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from itertools import repeat

import torch
from torch import nn

from gradcli.errors import GradcliError
from gradcli.load import devices
from gradcli.load.batches import Batch, batches_from, generated_batch
from gradcli.load.losses import Loss, load_loss
from gradcli.load.subject import Subject
from gradcli.load.usercode import users_errors
from gradcli.load.weights import load_weights
from gradcli.spec.model import Spec


@dataclass
class Job:
    spec: Spec
    model: nn.Module
    batches: Iterator[Batch]
    loss: Loss
    device: torch.device
    description: str
    notes: list[str] = field(default_factory=list)
    compiled: list[object] = field(default_factory=list)  # what `torch.compile` was called on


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
    model = subject.model
    if spec.weights and not subject.has_weights and device.type != "meta":
        with blamed_on(spec, "weights"):
            subject.notes += load_weights(model, spec.weights)
    for parameter in model.parameters():
        if parameter.is_leaf:
            parameter.grad = None
    model.train(spec.mode == "train")

    if spec.batch:
        with blamed_on(spec, "batch"):
            batches = batches_from(spec, subject, device)
    else:
        with blamed_on(spec, "inputs"):
            batches = repeat(generated_batch(spec, subject, device))
    with blamed_on(spec, "loss"):
        loss = load_loss(spec, device)
    if device.type == "meta":
        devices.strip(model)
    elif not devices.places_itself(model):
        with users_errors(f"moving the model to {device}"):
            model.to(device)
    if torch.get_default_device().type != "cpu":  # the model's file has set it, and relies on it
        torch.set_default_device(device)
    return Job(spec, model, batches, loss, device, subject.description, subject.notes)
