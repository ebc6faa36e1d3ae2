"""What happens in a training run, as every driver tells it to the timeline.

Events are frozen. `ParamInfo` and `OptimizerInfo` are not events, but what events refer to.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradcli.facts.learning import LayerMode, LossSample
from gradcli.facts.probes import ProbeResults
from gradcli.facts.replicas import Wrapping
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Leak, Trace, Value
from gradcli.report.model import GradStats, ParameterRow, TermRow


@dataclass(eq=False)
class OptimizerInfo:
    """Optimizers that share a parameter group, as SAM does with its base, count as one."""

    created: Stack = ()
    order: int = 0  # of creation, on the same clock as `ParamInfo.order`
    scheduler: Stack = ()
    rate: float | None = None  # the highest of its groups, at its latest update
    number: int = 0  # counts the optimizers of a run
    creation_seen: bool = True  # or else `created` is its first use, and later its `step`
    shapes: tuple[tuple[int, ...], ...] = ()  # of the tensors that it holds
    stands_in: bool = False  # gradcli chose it, so its rate says nothing of the user's training


class FalseFlag(NamedTuple):
    """An attribute of a parameter, or of a module above it, that the script has set to False."""

    attribute: str
    stack: Stack
    on_module: bool = False


@dataclass(eq=False)
class ParamInfo:
    """A parameter, or any other tensor that collects a `.grad`."""

    name: str
    model: str | None = ""  # the root module that holds it; None for a bare tensor
    modules: tuple[tuple[str, str], ...] = ()  # the path and class of each module above it
    assigned: Stack = ()
    order: int = 0
    built_in_forward: bool = False
    given: bool = False  # the user named its model to gradcli
    optimizers: list[OptimizerInfo] = field(default_factory=list)
    groups: dict[OptimizerInfo, int] = field(default_factory=dict)  # its group in each of those
    training: bool = True  # its model is in train mode
    awaited: bool = False  # DDP waits for its gradient in this pass
    probed: bool = False  # `autograd.grad` was asked for its gradient, as of an input
    is_registered: bool = False  # as a module's parameter
    is_master: bool = False  # an optimizer's copy of a model's weights, with their gradients
    was_followed: bool = False  # a gradient of it has been seen to arrive
    is_taken: bool = False  # a hook removes its gradient from `.grad` during backward
    sharded: bool = False  # this rank holds only a part of it
    false_flags: tuple[FalseFlag, ...] = ()  # seen while it required a gradient
    drawn_at_random: bool = False  # its latest values, when it was first seen in a pass


@dataclass(frozen=True)
class OptimizerCreated:
    """An optimizer exists. It may be announced more than once."""

    optimizer: OptimizerInfo


Holders = frozenset[OptimizerInfo]
"""The optimizers that hold one parameter."""


@dataclass(frozen=True)
class BackwardStarts:
    """A backward pass is about to run."""

    feeds: Collection[Holders] = ()  # of the parameters that it will reach, where that is known


@dataclass(frozen=True)
class Backward:
    """A backward pass whose gradients were measured. One that it did not touch has no `grad`."""

    trace: Trace
    rows: Mapping[ParamInfo, ParameterRow]
    stack: Stack = ()
    scale: float | None = None  # that the loss was multiplied by, for the sake of float16
    has_own_scale: bool = False  # that is the script's own doing, and no GradScaler's
    is_auxiliary: bool = False  # it reaches no weight, so its loss is no part of the step's
    kept: bool = True  # the gradients stay in `.grad`
    unasked: Collection[ParamInfo] = ()  # it was not meant to give these a gradient
    seed: float | None = 1.0  # None unless it is one number
    self_seeded: bool = False  # the loss was given as its own seed
    compiled: bool = False  # compiled code has run, in this pass or before


@dataclass(frozen=True)
class BackwardSummary:
    """A backward pass of which only the loss and the gradient norms were read."""

    finite: bool = True  # False too where that is not known yet
    kept: bool = True
    revived: Collection[ParamInfo] = ()  # they have a gradient, and had none when last measured
    idle: Collection[ParamInfo] | None = None  # they once had a gradient, and have none or zeros
    loss: float | None = None  # with those of the passes before it that were not read
    norms: Mapping[ParamInfo, float] | None = None  # None if the read is left to a later pass
    loose_norm: float = 0.0  # of the gradients that are in no `.grad`
    is_partial: bool = False  # some gradients were summed out of sight, and have no norm


@dataclass(frozen=True)
class DeferredSummary:
    """The figures of passes that were left unread, since more were expected before the update."""

    summary: BackwardSummary


@dataclass(frozen=True)
class GradCleared:
    """Gradients became None or zero."""

    parameters: Collection[ParamInfo]
    stack: Stack = ()
    by_hand: bool = False  # not through `zero_grad`


@dataclass(frozen=True)
class GradModified:
    """Something other than backward changed these gradients."""

    parameters: Collection[ParamInfo]
    assigned: Mapping[ParamInfo, GradStats] = field(default_factory=dict)  # that no backward made
    stack: Stack = ()
    combined: Mapping[ParamInfo, GradStats] = field(default_factory=dict)
    """In a job of several ranks, the new figures, as after a hand-written `all_reduce`."""


@dataclass(frozen=True)
class GradRead:
    """The script read a gradient. None stands for that of an input or an activation."""

    parameter: ParamInfo | None
    made: Stack = ()  # of an activation


@dataclass(frozen=True)
class ParamModified:
    """Weights changed, and not at the end of an optimizer's step."""

    parameters: Collection[ParamInfo]
    stack: Stack = ()
    by_hand: bool = True  # False between the evaluations of an optimizer's closure
    constrained: Collection[ParamInfo] = ()  # those that were only clamped, normalised or the like

    @property
    def updated(self) -> list[ParamInfo]:
        return [each for each in self.parameters if each not in self.constrained]


@dataclass(frozen=True)
class GradUnscale:
    """A GradScaler has divided these gradients by its scale."""

    parameters: Collection[ParamInfo]
    stack: Stack


@dataclass(frozen=True)
class GradClip:
    """One of torch's functions has clipped gradients."""

    stack: Stack
    by: str  # `norm` or `value`
    limit: float | None
    given: int  # how many tensors
    parameters: Collection[ParamInfo] | None = None  # None in a step that is not measured
    changed: bool | None = None


@dataclass(frozen=True)
class SchedulerStep:
    """A learning rate scheduler has stepped."""

    optimizer: OptimizerInfo | None
    name: str
    stack: Stack
    adapts: bool = False  # to the loss


@dataclass(frozen=True)
class GradMask:
    """The zeros of a gradient that the script has edited."""

    stack: Stack
    pattern: int | None = None  # a fingerprint of their places
    zeros: int = 0
    moved: int = 0  # weights at those places that the step changed


@dataclass(frozen=True)
class WeightMovement:
    """What the step that has just ended did to the weights."""

    ratios: Mapping[ParamInfo, float]
    masked: Mapping[ParamInfo, GradMask]


@dataclass(frozen=True)
class GraphsCounted:
    """As a traced step begins, the graphs of so many finished steps are alive."""

    alive: int


@dataclass(frozen=True)
class GraphsRetained:
    """What keeps those graphs alive."""

    stack: Stack
    steps: int
    held_by_tensors: int  # how many of them the script's own tensors lead to
    chained: bool = False  # one tensor holds them all


@dataclass(frozen=True)
class TermsMeasured:
    """The terms of the loss, summed over the passes since the last update."""

    rows: Sequence[TermRow]


@dataclass(frozen=True)
class LossReevaluated:
    """The next pass computes the step's loss anew, as in a line search, and does not add to it."""


@dataclass(frozen=True)
class PassesDiscarded:
    """The script has thrown the step's passes so far away, after an overflow on some rank."""


@dataclass(frozen=True)
class StepEnd:
    """A step is over."""

    step: int
    carried_passes: int = 0  # its latest ones, which have turned out to belong to the next step


ModelSwitch = Literal["new", "waiting", "reset"]
"""How a pass's model differs from the one before: it was made since, it existed and was never
trained, or it is the same with its weights set anew and a new optimizer."""


@dataclass(frozen=True)
class SegmentStart:
    """From here on, another model is trained."""

    why: ModelSwitch


@dataclass(frozen=True)
class FinalGradients:
    """The figures of whatever `.grad` holds at the end of the run."""

    stats: Mapping[ParamInfo, GradStats]


@dataclass(frozen=True)
class StepsRestarted:
    """The steps so far were trial passes with no update, so the running one is step 0."""


@dataclass(frozen=True)
class InputGradient:
    """`autograd.grad` was asked about tensors that are no parameters."""

    trace: Trace
    stack: Stack
    raised: bool


@dataclass(frozen=True)
class ParamsDeleted:
    """These tensors no longer exist."""

    parameters: Collection[ParamInfo]


@dataclass(frozen=True)
class OptimizerPreStep:
    """An optimizer takes up the gradients. With a closure, that happens several times a step."""

    optimizer: OptimizerInfo
    group_rates: Sequence[float] = ()  # NaN for one that was not read
    rates: Mapping[ParamInfo, float] = field(default_factory=dict)  # only in a measured step
    listed_twice: Collection[ParamInfo] = ()

    @property
    def rate(self) -> float | None:
        """The highest learning rate."""
        return max((each for each in self.group_rates if not math.isnan(each)), default=None)


@dataclass(frozen=True)
class OptimizerPostStep:
    """An optimizer's step has ended, or a GradScaler has skipped it."""

    optimizer: OptimizerInfo
    stack: Stack = ()
    holds: Collection[ParamInfo] = ()  # empty in a step that is not measured
    moved: Collection[ParamInfo] = ()
    name: str = ""  # of its class
    stateful: bool = False


@dataclass(frozen=True)
class NonLeafGradRead:
    """The script needed `.grad` of a computed tensor, which has none."""

    name: str
    value: Value
    stack: Stack
    retained: bool
    after: Trace | None  # the latest backward pass since the tensor was made


@dataclass(frozen=True)
class HooksBypassed:
    """A direct call of `forward` on a module that has hooks."""

    module: str
    stack: Stack


@dataclass(frozen=True)
class ClassRedefined:
    """A module that trains is an instance of a class that has since been defined anew."""

    name: str
    stack: Stack  # of the first method that differs in the new class


@dataclass(frozen=True)
class RetryResult:
    """In further passes with other random numbers, these parameters got a gradient."""

    names: Collection[str]
    larger_batch: bool = False


@dataclass(frozen=True)
class StepCaptured:
    """A faulty step has been kept, to be replayed once the script has ended."""

    step: int
    shortfall: str = ""  # why its copy will not outlast the update, if it will not


@dataclass(frozen=True)
class ReplayRefused:
    """A faulty step could not be captured, or its replay did not show the fault."""

    step: int
    reason: str


@dataclass(frozen=True)
class NonFiniteReplayed:
    """The replay of a pass that made a NaN or an Inf."""

    step: int
    trace: Trace


@dataclass(frozen=True)
class SpikeReplayed:
    """Replays of the pass whose gradient norm jumped, and of an ordinary one."""

    step: int
    trace: Trace
    ordinary: Trace | None


@dataclass(frozen=True)
class CompiledPassReplayed:
    """An eager replay of a pass through compiled code, which cannot be traced inside."""

    trace: Trace


@dataclass(frozen=True)
class FunctionsVerified:
    """The trace of an earlier pass, with its custom functions' finite differences."""

    step: int
    trace: Trace


@dataclass(frozen=True)
class TermsReplayed:
    """The gradients of loss terms that could not be taken apart during their step."""

    step: int
    rows: Sequence[TermRow]


@dataclass(frozen=True)
class GradSync:
    """A backward pass is about to reach a model that DDP wraps."""

    model: str | None
    skipped: Literal["no-sync", "bypass"] | None  # why its gradients will not be averaged
    stack: Stack


class ReplicaPlacement(NamedTuple):
    """Whether DDP keeps a parameter alike, and on which ranks."""

    wrapping: Wrapping
    peers: list[int]
    made: Stack
    written: Stack = ()  # since it was wrapped


@dataclass(frozen=True)
class WeightChecksums:
    """A few figures of each trained weight as a step begins, for the ranks to compare."""

    homes: dict[ParamInfo, ReplicaPlacement]
    figures: dict[ParamInfo, list[float]]
    writes: Collection[Stack] = ()  # to weights, outside any optimizer, since the last sketch


@dataclass(frozen=True)
class LossesSampled:
    """The known losses of a backward pass have been measured."""

    total: float  # the loss that backward started from
    samples: Sequence[LossSample]


@dataclass(frozen=True)
class ModelCalled:
    """A model with Dropout or BatchNorm has been called, in another way than the last time."""

    model: int
    parameters: Sequence[ParamInfo]  # a few of those that it trains
    stack: Stack
    with_gradients: bool
    training: bool
    layers: Sequence[LayerMode]
    repeats_input: bool = False  # of the call before it
    asked_to_train: bool = False  # `train()` was called since the last backward pass
    dropout_at: Stack = ()  # that runs although the model is in eval mode
    scored: bool = False  # its output has gone into a loss or a prediction


@dataclass(frozen=True)
class BatchFetched:
    """A DataLoader has given a batch, in a traced step."""

    stack: Stack
    is_first_of_many: bool
    fingerprint: int | None
    values: Sequence[Value]


@dataclass(frozen=True)
class Probed:
    """The experiments of `--probe` have run."""

    results: ProbeResults


@dataclass(frozen=True)
class LeakFound:
    """In a captured step, one index of the input reaches outputs that it should not."""

    leak: Leak


@dataclass(frozen=True)
class RunEnd:
    """The run is over, and its last step with it."""

    finished: bool = True  # without an error
    cut_short: bool = False  # by a step limit
    with_nan: Collection[ParamInfo] = ()  # weights that hold NaN
    unused_losses: Sequence[Value] = ()  # with a graph, if there was no backward pass at all


Event = (
    OptimizerCreated
    | BackwardStarts
    | Backward
    | BackwardSummary
    | DeferredSummary
    | GradCleared
    | GradModified
    | GradRead
    | ParamModified
    | GradUnscale
    | GradClip
    | SchedulerStep
    | GraphsCounted
    | GraphsRetained
    | WeightMovement
    | TermsMeasured
    | LossReevaluated
    | PassesDiscarded
    | StepEnd
    | StepsRestarted
    | SegmentStart
    | FinalGradients
    | InputGradient
    | ParamsDeleted
    | OptimizerPreStep
    | OptimizerPostStep
    | NonLeafGradRead
    | HooksBypassed
    | ClassRedefined
    | RetryResult
    | StepCaptured
    | ReplayRefused
    | NonFiniteReplayed
    | SpikeReplayed
    | CompiledPassReplayed
    | FunctionsVerified
    | TermsReplayed
    | GradSync
    | WeightChecksums
    | LossesSampled
    | ModelCalled
    | BatchFetched
    | Probed
    | LeakFound
    | RunEnd
)
