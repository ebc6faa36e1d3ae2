"""The ways to cut a graph, in words. `it` names the parameters that are cut off."""

from __future__ import annotations

from gradcli.diagnose.passes.flow import Flow, reach
from gradcli.diagnose.source import op_text
from gradcli.facts.trace import Value

WITH_INDICES = ("max", "min", "topk", "sort", "median", "kthvalue", "mode")
CASTS = ("to", "type", "type_as", "__setitem__")
HELP = {
    "_values": "use `.values()`, which keeps the history",
    "state_dict": "use `dict(module.named_parameters())`; a state dict holds detached tensors",
    "__float__": "keep it a tensor, with torch ops in place of `math` and `float()`",
    "detach": "remove `.detach()`, or freeze {it} if it should not train",
    "data": "use the tensor itself in place of `.data`",
    "data=": "pass the tensor to the op, as in `F.linear(x, weight)`; `.data` takes no history",
    "Parameter": "use the computed tensor as it is; wrapping it starts a new history",
    "Variable": "use the tensor as it is; `Variable` starts a new history",
    "autograd.grad": "pass `create_graph=True`, so that the derivative can be differentiated",
    "__deepcopy__": "use the original; a copy starts a new history",
    "sample": "use `.rsample()`, or put `log_prob()` of the sample in the loss",
    "CheckpointFunction.apply": "pass `use_reentrant=False` to the checkpoint",
    **dict.fromkeys(
        ("tensor", "as_tensor", "new_tensor", "asarray"),
        "use the tensor as it is, or join several with `torch.stack` or `torch.cat`",
    ),
    **dict.fromkeys(
        (*CASTS, "long", "int"),
        "keep it floating; to round it, use a straight-through `x + (x.round() - x).detach()`",
    ),
    **dict.fromkeys(("item", "tolist"), "keep it a tensor; a Python number has no history"),
}


def cut_note(cut: Value, it: str) -> str:
    op = op_text(cut.called or cut.op)
    if cut.op == "CheckpointFunction.apply":
        return "no input of this reentrant checkpoint requires a gradient, so backward skips it"
    if cut.op.endswith(".apply") and cut.cut == "no-grad":
        return f"{op} runs with gradients off, and was not given {it} as a tensor argument"
    if cut.cut == "non-differentiable" and cut.op in WITH_INDICES:
        return f"only the indices from {op} are used, and they have no derivative"
    if cut.cut == "non-differentiable" and cut.op in CASTS:
        return f"{op} turns it into integers, which have no derivative"
    return {
        "detached": f"{op} passes the numbers on to the loss without their history",
        "non-differentiable": f"the result of {op} has no derivative",
        "no-grad": f"gradients are off where the forward pass uses {it}",
    }[cut.cut or ""]


def cut_help(flow: Flow, cut: Value, it: str) -> str:
    """Empty where the catalogue's general help is the best there is."""
    later = {user.op for user in reach([cut], lambda v: flow.consumers[v][:2] * (not v.live))}
    if cut.cut == "detached" and later & {"numpy", "__array__"}:
        return "stay with torch ops, or wrap any NumPy maths in an `autograd.Function`"
    added_back = any(user.op == "add" for user in flow.consumers[cut])
    if cut.op == "detach" and cut.sources[0].op == "sub" and added_back:
        return "a straight-through estimator is `x + (f(x) - x).detach()`"
    if cut.cut == "no-grad" and cut.opaque:
        return "pass each such tensor to `apply`, and return its gradient from `backward`"
    if cut.block or (cut.op in CASTS and cut.cut != "non-differentiable"):
        return ""
    return HELP.get(cut.called or cut.op, "").format(it=it)
