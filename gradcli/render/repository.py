"""Paths as code hosts want them: relative to the repository's root."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from gradcli.report.model import Finding, Location, Report


def _folders(report: Report) -> tuple[Path, Path]:
    folder = Path(str(report.source.get("cwd") or "."))
    folder = Path(os.path.abspath(folder if folder.is_dir() else "."))
    return folder, next((up for up in (folder, *folder.parents) if (up / ".git").exists()), folder)


def in_repository(report: Report, place: Location) -> Location | None:
    """None for a file outside it, or of an installed package."""
    folder, root = _folders(report)
    file = Path(os.path.abspath(folder / place.file))
    if not file.is_relative_to(root):
        return None
    inside = file.relative_to(root)
    installed = {"site-packages", "dist-packages"}.intersection(inside.parts)
    return None if installed else replace(place, file=inside.as_posix())


def anchor(report: Report, found: Finding) -> Location:
    """A code host drops a finding with no place in the repository. So the nearest one stands in."""
    folder, root = _folders(report)
    named = (found.spec, *(report.source.get(key) for key in ("spec_file", "model", "script")))
    words = (word for text in named for word in re.split(r"[:, ]", str(text or "")))
    files = [word for word in words if word and os.path.isfile(folder / word)]
    files += [
        str(root / name) for name in ("pyproject.toml", "README.md") if (root / name).is_file()
    ]
    places = [found.location, found.caller, *found.related, *(Location(file, 1) for file in files)]
    inside = (in_repository(report, place) for place in places if place)
    return next(filter(None, inside), Location(".", 1))


def elsewhere(report: Report, found: Finding) -> list[str]:
    """A line for the finding's own place, if that is outside the repository."""
    place = found.location
    if place is None or in_repository(report, place):
        return []
    short = re.split(r"(?:site|dist)-packages[/\\]", place.file)[-1]
    return [f"at {short}:{place.line}: {place.source.strip()}"]
