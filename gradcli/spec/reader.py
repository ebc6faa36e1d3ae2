"""Walk spec data so that every error names the line or flag it came from."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gradcli.errors import GradcliError, suggest

T = TypeVar("T")

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Item:
    """One value of a spec, with where it came from."""

    value: Any
    name: str
    origin: str
    line: int | None = None
    folder: Path = Path()

    @property
    def where(self) -> str:
        return f"{self.origin}:{self.line}" if self.line else self.origin

    def error(self, message: str, help: str = "") -> GradcliError:
        return GradcliError(message, help).at(self.where)

    def __getitem__(self, key: str | int) -> Item:
        line = getattr(self.value, "lines", {}).get(key, self.line)
        name = key if isinstance(key, str) else self.name
        return replace(self, value=self.value[key], name=name, line=line)

    def parsed(self, parse: Callable[[Any], T]) -> T:
        try:
            return parse(self.value)
        except GradcliError as error:
            raise error.at(self.where) from None

    def expected(self, what: str) -> GradcliError:
        found = "nothing" if self.value is None else f"`{str(self.value)[:60]}`"
        return self.error(f"`{self.name}` must be {what}, not {found}")

    def entries(self, known: Collection[str] | None = None) -> dict[str, Item]:
        if not isinstance(self.value, dict):
            raise self.expected("a mapping of `key: value` pairs")
        for key in self.value:
            if known is not None and key not in known:
                raise self[key].error(f"unknown key `{key}`", suggest(key, known))
        return {key: self[key] for key in self.value}

    def each(self) -> Iterator[Item]:
        """The items of a list; a lone value counts as a list of one."""
        if isinstance(self.value, list):
            yield from (self[index] for index in range(len(self.value)))
        else:
            yield self

    def text(self) -> str:
        if type(self.value) not in (str, int, float) or not str(self.value).strip():
            raise self.expected("text")
        return str(self.value).strip()

    def choice(self, options: Collection[str]) -> str:
        word = self.text().lower()
        if word not in options:
            raise self.error(f"unknown {self.name} `{self.value}`", suggest(word, options))
        return word

    def truth(self) -> bool:
        if str(self.value).lower() not in TRUTHS:
            raise self.expected("true or false")
        return TRUTHS[str(self.value).lower()]

    def integer(self, least: int, most: int) -> int:
        try:
            number = float(str(self.value))
        except ValueError:
            number = least - 1
        if not least <= number <= most or number != int(number):
            raise self.expected(f"a whole number from {least} to {most:,}")
        return int(number)

    def path(self, written: str) -> str:
        """Resolve a path against the spec's folder."""
        path = Path(os.path.expanduser(written.replace("\\", "/")))
        return os.path.normpath(self.folder / path)
