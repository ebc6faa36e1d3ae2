"""What each source of models returns, and how each builds its model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import nn

from gradcli.errors import GradcliError
from gradcli.load.objects import arguments_for
from gradcli.load.usercode import users_errors
from gradcli.runtime.randomness import seed_everything
from gradcli.spec.model import Inputs, Spec

Arguments = tuple[list[Any], dict[str, Any]]


@dataclass
class Subject:
    """A model as its source has loaded it, with what that source knows of its inputs."""

    model: nn.Module
    description: str
    inputs: Inputs | None = None  # used where the spec gives none
    complete: Callable[[list[Any], dict[str, Any]], Arguments] | None = None
    """Adds what the model needs beside the inputs, such as a detector's targets."""
    draw: Callable[[int], dict[str, Any] | None] | None = None
    """In place of `inputs`: keywords for a batch of this size, or None if it knows of none."""
    has_weights: bool = False  # `weights` has been dealt with
    notes: list[str] = field(default_factory=list)


def build(spec: Spec, factory: Callable[..., Any], name: str, arguments: dict[str, Any]) -> Any:
    """Call a class or factory under the spec's seed; for the meta device, without storage."""
    if spec.device == "meta":
        # Some constructors compute with their tensors, and only run on a real device.
        with suppress(Exception), torch.device("meta"):
            return factory(**arguments_for(factory, name, arguments))
    seed_everything(spec.seed)
    arguments = arguments_for(factory, name, arguments)
    with users_errors(f"building `{name}`"):
        return factory(**arguments)


def optional(package: str, extra: str) -> Any:
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise GradcliError(
            f"`{extra}:` models need the package `{error.name}`, which is not installed",
            f"install the extra gradcli[{extra}]: `pip install '.[{extra}]'` in gradcli's folder, "
            f"or `pip install {package}`",
        ) from None
