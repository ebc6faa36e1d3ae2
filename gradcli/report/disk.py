"""Read text however it was saved, and write files whole or not at all."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gradcli.errors import GradcliError, suggest

MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def require_file(path: Path) -> None:
    if path.is_dir():
        raise GradcliError(f"{path} is a folder", "name a file")
    if not path.exists():
        neighbours = [str(other) for other in sorted(path.parent.glob(f"*{path.suffix}"))]
        raise GradcliError(f"no such file: {path}", suggest(str(path), neighbours))


def read_text(path: Path, most: int = -1) -> str:
    require_file(path)
    try:
        with path.open("rb") as file:
            data = file.read(most)
    except OSError as error:
        raise GradcliError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for mark, name in MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError:
        return data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")


def _is_stream(path: Path) -> bool:
    """A device or a pipe, which renaming would replace."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _beside(path: Path) -> Path:
    return path.with_name(f".gradcli-{os.getpid()}.tmp")


def require_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise GradcliError(f"cannot write {path}: it is a folder", "name a file inside it")
        if not path.parent.is_dir():
            raise GradcliError(f"cannot write {path}: no folder {path.parent}", "create it first")
        if not _is_stream(path):
            _beside(path.resolve()).touch()
            _beside(path.resolve()).unlink()
    except OSError as error:
        raise GradcliError(
            f"cannot write {path}: {error.strerror}", "choose another path"
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    temporary = path if _is_stream(path) else _beside(path.resolve())
    try:
        with temporary.open("wb") as file:
            yield file
        if temporary != path:
            os.replace(temporary, path.resolve())
    except OSError as error:
        raise GradcliError(
            f"cannot write {path}: {error.strerror}", "choose another path"
        ) from None
    finally:
        if temporary != path:
            temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
