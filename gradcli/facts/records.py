"""The one record of every step, which the curve and all other summaries of a run are made from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gradcli.facts.events import OptimizerInfo, ParamInfo


@dataclass(frozen=True, slots=True)
class StepRecord:
    """What is known of a step at any level of detail, once it has ended."""

    step: int
    loss: float | None
    grad_norm: float | None
    grad_norms: Mapping[ParamInfo, float]
    learning_rates: Mapping[OptimizerInfo, Sequence[float]]  # by parameter group; NaN if not read
    skipped: bool = False  # by a GradScaler, after an overflow
    segment: int = 0  # counts the models that are trained one after another
    update_ratios: Mapping[ParamInfo, float] = field(default_factory=dict)  # in a measured step

    @property
    def highest_rate(self) -> float | None:
        rates = (rate for groups in self.learning_rates.values() for rate in groups)
        return max((rate for rate in rates if not math.isnan(rate)), default=None)

    def rate_of(self, param: ParamInfo) -> float | None:
        """The learning rate with which this step updated a parameter, if that was read."""
        for optimizer in param.optimizers:
            groups, group = self.learning_rates.get(optimizer, ()), param.groups.get(optimizer, 0)
            if group < len(groups) and not math.isnan(groups[group]):
                return groups[group]
        return None
