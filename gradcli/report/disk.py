"""Read text however it was saved, and write files whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gradcli.errors import GradcliError, suggest

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def require_file(path: Path) -> None:
    if path.is_dir():
        raise GradcliError(f"{path} is a folder", "name a file")
    if not path.exists():
        neighbours = [str(other) for other in sorted(path.parent.glob(f"*{path.suffix}"))]
        raise GradcliError(f"no such file: {path}", suggest(str(path), neighbours))


def read_text(path: Path) -> str:
    from charset_normalizer import from_path

    require_file(path)
    try:
        found = from_path(path, threshold=1.0, cp_isolation=ENCODINGS, preemptive_behaviour=False)
    except OSError as error:
        raise GradcliError(f"cannot read {path}: {error.strerror}") from None
    if not found:
        raise GradcliError(f"{path} is not text in a known encoding", "save it as UTF-8")
    return str(found.best())


def is_stream(path: Path) -> bool:
    """A device or a pipe, which renaming would replace."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _beside(path: Path) -> Path:
    return path.with_name(f".gradcli-{os.getpid()}{path.suffix}.tmp")


def require_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise GradcliError(f"cannot write {path}: it is a folder", "name a file inside it")
        if not path.parent.is_dir():
            raise GradcliError(f"cannot write {path}: no folder {path.parent}", "create it first")
        if not is_stream(path):
            _beside(path.resolve()).touch()
            _beside(path.resolve()).unlink()
    except OSError as error:
        raise GradcliError(
            f"cannot write {path}: {error.strerror}", "choose another path"
        ) from None


@contextmanager
def replaced_by(path: Path) -> Iterator[Path]:
    """The name for a file that takes the place of `path` once it is whole."""
    temporary = path if is_stream(path) else _beside(path.resolve())
    try:
        yield temporary
        if temporary != path:
            os.replace(temporary, path.resolve())
    except OSError as error:
        raise GradcliError(
            f"cannot write {path}: {error.strerror}", "choose another path"
        ) from None
    finally:
        if temporary != path:
            temporary.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    with replaced_by(path) as temporary, temporary.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
