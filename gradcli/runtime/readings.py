"""Figures that are computed on a device, and fetched together.

Each read by the host waits for the device's whole queue, so gradcli makes as few as it can. A small
tensor is fetched as it is, which takes one launch where computing its figures would take a dozen.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcli.runtime import accelerator, private

MOST_LOOSE = 1024  # an allocator rounds each small tensor up, so they are joined as they come
SMALL = 1 << 12  # elements
MOST_WAITING_BYTES = 8 << 20  # of small tensors

Then = Callable[[list[Any]], object]


class Readings:
    """The figures and small tensors that are waiting on devices, each with what is to get it."""

    def __init__(self) -> None:
        self.paused = False  # a backward pass of gradcli's own is running, which probes ignore
        self._bytes: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._waiting: list[tuple[Sequence[Any], Callable[..., object]]] = []
        self._waiting_bytes = 0
        self._streams: set[tuple[torch.device, Any]] = set()  # on which figures were computed

    def add(self, figures: Tensor, then: Then) -> None:
        """Call `then` with the numbers: at once on the CPU, and otherwise at the next fetch."""
        if figures.is_cpu:
            then(figures.tolist() if figures.dim() else [figures.item()])
        else:
            self._queue([figures], lambda host: then(host.reshape(-1).tolist()))

    def with_tensors(
        self, tensors: Sequence[Tensor], read: Callable[..., object], always: bool = False
    ) -> None:
        """Call `read` with the tensors; if they are small and on a device, later with copies.

        Unless `always`, that holds only while little is waiting.
        """
        is_remote = not any(each.is_cpu for each in tensors)
        has_room = always or self._waiting_bytes < MOST_WAITING_BYTES
        if is_remote and has_room and all(map(_is_small, tensors)):
            self._queue(tensors, read)
        else:
            read(*tensors)

    def _queue(self, tensors: Sequence[Tensor], read: Callable[..., object]) -> None:
        self._waiting.append(([(t.device, t.dtype, t.shape, t.nbytes) for t in tensors], read))
        for tensor in tensors:
            loose = self._bytes[tensor.device]
            # A copy, since the tensor may change before it is fetched.
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            loose.append(copy.view(-1).view(torch.uint8))
            self._waiting_bytes += copy.nbytes
            self._streams.add((tensor.device, accelerator.current_stream(tensor.device)))
            if len(loose) > MOST_LOOSE:
                self._join_streams()
                loose[:] = [torch.cat(loose)]

    def _join_streams(self) -> None:
        """Make the current stream wait for figures that were computed on another."""
        for device, stream in self._streams:
            if stream != (current := accelerator.current_stream(device)):
                current.wait_stream(stream)
        self._streams = {(each, accelerator.current_stream(each)) for each, _ in self._streams}

    def fetch(self) -> None:
        """One read for each device."""
        if not self._waiting:
            return
        self._join_streams()
        parts, waiting = self._bytes, self._waiting
        self._bytes, self._waiting, self._waiting_bytes = defaultdict(list), [], 0
        self._streams.clear()
        with private.unobserved(), private.autocast_off(), torch.no_grad():
            fetched = {device: torch.cat(each).cpu() for device, each in parts.items()}
            for layouts, read in waiting:
                copies = []
                for device, dtype, shape, size in layouts:
                    own, fetched[device] = fetched[device][:size], fetched[device][size:]
                    copies.append(own.clone().view(dtype).view(shape))
                read(*copies)


def _is_small(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_complex() or tensor.is_quantized)
    return is_plain and 0 < tensor.numel() <= SMALL
