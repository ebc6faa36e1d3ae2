import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradcli.report.model import pooled
from gradcli.runtime.contents import read_fingerprint, read_summary, read_total
from gradcli.runtime.readings import Readings
from gradcli.runtime.stats import measure


def assert_agrees(stats, grad):
    dense = grad.to_dense()
    exact = (dense.to(torch.complex128).abs() if dense.is_complex() else dense.double()).flatten()
    unit = exact.abs().max().item() or 1.0
    scaled = exact / unit
    expected = {
        "norm": scaled.norm(),
        "rms": scaled.square().mean().sqrt(),
        "mean": scaled.mean(),
        "std": scaled.std() if len(scaled) > 1 else 0,
        "min": scaled.min(),
        "max": scaled.max(),
    }
    for name, value in expected.items():
        assert getattr(stats, name) / unit == pytest.approx(float(value), rel=1e-5, abs=1e-14), name
    assert (stats.zeros, stats.nans, stats.infs) == (int((exact == 0).sum()), 0, 0)


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 2, 7, 1000, 300_000]),
    scale=st.sampled_from([1e-30, 1e-15, 1e-3, 1.0, 1e18, 1e30]),
    offset=st.sampled_from([0.0, 1.0, 1e4]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_figures_agree_with_float64(seed, size, scale, offset, dtype):
    noise = torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    grad = ((noise + offset) * (noise > -1) * scale).to(dtype)
    assert_agrees(measure([grad])[0], grad)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(5000) * 9000).half(),
        lambda: torch.randn(50, dtype=torch.complex64) * 1e-30,
        lambda: torch.randn(9, dtype=torch.float64) * 1e-200,
        lambda: torch.sparse_coo_tensor([[1, 1, 3]], torch.randn(3, 4), (10, 4)),
        lambda: torch.randn(4, 5, 6, 7).to(memory_format=torch.channels_last),
        lambda: torch.randn(3).expand(4, 3),
        lambda: torch.randn(3_000_000).sign() * 0.1,
        lambda: torch.full((1_000_000,), 0.1),
        lambda: torch.tensor(-2.0),
    ],
)
def test_awkward_gradients(make):
    torch.manual_seed(0)
    grad = make()
    with torch.autocast("cpu"):
        stats = measure([grad])[0]
    assert_agrees(stats, grad)


def test_statuses():
    grads = [
        torch.zeros(3),
        torch.empty(0, 3),
        torch.tensor([1, math.nan, -math.inf]),
        torch.tensor([1e-45]),
    ]
    zero, empty, bad, tiny = measure(grads)
    assert [s.status for s in (zero, empty, bad, tiny)] == ["zero", "ok", "non-finite", "ok"]
    assert (bad.nans, bad.infs, empty.norm) == (1, 1, 0)
    totals = []
    for grad in grads:
        read_total(Readings(), grad, totals.extend)
    assert list(map(math.isfinite, totals)) == [True, True, False, True]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(sum))
def test_pooled_parts_equal_the_whole(sizes):
    whole = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(1)) + 3
    assert_agrees(pooled(measure(whole.split(sizes)), [len(whole)]), whole)


def test_opposite_changes_do_not_cancel_in_a_fingerprint():
    marks = set()
    for numbers in ([1.25, 1.5], [1.5, 1.25]):
        read_fingerprint(Readings(), torch.tensor(numbers), marks.add)
    assert len(marks) == 2


@pytest.mark.parametrize("special", [0.0, math.inf, math.nan])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.view(300, 400).T[::2], lambda x: x[:900].unfold(0, 400, 1)]
)
def test_a_summary_in_one_thread_is_the_same(view, special):
    data = torch.rand(120_000, generator=torch.Generator().manual_seed(0)) + 1
    data[:800:2], data[40_000:] = special, 0
    found = []
    for in_one_thread in (False, True):
        read_summary(Readings(), view(data), found.append, in_one_thread=in_one_thread)
    assert str(found[0][:6]) == str(found[1][:6])
