"""The results that the Python API returns: plain records that can render and save themselves."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from gradcli.errors import GradcliError, suggest
from gradcli.render import COMPARISON_FORMATS, FORMATS, SUFFIXES, render
from gradcli.render.view import View
from gradcli.report import comparison
from gradcli.report import model as records
from gradcli.report.disk import write_text

Allow = Sequence[str | Mapping[str, Any]]
Expect = Allow | Mapping[str, Any]


class _Rendered:
    """What both kinds of result can do."""

    _formats: Sequence[str] = FORMATS

    def render(self, format: str = "table") -> str:
        """Return the result in any of the command line's formats."""
        if format not in self._formats:
            raise GradcliError(f"unknown format `{format}`", suggest(format, self._formats))
        return render(cast(Any, self), format, View())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the suffix names."""
        path = Path(path)
        if path.suffix.lower() not in SUFFIXES:
            raise GradcliError(
                f"the suffix of {path} names no format", suggest(path.suffix, SUFFIXES)
            )
        write_text(path, self.render(SUFFIXES[path.suffix.lower()]))

    def __repr__(self) -> str:
        return self.render()


class Report(_Rendered, records.Report):
    """The gradients of each step, the findings, and what was not checked."""

    def _repr_html_(self) -> str:
        from gradcli.render.html import fragment

        return fragment(self, View())


class Comparison(_Rendered, comparison.Comparison):
    """Whether two models or two runs differ, in which gradients, and where they first do."""

    _formats = COMPARISON_FORMATS
