"""A loss whose prediction and target expand against each other, as Nx1 and N do to NxN."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.source import found_at, op_text, site
from gradcli.errors import shape_text
from gradcli.facts.trace import Value
from gradcli.report.model import Finding

LOSSES = frozenset(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss kl_div margin_ranking_loss".split()
)
ARITHMETIC = frozenset("sub subtract rsub mul multiply add div true_divide where xlogy".split())
RESHAPES = frozenset("unsqueeze __getitem__ view reshape t T mT transpose permute".split())


def check(flow: Flow) -> Iterator[Finding]:
    roots = flow.facts.roots
    # A projection stands in for a loss that the user has not shown, so only scalars count then.
    if flow.facts.projected:
        roots = [output for output in flow.facts.outputs if not output.shape]
    loss_part = reach(
        roots, lambda v: () if _is_layer(v) or v.time < flow.facts.start else v.sources
    )
    reported: set[object] = set()
    expanded: set[Value] = set()
    for value in sorted(loss_part, key=lambda v: v.time):
        if expanded and not expanded.isdisjoint(value.sources):
            expanded.add(value)
        elif (pair := _expanding_pair(value)) and not _meant(flow, value, pair, loss_part):
            expanded.add(value)
            if site(value.stack) not in reported:
                reported.add(site(value.stack))
                yield _finding(value, *pair)


def _is_layer(value: Value) -> bool:
    return any(source.parameter and len(source.shape) > 0 for source in value.sources)


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    return tuple(map(max, (1,) * (rank - len(a)) + tuple(a), (1,) * (rank - len(b)) + tuple(b)))


def _expanding_pair(value: Value) -> tuple[Value, Value] | None:
    op = value.op.strip("_")
    if (op not in LOSSES and op not in ARITHMETIC) or len(value.sources) < 2 or _is_layer(value):
        return None
    a, b = value.sources[:2]
    if a.shape == b.shape or math.prod(_broadcast(a.shape, b.shape)) <= math.prod(a.shape):
        return None
    alike = [size for size in a.shape if size != 1] == [size for size in b.shape if size != 1]
    if op in LOSSES:
        return (a, b) if alike or (a.live and math.prod(a.shape) > 1) else None
    return (a, b) if alike and len(a.shape) != len(b.shape) else None


def _meant(
    flow: Flow, value: Value, pair: tuple[Value, Value], loss_part: dict[Value, None]
) -> bool:
    """Recognise a pairwise term."""
    wider = max(pair, key=lambda operand: len(operand.shape))
    shaped = wider.op in RESHAPES and bool(wider.sources) and wider.sources[0].shape != wider.shape
    if _viewed(pair[0]) is _viewed(pair[1]) or all(operand.op == "unsqueeze" for operand in pair):
        return True
    if value.op in LOSSES:
        return False
    spelt_out = shaped and math.prod(wider.sources[0].shape) == math.prod(wider.shape)
    if spelt_out and (
        site(wider.stack) == site(value.stack) or pair[0].live == pair[1].live is True
    ):
        return True
    # It goes on to meet a tensor that has the full shape in its own right, or a matrix op.
    full = _broadcast(pair[0].shape, pair[1].shape)
    after = reach(
        [value], lambda v: [u for u in flow.consumers[v] if u in loss_part] * (v.shape == full)
    )
    for user in after:
        if user.op in (
            "matmul",
            "mm",
            "diag",
            "diagonal",
            "triu",
            "tril",
            "logsumexp",
            "cross_entropy",
        ):
            return True
        others = [source for source in user.sources if source not in after and source.shape == full]
        if any(not _expands_too(other) for other in others):
            return True
    return False


def _expands_too(value: Value) -> bool:
    """A full-shaped tensor that got its shape from the same mistake."""
    same_shape = reach([value], lambda v: [s for s in v.sources if s.shape == value.shape])
    return any(map(_expanding_pair, same_shape))


def _viewed(value: Value) -> Value:
    while value.op in (*RESHAPES, "squeeze", "flatten", "detach") and value.sources:
        if math.prod(value.sources[0].shape) != math.prod(value.shape):
            break
        value = value.sources[0]
    return value


def _finding(value: Value, a: Value, b: Value) -> Finding:
    shapes = [shape_text(shape) for shape in (a.shape, b.shape, _broadcast(a.shape, b.shape))]
    message = "shapes {} and {} broadcast to {} in the loss".format(*shapes)
    note = f"{op_text(value.op)} pairs each sample of one with every sample of the other"
    return found_at(value.stack, "loss-broadcast", message, notes=[note])
