"""Tell which weight of one model is which of another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from gradcli.errors import GradcliError, listing, shape_text
from gradcli.report.names import joined
from gradcli.runtime import inventory, private

Named = Mapping[str, Tensor]


def paired_parameters(a: nn.Module, b: nn.Module) -> dict[str, str]:
    """From each name in B to the one in A. Raises unless every parameter has a partner."""
    ours, theirs = inventory.parameters(a), inventory.parameters(b)
    first = {name: entry.tensor for entry in ours for name in (entry.name, *entry.aliases)}
    second = {name: entry.tensor for entry in theirs for name in (entry.name, *entry.aliases)}
    if first.keys() != second.keys():
        first, second = ({each.name: each.tensor for each in side} for side in (ours, theirs))
    pairs = _paired(first, second)
    left = {
        "a": {name: t for name, t in first.items() if name not in pairs.values()},
        "b": {name: t for name, t in second.items() if name not in pairs},
    }
    if any(left.values()):
        described = {s: [f"{n}: {shape_text(t.shape)}" for n, t in left[s].items()] for s in left}
        raise GradcliError(
            "the weights of the two models cannot be paired",
            "give both the same names or the same order of shapes, as with a small wrapper",
            [f"note: only in {side}: {listing(n, most=6)}" for side, n in described.items() if n],
        )
    return pairs


def paired_buffers(a: nn.Module, b: nn.Module) -> list[tuple[str, Tensor, Tensor]]:
    """Those that have a partner, by their names in B."""
    first, second = (
        {
            joined(path, key): buffer
            for path, module, _ in inventory.modules(model)
            for key, buffer in private.registries(module)[1].items()
            if buffer is not None and buffer.is_floating_point()
        }
        for model in (a, b)
    )
    return [(name, first[own], second[name]) for name, own in _paired(first, second).items()]


def _paired(a: Named, b: Named) -> dict[str, str]:
    in_order = dict(zip(b, a)) if _shapes(a) == _shapes(b) else {}
    moved = [name for name, own in in_order.items() if name != own and name in a]
    # An index moves when a layer without weights is added; a name does not.
    numbered = all(any(part.isdigit() for part in name.split(".")) for name in moved)
    if in_order and numbered and a.keys() != b.keys():
        return in_order
    pairs = {name: name for name in b if name in a and a[name].shape == b[name].shape}
    a, b = ({n: t for n, t in side.items() if n not in pairs} for side in (a, b))
    if _shapes(a) == _shapes(b):
        return pairs | dict(zip(b, a))
    counts = Counter(_shapes(a)), Counter(_shapes(b))
    alone = {t.shape: n for n, t in a.items() if counts[0][t.shape] == counts[1][t.shape] == 1}
    return pairs | {name: alone[t.shape] for name, t in b.items() if t.shape in alone}


def _shapes(named: Named) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in named.values()]
