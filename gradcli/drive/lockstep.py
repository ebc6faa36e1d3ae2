"""`diff --run --lockstep`: A saves its weights and optimizer state, and B takes them over."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcli.diagnose.compare.alignment import matching_position, paired_names
from gradcli.errors import GradcliError
from gradcli.facts.digests import StepDigest, read_steps
from gradcli.facts.requests import DigestRequest
from gradcli.runtime.contents import readable

LEAST_FREE_BYTES = 1 << 30  # that are left on the disk for the script's own files


class Lockstep:
    """One run's side of it. Each update is one file, so only one is in memory at a time."""

    def __init__(self, request: DigestRequest, rank: Callable[[], int]) -> None:
        self._request, self._rank = request, rank
        self._offset: int | None = None  # from B's step numbers to A's

    def after_update(
        self, digest: StepDigest, step: int, optimizer: Optimizer, held: dict[str, Tensor]
    ) -> None:
        if digest.sharded or not all(map(readable, held.values())):
            raise GradcliError("--lockstep cannot copy weights that are sharded or quantized")
        states = {name: {"": t, **optimizer.state.get(t, {})} for name, t in held.items()}
        tensors = {
            name: {key: value.detach() for key, value in state.items() if torch.is_tensor(value)}
            for name, state in states.items()
        }
        if leader := self._request.leader:
            if self._offset is None:
                self._offset = matching_position(digest, read_steps(leader)) - step
            self._take_over(_file(leader, step + self._offset, digest), tensors)
        elif not self._rank():
            self._save(_file(self._request.folder, step, digest), tensors)

    def _save(self, path: Path, tensors: dict[str, dict[Any, Tensor]]) -> None:
        size = sum(each.nbytes for state in tensors.values() for each in state.values())
        if shutil.disk_usage(path.parent).free < size + LEAST_FREE_BYTES:
            raise GradcliError(
                f"--lockstep keeps {size >> 20} MB a step, and the temporary folder is full; "
                "lower --max-steps, or set TMPDIR"
            )
        torch.save(tensors, path)

    def _take_over(self, path: Path, tensors: dict[str, dict[Any, Tensor]]) -> None:
        if not path.exists():  # A has ended
            return
        saved = torch.load(path, map_location="cpu", mmap=True)
        shapes = ({n: tuple(s[""].shape) for n, s in side.items()} for side in (saved, tensors))
        names = paired_names(*shapes)
        for name, state in tensors.items():
            theirs = saved.get(names.get(name, name), {})
            for key, tensor in state.items():
                if key in theirs and theirs[key].shape == tensor.shape:
                    tensor.copy_(theirs[key])


def _file(folder: Path, step: int, digest: StepDigest) -> Path:
    return folder / f"{step}-{len(digest.updates)}.state"
