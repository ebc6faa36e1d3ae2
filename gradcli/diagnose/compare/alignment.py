"""Which parameter, and which step, of one run is which of another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gradcli.diagnose.compare.batches import batch_difference
from gradcli.diagnose.compare.gaps import pooled_gap
from gradcli.diagnose.thresholds import SAME_WEIGHTS
from gradcli.facts.digests import Array, StepDigest
from gradcli.report.names import unwrapped

Shapes = Mapping[str, tuple[int, ...]]


def paired_names(a: Shapes, b: Shapes) -> dict[str, str]:
    """From B's names to A's, where they differ: without wrappers, or else by order and shape."""
    plain = {unwrapped(name): name for name in a if name not in b}
    pairs = {n: plain[unwrapped(n)] for n in b if n not in a and unwrapped(n) in plain}
    left_a = [name for name in a if name not in b and name not in pairs.values()]
    left_b = [name for name in b if name not in a and name not in pairs]
    if [a[name] for name in left_a] == [b[name] for name in left_b]:
        pairs.update(zip(left_b, left_a))
    return pairs


def optimizer_state(step: StepDigest) -> dict[tuple[str, str], Array]:
    """As the step's first update of each parameter has found it."""
    return {key: each for update in reversed(step.updates) for key, each in update.state.items()}


def matching_position(first: StepDigest, steps: Iterable[StepDigest]) -> int:
    """The position among `steps` at which a run that begins with `first` was resumed, or 0.

    A resume may have lost its weights or its optimizer's state, so either one can place it.
    """
    best, best_score = 0, (0.0, 0.0)
    for position, step in enumerate(steps):
        first = first.renamed(paired_names(step.shapes, first.shapes))
        weights = pooled_gap(first.weights, step.weights)
        states = optimizer_state(first), optimizer_state(step)
        has_weights = weights <= SAME_WEIGHTS
        has_state = pooled_gap(*(_moments(each) for each in states)) <= SAME_WEIGHTS
        if has_weights and not position and (has_state or not any(states)):
            return 0
        if has_weights or has_state:
            has_batch = batch_difference(step, first, 0.0) is None
            score = 2.0 * has_weights + 2.5 * has_state + has_batch, -weights
            if score > best_score:
                best, best_score = position, score
    return best


def _moments(state: dict[tuple[str, str], Array]) -> dict[tuple[str, str], Array]:
    """Without the counts of steps, which would outweigh all the rest."""
    return {key: numbers for key, numbers in state.items() if key[1] != "step"}
