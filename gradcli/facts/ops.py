"""The one table of what particular ops do. Any other op is known only by how it behaves."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# For the tracer, under their exact names.

ESCAPES = _names(
    "item tolist numpy __array__ __float__ __int__ __index__ __bool__ __complex__ __dlpack__ "
    "is_nonzero equal allclose"
)
"""Turn a tensor into Python or NumPy data."""

DISCRETE_ESCAPES = _names("__int__ __index__ __bool__ is_nonzero equal allclose")

PRINTS = _names("__repr__ __format__")

ALIASES = _names("detach data Parameter Variable")
"""Give a tensor with the same memory and no history."""

GATHERS = _names("all_gather all_gather_into_tensor all_gather_single all_to_all all_to_all_single")
"""Collectives that fill their first argument from their second, on every rank."""

COPIES = (
    ALIASES
    | GATHERS
    | _names(
        "detach_ detach_copy tensor as_tensor asarray new_tensor new __deepcopy__ full full_like "
        "new_full autograd.grad requires_grad_ data= scalar_tensor linspace arange _values"
    )
)
"""Keep the numbers and drop the history."""

SHAPE_FROM_FIRST = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like "
    "new new_zeros new_ones new_empty new_full new_tensor"
)
"""Read only the shape, dtype and device of their first tensor."""

SHAPE_FROM_REST = _names("to type_as view_as expand_as reshape_as resize_as_")

RANDOM = _names(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli bernoulli_ "
    "multinomial normal normal_ uniform_ random_ exponential_ poisson gumbel_softmax"
)


PARTIAL_WRITES = _names(
    "setitem put index_put index_add index_copy index_fill index_reduce scatter scatter_add "
    "scatter_reduce"
)
"""These may write only a few elements of their first operand, however large it is."""

UNINITIALISED = _names("empty empty_like empty_strided new_empty")

DROP_ARGUMENTS = _names("l1_loss chain_matmul dim_order")
"""Under any mode, torch calls these without one of their arguments, such as `weight`."""

GRAD_USES = _names("grad grad=")
HOOKS = _names("register_hook retain_grad")
TOGGLES = _names("requires_grad_ requires_grad=")

METADATA = _names(
    "size dim ndimension numel nelement stride storage_offset element_size data_ptr is_contiguous "
    "is_floating_point is_complex untyped_storage get_device __len__ "
    "__hash__ __reduce_ex__ __setstate__ __array_wrap__ backward shape dtype "
    "device ndim layout grad_fn is_leaf is_cuda is_cpu is_sparse is_nested is_meta requires_grad "
    "_base _version _has_compatible_shallow_copy_type _parse_to "
    "_record_function_enter_new _record_function_exit"
)
"""Carry no data onward."""

# For the rules, as `Value.kind` names them.

ARITHMETIC = _names("add sub subtract rsub mul multiply div true_divide where xlogy")
BROADCASTS = ARITHMETIC | _names("pow maximum minimum expand expand_as broadcast_to")
BROADCAST_LOSSES = _names(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss kl_div margin_ranking_loss"
)
LOSSES = BROADCAST_LOSSES | _names(
    "cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits ctc_loss "
    "gaussian_nll_loss cosine_embedding_loss hinge_embedding_loss soft_margin_loss "
    "multi_margin_loss multilabel_soft_margin_loss triplet_margin_loss"
)
COMPARES = _names(
    "sub div mse_loss l1_loss smooth_l1_loss huber_loss kl_div dist cosine_similarity"
)
KEEPS_NUMBERS = _names(
    "view view_as reshape reshape_as flatten squeeze unsqueeze contiguous clone to type type_as "
    "float double half bfloat16 cpu cuda"
)
COMPARISONS = _names("gt lt ge le eq ne")
CASTS = _names("to type type_as setitem")
RESHAPES = _names("unsqueeze squeeze flatten getitem view reshape t T mT transpose permute")
JOINS = _names("cat concat concatenate stack hstack vstack setitem")
LOOKUPS = _names("getitem embedding embedding_bag gather index_select")
PICKS = LOOKUPS | JOINS | _names("split chunk unbind narrow select where masked_fill triu tril")
"""Hand on some elements as they are, and drop the others."""
WITH_INDICES = _names("max min topk sort median kthvalue mode")
RECURRENT = _names("rnn_tanh rnn_relu lstm gru")
SPREADS = _names("std var std_mean var_mean")
NORMS = SPREADS | _names("norm linalg_norm linalg_vector_norm cdist hypot atan2 angle")
SPECTRA = _names("linalg_eigh linalg_eig linalg_svd svd")
SUMS = _names("sum mean nansum nanmean")

REBUILDS = _names("tensor as_tensor asarray new_tensor Variable Parameter") | GATHERS | {""}
"""Make a tensor of given numbers. `from_numpy` and `FloatTensor` do so out of sight."""

MAY_DRAW = ("dropout", "attention", "lstm", "gru", "rnn", "rrelu", "fractional")
"""Parts of the names of ops that may draw random numbers inside."""

SEPARABLE = SUMS | _names("add sub subtract rsub mul multiply div true_divide neg square pow")
"""Summed over all pairs, these need no pairs: the sum follows from each side's own sums."""

MATRIX_OPS = _names(
    "matmul mm bmm einsum triu tril softmax log_softmax sort cumsum fill_diagonal cross_entropy"
)
"""Tell rows from columns, even where they keep the shape."""

STEPS = _names(
    "round floor ceil trunc fix sign sgn heaviside bernoulli normal floor_divide floordiv"
)
"""Have a derivative of zero everywhere."""

MODULE_BACKWARD_HOOK = "BackwardHookFunction.apply"

ACTIVATIONS = _names("relu relu6 leaky_relu elu gelu silu sigmoid hardsigmoid tanh softplus")
NORMALIZES = _names("batch_norm layer_norm group_norm instance_norm rms_norm normalize")

SATURATING = _names(
    "relu relu6 clamp clip clamp_min clamp_max hardtanh hardsigmoid hardswish threshold sigmoid "
    "log_sigmoid tanh softmax softplus gelu silu elu exp hardshrink softshrink maximum minimum "
    "max min"
)

FADING = _names("sigmoid log_sigmoid logsigmoid tanh softplus exp softmax soft_margin_loss")
"""Have a slope everywhere, which only rounding turns into zero."""

PLACEHOLDERS = _names(
    "masked_fill where full full_like new_full fill fill_diagonal index_fill index_put scatter "
    "setitem tensor as_tensor new_tensor pad triu tril empty empty_like new_empty"
)
"""Compute nothing. A non-finite value that starts in one is a mask, or unwritten."""


def name_of(function: Callable[..., Any]) -> str:
    """`add_`, `data` for reading a property, `data=` for setting one."""
    name: str = getattr(function, "__name__", "op")
    if name in ("__get__", "__set__"):
        descriptor = function.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "__name__", "property") + ("=" if name == "__set__" else "")
    if name == "grad":
        return "autograd.grad"
    return name.partition(".")[0]


def fills_at_random(name: str) -> bool:
    """As `normal_` does, and `kaiming_uniform_` and the other functions of `nn.init`."""
    return name.endswith(("uniform_", "normal_"))


@cache
def writes_first_argument(name: str) -> bool:
    if name.startswith("__"):
        return name in ("__setitem__", "__ior__", "__iand__", "__ixor__", "__ipow__", "__imod__")
    return (name.endswith("_") and name not in _NO_WRITES) or name == "data=" or name in GATHERS


_NO_WRITES = _names("requires_grad_ share_memory_ rename_")
