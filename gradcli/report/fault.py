"""The folder in which `--save-fault` keeps a step."""

from __future__ import annotations

import os
from pathlib import Path

from gradcli.errors import GradcliError
from gradcli.report.disk import require_writable

FORMAT = "gradcli-step"
VERSION = 1
SPEC, STEP, TENSORS = "spec.yaml", "step.json", "step.safetensors"


def fault_folder(folder: Path) -> Path:
    """Refuse, before any training, a folder that cannot be written or has files of those names."""
    if folder.exists() and not folder.is_dir():
        raise GradcliError(f"--save-fault: {folder} is a file", "name a folder")
    require_writable(folder / SPEC if folder.exists() else folder)
    taken = [name for name in (SPEC, STEP, TENSORS) if os.path.lexists(folder / name)]
    if taken and not _is_ours(folder / STEP):
        raise GradcliError(
            f"--save-fault would overwrite {folder / taken[0]}, which gradcli did not write",
            "name another folder",
        )
    return folder.absolute()


def _is_ours(step: Path) -> bool:
    if not step.is_file():
        return False
    with step.open("rb") as file:
        return FORMAT.encode() in file.read(100)
