"""Any `torch.optim` class, by name."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from gradcli.errors import GradcliError, suggest


def load_optimizer(options: dict[str, Any], model: nn.Module) -> torch.optim.Optimizer:
    known = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
    }
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}
    name = str(options.pop("name", "sgd"))
    kind = known.get(name.lower().removeprefix("torch.optim."))
    if kind is None:
        raise GradcliError(f"unknown optimizer `{name}`", suggest(name, known))
    trainable = [p for p in model.parameters() if p.requires_grad and p.is_leaf]
    if not trainable:
        raise GradcliError("the model has no trainable parameter to step", "leave --steps out")
    try:
        optimizer: torch.optim.Optimizer = kind(trainable, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise GradcliError(
            f"cannot create {kind.__name__}: {error}", "check `optimizer:`"
        ) from None
    return optimizer
