"""Seed, save and restore every random stream."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy
import torch

from gradcli.runtime import accelerator, private

GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
MOST_MET = 64

_met: dict[int, torch.Generator] = {}
_open: weakref.WeakSet[RandomState] = weakref.WeakSet()


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def meet(generator: torch.Generator) -> None:
    """An op is about to draw from a generator of the user's own, wherever they keep it."""
    if id(generator) not in _met:
        if len(_met) == MOST_MET:
            del _met[next(iter(_met))]
        _met[id(generator)] = generator
        for state in _open:
            state.met.setdefault(generator, generator.get_state())


def _restorer(generator: Any) -> Callable[[], object]:
    if isinstance(generator, numpy.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _streams() -> dict[str, Any]:
    """The states of the global streams."""
    states = {"python": random.getstate(), "numpy": numpy.random.get_state()}
    states["cpu"] = torch.default_generator.get_state()
    for module in accelerator.in_use():
        for index in range(module.device_count()):
            states[f"device {index}"] = module.get_rng_state(index)
    return states


def _same(state: torch.Tensor, other: torch.Tensor) -> bool:
    with private.unobserved():
        return torch.equal(state, other)


class RandomState:
    """The state of every random stream at one moment."""

    def __init__(self, held: Iterable[object] = ()) -> None:
        """Any generators among `held` are saved too."""
        self.streams = _streams()
        own = (each for each in held if issubclass(type(each), GENERATORS))
        self._restorers = list(map(_restorer, own))
        self.met = {generator: generator.get_state() for generator in _met.values()}
        _open.add(self)

    def restore(self) -> None:
        random.setstate(self.streams["python"])
        numpy.random.set_state(self.streams["numpy"])
        torch.default_generator.set_state(self.streams["cpu"])
        for module in accelerator.in_use():
            for index in range(module.device_count()):
                state = self.streams.get(f"device {index}")
                # Setting even the same state makes cuDNN seed its RNN dropout anew.
                if state is not None and not _same(state, module.get_rng_state(index)):
                    module.set_rng_state(state, index)
        for generator, state in self.met.items():
            generator.set_state(state)
        for restore in self._restorers:
            restore()

    def python_drew(self) -> bool:
        """`random` or NumPy has been drawn from since."""
        now: Any = numpy.random.get_state()
        then = self.streams["numpy"]
        same_numpy = now[2] == then[2] and (now[1] == then[1]).all()
        return random.getstate() != self.streams["python"] or not same_numpy

    def drew(self) -> bool:
        """Any stream may have been drawn from since."""
        now = [(v, self.streams.get(k)) for k, v in _streams().items() if torch.is_tensor(v)]
        now += [(generator.get_state(), then) for generator, then in self.met.items()]
        same = all(then is not None and _same(state, then) for state, then in now)
        return not same or bool(self._restorers) or self.python_drew()
