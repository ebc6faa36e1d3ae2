"""These tests run on the machine's accelerator, or with --simulate on `simulated.py`."""

import warnings
from contextlib import contextmanager

import pytest
import torch


def pytest_ignore_collect(collection_path, config):
    return None if config.getoption("--simulate") or torch.accelerator.is_available() else True


@pytest.fixture(scope="session")
def simulated(request):
    """The simulated device's module; None on a real one."""
    if not request.config.getoption("--simulate"):
        return None
    import simulated

    return simulated


@pytest.fixture(scope="session")
def device(simulated):
    """The last of several, so that it is not the current one."""
    return f"{torch.accelerator.current_accelerator().type}:{torch.accelerator.device_count() - 1}"


@pytest.fixture(scope="session")
def sim(simulated):
    return simulated or pytest.skip("needs the simulated device")


@pytest.fixture
def count_reads(simulated):
    """A context manager that lists gradcli's waits for the device, simulated or CUDA."""

    @contextmanager
    def on_simulated():
        simulated.reads.clear()
        yield (found := [])
        found += [read for read in simulated.reads if "/gradcli/" in read and "tests/" not in read]

    @contextmanager
    def on_cuda():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield (found := [])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found += [
            each.filename
            for each in caught
            if "synchroniz" in str(each.message) and "/gradcli/runtime/" in each.filename
        ]

    if not (simulated or torch.cuda.is_available()):
        pytest.skip("only CUDA reports its waits")
    return on_simulated if simulated else on_cuda


@pytest.fixture(autouse=True)
def _back_on_the_cpu(simulated, monkeypatch):
    """TF32 stays as users have it. Bit-identical reruns need deterministic convolutions."""
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with torch.enable_grad():
        yield
    torch.set_default_device(None)
