from pathlib import Path

import pytest
import torch
from casefile import assert_diagnosed, read_cases

CASES = read_cases("models.txt")


def check(gradcli, case, buggy):
    Path("model.py").write_text(source := case.source(buggy))
    if "torch.jit" in source and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript compiler")
    inputs = [] if "--input" in case.flags else ["--input", "4x8"]
    return source, gradcli(
        "check model.py:Model --fail-on warning --format json", *inputs, *case.flags
    )


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.has_bug], ids=lambda case: case.name
)
def test_the_bug_is_found_at_its_line(gradcli, case):
    source, result = check(gradcli, case, buggy=True)
    assert result.status == 1, result.out + result.err
    assert_diagnosed(source, result.json)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_correct_code_is_silent(gradcli, case):
    _, result = check(gradcli, case, buggy=False)
    assert result.status == 0, (
        result.out and (result.json["findings"], result.json["skipped"])
    ) or result.err
