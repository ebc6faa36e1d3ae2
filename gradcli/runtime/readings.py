"""Figures that are computed on a device, and fetched together.

Each read by the host waits for the device's whole queue, so gradcli makes as few as it can.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradcli.runtime import accelerator, private

MOST_LOOSE = 1024  # an allocator rounds each small tensor up, so they are joined as they come

Then = Callable[[list[Any]], object]


class Readings:
    def __init__(self) -> None:
        self.paused = False  # a backward pass of gradcli's own is running, which probes ignore
        self._figures: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._waiting: list[tuple[torch.device, int, Then]] = []  # each device keeps its order
        self._streams: set[tuple[torch.device, Any]] = set()  # on which figures were computed

    def add(self, figures: Tensor, then: Then) -> None:
        """Call `then` with the numbers: at once on the CPU, and otherwise at the next fetch."""
        if figures.is_cpu:
            then(figures.tolist() if figures.dim() else [figures.item()])
            return
        loose = self._figures[figures.device]
        # A copy, since the tensor may change before it is fetched.
        loose.append(
            figures.to(torch.promote_types(figures.dtype, torch.float32), copy=True).view(-1)
        )
        self._streams.add((figures.device, accelerator.current_stream(figures.device)))
        self._waiting.append((figures.device, figures.numel(), then))
        if len(loose) > MOST_LOOSE:
            self._join_streams()
            loose[:] = [torch.cat(loose)]

    def _join_streams(self) -> None:
        """Make the current stream wait for figures that were computed on another."""
        for device, stream in self._streams:
            if stream != (current := accelerator.current_stream(device)):
                current.wait_stream(stream)
        self._streams = {
            (device, accelerator.current_stream(device)) for device, _ in self._streams
        }

    def fetch(self) -> None:
        """One read for each device."""
        if self._waiting:
            self._join_streams()
            self._streams.clear()
            figures, waiting = self._figures, self._waiting
            self._figures, self._waiting = defaultdict(list), []
            with private.unobserved(), private.autocast_off():
                numbers = {key: iter(torch.cat(each).tolist()) for key, each in figures.items()}
            for device, size, then in waiting:
                then(list(islice(numbers[device], size)))
