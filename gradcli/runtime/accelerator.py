"""The machine's accelerator, of whatever kind."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

from gradcli.errors import GradcliError

TROUBLES = {
    "out of memory": (
        "the device ran out of memory",
        "use a smaller input or batch, or --device meta to check the structure alone",
    ),
    "device-side assert|illegal memory access": (
        "a kernel failed on the device, which refuses all work from then on",
        "an index or a label is probably out of range; on the CPU the error comes at its own line",
    ),
}


@cache
def kind() -> str | None:
    """`cuda`, `mps`, `xpu` and so on, if this torch was built for one."""
    with suppress(RuntimeError):
        device = torch.accelerator.current_accelerator()
        return device.type if device is not None and device.type != "cpu" else None
    return None


@cache
def _modules(name: str | None) -> list[Any]:
    modules = [torch.get_device_module(each) for each in {"cuda", name or "cuda"}]
    return [each for each in modules if hasattr(each, "is_initialized") or each.is_available()]


def in_use() -> list[Any]:
    """The modules, such as `torch.cuda`, of the devices that are awake. Asking wakes none."""
    return [m for m in _modules(kind()) if not hasattr(m, "is_initialized") or m.is_initialized()]


def current_stream(device: torch.device) -> Any:
    """None on a device that has no streams."""
    getter = getattr(getattr(torch, device.type, None), "current_stream", None)
    return getter(device) if getter else None


def is_capturing() -> bool:
    """A graph is being captured, which any read by the host would end."""
    for is_awake, captures in _capture_queries():  # noqa: SIM110  (it runs in every step)
        if is_awake() and captures():
            return True
    return False


@cache
def _capture_queries() -> list[tuple[Callable[[], bool], Callable[[], bool]]]:
    modules = _modules(kind()) if kind() else []
    return [
        (getattr(each, "is_initialized", lambda: True), each.is_current_stream_capturing)
        for each in modules
        if hasattr(each, "is_current_stream_capturing")
    ]


def trouble(error: BaseException) -> GradcliError | None:
    """An error that speaks of the device, and not of the line at which it happens to surface."""
    text = str(error).strip()
    for pattern, (message, help) in TROUBLES.items():
        if isinstance(error, RuntimeError) and re.search(pattern, text):
            return GradcliError(message, help, [f"note: {text.splitlines()[0][:300]}"])
    return None


@contextmanager
def troubles_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, GradcliError) as error:
        if found := trouble(error.__cause__ or error) or trouble(error):
            frames = [line for line in getattr(error, "details", ()) if not line.startswith("note")]
            raise GradcliError(found.message, found.help, frames + found.details) from None
        raise


def tf32() -> dict[str, bool] | None:
    """Where CUDA rounds float32 to 10 bits, which moves gradients by about 1e-3."""
    if not torch.cuda.is_initialized():
        return None
    cudnn = torch.backends.cudnn
    switches = {"matmul": torch.backends.cuda.matmul, "convolution": getattr(cudnn, "conv", cudnn)}
    return {
        name: each.fp32_precision == "tf32" if hasattr(each, "fp32_precision") else each.allow_tf32
        for name, each in switches.items()
    }


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full, so that TF32's rounding need not be allowed for."""
    switches = tf32() or {}
    with ExitStack() as stack:
        cudnn: Any = torch.backends.cudnn
        matmul = torch.backends.cuda.matmul
        try:
            precision, allowed = torch.get_float32_matmul_precision(), cudnn.allow_tf32
        except RuntimeError:  # the user has set `fp32_precision`, which rules these getters out
            for name, each in (("matmul", matmul), ("convolution", cudnn.conv)):
                if switches.get(name):
                    stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
                    each.fp32_precision = "ieee"
        else:
            if switches.get("matmul"):
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
            if switches.get("convolution"):
                stack.callback(setattr, cudnn, "allow_tf32", allowed)
                cudnn.allow_tf32 = False
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Unlike `cudnn.flags`, it reads no other setting, which may raise under `fp32_precision`."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
