"""Paths as code hosts want them: relative to the repository's root."""

from __future__ import annotations

import os
from pathlib import Path

from gradcli.report.model import Location, Report


def repository_path(report: Report, place: Location) -> Path:
    """Absolute only for a file outside the repository, such as a library's."""
    folder = Path(str(report.source.get("cwd") or "."))
    folder = folder if folder.is_dir() else Path.cwd()
    file = Path(os.path.abspath(folder / place.file))
    root = next((up for up in (folder, *folder.parents) if (up / ".git").exists()), folder)
    return file.relative_to(root) if file.is_relative_to(root) else file
