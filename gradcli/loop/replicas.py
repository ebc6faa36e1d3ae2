"""On one rank of a job: which weights DDP keeps alike, whether it got to, and what they hold."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradcli.facts import events
from gradcli.facts.events import ParamInfo
from gradcli.facts.replicas import Wrapping
from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Overwrite
from gradcli.loop.call import BackwardCall
from gradcli.loop.measure import Measurer
from gradcli.runtime import callsites, private
from gradcli.runtime.contents import read_checksums, readable
from gradcli.runtime.identity import IdentityMap
from gradcli.trace.tape import Tape


class _Wrapper:
    """What is known of one `DistributedDataParallel`."""

    def __init__(self, wrapper: DistributedDataParallel, time: int) -> None:
        self.made, self.time = callsites.here(), time
        self.peers = torch.distributed.get_process_group_ranks(wrapper.process_group)
        self.wanted: IdentityMap[Tensor, bool] = IdentityMap()  # a gradient, when it was wrapped
        self.kinds: IdentityMap[Tensor, tuple[torch.dtype, torch.device]] = IdentityMap()
        for parameter in wrapper.module.parameters():
            self.wanted[parameter] = parameter.requires_grad
            self.kinds[parameter] = parameter.dtype, parameter.device
        self.weight: ParamInfo | None = None  # any one, which tells its model
        self.called: tuple[bool, Stack] | None = None  # since the last backward; True if to average


class DdpWatcher:
    """Follows each `DistributedDataParallel` from its creation through its calls."""

    def __init__(self, measurer: Measurer, tape: Tape) -> None:
        self.measurer, self.tape = measurer, tape
        self.registry, self.tracer = measurer.registry, measurer.recorder.tracer
        self.rank: tuple[int, int] | None = None  # and how many there are
        self._stages: set[int] = set()  # of a pipeline, that this rank runs
        self._wrappers: IdentityMap[DistributedDataParallel, _Wrapper] = IdentityMap()

    def wrapper_init(self, original: Any, /, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        with self.tracer.guard:
            self._wrappers[wrapper] = _Wrapper(wrapper, self.tracer.time)

    def wrapper_returns(self, original: Any, /, wrapper: Any, *args: Any) -> Any:
        if (known := self._wrappers.get(wrapper)) and torch.is_grad_enabled():
            averages = wrapper.require_backward_grad_sync
            known.called = averages, () if averages else callsites.here()
        return original(wrapper, *args)

    def look_for_ranks(self) -> bool:
        if not torch.distributed.is_available() or not torch.distributed.is_initialized():
            return False
        if (size := torch.distributed.get_world_size()) > 1:
            self.rank = torch.distributed.get_rank(), size
            if (stage := private.pipeline_stage()) is not None:
                self._stages.add(stage)
        return size > 1

    def model_part(self) -> str | None:
        """What tells ranks that hold different parts of one model apart. None under plain DDP."""
        if self._stages:
            return f"stage{min(self._stages)}"
        if not self.rank or self._wrappers.items():
            return None
        names = sorted(each.name for _, each in self.registry.params.items() if each.is_registered)
        return str(zlib.crc32(repr(names).encode()))

    def syncs(self, call: BackwardCall) -> Iterator[events.GradSync]:
        """Whether the backward pass that is starting will average each wrapper's gradients."""
        for wrapper, known in self._wrappers.items():
            called, known.called = known.called, None
            weights = filter(None, map(self.registry.params.get, wrapper.parameters()))
            weight = known.weight = known.weight or next(weights, None)
            if weight and called:
                yield events.GradSync(weight.model, None if called[0] else "no-sync", called[1])
            elif weight and (stack := self._bypassed_at(wrapper, call)):
                yield events.GradSync(weight.model, "bypass", stack)

    def _bypassed_at(self, wrapper: nn.Module, call: BackwardCall) -> Stack:
        """Where the pass uses a model whose wrapper was not called. Empty if it does not."""
        reached = set(map(id, self.measurer.leaves(call.roots)))
        used = [each for each in wrapper.parameters() if id(each) in reached]
        tracer = self.tracer
        values = set(map(tracer.known.get, used))
        uses = (
            v.stack for v in tracer.values if v.requires_grad and not values.isdisjoint(v.sources)
        )
        return next(uses, callsites.loop_call()) if used else ()

    def checksums(self) -> events.WeightChecksums:
        """Its figures come with the next read of the device."""
        homes: dict[int, tuple[Wrapping, _Wrapper] | None] = {}
        for wrapper, known in self._wrappers.items():
            for name, parameter in wrapper.module.named_parameters():
                wrapping = _WRAPPING[known.wanted.get(parameter)]
                if wrapping == "wrapped" and known.kinds.get(parameter) != (
                    parameter.dtype,
                    parameter.device,
                ):
                    wrapping = "converted"  # which gives it a new gradient accumulator
                local = name in wrapper.parameters_to_ignore
                homes[id(parameter)] = None if local else (wrapping, known)
        event = events.WeightChecksums({}, {}, list(self.tape.weights_written))
        self.tape.weights_written.clear()
        for tensor, param in self.registry.params.items():
            trained = tensor.requires_grad and (param.optimizers or param.model is not None)
            whole = readable(tensor) and not param.sharded and tensor.layout is torch.strided
            if trained and whole and tensor.numel() and homes.get(id(tensor), True):
                value = self.tracer.known.get(tensor)
                writes = value.memory.writes[-1:] if value and value.memory else []
                event.homes[param] = _home(param, homes.get(id(tensor)), writes)
                read_checksums(
                    self.tracer.readings, tensor, partial(event.figures.__setitem__, param)
                )
        return event


_WRAPPING: dict[bool | None, Wrapping] = {True: "wrapped", False: "unfrozen", None: "replaced"}


def _home(
    param: ParamInfo, home: tuple[Wrapping, _Wrapper] | None, writes: list[Overwrite]
) -> events.ReplicaPlacement:
    if home is None:
        return events.ReplicaPlacement("outside", [], param.assigned)
    wrapping, known = home
    made = param.assigned if wrapping == "replaced" else known.made
    written = next((write.stack for write in writes if write.time > known.time), ())
    return events.ReplicaPlacement(wrapping, known.peers, made or known.made, written)
