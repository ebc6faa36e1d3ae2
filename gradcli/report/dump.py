"""Gradient tensors in a safetensors file beside a report.

The safetensors library writes from memory and reads by mapping the whole file. Here tensors are
streamed both ways, so that memory grows with neither the model nor the number of steps.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gradcli.errors import GradcliError
from gradcli.report.disk import replacing
from gradcli.report.model import Report

FORMAT = "gradcli-gradients"
VERSION = 1
PIECE = 1 << 20
MAX_HEADER = 100_000_000
DTYPES = {"F32": "<f4", "F64": "<f8"}


def dump_path(report: Path) -> Path:
    return report.with_suffix(".safetensors")


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The header of a safetensors file, and where its data starts."""
    with path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), MAX_HEADER)
        return json.loads(file.read(size)), 8 + size


def require_replaceable(path: Path) -> None:
    """The user names only the report, so what lies at `path` may well be their checkpoint."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path.is_file() and _read_header(path)[0]["__metadata__"]["format"] == FORMAT:
            return
    if os.path.lexists(path):
        raise GradcliError(
            f"--save-grads would overwrite {path}, which gradcli did not write",
            "give the report another name with --out",
        )


def _key(name: str, step: int) -> str:
    return f"{name}@{step}" if step else name


class DumpWriter:
    """The writer of a gradient file, which takes the tensors one at a time."""

    def __init__(self, folder: Path | None = None) -> None:
        self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (lives as long as this)
        self._header: dict[str, Any] = {}
        self._hash = hashlib.sha256()

    def add(self, name: str, step: int, array: Any) -> None:
        key, start = _key(name, step), self._spool.tell()
        data = array.reshape(-1).view("u1")
        try:
            self._spool.write(data)
        except OSError as error:
            raise GradcliError(
                f"cannot store the gradients: {error.strerror}", "free some space"
            ) from None
        self._hash.update(key.encode())
        self._hash.update(data)
        offsets = [start, start + array.nbytes]
        self._header[key] = {
            "dtype": f"F{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": offsets,
        }

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    @contextmanager
    def saving(self, path: Path) -> Iterator[None]:
        """The file takes its place when the block ends without an error."""
        metadata = {"format": FORMAT, "version": str(VERSION), "digest": self.digest}
        header = json.dumps({"__metadata__": metadata, **self._header}).encode()
        header += b" " * (-len(header) % 8)
        self._spool.seek(0)
        require_replaceable(path)  # again, since the model's own code has run meanwhile
        with replacing(path) as file:
            file.write(len(header).to_bytes(8, "little") + header)
            shutil.copyfileobj(self._spool, file)
            file.flush()
            yield


class Dump:
    """A saved gradient file, which is read in pieces."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path = path
        help = "write both again with --save-grads, or remove this file to compare statistics"
        try:
            self._header, self._start = _read_header(path)
            metadata = self._header.pop("__metadata__", {})
            end = max((entry["data_offsets"][1] for entry in self._header.values()), default=0)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise GradcliError(f"{path} is truncated, or is not a safetensors file", help) from None
        if metadata.get("format") == FORMAT and metadata.get("version") != str(VERSION):
            raise GradcliError(f"{path} is from a newer gradcli", "upgrade gradcli")
        if metadata.get("digest") != digest:
            raise GradcliError(f"{path} belongs to another report", help)
        if path.stat().st_size < self._start + end:
            raise GradcliError(f"{path} is truncated", help)
        if self._digest() != digest:
            raise GradcliError(
                f"{path} is damaged: its numbers are not those that were saved", help
            )

    def _digest(self) -> str:
        found = hashlib.sha256()
        with self.path.open("rb") as file:
            for key, entry in self._header.items():
                found.update(key.encode())
                start, end = entry["data_offsets"]
                file.seek(self._start + start)
                for offset in range(start, end, PIECE):
                    found.update(file.read(min(PIECE, end - offset)))
        return found.hexdigest()

    def pieces(self, name: str, step: int) -> Iterator[Any]:
        """One gradient, flattened, as float64 arrays of bounded size."""
        import numpy

        entry = self._header.get(_key(name, step))
        if entry is None:
            raise GradcliError(f"{self.path} has no gradient for `{name}` at step {step}")
        start, end = entry["data_offsets"]
        dtype = numpy.dtype(DTYPES[entry["dtype"]])
        with self.path.open("rb") as file:
            file.seek(self._start + start)
            for offset in range(start, end, PIECE * dtype.itemsize):
                data = file.read(min(PIECE * dtype.itemsize, end - offset))
                yield numpy.frombuffer(data, dtype).astype(numpy.float64)


class InMemory:
    """Gradients as arrays, to be read as a `Dump`'s are."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self.arrays = arrays

    def pieces(self, name: str, step: int) -> Iterator[Any]:
        flat = self.arrays[name].reshape(-1)
        return (flat[start : start + PIECE].astype("f8") for start in range(0, len(flat), PIECE))


def dump_beside(path: Path, report: Report) -> Dump | None:
    digest = report.source.get("gradients")
    return Dump(dump_path(path), digest) if digest and dump_path(path).exists() else None
