"""Traces and events written by hand, for testing the rules without torch."""

import math

from gradcli.diagnose.judge import findings, judge
from gradcli.diagnose.timeline import Timeline
from gradcli.facts import events
from gradcli.facts.stacks import Frame
from gradcli.facts.trace import Node, Parameter, TensorSummary, Trace, Value
from gradcli.loop.steps import StepCounter
from gradcli.report.model import GradStats, ParameterRow

FINE, ZEROS, NANS = TensorSummary(4, 0, 0, 0, -1, 1), TensorSummary(4, 4), TensorSummary(4, 0, 4)


def at(line):
    return (Frame("model.py", line),)


def row(name, grad, shape=(2, 2)):
    """`grad` is a status, or the RMS of a healthy gradient."""
    if grad in ("none", "frozen"):
        return ParameterRow(name, list(shape), "float32", grad, None)
    size = math.prod(shape)
    rms = {"ok": 1.0, "zero": 0.0, "non-finite": math.nan}.get(grad, grad)
    stats = GradStats(list(shape), rms, rms, zeros=size * (rms == 0), nans=math.isnan(rms), infs=0)
    return ParameterRow(name, list(shape), "float32", stats.status, stats)


class Program:
    """Builds a trace op by op. Unless told, each op is on a line of its own."""

    def __init__(self):
        self.values, self.parameters, self.nodes = [], [], []

    def op(self, name, *sources, shape=(2, 2), line=None, **facts):
        time, live = (
            len(self.values) + 1,
            any(s.requires_grad for s in sources) and "cut" not in facts,
        )
        facts = {"requires_grad": live, "summary": FINE, "in_call": True} | facts
        self.values.append(Value(time, name, at(line or time), sources, shape=shape, **facts))
        return self.values[-1]

    def weight(self, name, grad="ok", shape=(2, 2), **facts):
        value = self.op(
            "", shape=shape, requires_grad=grad != "frozen", leaf=True, parameter=True, **facts
        )
        self.parameters.append(Parameter(row(name, grad, shape), value, [(name, value.stack)]))
        return value

    def sends(self, value, incoming, *outgoing):
        """Its backward passes these healths to its sources."""
        self.nodes.append(
            Node("Backward", value, list(value.sources), None, incoming, list(outgoing))
        )

    def trace(self, root, loss=1.0, **facts):
        nodes = {node.value: node for node in self.nodes}
        for node in self.nodes:
            node.edges = [nodes.get(edge, edge) for edge in node.edges]
        return Trace(self.values, 1, [root], loss, self.parameters, nodes=self.nodes, **facts)


class Run:
    """A training loop over parameters that each go into the loss by an op of their own."""

    def __init__(self, *names, optimizer=True):
        self.timeline, self.optimizer = Timeline(), events.OptimizerInfo(at(90))
        self.counter = StepCounter(self.timeline.advance, self.timeline.is_input)
        self.on_event(*[events.OptimizerCreated(self.optimizer)] * optimizer)
        self.params = {
            name: events.ParamInfo(
                name,
                modules=((name.partition(".")[0], "Layer"),) * ("." in name),
                optimizers=[self.optimizer] * optimizer,
            )
            for name in names
        }

    def on_event(self, *happened):
        for event in happened:
            self.counter.advance(event)

    def split_off(self, name):
        self.params[name].optimizers = [other := events.OptimizerInfo(at(91))]
        self.on_event(events.OptimizerCreated(other))
        return other

    def backward(self, loss=1.0, line=1, scale=None, feeds=(), **fates):
        program, terms = Program(), []
        x = program.op("", line=80)
        for index, name in enumerate(self.params):
            fate = fates.get(name, "ok")
            status = "none" if fate in ("detached", "unused") else fate
            weight = program.weight(name, status, line=10 + index)
            term = program.op("linear", x, weight, line=20 + index) if fate != "unused" else x
            if fate in ("zero", "non-finite"):
                program.sends(term, FINE, None, ZEROS if fate == "zero" else NANS)
            terms.append(
                program.op("detach", term, cut=fate, line=30) if fate == "detached" else term
            )
        trace = program.trace(program.op("sum", *terms, shape=(), requires_grad=True), loss)
        rows = {self.params[parameter.name]: parameter.row for parameter in trace.parameters}
        self.on_event(events.BackwardStarts(feeds), events.Backward(trace, rows, at(line), scale))

    def update(self, optimizer=None, rate=0.1, moves=True):
        optimizer = optimizer or self.optimizer
        held = [each for each in self.params.values() if optimizer in each.optimizers]
        moved = [each for each in held if moves and self.timeline.named[each.name].pending]
        self.on_event(events.OptimizerPreStep(optimizer, [rate], dict.fromkeys(held, rate)))
        self.on_event(events.OptimizerPostStep(optimizer, at(92), held, moved))

    def clear(self, *names):
        self.on_event(events.GradCleared([self.params[n] for n in names or self.params], at(93)))

    def write(self, name):
        self.on_event(events.ParamModified([self.params[name]]))

    def steps(self, number, **fates):
        for _ in range(number):
            self.backward(**fates), self.update(), self.clear()

    def verdict(self, end=True):
        self.on_event(*[events.RunEnd()] * end)
        return [(f.code, f.severity, f.subjects, f.step) for f in findings(self.timeline, ())]

    def reasons(self, end=True):
        """The reason keys of all findings, in one list."""
        self.on_event(*[events.RunEnd()] * end)
        return [reason for cause in judge(self.timeline) for reason in cause.reasons]
