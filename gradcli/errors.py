"""The one error that gradcli raises on purpose, and helpers for wording it."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Iterable, Sequence


class GradcliError(Exception):
    """gradcli could not do the job. The command line prints it and exits with status 2."""

    def __init__(self, message: str, help: str = "", details: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.help = help
        self.details = list(details)

    def __str__(self) -> str:
        lines = [self.message, *self.details]
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(lines)

    def at(self, where: str) -> GradcliError:
        """The same error, prefixed with the flag or line that caused it."""
        return GradcliError(f"{where}: {self.message}", self.help, self.details)


def require_package(name: str, extra: str, purpose: str) -> None:
    """Say what to install if an optional package is missing, without importing it."""
    if importlib.util.find_spec(name) is None:
        raise GradcliError(
            f"{purpose} needs {name}, which is not installed",
            f"run `pip install {name.lower()}`, or install gradcli with its `{extra}` extra",
        )


def suggest(word: str, known: Iterable[str]) -> str:
    """Offer the nearest known names, or list some where none is near."""
    names = list(dict.fromkeys(known))
    lowered = {name.lower(): name for name in names}
    if near := difflib.get_close_matches(word.lower(), lowered, n=3):
        return f"did you mean {listing([lowered[name] for name in near], last='or')}?"
    return f"choose from {listing(names, most=16, last='or')}" if names else ""


def listing(names: Sequence[str], most: int = 4, last: str = "and") -> str:
    """`a`, `b` and 3 more."""
    words = [f"`{name}`" for name in names[:most]]
    if len(names) > most:
        words.append(f"{len(names) - most} more")
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def numbered(noun: str, numbers: Sequence[object], most: int = 8) -> str:
    """A list such as "rank 0" or "ranks 0, 1 and 6 more". It is empty if there are no numbers."""
    if not numbers:
        return ""
    text = f"{noun if len(numbers) == 1 else noun + 's'} {', '.join(map(str, numbers[:most]))}"
    if len(numbers) > most:
        text += f" and {len(numbers) - most:,} more"
    return text


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
