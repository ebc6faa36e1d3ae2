"""The processes of a job hand in their reports, and one of them gathers all."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gradcli.diagnose.compare.merging import slimmed
from gradcli.launch.report_store import FolderStore, TcpStore
from gradcli.report.codec import decode, to_data
from gradcli.report.model import Report

JOB = (
    *("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"),
)
"""The environment variables that tell one job from another.

The count of elastic restarts is not among them, since each node keeps its own.
"""
LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
"""Those that hold a process's rank, the number of ranks, and the number on its node."""
LOOPBACK = ("localhost", "127.0.0.1", "::1")
POLL_SECONDS = 0.05


class Exchange:
    """One process's place in the store where the reports of a job meet."""

    def __init__(
        self, store: FolderStore | TcpStore, slot: str, peers: int = 0, may_be_apart: bool = False
    ) -> None:
        """With `peers`, slots are the ranks that a launcher has started, gradcli in each.

        They `may_be_apart` if that launcher also serves for jobs that have nothing in common.
        """
        self.may_be_apart = may_be_apart
        self.store, self.slot, self.peers = store, slot, peers
        store.check_in(slot)

    def hand_in(self, reports: list[Report], final: bool) -> None:
        text = json.dumps(to_data(list(map(slimmed, reports))))
        self.store.put(f"{self.slot}.{'final' if final else 'partial'}", text)

    def leave(self) -> None:
        """This process has turned out to be a job of its own."""
        if isinstance(self.store, FolderStore):
            self.store.check_out(self.slot)

    def is_to_report(self, finished: bool) -> bool:
        """Rank 0 reports, or another if that has died."""
        store = self.store
        if self.slot != "0" and not finished:  # a dying rank drops its connections before its lock
            time.sleep(10 * POLL_SECONDS)
        return self.slot == "0" or (not store.is_alive("0") and store.claim("reporter"))

    def gather(self, own: list[Report], patience: float) -> list[Report]:
        slots = [str(rank) for rank in range(self.peers)]
        others = gather(self.store, [slot for slot in slots if slot != self.slot], patience)
        self.store.close()
        return own + others


def join_peers() -> Exchange | None:
    """None unless a launcher has started several processes."""
    env = os.environ
    rank, size, local_size = next(
        ([*map(env.get, names)] for names in LAUNCHERS if names[0] in env and names[1] in env),
        [None] * 3,
    )
    if not (rank and size and rank.isdecimal() and size.isdecimal() and int(size) > 1):
        return None
    is_torchrun = "TORCHELASTIC_RUN_ID" in env
    one_node = local_size == size
    if not is_torchrun:
        one_node |= env.get("MASTER_ADDR") in LOOPBACK or env.get("SLURM_STEP_NUM_NODES") == "1"
    agent = (os.getppid(), env.get("TORCHELASTIC_RESTART_COUNT")) if one_node and is_torchrun else 0
    job = repr([*map(env.get, JOB), agent])
    name = hashlib.sha256(job.encode()).hexdigest()[:16]
    store: FolderStore | TcpStore = FolderStore(
        Path(tempfile.gettempdir() if one_node else os.getcwd(), f".gradcli-{name}")
    )
    if not one_node and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = TcpStore(name)
    return Exchange(store, rank, int(size), may_be_apart=not is_torchrun)


def gather(store: FolderStore | TcpStore, slots: list[str], patience: float) -> list[Report]:
    """Of a process that has not finished, its last periodic save."""
    waiting = list(slots)

    def all_are_in() -> bool:
        while waiting and (store.has(f"{waiting[-1]}.final") or not store.is_alive(waiting[-1])):
            waiting.pop()
        return not waiting

    _wait(all_are_in, patience)
    reports: list[Report] = []
    for slot in slots:
        final = store.get(f"{slot}.final")
        found = decode(list[Report], json.loads(final or store.get(f"{slot}.partial") or "[]"))
        reports += (
            found if final else [replace(r, source=r.source | {"unfinished": 1}) for r in found]
        )
    return reports


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
