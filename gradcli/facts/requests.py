"""What `diff --run` asks of each of its runs. It imports no NumPy, which is the script's to do."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Source = Literal["torch", "numpy", "random", "entropy", "hash", "kernels"]
"""Something that can make two runs of one command differ."""


@dataclass(frozen=True)
class DigestRequest:
    """Where a run writes its digests, and how it is to be run."""

    folder: Path
    traced_step: int = 0  # whose values and gradients get fingerprints
    leads: bool = False  # under `--lockstep`, it saves its state after each update
    leader: Path | None = None  # the folder of the run whose state it takes over
    fixed: tuple[Source, ...] = ()  # these are seeded, or made deterministic
