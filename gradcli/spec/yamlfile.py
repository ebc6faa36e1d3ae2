"""Read YAML into plain data that remembers its lines.

PyYAML follows YAML 1.1, where `1e-3` is text, `0x10` is 16, `1:30` is 90 and `off` is false.
Each of those misreads a spec, so PyYAML only parses, and scalars are typed here.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from gradcli.errors import GradcliError
from gradcli.report.disk import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 200_000

WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,99}")
FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
NON_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)


class Mapping(dict[str, Any]):
    """A YAML mapping that knows the line of each key."""

    lines: dict[Any, int]


class Sequence(list[Any]):
    """A YAML list that knows the line of each item."""

    lines: dict[Any, int]


class _Refused(yaml.MarkedYAMLError):
    """The error for YAML that is valid, and that a spec may not contain."""

    def __init__(self, mark: Any, problem: str, help: str) -> None:
        super().__init__(problem=problem, problem_mark=mark, note=help)


def _too_deep(mark: Any) -> _Refused:
    help = "flatten it, and check for an alias that contains itself"
    return _Refused(mark, f"nested more than {MAX_DEPTH} levels deep", help)


class _Parser(yaml.BaseLoader):
    """A YAML parser with a limit on depth."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _too_deep(self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Builder:
    """The builder of plain data from YAML nodes, with a limit on size."""

    def __init__(self) -> None:
        self.nodes = 0

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        self.nodes += 1
        if depth > MAX_DEPTH:
            raise _too_deep(node.start_mark)
        if self.nodes > MAX_NODES:
            problem = f"more than {MAX_NODES:,} values once aliases are expanded"
            raise _Refused(node.start_mark, problem, "keep large data in a `{file: ...}` input")
        if not re.fullmatch(r"tag:yaml.org,2002:(str|seq|map|int|float|bool|null)", node.tag):
            raise _Refused(node.start_mark, f"unsupported tag `{node.tag}`", "write plain values")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, depth)
        nodes = _with_tuples_whole(node.value)
        items = Sequence(self.build(item, depth + 1) for item in nodes)
        items.lines = {index: item.start_mark.line + 1 for index, item in enumerate(nodes)}
        return items

    def mapping(self, node: yaml.Node, depth: int) -> Mapping:
        result = Mapping()
        result.lines = {}
        for key_node, value_node in node.value:
            key, mark = key_node.value, key_node.start_mark
            if not isinstance(key, str):
                raise _Refused(mark, "a key must be a name", "check the brackets and quotes")
            if key in result.lines:
                problem = f"duplicate key `{key}`, first given on line {result.lines[key]}"
                raise _Refused(mark, problem, "keep one of them")
            result[key] = self.build(value_node, depth + 1)
            result.lines[key] = mark.line + 1
        merged = result.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, Mapping):
                raise _Refused(node.start_mark, "`<<` merges only mappings", "give it a mapping")
            for key in other.keys() - result.keys():
                result[key], result.lines[key] = other[key], other.lines[key]
        return result


def _with_tuples_whole(nodes: list[yaml.Node]) -> list[yaml.Node]:
    """YAML reads `[(4, 8)]` as the two items `(4` and `8)`."""
    whole: list[yaml.Node] = []
    for node in nodes:
        last = whole[-1] if whole else None
        plain = all(isinstance(each, yaml.ScalarNode) and not each.style for each in (last, node))
        if last and plain and last.value.count("(") > last.value.count(")"):
            whole[-1] = yaml.ScalarNode(last.tag, f"{last.value}, {node.value}", last.start_mark)
        else:
            whole.append(node)
    return whole


def _scalar(text: str) -> Any:
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    if text == "None":
        return None
    if INTEGER.fullmatch(text):
        return int(text)
    if NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if FLOAT.fullmatch(text) else text


def parse_yaml(text: str, origin: str) -> Any:
    try:
        documents = [node for node in yaml.compose_all(text, Loader=_Parser) if node.value != ""]
        if len(documents) > 1:
            raise _Refused(documents[1].start_mark, "a second document", "keep one spec per file")
        return _Builder().build(documents[0]) if documents else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        where = f"{origin}:{line + 1}"
        if "'\\t'" in str(error.problem):
            raise GradcliError(f"{where}: a tab, which YAML forbids here", "use spaces") from None
        help = error.note or "check the indentation, brackets and quotes around this line"
        raise GradcliError(f"{where}: {error.problem}", help) from None
    except yaml.YAMLError:
        raise GradcliError(f"{origin} holds control characters", "save it as plain text") from None


def read_yaml(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise GradcliError(
            f"{path} is larger than the 1 MiB limit for a spec",
            "keep large data in a `{file: ...}` input",
        )
    # As pasted from a web page or a chat: no-break spaces, and a code fence around it.
    text = re.sub(r"(?m)^```\w*[ \t]*(?=\r?$)", "", read_text(path))
    return parse_yaml(text.replace("\u00a0", " "), str(path))
