"""The `[NAME=]SHAPE[:DTYPE][:LOW..HIGH]` language."""

from __future__ import annotations

import math
import re
from typing import Any

from gradcli.errors import GradcliError, suggest
from gradcli.spec.model import TensorSpec

FORM = "write SHAPE[:DTYPE][:LOW..HIGH], such as 4x8 or 4x8:int64:0..10"
MAX_DIMENSIONS = 32

INTEGERS = {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)}
INTEGERS["uint8"] = (0, 256)
FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "boolean": "bool",
}


def split_name(text: str) -> tuple[str | None, str]:
    name, equals, rest = text.partition("=")
    if not equals:
        return None, text
    if not name.strip().isidentifier():
        raise GradcliError(f"`{name}` is not an argument name", "write NAME=SHAPE, as in mask=4x8")
    return name.strip(), rest


def parse_tensor(text: str) -> TensorSpec:
    head, *options = (part.strip() for part in text.split(":"))
    ranges = [option for option in options if not option[:1].isalpha()]
    dtypes = [option for option in options if option[:1].isalpha()]
    if len(ranges) > 1 or len(dtypes) > 1:
        raise GradcliError(f"`{text}` has too many parts", FORM)
    return checked(
        TensorSpec(
            shape=parse_shape(head),
            dtype=parse_dtype(dtypes[0]) if dtypes else None,
            range=parse_range(ranges[0]) if ranges else None,
        )
    )


def parse_shape(written: Any) -> tuple[int, ...]:
    text = str(written).strip().lower()
    if text in ("scalar", "()", "[]"):
        return ()
    bare = text.removeprefix("torch.size").strip("()[] ").rstrip(",")
    if re.search(r"[x×*]", bare) and (grouped := re.search(r"[0-9]+(,[0-9]+)+", bare)):
        raise GradcliError(
            f"`{written}` is ambiguous: a comma may part two sizes, or the thousands of one",
            f"write {grouped[0].replace(',', '')} or {grouped[0].replace(',', 'x')}",
        )
    sizes = re.split(r"\s*[x×*,]\s*|\s+", bare)
    for size in sizes:
        if not re.fullmatch(r"[0-9]{1,18}", size):
            problem = (
                f"`{size}` is not a whole number of 0 or more" if size else "a size is missing"
            )
            raise GradcliError(f"`{written}` is not a shape: {problem}", FORM)
    if len(sizes) > MAX_DIMENSIONS:
        raise GradcliError(f"a shape may have {MAX_DIMENSIONS} dimensions, not {len(sizes)}", FORM)
    return tuple(map(int, sizes))


def parse_dtype(written: Any) -> str:
    name = str(written).strip().lower().removeprefix("torch.")
    name = ALIASES.get(name, name)
    known = [*FLOATS, *INTEGERS, "bool"]
    if name not in known:
        raise GradcliError(f"unknown dtype `{written}`", suggest(name, [*known, *ALIASES]))
    return name


def parse_range(written: Any) -> tuple[float, float]:
    ends = written if isinstance(written, list) else str(written).split("..")
    try:
        low, high = (_number(str(end).strip()) for end in ends)
    except ValueError:
        raise GradcliError(f"`{written}` is not a range", "write LOW..HIGH, as in 0..10") from None
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise GradcliError(
            f"the range {low}..{high} is empty or endless",
            "HIGH is left out, so it must be above LOW: 0..10 means 0 to 9",
        )
    return low, high


def _number(text: str) -> float:
    return int(text) if re.fullmatch(r"[-+]?[0-9]{1,30}", text) else float(text)


def checked(tensor: TensorSpec) -> TensorSpec:
    """Refuse options that contradict each other."""
    dtype = tensor.dtype
    if tensor.requires_grad and dtype not in (None, *FLOATS):
        raise GradcliError(f"a tensor of {dtype} cannot require a gradient", "use a float dtype")
    if tensor.range is None:
        return tensor
    if tensor.shape is None or dtype == "bool":
        raise GradcliError("a range applies only to random numbers", "remove the range")
    if dtype in INTEGERS:
        (low, high), (least, most) = tensor.range, INTEGERS[dtype]
        if low != int(low) or high != int(high) or low < least or high > min(most, 2**63 - 1):
            raise GradcliError(
                f"the range {low}..{high} does not fit {dtype}",
                f"use whole numbers within {least}..{min(most, 2**63 - 1)}",
            )
    return tensor
