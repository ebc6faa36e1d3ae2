import csv
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from junitparser import JUnitXml

from gradcli.render.words import percent

NAME = "=[red]<img src=x onerror=a()>|%{y}\x1b[2J"


@pytest.fixture
def hostile(gradcli, write, monkeypatch):
    """A saved report whose file, line and parameter names are all markup."""
    Path(".git").mkdir()
    write(
        "sub/a,b #.py",
        f"""
        class Net(nn.ModuleDict):
            def __init__(self):
                super().__init__({{{NAME!r}: nn.Linear(2, 2), "head": nn.Linear(2, 2)}})
            def forward(self, x):
                first, head = self.values()
                return head(first(x).detach())  # </script><b>[/bold] ``` & ]]>
        """,
    )
    monkeypatch.chdir("sub")
    assert (
        gradcli(
            "check --input 4x2 --steps 2 --loss mse --target 4x2 --out r.json", "a,b #.py"
        ).status
        == 1
    )
    return lambda format: gradcli(f"show r.json --format {format}").out


def test_text_stays_text(hostile):
    table = hostile("table")
    assert "=[red]<img" in table and "[/bold]" in table and "\x1b" not in table
    rows = list(csv.DictReader(io.StringIO(hostile("csv"))))
    assert rows[0]["name"].startswith("'=[red]") and float(rows[2]["norm"]) > 0
    markdown = hostile("markdown")
    assert "<img" not in markdown and "\\|%" in markdown and "````python" in markdown


def test_github_annotations(hostile):
    command, verdict = hostile("github").splitlines()
    assert command.startswith("::error file=sub/a%2Cb #.py,line=8,title=gradcli detached::")
    assert "%25{y}" in command and "%0Ahelp:" in command and "1 error" in verdict


def test_sarif(hostile):
    log = json.loads(hostile("sarif"))
    (run,) = log["runs"]
    (result,) = run["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (log["version"], result["level"]) == ("2.1.0", "error")
    assert (
        run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "detached"
    )
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == (
        "sub/a%2Cb%20%23.py",
        8,
    )
    assert "{{y}}" in result["message"]["text"]


def test_junit(hostile):
    (suite,) = JUnitXml.fromstring(hostile("junit").encode())
    assert (suite.tests, suite.failures, suite.errors) == (2, 1, 0)
    assert "]]>" in next(iter(suite)).result[0].text


def test_rows_can_be_filtered_sorted_and_grouped(gradcli, net):
    gradcli("inspect net.py --input 4x8 --out r.json")

    def norms(flags=""):
        rows = csv.DictReader(io.StringIO(gradcli(f"show r.json --format csv {flags}").out))
        return {row["name"]: float(row["norm"]) for row in rows}

    every = norms()
    assert list(norms("--filter *.bias")) == ["enc.bias", "head.bias"]
    assert list(norms("--sort name")) == sorted(every)
    assert list(norms("--top 1")) == [max(every, key=every.get)]
    assert norms("--depth 1")["enc"] == pytest.approx(
        (every["enc.weight"] ** 2 + every["enc.bias"] ** 2) ** 0.5
    )


def test_colour_only_when_wanted(gradcli, net, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in gradcli("check net.py --input 4x8").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in gradcli("check net.py --input 4x8").out


EXERCISE = """<script>
const names = () => [...document.querySelectorAll("tbody tr:not([hidden])")].map((r) => r.cells[0].textContent);
const heading = document.querySelectorAll("th")[2], filter = document.querySelector("input");
heading.click(); heading.click();
const sorted = names();
filter.value = "HEAD.b"; filter.dispatchEvent(new Event("input"));
setTimeout(() => document.title = encodeURIComponent(JSON.stringify({
  sorted, filtered: names(), injected: document.querySelectorAll("img, pre b").length,
  points: document.querySelectorAll(".mark").length, heat: document.querySelectorAll(".boxes").length,
  legend: [...document.querySelectorAll(".key")].map((e) => e.textContent),
})), 500);
</script>"""


@pytest.mark.skipif(
    not shutil.which("chromium") and not os.environ.get("CI"), reason="needs chromium"
)
def test_the_html_report_in_a_browser(hostile):
    page = Path("page.html").absolute()
    page.write_text(hostile("html").removesuffix("</html>") + EXERCISE, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --user-data-dir=profile --virtual-time-budget=5000"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    browser = subprocess.run(
        ["chromium", *flags.split(), "--dump-dom", page.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    seen = json.loads(unquote(re.search("<title>(.*?)</title>", browser.stdout)[1]))
    rows = json.loads(Path("r.json").read_text())["steps"][-1]["parameters"]
    assert seen["sorted"][0] == max(rows[2:], key=lambda row: row["grad"]["norm"])["name"]
    assert seen["sorted"][-1].startswith("=[red]<img") and seen["filtered"] == ["head.bias"]
    assert (seen["injected"], seen["points"]) == (0, 8) and seen["heat"] > 1
    assert "None (step 2)" in seen["legend"]


@pytest.mark.parametrize("format", ["html", "csv", "markdown"])
def test_a_comparison_in_other_formats(hostile, gradcli, format):
    result = gradcli(f"diff r.json@0 r.json --format {format}")
    assert "head.weight" in result.out and "changed" in result.out and "\x1b[2J" not in result.out


def test_only_an_exact_share_reads_as_none_or_all():
    shares = [None, 0, 0.001, 0.5, 0.999, 1]
    assert list(map(percent, shares)) == ["-", "0%", "<1%", "50%", ">99%", "100%"]
