"""Trace a pass of someone else's loop that has already run, from its tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from gradcli.facts.stacks import Stack
from gradcli.facts.trace import Trace
from gradcli.replay.eager import eagerly
from gradcli.replay.snapshot import Snapshot, gradients_aside
from gradcli.replay.undisturbed import undisturbed
from gradcli.runtime import nest, private
from gradcli.runtime.inventory import Entry
from gradcli.trace.playback import calls_behind, left_in_modules, modules_of, play
from gradcli.trace.recorder import Recorder
from gradcli.trace.tape import LARGEST_DATA, Call, TapedPass


def traced_again(
    taped: TapedPass,
    name_of: Callable[[Tensor], str | None],
    written_at: Callable[[Tensor], Stack | None],
    scale: Tensor | None,
    probed: bool,
) -> Trace:
    """With the weights as they are now. Raises whatever the user's code does."""
    recorder, calls = Recorder(), calls_behind(taped.roots)
    tracer, modules = recorder.tracer, modules_of(calls)
    if any(map(private.communicates, modules)):
        raise RuntimeError("it would make collectives")
    stored = {id(tensor): (module, name) for tensor, module, name in left_in_modules(calls)}
    copies: dict[int, Tensor] = {}
    recorder.begin(probed, closely=True)
    with private.observed(), eagerly(), torch.enable_grad(), undisturbed(modules, tracer):
        with rewound(calls), recorder.tracing(watching=False):
            roots = play(taped.roots, copies, stored)
            with private.unobserved():
                leaves = [t for t, v in tracer.known.items() if t.requires_grad and t.is_leaf]
            seeds = list(taped.seeds) or None
            with recorder.backward(), gradients_aside(leaves):
                if any(value.op == "checkpoint" for value in tracer.values):  # which demands it
                    torch.autograd.backward(roots, seeds)
                    grads = [leaf.grad for leaf in leaves]
                else:  # which runs no hook that waits for `.grad`
                    grads = list(torch.autograd.grad(roots, leaves, seeds, allow_unused=True))
        given = {id(leaf): grad for leaf, grad in zip(leaves, grads) if grad is not None}
        loss, factor, stats = recorder.read(roots, given, scale)
        entries = [Entry(name, leaf) for leaf in leaves if (name := name_of(leaf))]
        parameters = [recorder.parameter(each, stats.get(id(each.tensor))) for each in entries]
        trace = recorder.trace(roots, loss and loss / (factor or 1.0), parameters)
        held = [tensor for _, tensor in nest.tensors([(c.args, c.kwargs) for c in calls])]
        for tensor in (*held, *leaves):
            if stack := written_at(tensor):
                tracer.note_write(copies.get(id(tensor), tensor), "", stack)
    return trace


def remembered(module: nn.Module) -> Callable[[], None] | None:
    """Its buffers and attributes, before a forward pass spoils them. Not if they are large."""
    with private.unobserved(), suppress(Exception):
        small = sum(each.numel() for each in module.buffers()) <= LARGEST_DATA
        return Snapshot(module).restore if small else None
    return None


@contextmanager
def rewound(calls: Sequence[Call]) -> Iterator[None]:
    """With the modules as the calls found them, where that was remembered."""
    rewinds = [call.rewind for call in reversed(calls) if call.rewind]
    with private.unobserved():
        now = Snapshot(nn.ModuleList(modules_of(calls) if rewinds else []))
    try:
        with private.unobserved():
            for rewind in rewinds:
                rewind()
        yield
    finally:
        with private.unobserved():
            now.restore()
