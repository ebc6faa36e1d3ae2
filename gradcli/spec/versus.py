"""`--vs KEY=VALUE`: what sets the second model of a comparison apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gradcli.errors import GradcliError, suggest
from gradcli.spec.model import Spec
from gradcli.spec.parse import READERS, nested, parse_argument
from gradcli.spec.reader import Item
from gradcli.spec.shapes import FLOATS, parse_dtype

KEYS = ("args.NAME", "autocast", "dtype", "device", "compile", "accumulate")


@dataclass
class Versus:
    """The settings in which B differs from A under `diff --vs`."""

    given: dict[str, Any] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # of the spec
    dtype: str | None = None
    compile: str | None = None
    accumulate: int = 1

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.given.items())

    def applied_to(self, spec: Spec) -> Spec:
        return replace(spec, args=nested(self.args.items(), spec.args), **self.settings)


def parse_versus(given: Sequence[str] | Mapping[str, Any]) -> Versus:
    if not isinstance(given, Mapping):
        given = dict(map(_pair, given))
    versus = Versus(dict(given))
    for key, value in given.items():
        item = Item(value, key, "--vs")
        if key.startswith("args."):
            versus.args[key.removeprefix("args.")] = value
        elif key in ("autocast", "device"):
            versus.settings[key] = READERS[key](item)
        elif key == "dtype":
            if (dtype := item.parsed(parse_dtype)) not in FLOATS[:4]:
                raise item.expected("a floating dtype")
            versus.dtype = dtype
        elif key == "compile":
            versus.compile = "inductor" if value is True else item.text()
        elif key == "accumulate":
            versus.accumulate = item.integer(2, 100_000)
        else:
            help = f"for an argument of the model write args.{key}=; or {suggest(key, KEYS[1:])}"
            raise GradcliError(f"--vs: unknown key `{key}`", help)
    return versus


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise GradcliError(f"--vs: `{text}` is not KEY=VALUE", "write it as in --vs accumulate=4")
    return key.strip(), parse_argument(f"value={value}")[1]
