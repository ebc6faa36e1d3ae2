"""The op at which a change to one index of the input spreads to others."""

from __future__ import annotations

from collections.abc import Iterator

from gradcli.diagnose.cause import Cause, Op, cause
from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.facts import ops
from gradcli.facts.trace import Leak, Value, reach

CODES = {"independent": "batch-mixing", "causal": "future-leak"}


def check(flow: Flow) -> Iterator[Cause]:
    return map(explain, flow.trace.leaks)


def explain(leak: Leak) -> Cause:
    loose = reach([leak.output], lambda v: [s for s in v.sources if _is_loose(leak, s)])
    start = min(loose, key=lambda value: value.time)
    start, mask = _masked(leak, start, loose) if leak.kind == "causal" else (start, None)
    found = cause(CODES[leak.kind], at=start.stack, op=Op.of(start), index=leak.index)
    reached = ", ".join(map(str, leak.reached[:8])) + (", ..." if len(leak.reached) > 8 else "")
    found = found.plus("leak.reaches", dim=leak.dim, reached=reached)
    if mask:
        return found.plus("leak.mask", mask=mask.stack)
    if start.kind in ("view", "reshape", "view_as", "reshape_as"):
        return found.plus("leak.reshape", before=start.sources[0].shape, after=start.shape)
    if leak.kind == "independent" and start.op.startswith(("multi_head", *ops.RECURRENT)):
        return found.plus("leak.time-major")
    return found


def _is_loose(leak: Leak, value: Value) -> bool:
    """It has changed, and along no dimension only where it may."""
    if value not in leak.changes:
        return False
    if (changes := leak.changes[value]) is None:
        return True
    size, exact = leak.size, leak.size in value.shape
    for length, indices in zip(value.shape, changes):
        if length % size or (exact and length != size):
            continue
        for run in (n for n in range(1, length // size + 1) if not length // size % n):
            labels = {index // run % size for index in indices}
            if min(labels) >= leak.index and (
                leak.kind == "causal" or (len(labels) == 1 and leak.index in labels)
            ):
                return False
    return True


def _masked(leak: Leak, start: Value, loose: dict[Value, None]) -> tuple[Value, Value | None]:
    """Scores pair every index with every other, and it is for a mask to part them again."""
    for value in sorted(loose, key=lambda value: value.time):
        fixed = (s for s in value.sources if s not in leak.changes and s.op and not s.requires_grad)
        masks = [each for each in fixed if each.shape[-2:] == (leak.size, leak.size)]
        if masks:
            made = reach(
                masks[:1],
                lambda v: v.sources[:1] if v.kind in ops.KEEPS_NUMBERS | ops.RESHAPES else (),
            )
            return value, list(made)[-1]
        if value is not start and value.shape[-2:] != (leak.size, leak.size):
            break
    return start, None
