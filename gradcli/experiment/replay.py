"""Play the tape of a captured step under a tracer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from gradcli.experiment.changes import eagerly
from gradcli.experiment.isolate import gradients_cleared
from gradcli.experiment.step import LiveStep
from gradcli.facts.trace import Trace
from gradcli.runtime import inventory, private, pytree
from gradcli.runtime.inventory import NamedTensor
from gradcli.trace.entries import TapedPass, calls_behind
from gradcli.trace.playback import play
from gradcli.trace.recorder import Recorder


@contextmanager
def played_forward(
    step: LiveStep, taped: TapedPass, recorder: Recorder, copies: dict[int, Tensor]
) -> Iterator[list[Tensor]]:
    """Run the forward pass and yield its roots, with the recorder still on."""
    with eagerly(), torch.enable_grad(), private.collectives_refused():  # noqa: SIM117
        with recorder.tracing(watching=False):
            yield play(taped.roots, copies, step.attributes_by_id)


def traced_pass(step: LiveStep, taped: TapedPass, probed: bool) -> Trace:
    """Run one pass forward and backward. A `probed` one looks at every value and gradient."""
    recorder, copies = Recorder(), dict[int, Tensor]()
    tracer = recorder.tracer
    recorder.begin(probed, closely=True)
    with played_forward(step, taped, recorder, copies) as roots:
        with private.unobserved():
            leaves = [t for t, _ in tracer.known.items() if t.requires_grad and t.is_leaf]
        grad_outputs = list(taped.grad_outputs) or None
        with recorder.backward(), gradients_cleared(leaves):
            if any(value.op == "checkpoint" for value in tracer.values):  # which demands it
                torch.autograd.backward(roots, grad_outputs)
                grads = [leaf.grad for leaf in leaves]
            else:  # which runs no hook that waits for `.grad`
                grads = list(torch.autograd.grad(roots, leaves, grad_outputs, allow_unused=True))
    given = {id(leaf): grad for leaf, grad in zip(leaves, grads) if grad is not None}
    loss, factor, stats = recorder.read(roots, given, step.scale)
    entries = named_parameters(step, leaves)
    parameters = [recorder.parameter(each, stats.get(id(each.tensor))) for each in entries]
    trace = recorder.trace(roots, loss and loss / (factor or 1.0), parameters)
    arguments = [(call.args, call.kwargs) for call in calls_behind(taped.roots)]
    for tensor in (*(tensor for _, tensor in pytree.tensors(arguments)), *leaves):
        if stack := step.written_at.get(id(tensor)):
            tracer.note_write(copies.get(id(tensor), tensor), "", stack)
    return trace


def named_parameters(step: LiveStep, leaves: list[Tensor]) -> list[NamedTensor]:
    """The parameters of the step's modules and these leaves, under their names in the run."""
    entries = {id(leaf): NamedTensor("", leaf) for leaf in leaves}
    for path, module in step.paths:
        for entry in inventory.parameters(module, path or ""):
            if entry.tensor.requires_grad:
                entries[id(entry.tensor)] = entry
    named = (key for key in entries if key in step.names)
    return [replace(entries[key], name=step.names[key]) for key in named]
