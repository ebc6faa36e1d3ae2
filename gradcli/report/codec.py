"""Reports to strict JSON and back."""

from __future__ import annotations

import json
import math
import types
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from gradcli.errors import GradcliError
from gradcli.report.disk import read_text
from gradcli.report.model import Report

FORMAT = "gradcli-report"
VERSION = 1
LARGE = 1 << 25  # bytes; a larger file is read only if it starts as a report does
OMITTED_WHEN_EMPTY = {
    "values",
    "label",
    "cell",
    "shard",
    "shard_norm",
    "ranks",
    "samples",
    "allowed",
    "caller",
    "last_step",
    "spec",
    "overflowed",
    "terms",
    "note",
    "loop",
    "curve",
    "segments",
    "runs",
    "learning",
}


def to_data(value: Any) -> Any:
    """Plain JSON data, with a non-finite number as its name."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, dict):
        return {str(key): to_data(item) for key, item in value.items()}
    if is_dataclass(value):
        return {
            name: to_data(item)
            for name, item in vars(value).items()
            if name not in OMITTED_WHEN_EMPTY or not (item is False or item in (None, "", []))
        }
    return str(value)


def dumps(data: Any) -> str:
    return json.dumps(to_data(data), indent=1, allow_nan=False) + "\n"


def report_data(report: Report) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **to_data(report)}


def load_report(path: Path) -> Report:
    remake = "write one with `gradcli inspect MODEL --out report.json`"
    if path.is_file() and path.stat().st_size > LARGE:
        with path.open("rb") as file:
            if FORMAT.encode() not in file.read(1024).replace(b"\0", b""):
                raise GradcliError(f"{path} is not a gradcli report", remake)
    text = read_text(path)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        start = "".join(text[:200].split())
        if FORMAT in text[:200] or f'{{"format":"{FORMAT}'.startswith(start):
            raise GradcliError(f"{path} is truncated: its JSON is incomplete", remake) from None
        raise GradcliError(f"{path} is not a gradcli report: it is not JSON", remake) from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise GradcliError(f"{path} is not a gradcli report", remake)
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise GradcliError(f"{path} is damaged: it has no format version", remake)
    if version > VERSION:
        raise GradcliError(
            f"{path} is from a newer gradcli (format version {version})",
            "upgrade gradcli",
        )
    try:
        report: Report = decode(Report, data, "report")
    except ValueError as error:
        raise GradcliError(f"{path} is damaged: {error}", remake) from None
    return report


_hints = cache(get_type_hints)


def decode(kind: Any, data: Any, where: str = "") -> Any:
    """Build `kind` from JSON data. Fields that it does not know are passed over."""
    if kind is Any or type(data) is kind:
        return data
    origin = get_origin(kind)
    if origin is dict and isinstance(data, dict):
        return {k: decode(get_args(kind)[1], item, f"{where}.{k}") for k, item in data.items()}
    if origin in (Union, types.UnionType):
        plain = data is None or type(data) in get_args(kind)
        return data if plain else decode(get_args(kind)[0], data, where)
    if origin is Literal and data in get_args(kind):
        return data
    if origin is list and isinstance(data, list):
        return [decode(get_args(kind)[0], item, f"{where}[{i}]") for i, item in enumerate(data)]
    if kind is float and (type(data) is int or data in ("nan", "inf", "-inf")):
        return float(data)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        for entry in fields(kind):
            if entry.name not in data and entry.default is entry.default_factory is MISSING:
                raise ValueError(f"{where} has no `{entry.name}`")
        known = _hints(kind).items()
        return kind(**{k: decode(hint, data[k], f"{where}.{k}") for k, hint in known if k in data})
    raise ValueError(f"{where} holds {str(data)[:40]!r}")
