"""Which findings a user has accepted, and what the user expects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gradcli.errors import listing
from gradcli.report.names import matches


@dataclass(frozen=True)
class Allowance:
    """An entry of `allow`: the findings that the user has accepted, and why."""

    code: str | None = None
    parameters: tuple[str, ...] | None = None
    reason: str | None = None

    def __str__(self) -> str:
        return " for ".join(filter(None, [self.code, listing(self.parameters or ())]))

    def covers(self, code: str, names: list[str]) -> bool:
        named = self.parameters is None or any(matches(name, self.parameters) for name in names)
        return named and self.code in (None, code)


class Expectation(NamedTuple):
    """One `--expect`."""

    kind: str  # `trains`, `frozen`, `learns`, `independent` or `causal`
    glob: str = ""  # for the last two, a dimension

    @property
    def is_of_parameters(self) -> bool:
        return self.kind in ("trains", "frozen")

    @property
    def is_of_a_dimension(self) -> bool:
        return self.kind in ("independent", "causal")

    def __str__(self) -> str:
        return f"{self.kind}={self.glob}" if self.glob else self.kind


LEARNS = Expectation("learns")
