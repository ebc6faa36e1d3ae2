"""See the first batches that each DataLoader gives."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from gradcli.facts import events
from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.contents import SERIAL, readable
from gradcli.runtime.stats import pieces
from gradcli.trace.recorder import Recorder
from gradcli.trace.tape import Tape

MOST_ELEMENTS = 1 << 24  # of a tensor that gets a fingerprint
MOST_FETCHES = 200  # in the traced steps; no other is looked at


class FetchWatcher:
    """Emits a `BatchFetched` for the batches of traced steps."""

    def __init__(
        self, recorder: Recorder, tape: Tape, emit: Callable[[events.Event], None]
    ) -> None:
        self._recorder, self._tape, self._emit = recorder, tape, emit
        self._fetches = 0

    def next(self, original: Any, iterator: Any, /) -> Any:
        """Stand in for the `__next__` of a DataLoader's iterator, and keep its ops off the tape."""
        batch = self._tape.paused(original, iterator)
        if self._recorder.on and self._fetches < MOST_FETCHES and self._tape.is_own_thread:
            self._fetches += 1
            with self._recorder.tracer.guard:
                self._emit(self._describe(iterator, batch))
        return batch

    def _describe(self, iterator: Any, batch: Any) -> events.BatchFetched:
        tracer, fingerprint = self._recorder.tracer, None
        tensors = [t for _, t in pytree.tensors(pytree.opened(batch)) if readable(t)]
        for tensor in tensors:
            if tensor.is_cpu and tensor.numel() <= MOST_ELEMENTS:
                with suppress(RuntimeError):  # a layout without plain bytes
                    for piece in pieces(tensor.detach(), SERIAL):
                        data = piece.clone(memory_format=torch.contiguous_format).view(-1)
                        fingerprint = zlib.crc32(
                            data.view(torch.uint8).numpy().data, fingerprint or 0
                        )
        return events.BatchFetched(
            callsites.here(),
            is_first_of_many=private.gave_first_of_many(iterator),
            fingerprint=fingerprint,
            values=list(map(tracer.value_of, tensors)),
        )
