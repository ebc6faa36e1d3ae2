"""`--terms`: take the loss apart before its backward pass, and measure each part."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from gradcli.diagnose.pass_rules.flow import Flow
from gradcli.diagnose.pass_rules.formula import formula
from gradcli.diagnose.pass_rules.terms import Term, core, split
from gradcli.experiment.per_term_grads import TermGradients
from gradcli.experiment.run import NotReplayable
from gradcli.facts.stacks import location, site
from gradcli.facts.trace import Trace, Value, differentiated, reach
from gradcli.report.model import TermRow
from gradcli.report.names import common_module, parent
from gradcli.runtime import private
from gradcli.trace.recorder import Recorder

MOST_ALIKE = 12  # terms from one line, beyond which they are one row whatever their names
MOST_COMPARED = 64  # and whatever their formulas
MOST_ROWS = 24


class TermKey(NamedTuple):
    """What a replay needs in order to find a term's row."""

    row: Hashable
    total: float  # the term's value, without its factor


class TermMeter:
    """Its rows add up over the backward passes of one update."""

    def __init__(self, recorder: Recorder, in_replay: bool) -> None:
        """Outside a replay, a term is left alone if a further backward pass could leave a mark."""
        self.recorder, self.in_replay = recorder, in_replay
        self.gradients = TermGradients(owns_gradients=in_replay)
        self.rows: dict[Hashable, TermRow] = {}
        self.keys: list[list[TermKey]] = []  # for each pass, of each term that has a graph

    def measure(
        self,
        trace: Trace,
        tensors: Mapping[str, Tensor],
        scale: float = 1.0,
        obstacle: str = "",
    ) -> list[TermRow]:
        """`tensors` are the parameters and buffers, and `scale` is a factor that float16 needs.

        Outside a replay, the loss already holds that factor.
        """
        known, flow = self.recorder.tracer.known, Flow(trace, reads_scalars=True)
        names = {
            value: name for name, t in tensors.items() if (value := known.get(t))
        } | trace.inputs
        for value, name in trace.outputs.items():
            field = name.rpartition(".")[2]
            if value.size == 1 and field != name and field.isidentifier():
                value.variables = (field, *value.variables)
        parameters = {n: t for n, t in tensors.items() if t.requires_grad and t.is_leaf}
        whole = 1.0 if self.in_replay else scale
        terms = [
            replace(t, factor=t.factor / whole) for r in trace.roots for t in split(flow, r, True)
        ]
        groups = _grouped(flow, terms, names)
        key_of = {id(term): key for key, group in groups.items() for term in group}
        self.keys.append([TermKey(key_of.get(id(t)), _total(t)) for t in terms if _has_graph(t)])
        taken: list[str] = []
        for key, group in groups.items():
            row = _row(flow, group, names)
            if namesakes := sum(each.partition(" #")[0] == row.name for each in taken):
                row.name += f" #{namesakes + 1}"
            taken.append(row.name)
            if earlier := self.rows.get(key):
                row.value = None if row.value is None else row.value + (earlier.value or 0.0)
            self.rows[key] = row
            live = list(filter(_has_graph, group))
            row.note = (obstacle or self._obstacle(live, parameters)) if live else ""
            if live and not row.note and parameters:
                row.note = self._differentiate(key, live, parameters, scale)
        return self.finished(parameters)

    def measure_again(
        self, trace: Trace, keys: Sequence[TermKey], parameters: Mapping[str, Tensor], scale: float
    ) -> None:
        """In the replay of a pass: differentiate its terms for the rows that they had in the run.

        A replay has none of the script's variables, which name the terms and so group them.
        """
        flow = Flow(trace, reads_scalars=True)
        terms = [term for root in trace.roots for term in split(flow, root, True)]
        terms = [replace(term, factor=term.factor / scale) for term in terms if _has_graph(term)]
        if len(terms) != len(keys):
            raise NotReplayable("its loss had other terms")
        groups = defaultdict(list)
        # A replay may meet the terms in another order, so they are paired by their values.
        for term, known in zip(sorted(terms, key=_total), sorted(keys, key=lambda k: k.total)):
            groups[known.row].append(term)
        for key, group in groups.items():
            if key in self.rows:
                self.rows[key].note = self._differentiate(key, group, parameters, scale)

    def _obstacle(self, terms: Sequence[Term], parameters: Mapping[str, Tensor]) -> str:
        """Why a further backward pass would run the user's code a second time, if it would."""
        if self.in_replay:
            return ""
        known = self.recorder.tracer.known
        hooked = {known.get(each) for each in parameters.values() if private.gradient_hooks(each)}
        for value in differentiated(term.value for term in terms):
            if value.hooked or value in hooked:
                return "a hook on its way would run again"
            if value.saved_by_hooks and not value.leaf:
                return "it goes through a checkpoint, whose forward would run again"
            if value.opaque and value.op != "TorchScript":
                return f"it goes through `{value.op}`, whose backward may not run twice"
        return ""

    def _differentiate(
        self, key: Hashable, terms: Sequence[Term], parameters: Mapping[str, Tensor], scale: float
    ) -> str:
        edges = self.recorder.annotator.edges if self.recorder.annotator else {}
        if not all(term.value in edges and math.isfinite(term.factor) for term in terms):
            return "it was computed out of sight"
        try:
            with self.recorder.paused():
                self.gradients.add(
                    key, [(edges[t.value], t.factor) for t in terms], parameters, scale
                )
        except RuntimeError as error:
            return f"its backward raised: {str(error).splitlines()[0][:200]}"
        return ""

    def finished(self, parameters: Mapping[str, Tensor]) -> list[TermRow]:
        with private.unobserved(), private.autocast_off():
            shares = self.gradients.shares()
        common = common_module(list(map(parent, parameters)))
        depth = common.count(".") + bool(common)
        complete = not any(row.note for row in self.rows.values())
        rows = []
        for key, row in self.rows.items():
            norms, cosine = shares.get(key, ({}, None))
            modules: dict[str, float] = defaultdict(float)
            for name, norm in norms.items():
                module = ".".join((parent(name) or name).split(".")[: depth + 1])
                modules[module] = math.hypot(modules[module], norm)
            reached = {module: norm for module, norm in modules.items() if norm}
            total = None if row.note else math.hypot(*reached.values())
            rows.append(
                replace(row, grad_norm=total, cosine=cosine if complete else None, modules=reached)
            )
        return rows


def _total(term: Term) -> float:
    total = sum(term.value.numbers or ())
    return math.inf if math.isnan(total) else total


def _has_graph(term: Term) -> bool:
    return term.number is None and term.value.requires_grad


def _source(flow: Flow, term: Term) -> Term:
    """What stands for a term: for a Python number, the scalar that it was taken from."""
    if term.number is None:
        return core(flow, term)
    escapes = [each for each in flow.data_sources(term.value) if each not in term.value.sources]
    behind = reach(escapes, lambda v: () if v.cut else flow.data_sources(v))
    scalars = {source for each in behind if each.cut for source in each.sources}
    taken = scalars.pop() if len(scalars) == 1 else None
    if taken and taken.size == 1 and taken.numbers and taken.numbers[0]:
        return Term(taken, term.factor * term.number / taken.numbers[0], term.number)
    return term


def _name(flow: Flow, term: Term) -> str:
    source = _source(flow, term)
    if source is term and term.number is not None:
        return "a number"
    value = source.value
    return next(iter(value.variables), "") or value.text or value.op


def _grouped(
    flow: Flow, terms: list[Term], names: Mapping[Value, str]
) -> dict[Hashable, list[Term]]:
    """Terms share a row if they come from one line, and differ in nothing but their indices."""
    by_line: dict[Hashable, list[Term]] = defaultdict(list)
    for term in terms:
        value = _source(flow, term).value
        if term.number is not None or value.sources or value.requires_grad or value.numbers != [0]:
            by_line[site(value.stack), value.op].append(term)
    groups: dict[Hashable, list[Term]] = defaultdict(list)
    for line, alike in by_line.items():
        kinds: dict[str, int] = {}
        for term in alike:
            written = (
                formula(flow, _source(flow, term).value, names)
                if 1 < len(alike) <= MOST_COMPARED
                else ""
            )
            kind = kinds.setdefault(re.sub(r"\[[-\d:, x]*\]", "", written), len(kinds))
            key = (line, _name(flow, term) if len(alike) <= MOST_ALIKE else "", kind)
            groups[key if key in groups or len(groups) < MOST_ROWS else "others"].append(term)
    return groups


def _row(flow: Flow, group: list[Term], names: Mapping[Value, str]) -> TermRow:
    sources = [_source(flow, term) for term in group]
    first, numbers = (
        sources[0],
        [[t.number] if t.number is not None else t.value.numbers for t in group],
    )
    total = sum(t.factor * sum(each) for t, each in zip(group, numbers) if each)
    if first is group[0] and first.number is not None:
        written = f"{first.number:.4g}"
    else:
        written = formula(flow, first.value, names)
        written = written if first.number is None else f"detach({written})"
        written = written if first.value.size == 1 else f"mean({written})"
    weights = {round(term.factor * term.value.size, 12) for term in sources}
    several = len({_name(flow, term) for term in group}) > 1
    return TermRow(
        name=(first.value.text if several else "") or _name(flow, group[0]),
        location=location(first.value.stack),
        weight=first.factor * first.value.size if len(weights) == 1 else None,
        value=total if all(numbers) else None,
        formula=written,
        count=len(group),
    )
