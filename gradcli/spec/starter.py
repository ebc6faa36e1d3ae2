"""The spec that `gradcli init` writes. The model's file is read, and never run."""

from __future__ import annotations

import ast
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from gradcli.errors import GradcliError, suggest
from gradcli.report.disk import require_file
from gradcli.spec.model import Spec

EXAMPLES = {
    "args": ("{hidden: 16}", "passed to the class or factory"),
    "weights": ("last.pt", "a checkpoint, or a torchvision weights name"),
    "inputs": ("[2x3x64x64]", "SHAPE[:DTYPE][:LOW..HIGH]; a mapping gives keywords"),
    "batch": ("data.py:loader", "real data, in place of inputs and target"),
    "target": ("4:int64:0..10", "what the loss compares the output with"),
    "output": ("logits", "the part of the output that the loss reads"),
    "loss": ("auto", "or sum, mean, mse, l1, cross_entropy, bce, FILE.py:FN"),
    "seed": ("0", "for torch, NumPy and random"),
    "device": ("cpu", "or cuda, mps, auto, meta"),
    "mode": ("train", "or eval"),
    "autocast": ("bfloat16", "or float16"),
    "optimizer": ("{name: adam, lr: 1e-3}", "for --steps"),
    "watch": ("[hidden]", "variables or modules whose gradients to show"),
    "allow": ('[{code: unused, parameters: "aux.*", reason: fine-tuning only}]', ""),
}


def starter(spec: Spec, folder: Path) -> str:
    given = {key: value for key, value in spec.to_data().items() if value != getattr(Spec(), key)}
    constructor, forward = _signatures(spec)
    lines = ["# A gradcli spec. Paths are relative to this file, and flags override it."]
    lines.append(f"model: {_yaml(_moved(given.pop('model'), folder))}")
    if missing := {name: each for name, each in constructor.items() if name not in spec.args}:
        blanks = "; replace each null" if "null" in _yaml(list(missing.values())) else ""
        lines.append(f"args:  # the model needs these{blanks}")
        for name, value in (given.pop("args", {}) | missing).items():
            lines.append(f"  {name}: {_yaml(value)}")
    if spec.source == "python" and not given.keys() & {"inputs", "batch"}:
        lines.append(
            "inputs:  # replace these shapes: SHAPE[:DTYPE][:LOW..HIGH], as in 4x16:int64:0..100"
        )
        lines += [f"  - 4x8  # {name}" for name in forward or ["the first argument"]]
    lines += [
        f"{key}: {_yaml(_moved(value, folder) if key != 'args' else value)}"
        for key, value in given.items()
    ]
    used = {line.partition(":")[0] for line in lines}
    for key, (example, comment) in EXAMPLES.items():
        if key not in used:
            lines.append(f"# {key}: {example}".ljust(26) + (f"  # {comment}" if comment else ""))
    return "\n".join(lines) + "\n"


def _yaml(value: Any) -> str:
    text = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, width=1 << 20, allow_unicode=True
    )
    plain = isinstance(value, str) and re.fullmatch(r"[\w./][\w./:-]*\w", value)
    return str(value) if plain else text.strip()[1:-1]


def _moved(value: Any, folder: Path) -> Any:
    """The same files, as seen from the spec's folder."""
    if isinstance(value, list):
        return [_moved(item, folder) for item in value]
    if isinstance(value, dict):
        return {key: _moved(item, folder) for key, item in value.items()}
    match = isinstance(value, str) and re.fullmatch(r"(fn:|hf:|timm:)?([^:]+)(:.*)?", value)
    if match and (match[1] or "." in match[2]) and Path(match[2]).exists():
        return (match[1] or "") + os.path.relpath(match[2], folder) + (match[3] or "")
    return value


def _signatures(spec: Spec) -> tuple[dict[str, Any], list[str]]:
    """What the constructor needs, with values to start from, and what `forward` does."""
    match = re.fullmatch(r"(?:fn:)?(.+\.py)(?::(\w+))?", spec.model)
    if not match:
        return {}, []
    require_file(Path(match[1]))
    body: list[ast.stmt] = []
    with suppress(SyntaxError, ValueError):
        body = ast.parse(Path(match[1]).read_bytes()).body
    defined = {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    if (
        match[2]
        and body
        and not re.search(rf"\b{match[2]}\b|import \*", "\n".join(map(ast.unparse, body)))
    ):
        raise GradcliError(f"{match[1]} has no `{match[2]}`", suggest(match[2], defined))
    classes = [node for node in defined.values() if isinstance(node, ast.ClassDef)]
    node = defined.get(match[2]) if match[2] else classes[0] if len(classes) == 1 else None
    if isinstance(node, ast.FunctionDef):
        is_plain = spec.model.startswith("fn:")
        return ({}, list(_required(node))) if is_plain else (_blanks(node, defined), [])
    methods = {m.name: m for m in (node.body if node else ()) if isinstance(m, ast.FunctionDef)}
    init, forward = methods.get("__init__"), methods.get("forward")
    return _blanks(init, defined) if init else {}, list(_required(forward)) if forward else []


def _blanks(function: ast.FunctionDef, defined: dict[str, Any]) -> dict[str, Any]:
    """A config class of the same file shows its fields that have no default."""

    def blank(annotation: ast.expr | None) -> Any:
        name = ast.unparse(annotation).strip("'\"") if annotation else "int"
        if not isinstance(kind := defined.get(name), ast.ClassDef):
            return {} if name.endswith("Config") else None
        fields = (each for each in kind.body if isinstance(each, ast.AnnAssign) and not each.value)
        return {ast.unparse(each.target): None for each in fields}

    return {name: blank(annotation) for name, annotation in _required(function).items()}


def _required(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    given = function.args
    positional = given.posonlyargs + given.args
    needed = positional[: len(positional) - len(given.defaults)]
    needed += [each for each, default in zip(given.kwonlyargs, given.kw_defaults) if not default]
    return {each.arg: each.annotation for each in needed if each.arg != "self"}
