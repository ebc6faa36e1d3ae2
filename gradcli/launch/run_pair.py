"""`diff --run`: run two commands one after the other, and compare their digests."""

from __future__ import annotations

import json
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from gradcli.diagnose.compare.digested_runs import RunComparer
from gradcli.diagnose.compare.first_divergence import first_divergence
from gradcli.diagnose.compare.step_differences import StepPair
from gradcli.diagnose.thresholds import ROUNDING
from gradcli.drive.schedule import Schedule
from gradcli.errors import GradcliError
from gradcli.facts.digests import StepDigest, load_trace, read_steps, trace_file
from gradcli.facts.requests import DigestRequest, Source
from gradcli.facts.stacks import Frame, location
from gradcli.launch.quiet import QuietOutput
from gradcli.launch.seeding import ENTROPY_FILE
from gradcli.launch.supervisor import Settings
from gradcli.launch.targets import Target, target_of
from gradcli.report.comparison import Comparison, FirstDifference
from gradcli.spec.model import Spec

DEFAULT_STEPS = 100
LOCKSTEP = "lockstep: after every step, B is given A's weights and optimizer state"
SOURCES: dict[Source, tuple[str, str]] = {
    "torch": ("torch's generator is not seeded", "call `torch.manual_seed(0)` first"),
    "numpy": ("NumPy's global generator is not seeded", "call `numpy.random.seed(0)` first"),
    "random": ("Python's `random` module is not seeded", "call `random.seed(0)` first"),
    "entropy": (
        "a generator is made without a seed, as by NumPy's `default_rng()` or by `Random()`",
        "give it a seed; `numpy.random.seed` and `random.seed` do not reach it",
    ),
    "hash": (
        "the order of a set of strings, or their `hash`, differs in each process",
        "iterate over `sorted(...)` of the set, or set PYTHONHASHSEED",
    ),
    "kernels": (
        "a kernel is not deterministic",
        "call `torch.use_deterministic_algorithms(True)`",
    ),
}
"""What each source means, and its remedy."""
NO_SOURCE = (
    "the runs also differ with every seed and kernel fixed, so look for a seed from the clock, "
    "a file that the first run changed, or threads and DataLoader workers that finish in any order"
)


@dataclass(frozen=True)
class Run:
    """A command that has been run, and what it was asked for."""

    label: str
    target: Target
    request: DigestRequest

    def steps(self) -> Iterator[StepDigest]:
        return read_steps(self.request.folder)


def diff_runs(
    commands: Sequence[str], max_steps: int | None, lockstep: bool, say: Callable[[str], None]
) -> Comparison:
    """With one command, it is compared with itself. `say` announces each run."""
    if len(commands) not in (1, 2):
        raise GradcliError(f"--run was given {len(commands)} times", "give it once or twice")
    targets = [_target(command) for command in commands]
    with tempfile.TemporaryDirectory(prefix="gradcli-") as folder:
        pair = _RunPair(Path(folder), max_steps or DEFAULT_STEPS, lockstep, say)
        return pair.compare(targets[0], targets[-1], (commands[0], commands[-1]))


def _target(command: str) -> Target:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise GradcliError(
            f"--run {command}: {str(error).lower()}", "quote it as for a shell"
        ) from None
    as_module = words[:1] == ["-m"]
    words = words[1:] if words[:1] in (["-m"], ["--"]) else words
    if not words or words[0].startswith("-"):
        raise GradcliError(
            f"--run `{command}` names no script", "write --run 'train.py --epochs 1'"
        )
    return target_of(words, as_module)


class _RunPair:
    """The runs that one comparison takes."""

    def __init__(
        self, folder: Path, max_steps: int, lockstep: bool, say: Callable[[str], None]
    ) -> None:
        self._folders = (folder / str(number) for number in count())
        self._max_steps, self._lockstep, self._say = max_steps, lockstep, say

    def compare(self, a: Target, b: Target, commands: tuple[str, str]) -> Comparison:
        if self._lockstep:
            self._say(LOCKSTEP)
        self._say(f"running A: {commands[0]}")
        first = self._run("A", a, self._max_steps, leads=self._lockstep)
        if self._lockstep and not any(step.updates for step in first.steps()):
            raise GradcliError("--lockstep needs a torch optimizer, and A has stepped none")
        self._say(f"running B: {commands[1]}")
        second = self._run(
            "B", b, self._max_steps, leader=first.request.folder if self._lockstep else None
        )
        comparer = RunComparer(first.steps, second.steps, self._lockstep)
        result = comparer.compare(commands, self._max_steps)
        if self._lockstep:
            result.differences.append(LOCKSTEP)
        found, is_repeat = result.first_difference, commands[0] == commands[1]
        if found and comparer.pair and found.kind in ("forward", "backward"):
            self._find_lines(found, comparer.pair, first, second)
        if is_repeat and found and found.step == found.step_b and not self._lockstep:
            self._find_sources(found, first)
        elif is_repeat and not found and comparer.first_inexact is not None:
            result.differences.append(
                f"from step {comparer.first_inexact} the gradients differ in their last bits, as "
                f"when {SOURCES['kernels'][0]}; to rule that out, {SOURCES['kernels'][1]}"
            )
        return result

    def _run(
        self, label: str, target: Target, steps: int, quiet: bool = False, **asked: Any
    ) -> Run:
        """Run a command in a process of its own, so that it frees the device when it ends."""
        request = DigestRequest(next(self._folders), **asked)
        request.folder.mkdir()
        output = QuietOutput(request.folder / "gaps")
        traced = range(request.traced_step, request.traced_step + 1)
        schedule = Schedule([traced], steps, only_as_asked=True)
        settings = Settings(target, Spec(), schedule, output, digests=request)
        (request.folder / "settings").write_bytes(pickle.dumps(settings))
        sys.stderr.flush()
        status = subprocess.call(
            [sys.executable, "-m", "gradcli.launch.child", str(request.folder / "settings")],
            env={"PYTHONHASHSEED": "0"} | os.environ if "hash" in request.fixed else None,
            stdout=subprocess.DEVNULL if quiet else 2,
            stderr=subprocess.DEVNULL if quiet else None,
        )
        if status:
            raise GradcliError(
                f"{label} failed with exit status {status}: {target.command}",
                "its own error is above; both commands must run to their end, or to --max-steps",
            )
        run = Run(label, target, request)
        if gaps := output.gaps():
            raise GradcliError(f"{label} cannot be compared: {gaps[0]}", details=gaps[1:])
        if next(run.steps(), None) is None:
            raise GradcliError(f"{label} has made no training step: {target.command}")
        return run

    def _find_lines(self, found: FirstDifference, pair: StepPair, a: Run, b: Run) -> None:
        """Values can be matched only if both sides divide their batch alike."""
        shapes = ([d.shape for p in side.passes for d in p.data] for side in (pair.a, pair.b))
        if len(pair.a.passes) != len(pair.b.passes) or next(shapes)[:1] != next(shapes)[:1]:
            return
        try:
            files = [self._traces(run, step) for run, step in ((a, pair.a), (b, pair.b))]
        except GradcliError as error:
            found.notes.append(f"the lines are those of the losses, since {error.message}")
            return
        traces = [(load_trace(x), load_trace(y)) for x, y in zip(*files)]
        if not traces:
            return
        ours, theirs = max(traces, key=lambda t: abs((t[0][0].loss or 0) - (t[1][0].loss or 0)))
        usual = next((v.usual for k, v in ROUNDING.items() if k in pair.a.dtypes), 1e-4)
        noise = min(max(usual / 2, 2 * pair.noise), pair.gap.size / 4)
        gap = pair.gap.size if found.kind == "forward" else None
        names = [p.name for p in ours[0].parameters], [p.name for p in theirs[0].parameters]
        wrong = [mine in found.subjects for mine in names[0]]
        subjects = [name for name, is_wrong in zip(names[1], wrong) if is_wrong]
        parting = first_divergence(ours, theirs, gap, noise, (found.subjects, subjects))
        found.a, found.b = (
            replace(place, label=op) if place else fallback
            for place, op, fallback in (
                (parting.a, parting.op_a, found.a),
                (parting.b, parting.op_b, found.b),
            )
        )

    def _traces(self, run: Run, step: StepDigest) -> list[Path]:
        """Only the first step was traced, so a later one takes another run."""
        if step.step:
            self._say(f"running {run.label} again, to trace its step {step.step}")
            asked = {"traced_step": step.step, "leader": run.request.leader}
            run = self._run(run.label, run.target, step.step + 1, True, **asked)
            again = next((each for each in run.steps() if each.step == step.step), None)
            if not (again and _is_close(again.loss, step.loss)):
                raise GradcliError(f"{run.label} gave another result when it was run again")
        files = (trace_file(run.request.folder, step.step, n) for n in range(len(step.passes)))
        return [path for path in files if path.exists()]

    def _find_sources(self, found: FirstDifference, run: Run) -> None:
        """Fix every source of chance, and then free one at a time."""
        self._say(f"rerunning up to step {found.step}, once for each source of randomness")
        again = partial(self._run, "a further run", run.target, found.step + 1, True)

        def differs(fixed: tuple[Source, ...]) -> bool:
            comparer = RunComparer(reference.steps, again(fixed=fixed).steps, lockstep=False)
            return comparer.compare(("", ""), found.step + 1).differs

        places = _entropy_places(run.request.folder)
        candidates = [each for each in SOURCES if each != "entropy" or places]
        try:
            reference = again(fixed=tuple(SOURCES))
            if differs(tuple(SOURCES)):
                found.notes.append(NO_SOURCE)
                return
            free = (s for s in candidates if differs(tuple(each for each in SOURCES if each != s)))
            sources = list(free)
        except GradcliError as error:
            found.notes.append(f"the source was not found, since {error.message}")
            return
        found.notes += [f"the source: {SOURCES[each][0]}" for each in sources]
        found.help = "; ".join(SOURCES[each][1] for each in sources) or found.help
        if "entropy" in sources:
            _, file, line, in_worker = max(places, key=lambda place: place[0])
            found.a = found.b = location((Frame(file, line),), "the generator is made here")
            if in_worker:
                found.notes.append("that happens in a DataLoader worker")


def _entropy_places(folder: Path) -> list[list[Any]]:
    path = folder / ENTROPY_FILE
    return list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []


def _is_close(a: float | None, b: float | None) -> bool:
    return a is None or b is None or not abs(a - b) > 1e-3 * abs(a)
