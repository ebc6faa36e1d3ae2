"""Follow each gradient from the backward that makes it to the update or clearing that ends it.

This goes by what the tensors hold, not by which calls were made, so hand-written updates and
hand-written clearing count like an optimizer's.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from gradcli.facts.events import Career, Event, Waste
from gradcli.facts.trace import Stack
from gradcli.report.model import Status
from gradcli.runtime.identity import IdentityMap
from gradcli.runtime.stats import fingerprint


@dataclass(eq=False)
class _Backward:
    event: Event
    names: list[str]
    holders: int  # gradients that still contain it
    used: bool


@dataclass(eq=False)
class _Life:
    career: Career
    weight: int | None  # fingerprints
    applied: int | None = None
    pending: list[_Backward] = field(default_factory=list)
    carried: Event | None = None  # a backward has added to what was applied
    cleared: Event | None = None  # pending gradients were cleared


class Lifecycle:
    def __init__(self) -> None:
        self.lives: IdentityMap[Tensor, _Life] = IdentityMap()
        self.wasted: deque[Waste] = deque(maxlen=200)
        self.last_touched: Stack = ()  # where the script last used a `.grad` itself

    def lose_sight(self) -> None:
        """Steps have gone by unobserved."""
        for _, life in self.lives.items():
            life.pending, life.applied, life.carried, life.cleared = [], None, None, None

    def sweep(self, step: int, stack: Stack = ()) -> bool:
        """Note what has happened to the gradients. Returns whether any was cleared."""
        any_cleared = False
        for tensor, life in self.lives.items():
            if not (life.pending or life.applied):
                continue
            now = fingerprint(tensor.grad)
            if now != life.applied:
                life.applied = None
            if now is None:
                any_cleared = True
                self._clear(life, Event(step, stack or self.last_touched, not stack))
        return any_cleared

    def any_pending(self) -> bool:
        return any(life.pending for _, life in self.lives.items())

    def sample_ended(self) -> bool:
        """Cheaply, by the smallest parameter: whether a step with no optimizer is over."""
        learnt = [item for item in self.lives.items() if not item[1].career.data]
        if not learnt:
            return True
        tensor, life = min(learnt, key=lambda item: (not item[1].career.moved, item[0].numel()))
        before, life.weight = life.weight, fingerprint(tensor)
        return life.weight != before or fingerprint(tensor.grad) is None

    def _clear(self, life: _Life, event: Event) -> None:
        for backward in life.pending:
            backward.holders -= 1
            if not backward.holders and not backward.used:
                self.wasted.append(
                    Waste(backward.event.step, event.stack, backward.event.stack, backward.names)
                )
        life.cleared = event if life.pending else life.cleared
        life.pending, life.carried = [], None

    def notice_updates(self) -> bool:
        """Look for weights that have moved. Returns whether the script moved any by hand."""
        by_hand = False
        for tensor, life in self.lives.items():
            unmanaged = not any(optimizer.steps for optimizer in life.career.optimizers)
            if life.career.moved and not life.pending:
                continue
            now = fingerprint(tensor)
            if now != life.weight:
                life.weight, life.career.moved = now, True
                self.excuse(tensor)
                if unmanaged and not life.career.data:
                    by_hand = True
                    self._apply(tensor, life)
        return by_hand

    def backward_gave(
        self, results: list[tuple[Tensor, Career, Status]], event: Event, judged: bool, held: bool
    ) -> None:
        """`judged` is False where the script might use the gradients out of sight, and `held`
        where they did not stay in `.grad`."""
        managed = [
            career.name for _, career, status in results if career.optimizers and status == "ok"
        ]
        backward = _Backward(event, managed, len(managed), used=not judged)
        for tensor, career, status in results:
            life = self.lives.get(tensor)
            if life and status == "zero":
                life.cleared = None  # the next update finds nothing, and no clearing is to blame
            if status != "ok":
                continue
            career.passes += 1
            career.first = career.first or event
            if life is None:
                life = self.lives[tensor] = _Life(career, fingerprint(tensor))
            elif career.moved and not life.pending:
                life.weight = fingerprint(tensor)
            if held:
                if life.applied or life.carried:
                    life.carried, life.applied = event, None
                own = backward if career.optimizers else _Backward(event, [], 0, used=True)
                life.pending = [*life.pending[-15:], own]

    def excuse(self, tensor: Tensor | None = None) -> None:
        """The script has had its use of a pending gradient; or of all of them."""
        lives = (
            [life for _, life in self.lives.items()] if tensor is None else [self.lives.get(tensor)]
        )
        for life in filter(None, lives):
            for backward in life.pending:
                backward.used = True

    def optimizer_uses(self, optimizer: Optimizer, step: int) -> None:
        self.sweep(step)
        for group in optimizer.param_groups:
            rate = float(group["lr"]) if group.get("lr") is not None else float("nan")
            for tensor in group["params"]:
                if (life := self.lives.get(tensor)) is None:
                    continue
                career = life.career
                if life.pending:
                    career.updates += 1
                    career.rates = ((career.rates or (rate,))[0], rate)
                    self.excuse(tensor)
                    self._apply(tensor, life)
                elif life.cleared and len(career.emptied) < 3:
                    career.emptied.append(life.cleared)
                life.cleared = None

    def optimizer_done(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (life := self.lives.get(tensor)) and life.applied:
                life.applied = fingerprint(tensor.grad)  # Nesterov momentum rewrites it
            if life and not life.career.moved:
                life.career.moved = fingerprint(tensor) != life.weight

    def _apply(self, tensor: Tensor, life: _Life) -> None:
        if life.pending:
            life.career.stale = life.career.stale or life.carried
            life.pending, life.carried, life.applied = [], None, fingerprint(tensor.grad)
