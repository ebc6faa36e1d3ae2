"""The gradient of each term of a loss, apart from the others'."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradcli.runtime import private
from gradcli.runtime.readings import Readings

MOST_ON_DEVICE = 1 << 28  # elements, over all terms; more wait in main memory


class TermGradient(NamedTuple):
    """The norm of one term's gradient at each parameter, and its cosine with the others'."""

    norms: dict[str, float]  # by parameter
    cosine: float | None  # against the sum of the other terms' gradients


class TermGradients:
    """They add up over the backward passes of one update, as the real gradient does."""

    def __init__(self, owns_gradients: bool) -> None:
        """`owns_gradients` lets it use `.grad`, as a reentrant checkpoint demands."""
        self.owns_gradients = owns_gradients
        self.sums: dict[Hashable, dict[str, Tensor]] = {}

    def add(
        self,
        key: Hashable,
        grad_outputs: Sequence[tuple[GradientEdge, float]],
        parameters: Mapping[str, Tensor],
        scale: float,
    ) -> None:
        """The graph is kept. Seeds are multiplied by `scale` on the way, as float16 needs."""
        edges: Any = [edge for edge, _ in grad_outputs]
        likes = map(private.edge_metadata, edges)
        vectors = [
            torch.full(like.shape, factor * scale, dtype=like.dtype, device=like.device)
            for like, (_, factor) in zip(likes, grad_outputs)
        ]
        tensors = list(parameters.values())
        if self.owns_gradients:
            for tensor in tensors:
                tensor.grad = None
            torch.autograd.backward(edges, vectors, retain_graph=True)
            grads: Sequence[Tensor | None] = [tensor.grad for tensor in tensors]
        else:
            grads = torch.autograd.grad(edges, tensors, vectors, True, allow_unused=True)
        sums = self.sums.setdefault(key, {})
        large = len(self.sums) * sum(tensor.numel() for tensor in tensors) > MOST_ON_DEVICE
        for name, grad in zip(parameters, grads):
            if grad is not None:
                grad = grad.detach().to_dense()
                grad = grad.to(
                    "cpu" if large else grad.device, torch.promote_types(grad.dtype, torch.float32)
                )
                grad = grad if scale == 1 else grad / scale
                sums[name] = sums[name] + grad.to(sums[name].device) if name in sums else grad

    def shares(self) -> dict[Hashable, TermGradient]:
        """From the products of each pair of terms, so that no small one drowns in a large."""
        readings, keys, grams = Readings(), list(self.sums), dict[str, list[float]]()
        names = {name: None for sums in self.sums.values() for name in sums}
        for name in names:
            some = next(sums[name] for sums in self.sums.values() if name in sums)
            rows = [
                sums[name].to(some.device) if name in sums else torch.zeros_like(some)
                for sums in self.sums.values()
            ]
            readings.add(_gram(rows).view(-1), partial(grams.__setitem__, name))
        readings.fetch()
        size, result = len(keys), {}
        whole = [
            math.fsum(gram[i] for gram in grams.values())
            if all(math.isfinite(g[i]) for g in grams.values())
            else math.nan
            for i in range(size * size)
        ]
        for i, key in enumerate(keys):
            others = [j for j in range(size) if j != i]
            rest = sum(whole[j * size + k] for j in others for k in others)
            lengths = math.sqrt(max(whole[i * size + i] * rest, 0.0))
            cosine = sum(whole[i * size + j] for j in others) / lengths if lengths > 0 else None
            norms = {name: math.sqrt(grams[name][i * size + i]) for name in self.sums[key]}
            result[key] = TermGradient(norms, cosine and max(-1.0, min(1.0, cosine)))
        return result


def _gram(rows: list[Tensor]) -> Tensor:
    flats = [
        (torch.view_as_real(r) if r.is_complex() else r).reshape(-1).split(1 << 18) for r in rows
    ]
    wide = torch.float32 if rows[0].is_mps else torch.float64
    blocks = (torch.stack(pieces).to(wide) for pieces in zip(*flats))
    return torch.stack([block @ block.T for block in blocks]).sum(0)
