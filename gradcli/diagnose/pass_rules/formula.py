"""Write out what a term computed, as short as a paper would."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.errors import shape_text
from gradcli.facts import ops
from gradcli.facts.trace import TENSOR, Value, reach

INFIX = {
    **{"gt": (">", 0), "lt": ("<", 0), "ge": (">=", 0), "le": ("<=", 0)},
    **{"eq": ("==", 0), "ne": ("!=", 0)},
    **{"add": ("+", 1), "radd": ("+", 1), "sub": ("-", 1), "rsub": ("-", 1)},
    **{"mul": ("*", 2), "rmul": ("*", 2), "div": ("/", 2), "rdiv": ("/", 2), "matmul": ("@", 2)},
    **{"pow": ("^", 4), "rpow": ("^", 4), "and": ("&", 2), "or": ("|", 1)},
}
ATOM = 5
SPELT_OUT = {"mse_loss": "square", "l1_loss": "abs"}
SHORT = {
    "binary_cross_entropy_with_logits": "bce_logits",
    "binary_cross_entropy": "bce",
    "linalg_vector_norm": "norm",
    "linalg_norm": "norm",
    "minimum": "min",
    "maximum": "max",
}
TELLING = ("dim", "min", "max", "k", "label_smoothing")
"""The keyword arguments that are shown."""

TAKES_DIM_SECOND = (ops.SUMS | ops.SPREADS).union(
    "max min amax amin argmax argmin median sort prod cumsum cumprod logsumexp".split(),
    "softmax log_softmax cat stack".split(),
)

MOST_VALUES, SHARED_LENGTH, DATA_LENGTH = 150, 24, 40
ONE_BREATH = 150  # a longer formula is written in steps, by the user's variables
PIECES = ("chunk", "split", "unbind", "tensor_split")


class Text(NamedTuple):
    """A piece of a formula, with how tightly its outermost operator binds."""

    text: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def formula(flow: Flow, term: Value, names: Mapping[Value, str]) -> str:
    """`names` are those of parameters, buffers and inputs."""
    whole = _Writer(flow, names, in_steps=False).write(term)
    if len(whole) <= ONE_BREATH:
        return whole
    return _Writer(flow, names, in_steps=True).write(term)


class _Writer:
    """The writer of one formula, which remembers the parts that it has named."""

    def __init__(self, flow: Flow, names: Mapping[Value, str], in_steps: bool) -> None:
        self.flow, self.names, self.in_steps = flow, names, in_steps
        self.texts: dict[Value, Text] = {}
        self.defined: dict[str, str] = {}

    def write(self, term: Value) -> str:
        calls = [
            v.returned for v in reach([term], self.operands) if v.returned and v not in self.names
        ]
        paths = Counter(path for path, _ in {(call.path, call.arguments) for call in calls})
        self.repeated = {path for path, number in paths.items() if number > 1}
        values = list(reach([term], self.shown))
        uses = Counter(source for value in values for source in self.shown(value))
        for value in sorted(values[:MOST_VALUES], key=lambda each: each.time):
            text = self.text(value)
            if (
                value is not term
                and len(text.text) > DATA_LENGTH
                and not self.flow.has_history(value)
            ):
                text = Text(self.name(value) or f"data[{shape_text(value.shape)}]")
            elif value is not term and self.stands_alone(value, text, uses[value]):
                text = Text(self.define(value, text.text))
            self.texts[value] = text
        parts = [self.texts[term].text]
        for name, meaning in reversed(self.defined.items()):  # but not what was left out as data
            if any(
                re.search(rf"(?<![\w.]){re.escape(name)}(?![\w(]|\.(?!T\b))", part)
                for part in parts
            ):
                parts.append(f"{name} = {meaning}")
        return parts[0] + (", where " + "; ".join(parts[1:]) if parts[1:] else "")

    def stands_alone(self, value: Value, text: Text, uses: int) -> bool:
        if value.kind in PIECES and self.operands(value):
            return True
        if text.text == self.name(value):
            return False
        return len(text.text) > SHARED_LENGTH and (
            uses > 1 or (self.in_steps and bool(value.variables))
        )

    def name(self, value: Value) -> str:
        return self.names.get(value) or next(iter(value.variables), "")

    def define(self, value: Value, text: str) -> str:
        name = self.name(value)
        name = name if name and name not in self.defined else f"_{len(self.defined) + 1}"
        self.defined[name] = text
        return name

    def operands(self, value: Value) -> list[Value]:
        given = not self.flow.has_history(value) and value.variables and not value.in_loss
        if value in self.names or value.returned or given or self.is_state(value):
            return []
        if value.helper:  # all that `log_prob` or `kl_divergence` did is one call
            inside = reach([value], lambda v: v.sources if v.helper else ())
            return sorted((v for v in inside if not v.helper), key=lambda each: each.time)
        return list(value.sources[:-1] if value.opaque and value.inner else value.sources)

    def is_state(self, value: Value) -> bool:
        """It comes from an earlier step, as a queue does, even if it has been written to since."""
        trace = self.flow.trace
        while not value.requires_grad and value.sources and ops.writes_first_argument(value.op):
            if value.time < trace.since:
                break
            value = value.sources[0]
        return value.time < (trace.start if value.requires_grad else trace.since)

    def shown(self, value: Value) -> list[Value]:
        call = value.returned
        return list(call.arguments) if call and call.path in self.repeated else self.operands(value)

    def of(self, value: Value) -> Text:
        return self.texts.get(value) or Text(self.name(value) or "...")

    def text(self, value: Value) -> Text:
        operands = self.shown(value)
        if call := value.returned:
            given = ", ".join(self.of(each).text for each in operands)
            called = f"{call.path}({given if len(given) < DATA_LENGTH else '...'}){call.part}"
            return Text(
                f"detach({called})" if not value.requires_grad and call.gradients_off else called
            )
        if not operands:
            kept = self.is_state(value) and value.size > 1 and f"data[{shape_text(value.shape)}]"
            return Text(self.name(value) or kept or _unnamed(value))
        text = self.op(value, operands)
        stops = value.cut in ("detached", "no-grad") or value.op in ("detach", "data")
        hidden = value.op not in ("detach", "data") or self.flow.has_history(value)
        if stops and hidden and not text.text.startswith("detach("):
            return Text(f"detach({text.text})")
        return text

    def op(self, value: Value, operands: list[Value]) -> Text:
        kind, parts = value.kind, [self.of(each) for each in operands]
        if value.helper:
            return Text(f"{value.helper}({', '.join(dict.fromkeys(p.text for p in parts))})")
        copies = kind in ops.KEEPS_NUMBERS or value.op in ops.COPIES - {"autograd.grad"}
        if (copies or kind in ("expand", "expand_as", "item", "checkpoint", "")) and len(
            parts
        ) == 1:
            return parts[0]
        shapes = {each.shape for each in operands if each.size > 1}
        if len(shapes) > 1 and (kind in ops.BROADCASTS | ops.BROADCAST_LOSSES | ops.COMPARISONS):
            parts = [
                Text(f"{p.within(ATOM)}[{shape_text(v.shape)}]") if v.size > 1 else p
                for p, v in zip(parts, operands)
            ]
        grown = ""
        if len(shapes) > 1 and kind in ops.BROADCASTS and value.shape not in shapes:
            grown = f"[{shape_text(value.shape)}]"
        arguments = _arguments(value, parts)
        if kind in ("add", "radd") and value.number == 0:
            return parts[0]
        if kind in INFIX and len(arguments) == 2:
            text = _infix(kind, *arguments)
            return Text(text.within(ATOM) + grown) if grown else text
        if kind in INFIX and len(parts) == 1:
            return parts[0]
        if kind == "neg":
            return Text("-" + parts[0].within(2), 2)
        if kind == "getitem" and len(arguments) == 2:
            only_axes = value.size == operands[0].size
            return parts[0] if only_axes else Text(f"{parts[0].within(ATOM)}[{arguments[1].text}]")
        if kind in PIECES:
            pieces = [v for v in self.flow.consumers[operands[0]] if v.op == value.op]
            alike = [v for v in pieces if v.stack == value.stack]
            grown = f"[{alike.index(value)}]" if value in alike else ""
        if kind in ("t", "T", "mT"):
            return Text(f"{parts[0].within(ATOM)}.T")
        if kind in ops.LOSSES:
            return _loss(value, parts)
        if kind in ops.JOINS and len(parts) > 3:
            return Text(f"{kind}({parts[0].text}, ... {len(parts)} in all)")
        return Text(f"{SHORT.get(kind, kind)}({', '.join(each.text for each in arguments)}){grown}")


def _unnamed(value: Value) -> str:
    if value.size == 1 and value.numbers and not value.requires_grad and not value.random:
        return f"{value.numbers[0]:.4g}"
    return "noise" if value.random else f"{value.kind or 'tensor'}[{shape_text(value.shape)}]"


def _infix(kind: str, left: Text, right: Text) -> Text:
    sign, binding = INFIX[kind]
    number = re.fullmatch(r"[-\d.e+]+", right.text)
    if kind in ("rsub", "rdiv", "rpow") or (number and sign == "*"):
        left, right = right, left
    if sign == "^":
        return Text(f"{left.within(ATOM)}^{right.within(ATOM)}", binding)
    return Text(f"{left.within(binding)} {sign} {right.within(binding + (sign in '-/@'))}", binding)


def _loss(value: Value, parts: list[Text]) -> Text:
    if value.kind in SPELT_OUT and len(parts) == 2:
        text = f"{SPELT_OUT[value.kind]}({_infix('sub', *parts).text})"
    else:
        name = SHORT.get(value.kind, value.kind.removesuffix("_loss"))
        text = f"{name}({', '.join(each.text for each in parts)})"
    reduction = value.option("reduction", "mean")
    return Text(text if reduction == "none" else f"{reduction}({text})")


def _arguments(value: Value, parts: list[Text]) -> list[Text]:
    """The op's arguments in their order, with the texts of those that are tensors."""
    tensors = iter(parts)

    def written(argument: Any) -> Text:
        if argument is TENSOR:
            return next(tensors, Text(""))
        if isinstance(argument, tuple):
            return Text(", ".join(written(each).text for each in argument))
        if isinstance(argument, slice):
            ends = (argument.start, argument.stop, *filter(None, [argument.step]))
            return Text(":".join("" if end is None else written(end).text for end in ends))
        text = f"{argument:.4g}" if isinstance(argument, float) else str(argument)
        return Text("..." if argument is ... else text, 2 if text.startswith("-") else ATOM)

    positional, keywords = value.arguments
    found = [
        written(each) for each in positional if not isinstance(each, bool) and each is not None
    ]
    if value.kind in TAKES_DIM_SECOND and len(found) > 1 and positional[1] is not TENSOR:
        found[1] = Text(f"dim={found[1].text}")
    for key, each in keywords.items():
        if each is TENSOR or (key in TELLING and each is not None):
            found.append(Text(f"{key}={written(each).text}"))
    return [each for each in (*found, *tensors) if each.text]
