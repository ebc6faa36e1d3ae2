"""Seed, save and restore every random stream."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


class RandomState:
    def __init__(self) -> None:
        self.python = random.getstate()
        self.numpy: Any = numpy.random.get_state()
        self.cpu = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cuda:
            torch.cuda.set_rng_state_all(self.cuda)

    def python_drew(self) -> bool:
        """`random` or NumPy has been drawn from since."""
        now: Any = numpy.random.get_state()
        same_numpy = now[2] == self.numpy[2] and (now[1] == self.numpy[1]).all()
        return random.getstate() != self.python or not same_numpy


@contextmanager
def random_state_kept() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()
