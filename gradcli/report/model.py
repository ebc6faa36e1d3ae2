"""The records that every command produces and every format renders."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from gradcli.errors import GradcliError, suggest

Status = Literal["ok", "none", "zero", "non-finite", "frozen"]
Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
FAILING = {"error": SEVERITIES[:1], "warning": SEVERITIES[:2], "never": ()}


@dataclass
class GradStats:
    """Figures of one gradient. One that was not measured is None, as all are on the meta device."""

    shape: list[int]
    norm: float | None = None
    rms: float | None = None
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    zeros: int | None = None
    nans: int | None = None
    infs: int | None = None
    first: float | None = None
    """The first element, which tells a symmetric gradient from its negative."""
    values: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def status(self) -> Status:
        if self.zeros is None and self.norm is not None:  # only the norm was read
            if not math.isfinite(self.norm):
                return "non-finite"
            return "zero" if self.size and not self.norm else "ok"
        if self.nans or self.infs:
            return "non-finite"
        return "zero" if self.size and self.zeros == self.size else "ok"


@dataclass
class ValueStats:
    """Figures of the values in a tensor of the forward pass."""

    mean: float
    std: float
    min: float
    max: float
    dead: float  # the share of units that are zero for every sample
    saturated: float | None = None  # of a sigmoid or a tanh, the share of values at its bounds


@dataclass(frozen=True)
class Location:
    """A line of source. In a live kernel, `file` is the cell's prompt, as in `In[3]`."""

    file: str
    line: int
    source: str = ""
    label: str = ""
    cell: int | None = None  # of a notebook, counted from 1 among its code cells

    def __str__(self) -> str:
        is_saved = self.cell is not None and self.file != f"In[{self.cell}]"
        return (
            f"{self.file}:cell {self.cell}:{self.line}" if is_saved else f"{self.file}:{self.line}"
        )


@dataclass
class ParameterRow:
    """One parameter in one step: its status, and the figures of its gradient and update."""

    name: str
    shape: list[int]
    dtype: str
    status: Status
    grad: GradStats | None
    aliases: list[str] = field(default_factory=list)
    shard: bool = False
    """The figures cover only a part of a sharded gradient."""
    update_ratio: float | None = None  # the norm of the step's change, over the weight's before it
    lr: float | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def norm(self) -> float | None:
        return self.grad.norm if self.grad else None


@dataclass
class TensorRow:
    """One occurrence of a watched tensor, with the figures of its gradient."""

    name: str
    occurrence: int
    location: Location | None
    shape: list[int]
    is_leaf: bool
    status: Status
    grad: GradStats | None
    reason: str | None = None
    kind: str = "variable"
    notes: list[str] = field(default_factory=list)
    value: ValueStats | None = None

    @property
    def norm(self) -> float | None:
        return self.grad.norm if self.grad else None

    @property
    def label(self) -> str:
        return f"{self.name}@{self.occurrence}" if self.occurrence else self.name


@dataclass
class TermRow:
    """A term of the loss. Its value and its gradient include its weight."""

    name: str
    location: Location | None
    weight: float | None  # None where like terms have different ones
    value: float | None
    grad_norm: float | None = None
    cosine: float | None = None  # against the sum of the other terms' gradients
    modules: dict[str, float] = field(default_factory=dict)
    formula: str = ""
    count: int = 1
    note: str = ""  # why it could not be differentiated apart


@dataclass
class Step:
    """The figures of one step."""

    step: int
    loss: float | None
    grad_norm: float | None
    parameters: list[ParameterRow]
    tensors: list[TensorRow] = field(default_factory=list)
    overflowed: bool = False  # a GradScaler skipped its update
    terms: list[TermRow] = field(default_factory=list)
    segment: int = 0


@dataclass
class Finding:
    """One cause of trouble, in words, with its place and its remedy."""

    code: str
    severity: Severity
    message: str
    subjects: list[str] = field(default_factory=list)
    location: Location | None = None
    step: int = 0
    notes: list[str] = field(default_factory=list)
    help: str = ""
    related: list[Location] = field(default_factory=list)
    last_step: int | None = None  # set where it was gone by the end
    ranks: list[int] = field(default_factory=list)
    spec: str = ""  # set where one report covers several specs
    allowed: str = ""  # the reason, where the user has accepted it
    caller: Location | None = None  # the user's line, where `location` is in a library
    samples: list[int] = field(default_factory=list)  # that carry the fault, where only some do


CallKind = Literal["backward", "unscale", "clip", "update", "clear", "schedule"]


@dataclass
class LoopCall:
    """A call site of the training step."""

    kind: CallKind
    location: Location | None
    per_step: float = 0.0
    name: str = ""  # of an optimizer or a scheduler; of a clip, `norm` or `value`
    parameters: int | None = None
    weight: float | None = None  # the factor on a backward's whole loss
    limit: float | None = None
    active: float | None = None  # the share of clips that changed the gradient
    lr: list[float] | None = None  # the first and the last
    lr_range: list[float] | None = None  # the lowest and the highest


@dataclass
class Point:
    """One step on the curve of a run."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float | None = None  # the highest of the step's updates
    segment: int = 0
    shard_norm: float | None = None  # on one rank, until the merge: of its sharded gradients


@dataclass
class Segment:
    """The steps of one model, among several that a run trains one after another."""

    segment: int
    model: str  # its class
    elements: int | None  # of the parameters that train
    first_step: int
    last_step: int
    first_loss: float | None = None
    last_loss: float | None = None
    first_grad_norm: float | None = None
    last_grad_norm: float | None = None
    lr: float | None = None  # the highest


@dataclass
class DataRange:
    """The inputs of a layer or the targets of a loss, over the steps in which they were read."""

    role: Literal["input", "target"]
    location: Location | None
    min: float | None
    max: float | None
    last_step: int
    ignored: float | None = None  # the share of labels


@dataclass
class Probe:
    """One experiment of `--probe`."""

    name: str
    question: str
    answer: bool | None
    result: str


@dataclass
class Learning:
    """Whether a run has learned, and the evidence."""

    verdict: Literal["learned", "not-learned", "unknown"]
    reason: str
    loss: float | None = None  # the mean over `steps`
    shuffled_loss: float | None = None
    steps: list[int] | None = None  # the first and the last
    data: list[DataRange] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    probe_cost: str = ""
    conclusion: str = ""


@dataclass
class Report:
    """The result of `inspect`, `check` or `run`."""

    source: dict[str, Any]
    steps: list[Step]
    findings: list[Finding]
    skipped: list[str] = field(default_factory=list)
    complete: bool = True
    """False if nothing was checked or a part was not seen; such a report passes no gate."""
    backward_raised: bool = False
    loop: list[LoopCall] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)  # only if there are several
    learning: Learning | None = None

    @property
    def is_of_a_run(self) -> bool:
        """Whether it comes from the user's own training loop, and not from gradcli's pass."""
        return self.source.get("command") in ("run", "record")

    @property
    def applied_steps(self) -> list[Step]:
        """Without those that a GradScaler skipped, unless that leaves none."""
        return [step for step in self.steps if not step.overflowed] or self.steps

    @property
    def last_model_steps(self) -> list[Step]:
        """The applied steps of the model that was trained last."""
        steps = self.applied_steps
        return [step for step in steps if step.segment == steps[-1].segment]

    @property
    def last_watched_step(self) -> Step | None:
        """Tensors are watched only in traced steps, so this may come before the last step."""
        return next((step for step in reversed(self.applied_steps) if step.tensors), None)

    def failures(self, fail_on: str = "error") -> list[Finding]:
        """The findings at or above a severity: `error`, `warning` or `never`."""
        if fail_on not in FAILING:
            raise GradcliError(f"unknown level `{fail_on}`", suggest(fail_on, FAILING))
        return [finding for finding in self.findings if finding.severity in FAILING[fail_on]]


def total_norm(rows: Iterable[ParameterRow]) -> float | None:
    """None if there is no gradient, or if one was not measured."""
    norms = [row.norm for row in rows if row.grad]
    known = [norm for norm in norms if norm is not None]
    return joint_norm(known) if known and len(known) == len(norms) else None


def joint_norm(norms: list[float]) -> float:
    """The norm of several tensors taken as one. Unlike in `math.hypot`, a NaN outweighs an Inf."""
    norm = math.hypot(*norms)
    return math.nan if norm == math.inf and any(map(math.isnan, norms)) else norm


def pooled(parts: list[GradStats], shape: list[int]) -> GradStats:
    """The figures of several gradients taken as one: a module's, or the shards of a tensor."""
    parts = [part for part in parts if part.size and part.norm is not None]
    size = sum(part.size for part in parts)
    if not size:
        return GradStats(shape)

    def column(name: str) -> list[Any]:
        return [getattr(part, name) for part in parts]

    if None in column("zeros"):  # only the norms were read
        norm = joint_norm(column("norm"))
        return GradStats(shape, norm, norm / math.sqrt(size))
    nans = sum(column("nans"))
    norm = math.nan if nans else math.hypot(*column("norm"))
    mean = sum(part.size / size * value for part, value in zip(parts, column("mean")))
    within = [std * math.sqrt(part.size - 1) for part, std in zip(parts, column("std"))]
    between = [(m - mean) * math.sqrt(part.size) for part, m in zip(parts, column("mean"))]
    return GradStats(
        shape,
        norm=norm,
        rms=norm / math.sqrt(size),
        mean=mean,
        std=math.hypot(*within, *between) / math.sqrt(max(size - 1, 1)),
        min=math.nan if nans else min(column("min")),
        max=math.nan if nans else max(column("max")),
        zeros=sum(column("zeros")),
        nans=nans,
        infs=sum(column("infs")),
        first=parts[0].first,
    )
