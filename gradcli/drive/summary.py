"""A `Training` as a report, at any moment of its run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch

from gradcli.drive.inspection import Inspection
from gradcli.drive.provenance import provenance
from gradcli.drive.training import Training
from gradcli.errors import GradcliError, count
from gradcli.load.batches import Batch
from gradcli.load.job import Job
from gradcli.load.losses import Loss
from gradcli.replay.eager import eagerly
from gradcli.report.allow import Allowance, apply_allowances
from gradcli.report.findings import about
from gradcli.report.model import Finding, Report, Step
from gradcli.runtime import inventory
from gradcli.runtime.boundary import outermost
from gradcli.spec.model import Spec
from gradcli.trace.recorder import Recorder


def training_report(
    training: Training,
    source: dict[str, Any],
    allow: Sequence[Allowance],
    rerun: str,
    final: bool,
    finished: bool = False,
) -> Report:
    """`rerun` says how to trace step `{}`. `finished` means that the loop ran to its end."""
    steps = training.steps.recorded()
    findings = []
    for found in training.findings(final, finished):
        if found.code == "backward-error" and (finished or not final):
            continue  # the script has dealt with it, or may yet
        if (
            found.step in training.untraced_faults
            and found.severity != "info"
            and not _placed(found)
        ):
            how = rerun.replace("{}", str(found.step), 1)
            found = replace(found, help=f"this step was not traced; for the cause, {how}")
        findings.append(found)
    if training.auditor.compiled:
        findings = _behind_compile(training, findings, final)
    allowed = apply_allowances(findings, list(allow), steps[-1].parameters if steps else [])
    counts = {
        "steps": training.steps.count,
        "backward_passes": training.passes,
        "scaler_skips": training.scaler_skips,
    }
    return Report(
        source | counts | provenance(),
        steps,
        [found for found in allowed if final or found.code != "unmatched-allow"],
        _skipped(training, final),
        complete=_checked_something(steps, findings) and not training.recorder.tracer.guard.faults,
        backward_raised=training.backward_raised and not finished,
    )


def _checked_something(steps: list[Step], findings: list[Finding]) -> bool:
    measured = any(row.grad for step in steps for row in step.parameters)
    return measured or any(found.severity == "error" for found in findings)


def _placed(found: Finding) -> bool:
    return found.location is not None and found.code not in (
        "in-place",
        "graph-reused",
        "backward-error",
    )


def _skipped(training: Training, final: bool) -> list[str]:
    recorder = training.recorder
    notes = [
        f"an observer failed, so findings may be missing: {fault}"
        for fault in recorder.tracer.guard.faults
    ]
    notes += recorder.skipped
    if not training.passes:
        notes.append("no backward pass was seen in this process, so nothing was checked")
    elif not any(career.reached for career in training.registry.by_name.values()):
        notes.append("no backward pass gave a gradient to any parameter")
    traced, steps = training.steps.traced, training.steps.count
    if training.passes and traced < steps:
        notes.append(
            f"{traced} of {count(steps, 'step')} were traced; "
            "the rest were sampled, and each was checked for NaN and Inf"
        )
    if training.scaler_skips:
        notes.append(
            f"the GradScaler skipped {count(training.scaler_skips, 'step')} after an overflow"
        )
    if training.auditor.compiled:
        notes.append("compiled code was not traced inside; TORCHDYNAMO_DISABLE=1 runs it eagerly")
    if not final:
        notes.append("this report was saved while the script was still running")
    return notes


def _behind_compile(training: Training, findings: list[Finding], final: bool) -> list[Finding]:
    """Once the script is over and cannot be disturbed, an eager pass shows what compiling hid."""
    vague = [
        f for f in findings if f.code in ("no-gradient", "zero-gradient") and f.severity != "info"
    ]
    if not vague or training.auditor.first_compiled_call is None:
        return findings
    findings = [found for found in findings if found not in vague]
    if not final:
        return findings
    model, (args, kwargs) = training.auditor.first_compiled_call
    careers = {e.name: training.registry.careers.get(e.tensor) for e in inventory.parameters(model)}
    open_names = {name for found in vague for name in found.subjects}
    spec = Spec(mode="train")
    job = Job(
        spec, model, repeat(Batch(list(args), dict(kwargs))), Loss(spec), torch.device("cpu"), ""
    )
    with suppress(GradcliError), eagerly(), torch.enable_grad():
        for found in outermost(Inspection(job, Recorder()).report).failures("warning"):
            names = [
                career.name
                for name in found.subjects
                if (career := careers.get(name)) and career.name in open_names
            ]
            if names:
                findings.append(about(found, names))
                open_names -= set(names)
    left = [(found, [name for name in found.subjects if name in open_names]) for found in vague]
    return findings + [about(found, names) for found, names in left if names]
