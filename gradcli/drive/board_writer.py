"""The process that `board.py` starts: it follows a file of figures, and writes event files."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

POLL_SECONDS = 0.2


def _batches(path: str, job: int) -> Iterator[list[Any]]:
    """Each line as it is completed, until the job's process is gone."""
    with open(path, encoding="utf-8") as file:
        line, was_alive = "", True
        while True:
            line += file.readline()
            if line.endswith("\n"):
                yield json.loads(line)
                line = ""
            elif not was_alive:
                return
            else:
                was_alive = os.getppid() == job
                time.sleep(POLL_SECONDS)


def main(path: str, folder: str) -> None:
    job = os.getppid()
    if hasattr(os, "nice"):
        os.nice(10)
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        for batch in _batches(path, job):
            for entry in batch:
                if not entry:
                    return
                step, figures = entry
                for tag, value in figures.items():
                    if value is not None:
                        add = writer.add_text if isinstance(value, str) else writer.add_scalar
                        add(f"gradcli/{tag}", value, step)
            writer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
