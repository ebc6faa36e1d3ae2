"""Training runs written by hand, with their losses and their layers' figures. No torch is needed."""

from plain import Program, Run, at

from gradcli.diagnose.judge import judge
from gradcli.facts import events
from gradcli.facts.learning import LossSample
from gradcli.facts.trace import TensorSummary, ValueFigures
from gradcli.report.model import ValueStats


def figures(std=1.0, across_samples=1.0, across_units=1.0, dead=0.0, saturated=None):
    """Of an output of 8 units, whose largest magnitude is 1."""
    stats = ValueStats(0.0, std, -1.0, 1.0, dead, saturated)
    return ValueFigures(stats, 8, across_samples, across_units)


def sample(loss, share=1.0, **facts):
    """A call of a loss function. Shuffled or constant predictions would get a loss of 1."""
    usual = LossSample(
        key="loss",
        name="loss",
        stack=at(40),
        classes=None,
        size=1000,
        labels=1000,
        loss=loss,
        shuffled=1.0,
        constant=1.0,
        contribution=share * loss,
        lowest_weight=0.001,
        highest_weight=0.001,
        lowest_target=0.0,
        highest_target=1.0,
        targets_differ=True,
    )
    return usual._replace(**facts)


def _backward(run, loss, inputs, layers, sign):
    """A traced pass through two layers, with an activation function between them."""
    p = Program()

    def op(name, kind, *sources):
        return p.op(kind, *sources, figures=layers.get(name, figures()))

    x = p.op("", summary=TensorSummary(4, 0, 0, 0, *inputs))
    hidden = op("hidden", "linear", x, p.weight("hidden.weight"))
    head = op("head", "linear", op("activation", "tanh", hidden), p.weight("head.weight"))
    trace = p.trace(p.op("sum", head, shape=()), loss)
    rows = {run.params[parameter.name]: parameter.row for parameter in trace.parameters}
    for row in rows.values():
        row.grad.first = sign
    run.on_event(events.BackwardStarts(), events.Backward(trace, rows, at(1)))


def train(
    losses,
    *,
    rates=None,
    signs=None,
    sampled=None,
    inputs=(-1.0, 1.0),
    update=0.001,
    first=None,
    later=None,
    **loss_facts,
):
    """The timeline of a finished run, with a step for each loss. What is not given is healthy.

    `rates` and `signs`, of the gradients, are by step. `sampled` are the steps whose loss function
    is measured, and `loss_facts` go to `sample`. `inputs` is the range of the data, and `update` the
    size of each update over that of the weights. `first` and `later` hold the `figures` of `hidden`,
    `activation` and `head`, in step 0 and after it.
    """
    run = Run("hidden.weight", "head.weight")
    for step, loss in enumerate(losses):
        _backward(run, loss, inputs, (later if step else first) or {}, signs[step] if signs else 1)
        if sampled is None or step in sampled:
            run.on_event(events.LossesSampled(loss, [sample(loss, **loss_facts)]))
        run.update(rate=rates[step] if rates else 0.1)
        run.on_event(events.WeightMovement(dict.fromkeys(run.params.values(), update), {}))
        run.clear()
    run.on_event(events.RunEnd())
    return run.timeline


def codes(timeline):
    return [cause.code for cause in judge(timeline)]


def reasons(timeline):
    return {reason for cause in judge(timeline) for reason in cause.reasons}
