"""A gradient debugger for PyTorch. Importing it does not import torch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradcli.api import assert_gradients, diff, inspect
    from gradcli.recording import Recording, record
    from gradcli.results import Comparison, Report

from gradcli.errors import GradcliError
from gradcli.version import __version__ as __version__

__all__ = [
    "Comparison",
    "GradcliError",
    "Recording",
    "Report",
    "assert_gradients",
    "diff",
    "inspect",
    "record",
]

_HOMES = {
    "Comparison": "results",
    "Recording": "recording",
    "Report": "results",
    "assert_gradients": "api",
    "diff": "api",
    "inspect": "api",
    "load_ipython_extension": "cli.magic",
    "record": "recording",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradcli' has no attribute {name!r}")
    return getattr(import_module(f"gradcli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
