"""`gradcli run -- COMMAND`: the Python processes below any command are watched."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TRAIN = """
import os, sys
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
def main():
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(int(sys.argv[1])):
        optimizer.zero_grad()
        hidden = model[0](torch.randn(8, 4)).detach()
        model[1](hidden).square().mean().backward()
        optimizer.step()
    print("leaked:", "GRADCLI_FAMILY" in os.environ or "startup" in os.environ.get("PYTHONPATH", ""))
if __name__ == "__main__":
    main()
"""


@pytest.fixture
def run(write):
    write("train.py", TRAIN)

    def run(*words, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        result = subprocess.run(
            [sys.executable, "-m", "gradcli", "run", "--out", "r.json", *words],
            capture_output=True,
            text=True,
            env=os.environ | {"PATH": path} | variables,
            timeout=120,
        )
        saved = Path("r.json")
        return result, json.loads(saved.read_text()) if saved.exists() else None

    return run


def places(report):
    return [
        (f["code"], Path(f["location"]["file"]).name, f["location"]["line"])
        for f in report["findings"]
    ]


def test_a_shell_script_gives_one_report(run):
    Path("job.sh").write_text(
        "python -c 'print(1)'\ncd / && python $OLDPWD/train.py 4\necho done\n"
    )
    result, report = run("job.sh")
    assert (result.returncode, result.stdout) == (1, "1\nleaked: False\ndone\n")
    assert places(report) == [("detached", "train.py", 11)] and report["complete"]


def test_a_step_limit_stops_the_whole_job(run):
    result, report = run("--max-steps", "3", "--", "bash", "-c", "python train.py 9999; echo on")
    assert (result.stdout, report["source"]["steps"], report["complete"]) == ("", 3, True)
    assert "Traceback" not in result.stderr


def test_torchrun_gives_one_report_of_all_ranks(run):
    launcher = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    result, report = run("--max-steps", "3", "--", *launcher.split(), "train.py", "9")
    assert (report["source"]["ranks"], report["complete"]) == (2, True)
    assert report["findings"][0]["ranks"] == [0, 1] and "Traceback" not in result.stderr


def test_the_package_behind_a_console_script_is_the_users_code(run, write):
    write("site-packages/trainer/__init__.py", "")
    write("site-packages/trainer/cli.py", TRAIN)
    script = write("bin/train", f"#!{sys.executable}\nfrom trainer.cli import main\nmain()\n")
    script.chmod(0o755)
    path = os.pathsep.join([str(Path("bin").absolute()), os.environ["PATH"]])
    packages = os.pathsep.join(["site-packages", os.environ.get("PYTHONPATH", "")])
    _, report = run("--", "train", "4", PATH=path, PYTHONPATH=packages)
    assert places(report) == [("detached", "cli.py", 11)]
    assert report["loop"][0]["location"]["file"].endswith("cli.py")


def test_a_python_without_gradcli_does_not_pass_unseen(run, write):
    Path("other.py").write_text(
        "import sys; sys.modules['gradcli'] = None; import train; train.main()"
    )
    result, report = run("--", "python", "other.py", "2")
    assert result.returncode == 2 and "install gradcli in the Python" in str(report["skipped"])


def test_a_command_keeps_its_status_and_gets_its_signals(run):
    result, _ = run("--", "sh", "-c", "exit 7")
    assert result.returncode == 7 and "no Python process" in result.stderr
    job = "trap 'echo told; exit 3' TERM; echo ready; while :; do sleep 0.05; done"
    command = [sys.executable, "-m", "gradcli", "run", "--", "sh", "-c", job]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == (b"told\n", 3)
