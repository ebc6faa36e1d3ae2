"""These tests run on the machine's accelerator, or with --simulate on `simulated.py`."""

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


@pytest.fixture(autouse=True)
def _exact_and_back_on_the_cpu(simulated, monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with torch.enable_grad():
        yield
    torch.set_default_device(None)
