"""A LightningModule trains through its `training_step`, which may use more than `forward` does."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from gradcli.spec.model import Spec


class TrainingStep(nn.Module):
    """A wrapper whose `forward` runs the `training_step` of a LightningModule."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Any) -> Any:
        step = self.module.training_step
        return step(*(batch, 0)[: len(inspect.signature(step).parameters)])


def trains_by_step(model: nn.Module, spec: Spec) -> bool:
    """Not where the user has given a loss or picked an output, which are about `forward`."""
    homes = [kind for kind in type(model).__mro__ if "training_step" in vars(kind)]
    own = len(homes) > 1 and homes[-1].__name__ == "LightningModule"
    plain = spec.loss == "auto" and spec.output is None and spec.grad_output is None
    return own and plain and bool(getattr(model, "automatic_optimization", True))
