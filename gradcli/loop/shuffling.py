"""Compute a loss again with its predictions given to other samples, without a wait for the device.

No random stream is used, and every function returns the figures of a `LossSample` as one tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcli.loop.loss_nodes import MEAN, LossCall

MOST_ELEMENTS = 1 << 20  # of a prediction; of a larger one, the first samples are read
SCRAMBLE = 4375.85  # any large factor, so that the fractions look random
SHIFTS = (0, 1, 2)


def _partners(counts: Tensor) -> Tensor:
    """For each sample that counts, another one that counts. No two have the same."""
    places = torch.arange(1, len(counts) + 1, device=counts.device)
    scrambled = (places.float().sin() * SCRAMBLE).frac()
    order = scrambled.where(counts, 2).argsort()
    following = order[places % counts.sum().clamp(min=1)]
    return order.scatter(0, order, following)


def _figures(
    losses: Sequence[Tensor], weights: Tensor, counts: Tensor, target: Tensor, other: Tensor
) -> Tensor:
    """`losses` are the true ones, the shuffled ones and those of a constant, label by label."""
    number = counts.sum()
    means = [each.where(counts, 0).sum() / number.clamp(min=1) for each in losses]
    figures = [
        number,
        *means,
        (weights * losses[0]).where(counts, 0).sum(),
        weights.where(counts, math.inf).min(),
        weights.where(counts, -math.inf).max(),
        target.to(weights).where(counts, math.inf).min(),
        target.to(weights).where(counts, -math.inf).max(),
        ((target != other) & counts).any(),
    ]
    return torch.stack([each.to(weights.dtype) for each in figures])


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def of_labels(call: LossCall, grad: Tensor, earlier_target: Tensor | None) -> Tensor:
    """`grad` is the gradient of the loss's result. A lone label is shuffled with an earlier one."""
    scores = torch.atleast_2d(call.prediction)
    scores = scores.reshape(len(scores), scores.shape[1], -1)
    labels, weights = call.target.reshape(-1), call.sign * _widened(grad).reshape(-1)
    counts = labels != call.ignore_index
    if call.reduction == MEAN:
        weights = weights / counts.sum().clamp(min=1)
    elif len(weights) > 1:
        counts &= weights != 0
    other = labels[_partners(counts)]
    if len(labels) == 1 and earlier_target is not None:
        other = earlier_target.reshape(1)
    classes = torch.stack([labels, other]).long().clamp(0, scores.shape[1] - 1)
    picked = scores.gather(1, classes.view(2, len(scores), -1).transpose(0, 1))
    true, shuffled = -_widened(picked.transpose(0, 1).reshape(2, -1))
    chance = torch.full_like(true, math.log(scores.shape[1]))
    return _figures([true, shuffled, chance], weights.expand_as(true), counts, labels, other)


def of_elements(call: LossCall, grad: Tensor, earlier_target: Tensor | None) -> Tensor:
    """Like `of_labels`, for a loss that compares two tensors of one shape."""
    assert call.function
    whole = torch.atleast_1d(call.prediction)
    rows = min(len(whole), max(2, MOST_ELEMENTS * len(whole) // whole.numel()))
    prediction, target = _widened(whole[:rows]), torch.atleast_1d(call.target)[:rows]
    target = target.to(prediction)
    # The samples that are read stand for all.
    factor = call.sign * len(whole) / rows / (whole.numel() if call.reduction == MEAN else 1)
    if call.sign < 0:
        factor /= whole.shape[-1]
    weights = factor * _widened(grad.expand(whole.shape)[:rows])
    partners = _partners(torch.ones(rows, dtype=torch.bool, device=whole.device))
    other, counts = target[partners], (weights != 0) & (weights != 0)[partners]
    if rows == 1 and earlier_target is not None:
        other = earlier_target.reshape(target.shape).to(target)
    true, shuffled = call.function(prediction, target), call.function(prediction, other)
    if call.chance is None:  # halfway between two targets, as the mean is on average
        constant = call.function(target + (other - target) * 0.5**0.5, target)
    else:
        constant = torch.full_like(true, call.chance)
    return _figures([true, shuffled, constant], weights, counts, target, other)


def token_matches(call: LossCall, tokens: Tensor) -> Tensor | None:
    """The share of the labels that equal the input token 0, 1 and 2 places ahead of their own."""
    rows, length = tokens.shape
    if call.target.numel() % rows or tokens.device != call.target.device:
        return None
    labels = call.target.reshape(rows, -1)
    if not max(4, length - 2) <= labels.shape[1] <= length:
        return None
    shares = []
    for shift in SHIFTS:
        own = labels[:, : length - shift]
        counts = own != call.ignore_index
        equal = (own == tokens[:, shift : shift + own.shape[1]]) & counts
        shares.append(equal.sum() / counts.sum().clamp(min=1))
    return torch.stack(shares)
