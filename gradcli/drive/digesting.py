"""Write a digest of each step of a run, for `diff --run` to compare with another run's."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor
from torch.optim import Optimizer

from gradcli.drive.lockstep import Lockstep
from gradcli.facts import events
from gradcli.facts.digests import Samples, StepDigest, UpdateDigest, save_trace, trace_file
from gradcli.facts.records import StepRecord
from gradcli.facts.requests import DigestRequest
from gradcli.facts.trace import Fingerprints, Value
from gradcli.loop import digests
from gradcli.loop.call import BackwardCall
from gradcli.loop.machine import StepMachine
from gradcli.loop.meter import TensorMeter
from gradcli.runtime import accelerator, callsites
from gradcli.runtime.contents import read_norms
from gradcli.trace.fingerprints import Fingerprinter

WEIGHT_SAMPLES, GRADIENT_SAMPLES, STATE_SAMPLES = 32, 256, 8
MOST_TRACED_PASSES = 16  # of one step


class Digesting:
    """Fills in the running step's digest, and appends it to a file when the step has ended."""

    def __init__(
        self,
        request: DigestRequest,
        meter: TensorMeter,
        machine: StepMachine,
        rank: Callable[[], int],
    ) -> None:
        self._request, self._meter, self._machine, self._rank = request, meter, machine, rank
        self._registry = meter.registry
        self._digest: StepDigest | None = None
        self._call: BackwardCall | None = None
        self._file: Path | None = None
        self._lockstep = Lockstep(request, rank) if request.leads or request.leader else None
        self._fingerprinter = Fingerprinter(meter.recorder.tracer, self._registry.paths_of, 1.0)
        meter.recorder.tracer.on_value.append(self._fingerprint)
        meter.on_pass.append(self._before_pass)
        meter.on_use.append(self._read_gradients)
        meter.on_update.append(self._at_update)

    def _parameters(self) -> dict[str, Tensor]:
        known = self._registry.params.items()
        trained = ((t, p) for t, p in known if p.is_registered or p.optimizers or not p.probed)
        return {param.name: t for t, param in trained if t.is_leaf and not param.is_master}

    def _before_pass(self, call: BackwardCall) -> Iterator[events.Event]:
        self._call = call
        if self._digest is None:
            weights = self._parameters()
            self._digest = StepDigest(
                dtypes=digests.dtypes_of(call.taped, weights),
                shapes={name: tuple(tensor.shape) for name, tensor in weights.items()},
                sharded={each.name for _, each in self._registry.params.items() if each.sharded},
            )
            self._digest.weights = self._sample_whole(weights, WEIGHT_SAMPLES)
            if any((accelerator.tf32() or {}).values()):
                self._digest.dtypes.add("tf32")
        if call.taped:
            self._digest.passes.append(digests.pass_digest(call.taped, self._registry.paths_of))
        yield from ()

    def _sample_whole(self, tensors: dict[str, Tensor], count: int) -> Samples:
        """A shard depends on the number of ranks, so only its norm is compared."""
        sharded = self._digest.sharded if self._digest else set()
        return digests.samples({n: t for n, t in tensors.items() if n not in sharded}, count)

    def _read_gradients(self, tensors: list[Tensor], replace: bool = False) -> None:
        """A gradient is read when it is first used, so after any `all_reduce` and before a clip."""
        digest, call = self._digest, self._call
        if digest is None or call is None:
            return
        named = ((self._registry.params.get(tensor), tensor.grad) for tensor in tensors)
        grads = {
            param.name: grad
            for param, grad in named
            if param and grad is not None and param.name in digest.shapes
            if replace or param.name not in digest.norms
        }
        if grads:
            norms: list[float] = []
            read_norms(self._meter.readings, list(grads.values()), norms)
            self._meter.readings.fetch()
            scale = 1.0 if call.loss_scale is None else float(call.loss_scale)
            found = self._sample_whole(grads, GRADIENT_SAMPLES)
            digest.gradients |= {name: numbers / scale for name, numbers in found.items()}
            digest.norms |= {name: norm / scale for name, norm in zip(grads, norms)}

    def _at_update(self, optimizer: Optimizer, has_stepped: bool) -> None:
        if (digest := self._digest) is None:
            return
        held = digests.held_names(optimizer, self._registry.name_of)
        if has_stepped:
            digest.updated |= self._sample_whole(held, WEIGHT_SAMPLES)
            if self._lockstep:
                self._lockstep.after_update(digest, self._machine.step.number, optimizer, held)
            return
        self._read_gradients(list(held.values()))
        whole = {name: tensor for name, tensor in held.items() if name not in digest.sharded}
        digest.updates.append(
            UpdateDigest(
                type(optimizer).__name__,
                self._meter.info_of(optimizer).created,
                callsites.loop_call(),
                digests.settings_of(optimizer, held),
                digests.state_of(optimizer, whole, STATE_SAMPLES),
            )
        )

    def on_event(self, event: events.Event) -> None:
        """Before the timeline hears of it."""
        if isinstance(event, events.Backward | events.BackwardSummary):
            if not self._registry.optimizers.items() or (self._call and self._call.has_own_scale):
                self._read_gradients(list(self._parameters().values()), replace=True)
            if isinstance(event, events.Backward) and event.trace.values:
                self._save_trace(event)
        elif isinstance(event, events.GradClip) and self._digest:
            self._digest.clips.append(f"by {event.by} to {event.limit}")
        elif isinstance(event, events.StepsRestarted) and self._file:
            self._file.write_bytes(b"")

    def step_ended(self, record: StepRecord) -> None:
        digest, self._digest, self._call = self._digest, None, None
        if digest is None:
            return
        digest.step, digest.loss, digest.rate = record.step, record.loss, record.highest_rate
        known = {p.name: norm for p, norm in record.grad_norms.items() if p.name in digest.shapes}
        digest.norms = known | digest.norms
        if not digest.updates and not record.skipped:  # it was made by hand
            with self._meter.recorder.tracer.guard:
                digest.updated = self._sample_whole(self._parameters(), WEIGHT_SAMPLES)
        name = f"{time.time_ns()}-{os.getpid()}-{self._rank()}.digests"
        self._file = self._file or self._request.folder / name
        with self._file.open("ab") as file:
            pickle.dump(digest, file, pickle.HIGHEST_PROTOCOL)

    # The step that is traced, for the line at which two passes first differ.

    def _fingerprint(self, value: Value, tensor: Tensor) -> None:
        is_near = self._machine.step.number + 1 >= self._request.traced_step
        in_pass = value.in_call or value.cut or (value.requires_grad and not value.leaf)
        if is_near and in_pass and not self._rank():
            self._fingerprinter.made(value, tensor)

    def _save_trace(self, event: events.Backward) -> None:
        step, fingerprints = self._machine.step, self._fingerprinter.fingerprints
        self._fingerprinter.fingerprints = Fingerprints()
        is_wanted = step.number == self._request.traced_step and not self._rank()
        if is_wanted and step.passes <= MOST_TRACED_PASSES:
            path = trace_file(self._request.folder, step.number, step.passes - 1)
            save_trace(path, event.trace, fingerprints)
