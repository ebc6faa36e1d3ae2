"""What to run: the validated form of a spec file and of the flags that override it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from gradcli.report.allow import Allowance, Expectation

TARGET = "_target_"
"""The key that makes a mapping a call."""


@dataclass(frozen=True)
class TensorSpec:
    """A tensor to draw at random (`shape`), to write out (`values`) or to read (`file`)."""

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    range: tuple[float, float] | None = None
    values: Any = None
    file: str | None = None
    key: str | None = None
    requires_grad: bool = False


@dataclass(frozen=True)
class Plain:
    """A Python value that is passed as it is."""

    value: Any


Input = TensorSpec | Plain | list[Any] | dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """The positional and keyword inputs that a spec describes."""

    positional: list[Input] = field(default_factory=list)
    keywords: dict[str, Input] = field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    """The whole description of what to check, from a YAML file, flags or the Python API."""

    model: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    weights: str | None = None
    trust_remote_code: bool = False
    inputs: Inputs | None = None
    batch: str | dict[str, Any] | None = None
    target: Input | None = None
    output: str | None = None
    loss: str = "auto"
    grad_output: Input | None = None
    seed: int = 0
    device: str = "cpu"
    mode: str = "train"
    autocast: str | None = None
    passes: int = 1
    steps: int = 0
    optimizer: dict[str, Any] = field(default_factory=dict)
    watch: list[str] = field(default_factory=list)
    activations: bool = False
    values: bool = False
    verify: bool = False
    terms: bool = False
    allow: list[Allowance] = field(default_factory=list)
    expect: list[Expectation] = field(default_factory=list)
    lines: dict[str, str] = field(default_factory=dict, compare=False)
    """Where each key stands in the spec file, for errors that only show at load time."""

    @property
    def source(self) -> str:
        """The module of `gradcli.load` that loads this model."""
        if self.model.startswith("step:"):
            return "step"
        if self.model.startswith(("hf:", "timm:")):
            return "huggingface" if self.model.startswith("hf:") else "timm"
        return "python" if any(mark in self.model for mark in ":./") else "vision"

    def to_data(self) -> dict[str, Any]:
        """The spec as plain data that parses back to an equal one."""
        data = {key: getattr(self, key) for key in KEYS}
        data["allow"] = [_given(allowance) for allowance in self.allow]
        data["expect"] = list(map(str, self.expect))
        for key in ("inputs", "target", "grad_output"):
            data[key] = _input_data(data[key])
        return {key: value for key, value in data.items() if value not in (None, [], {})}


KEYS = [entry.name for entry in fields(Spec) if entry.name != "lines"]


def _given(record: Any) -> dict[str, Any]:
    return {
        entry.name: list(value) if isinstance(value, tuple) else value
        for entry in fields(record)
        if (value := getattr(record, entry.name)) is not entry.default
    }


def _input_data(node: Inputs | Input | None) -> Any:
    if isinstance(node, Inputs):
        keywords = _input_data(node.keywords)
        if not node.positional:
            return keywords
        return _input_data(node.positional) + [{"name": k, **v} for k, v in keywords.items()]
    if isinstance(node, list):
        return [_input_data(item) for item in node]
    if isinstance(node, dict):
        return {key: _input_data(item) for key, item in node.items()}
    return node and _given(node)
