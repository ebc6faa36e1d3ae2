"""The part of `scripts/sweep` that trains through real libraries' own loops.

Each job in scripts/libraries runs three times: alone, under gradcli, and under gradcli with a
planted detach. The libraries go into an environment of their own, which borrows this one's torch.
"""

import json
import math
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOBS = Path(os.environ.get("SWEEP_JOBS", ROOT / "scripts/libraries"))
ENVIRONMENT = Path(os.environ.get("SWEEP_ENVIRONMENT", ROOT / ".venv/libraries"))
PYTHON = ENVIRONMENT / "bin/python"
SAME_NORM = 0.01  # a library's own norm of bfloat16 gradients has three digits


def header(job, key):
    return " | ".join(re.findall(rf"^# {key}: (.*)", job.read_text(), re.MULTILINE))


def install(jobs):
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
        borrowed = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        (next(ENVIRONMENT.glob("lib/*/site-packages")) / "project.pth").write_text(borrowed)
    wanted = {name for job in jobs for name in header(job, "install").split()}
    pinned = [f"{name}=={version(name)}" for name in ("torch", "torchvision")]
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *pinned, *wanted], check=True)


def train(job, variant, mode, folder):
    """Return gradcli's report, or None in the plain run."""
    command = [PYTHON]
    if ranks := re.search(r"ranks=(\d+)", variant):
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", ranks[1]]
    report = folder / f"report-{mode}.json"
    if mode != "plain":
        command += ["-m", "gradcli", "run", "--out", report]
    path = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [*command, job, *variant.split()],
        cwd=folder,
        env=os.environ | {"SWEEP_MODE": mode, "PATH": path, "PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    if result.returncode if mode == "plain" else not report.exists():
        raise RuntimeError(f"the {mode} run failed: {result.stderr[-600:]}")
    return None if mode == "plain" else json.loads(report.read_text())


def faults(job, variant, folder):
    """Each way in which gradcli goes wrong on a job."""
    train(job, variant, "plain", folder)
    report = train(job, variant, "watched", folder)
    weights, norms = json.loads((folder / "plain.json").read_text())
    if weights != json.loads((folder / "watched.json").read_text())[0]:
        yield "the weights differ"
    if not report["complete"]:
        yield f"incomplete: {report['skipped']}"
    for found in report["findings"]:
        if found["severity"] != "info":
            yield f"false alarm: {found['code']}: {found['message']}"
    shown = [point["grad_norm"] for point in report["curve"]]
    if len(shown) != len(norms) or not norms:
        yield f"{len(shown)} steps, and not {len(norms)}"
    if set(shown) == {None} and any("not measured" in note for note in report["skipped"]):
        shown = []  # which is no wrong figure
        (folder / "unmeasured").touch()
    for step, (figure, true) in enumerate(zip(shown, norms)):
        if figure is None or not math.isclose(float(figure), true, rel_tol=SAME_NORM):
            yield f"step {step} has a gradient norm of {figure}, and not {true}"
            break
    findings = train(job, variant, "detached", folder)["findings"]
    places = [each["location"] or {} for each in findings if each["code"] == "detached"]
    if not any(place.get("file", "").endswith("harness.py") for place in places):
        yield f"the detach was missed: {[each['code'] for each in findings]}"


def check(job, variant):
    with tempfile.TemporaryDirectory() as folder:
        try:
            wrong = list(faults(job, variant, Path(folder)))
        except (RuntimeError, OSError, subprocess.TimeoutExpired) as error:
            wrong = [str(error)]
        remark = "the norm is not measured" if Path(folder, "unmeasured").exists() else ""
    name = f"{job.stem.removeprefix('with_')} {variant}"
    print(f"{'wrong' if wrong else 'ok':8}{name:32} {'; '.join(wrong) or remark}", flush=True)
    return bool(wrong)


def main(*globs):
    jobs = sorted(JOBS.glob("with_*.py"))
    runs = [(job, each.strip()) for job in jobs for each in header(job, "variants").split("|")]
    runs = [
        (job, variant)
        for job, variant in runs
        if any(fnmatch(f"{job.stem[5:]} {variant}", f"{glob}*") for glob in globs or "*")
    ]
    if not runs:
        sys.exit(f"no job in {JOBS} matches {' '.join(globs)}")
    install({job for job, _ in runs})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        wrong = sum(pool.map(lambda run: check(*run), runs))
    print(f"{len(runs) - wrong} of {len(runs)} runs are right")
    return bool(wrong)
