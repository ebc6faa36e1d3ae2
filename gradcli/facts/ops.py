"""What the tracer must know about particular ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ESCAPES = _names(
    "item tolist numpy __array__ __float__ __int__ __index__ __bool__ __complex__ __dlpack__ "
    "is_nonzero equal allclose"
)
"""Turn a tensor into Python or NumPy data."""

DISCRETE_ESCAPES = _names("__int__ __index__ __bool__ is_nonzero equal allclose")

ALIASES = _names("detach data Parameter Variable")
"""Give a tensor with the same memory and no history."""

COPIES = ALIASES | _names(
    "detach_ detach_copy tensor as_tensor asarray new_tensor new __deepcopy__ full full_like "
    "new_full autograd.grad requires_grad_ data= scalar_tensor linspace arange _values"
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

DROP_ARGUMENTS = _names("l1_loss chain_matmul dim_order")
"""Under any mode, torch calls these without one of their arguments, such as `weight`."""

GRAD_USES = ("grad", "grad=")

METADATA = _names(
    "size dim ndimension numel nelement stride storage_offset element_size data_ptr is_contiguous "
    "is_floating_point is_complex untyped_storage register_hook retain_grad get_device __len__ "
    "__repr__ __format__ __hash__ __reduce_ex__ __setstate__ __array_wrap__ backward shape dtype "
    "device ndim layout grad_fn is_leaf is_cuda is_cpu is_sparse is_nested is_meta requires_grad "
    "_base _version _has_compatible_shallow_copy_type _parse_to"
)
"""Carry no data onward."""


def name_of(function: Callable[..., Any]) -> str:
    """`add_`, `data` for reading a property, `data=` for setting one."""
    name: str = getattr(function, "__name__", "op")
    if name in ("__get__", "__set__"):
        descriptor = function.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "__name__", "property") + ("=" if name == "__set__" else "")
    if name == "grad":
        return "autograd.grad"
    return name.partition(".")[0]


def writes_first_argument(name: str) -> bool:
    if name.startswith("__"):
        return name in ("__setitem__", "__ior__", "__iand__", "__ixor__", "__ipow__", "__imod__")
    return (name.endswith("_") and name not in _NO_WRITES) or name == "data="


_NO_WRITES = _names("requires_grad_ share_memory_ rename_")
