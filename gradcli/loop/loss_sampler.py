"""Measure the known losses of some backward passes: all of the first, and then ever fewer."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcli.facts import events
from gradcli.facts.learning import LossSample
from gradcli.facts.stacks import Stack, site
from gradcli.facts.trace import Node
from gradcli.loop import shuffling
from gradcli.loop.loss_nodes import LossCall, loss_at
from gradcli.runtime import callsites, private
from gradcli.runtime.contents import readable
from gradcli.trace.tape import Tape
from gradcli.trace.tracer import Tracer

DENSITY = 100  # after n passes, every n / DENSITY-th is measured
COSTLY_DENSITY = 20  # where a resting tape has to be woken for it
MOST_NODES, MOST_LOSSES = 400, 64  # that are searched and measured, nearest the root first
TOKEN_PASSES = 10  # in which labels are compared with the input tokens
MOST_TARGETS = 16  # that are kept for losses of a single sample
SUBTRACTS = ("sub", "subtract", "l1_loss")


@dataclass
class _Pass:
    """A measured pass, whose figures may still be on their way from the device."""

    total: list[float] = field(default_factory=list)
    samples: list[LossSample] = field(default_factory=list)
    expected: int = 0
    hooks: list[Any] = field(default_factory=list)


class LossSampler:
    """Finds the losses in a pass's graph, and reads each when backward reaches it."""

    def __init__(self, tracer: Tracer, tape: Tape) -> None:
        self._tracer, self._tape = tracer, tape
        self._passes = self._next = 0
        self._uses_differences = False
        self._waiting: deque[_Pass] = deque(maxlen=DENSITY)
        self._differences: dict[int, tuple[Tensor, Tensor]] = {}
        self._tokens: deque[Tensor] = deque(maxlen=4)
        self._targets: dict[Hashable, Tensor] = {}
        tracer.on_operands.append(self._traced_op)
        tape.on_op.append(self._taped_op)
        tape.on_call.append(self._taped_call)

    def restart(self) -> None:
        """Another model is trained from here on."""
        self._passes = self._next = 0

    @property
    def needs_the_tape(self) -> bool:
        """Whether the next pass is measured, and has a loss that only its ops show."""
        return self._uses_differences and self._passes >= self._next

    # What the graph does not save.

    def _traced_op(self, name: str, operands: list[Tensor]) -> None:
        if name == "embedding" and self._passes < TOKEN_PASSES and torch.is_grad_enabled():
            if operands[0].dim() == 2 and readable(operands[0]):
                self._tokens.append(operands[0])
        elif name in SUBTRACTS:
            self._note_difference(operands)

    def _taped_op(self, name: str, args: Sequence[Any], output: Any) -> None:
        if name in SUBTRACTS:
            self._note_difference(args)

    def _taped_call(self, module: nn.Module, args: Sequence[Any], output: Any) -> None:
        if isinstance(module, nn.L1Loss):
            self._note_difference(args)

    def _note_difference(self, operands: Sequence[Any]) -> None:
        pair = [each for each in operands[:2] if type(each) is Tensor]
        if self._passes < self._next or len(pair) != 2 or not torch.is_grad_enabled():
            return
        with private.unobserved():
            target, prediction = sorted(pair, key=lambda each: each.requires_grad)
            node = private.node_of(prediction)
            if node is None or target.requires_grad or private.in_transform():
                return
            if prediction.shape == target.shape and prediction.numel() <= shuffling.MOST_ELEMENTS:
                self._differences[private.node_number(node)] = prediction.detach(), target
        while sum(each.numel() for each, _ in self._differences.values()) > shuffling.MOST_ELEMENTS:
            del self._differences[next(iter(self._differences))]
        if len(self._differences) > MOST_LOSSES:
            del self._differences[next(iter(self._differences))]

    # A backward pass.

    def before_backward(self, roots: list[Tensor], loss_stack: Stack) -> None:
        self._passes += 1
        if self._passes <= self._next:
            return
        # An odd stride meets each of two losses that take turns.
        density = COSTLY_DENSITY if self._tape.is_costly and self._uses_differences else DENSITY
        self._next += self._passes // density | 1
        differences, self._differences = self._differences, {}
        self._uses_differences |= bool(differences)
        tokens, self._tokens = list(self._tokens), deque(maxlen=4)
        with self._tracer.guard:
            if len(roots) != 1 or roots[0].numel() != 1 or not readable(roots[0]):
                return
            self._waiting.append(sampled := _Pass())
            self._tracer.readings.add(roots[0].detach().real.view(()), sampled.total.extend)
            called_at = callsites.loop_call()
            for node, call in _losses_behind(roots[0], differences):
                key = site(called_at), call.name, call.prediction.dim()
                traced = node.metadata.get(Node)
                stack = traced.value.stack if traced else loss_stack or called_at
                read = partial(self._read, sampled, key, stack, call, tokens)
                sampled.hooks.append(node.register_prehook(read))

    def _read(
        self,
        sampled: _Pass,
        key: Hashable,
        stack: Stack,
        call: LossCall,
        tokens: list[Tensor],
        grads: Sequence[Tensor | None],
    ) -> None:
        """A hook on the loss's node. The gradient of its result is the weight of each label."""
        readings, grad = self._tracer.readings, grads[0]
        if grad is None or readings.paused:
            return
        with self._tracer.guard, torch.no_grad(), private.autocast_off():
            if not readable(grad):
                return
            matches: list[list[float]] = []
            for each in () if call.function else tokens:
                if (shares := shuffling.token_matches(call, each)) is not None:
                    readings.add(shares, matches.append)
            classes = None if call.function else torch.atleast_2d(call.prediction).shape[1]
            known = key, call.name, stack, classes, call.target.numel()

            def arrived(numbers: list[Any]) -> None:
                sample = LossSample(*known, *numbers)
                sampled.samples.append(sample._replace(token_matches=matches))

            def measure(prediction: Tensor, target: Tensor, weights: Tensor) -> None:
                near = replace(call, prediction=prediction, target=target)
                of = shuffling.of_elements if call.function else shuffling.of_labels
                readings.add(of(near, weights, self._swap_target(key, near)), arrived)

            sampled.expected += 1
            readings.with_tensors([call.prediction, call.target, grad], measure)

    def _swap_target(self, key: Hashable, call: LossCall) -> Tensor | None:
        """Keep the target of a single sample, and return the one before it."""
        target = torch.atleast_1d(call.target)
        if len(target) > 1 or target.numel() > shuffling.MOST_ELEMENTS:
            return None
        earlier = self._targets.pop(key, None)
        if len(self._targets) < MOST_TARGETS:
            self._targets[key] = target.detach().clone()
        fits = earlier is not None and (earlier.shape, earlier.device) == (
            target.shape,
            target.device,
        )
        return earlier if fits else None

    def after_backward(self) -> Iterator[events.LossesSampled]:
        """The passes whose figures have all arrived."""
        if not self._waiting:
            return
        while self._waiting[-1].hooks:
            self._waiting[-1].hooks.pop().remove()
        while self._waiting:
            first = self._waiting[0]
            if not first.total or len(first.samples) < first.expected:
                return
            self._waiting.popleft()
            yield events.LossesSampled(first.total[0], first.samples)


def _losses_behind(
    root: Tensor, differences: dict[int, tuple[Tensor, Tensor]]
) -> Iterator[tuple[Any, LossCall]]:
    queue = list(filter(None, [private.node_of(root)]))
    seen, found = set(queue), 0
    for node in queue:
        if call := loss_at(node, differences):
            if all(map(_is_usable, (call.prediction, call.target))):
                call.prediction, call.target = call.prediction.detach(), call.target.detach()
                found += 1
                yield node, call
        elif len(queue) < MOST_NODES:
            fresh = [
                each for each in dict.fromkeys(private.children(node)) if each and each not in seen
            ]
            seen.update(fresh)
            queue += fresh
        if found == MOST_LOSSES:
            return


def _is_usable(tensor: Tensor | None) -> bool:
    if tensor is None or not readable(tensor) or tensor.layout is not torch.strided:
        return False
    return bool(tensor.numel()) and not tensor.is_complex()
