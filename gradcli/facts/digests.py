"""What `diff --run` keeps of each step of a run, and the files that it keeps it in."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy

from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Fingerprints, Trace, Value, reach
from gradcli.report.model import joint_norm

Array = numpy.ndarray[Any, Any]
Samples = dict[str, Array]
"""By name, a tensor's elements at a few places that depend only on its size."""


@dataclass
class DataDigest:
    """A tensor without a gradient that has gone into a pass, such as an input or its labels."""

    shape: tuple[int, ...]
    is_floating: bool
    rows: Array  # a weighted sum of each
    summary: Array  # in any order: the two first moments, or counts of the integers by residue


@dataclass
class PassDigest:
    """What a forward pass was given."""

    data: list[DataDigest] = field(default_factory=list)
    in_eval_mode: dict[str, str] = field(default_factory=dict)  # each module's path and class
    random_states: dict[str, int] = field(default_factory=dict)  # of the streams that it drew from
    called_at: Stack = ()
    loss_at: Stack = ()


@dataclass
class UpdateDigest:
    """An optimizer, as its step begins."""

    name: str
    created: Stack
    stepped_at: Stack
    settings: dict[str, dict[str, Any]]  # by parameter
    state: dict[tuple[str, str], Array]  # by parameter and key


@dataclass
class StepDigest:
    """One step of one rank, or of all its ranks taken together."""

    step: int = 0
    loss: float | None = None
    rate: float | None = None
    dtypes: set[str] = field(default_factory=set)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    sharded: set[str] = field(default_factory=set)
    weights: Samples = field(default_factory=dict)  # as the step begins
    passes: list[PassDigest] = field(default_factory=list)
    gradients: Samples = field(default_factory=dict)  # as they are first used, and unscaled
    norms: dict[str, float] = field(default_factory=dict)  # of those
    clips: list[str] = field(default_factory=list)
    updates: list[UpdateDigest] = field(default_factory=list)
    updated: Samples = field(default_factory=dict)  # the weights after the updates
    ranks: int = 1

    @property
    def norm(self) -> float:
        return joint_norm(list(self.norms.values()))

    def renamed(self, names: dict[str, str]) -> StepDigest:
        """With other names for some parameters."""

        def keyed(table: dict[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in table.items()}

        updates = [
            replace(
                each,
                settings=keyed(each.settings),
                state={(names.get(name, name), key): v for (name, key), v in each.state.items()},
            )
            for each in self.updates
        ]
        tables = ("shapes", "weights", "gradients", "norms", "updated")
        changed: dict[str, Any] = {name: keyed(getattr(self, name)) for name in tables}
        return replace(self, updates=updates, **changed)


def read_steps(folder: Path) -> Iterator[StepDigest]:
    """A run's steps, one in memory at a time, each with all its ranks."""
    files: dict[int, list[Path]] = {}
    for path in sorted(folder.glob("*.digests")):
        files.setdefault(int(path.stem.rpartition("-")[2]), []).append(path)
    return map(_of_all_ranks, zip(*(_read(files[rank]) for rank in sorted(files))))


def _read(paths: list[Path]) -> Iterator[StepDigest]:
    for path in paths:
        with path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def _of_all_ranks(ranks: tuple[StepDigest, ...]) -> StepDigest:
    """Rank 0 speaks for what is replicated."""
    step, *others = ranks
    losses = [each.loss for each in ranks if each.loss is not None]
    step.loss, step.ranks = sum(losses) / len(losses) if losses else None, len(ranks)
    for other in others:
        step.passes += other.passes
        for name in step.sharded & other.norms.keys():
            step.norms[name] = float(numpy.hypot(step.norms.get(name, 0.0), other.norms[name]))
        for table in ("shapes", "weights", "gradients", "norms", "updated"):
            setattr(step, table, getattr(other, table) | getattr(step, table))
    return step


def trace_file(folder: Path, step: int, number: int) -> Path:
    """Where the trace of one of a step's passes is kept."""
    return folder / f"{step}-{number}.trace"


def save_trace(path: Path, trace: Trace, fingerprints: Fingerprints) -> None:
    """Links between values are saved apart, since pickle would follow a long chain by recursion."""
    values = list(_with_sources(trace))
    index = {value: number for number, value in enumerate(values)}
    links = [([index[s] for s in v.sources], [index[s] for s in v.entered]) for v in values]
    bare = [
        replace(v, sources=(), entered=(), memory=None, inner=None, arguments=((), {}))
        for v in values
    ]

    class Pickler(pickle.Pickler):
        """A pickler that saves a value as its position."""

        def persistent_id(self, item: object) -> int | None:
            return index[item] if isinstance(item, Value) else None

    kept = Trace(trace.values, trace.start, trace.roots, trace.loss, trace.parameters)
    tables = (fingerprints.values, fingerprints.gradients, fingerprints.modules)
    own, gradients, modules = ({v: x for v, x in each.items() if v in index} for each in tables)
    with path.open("wb") as file:
        pickle.dump((bare, links), file)
        Pickler(file).dump((kept, Fingerprints(own, gradients, [], modules)))  # type: ignore[arg-type]


def _with_sources(trace: Trace) -> dict[Value, None]:
    starts = [*trace.values, *trace.roots, *(p.value for p in trace.parameters if p.value)]
    return reach(starts, lambda value: (*value.sources, *value.entered))


def load_trace(path: Path) -> tuple[Trace, Fingerprints]:
    class Unpickler(pickle.Unpickler):
        """An unpickler that finds a value by its position."""

        def persistent_load(self, number: int) -> Value:
            return values[number]  # type: ignore[no-any-return]

    with path.open("rb") as file:
        values, links = pickle.load(file)
        for value, (sources, entered) in zip(values, links):
            value.sources = tuple(values[number] for number in sources)
            value.entered = tuple(values[number] for number in entered)
        trace, fingerprints = Unpickler(file).load()
    return trace, fingerprints
