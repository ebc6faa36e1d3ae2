"""Every private part of torch that gradcli calls, so that a new release breaks one file at most."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from gradcli.runtime import accelerator
from gradcli.runtime.patching import patched

SCRIPT_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)
SWITCHES_GRADIENTS = torch._C._set_grad_enabled.__name__

THIN_FILES = ("_tensor.py", "overrides.py", "functional.py", "_device.py")
"""The files of torch's that only pass an op on."""

MODULE_CALL = nn.Module._call_impl.__code__
"""The code of the frame that calls a module; it has `self`, `args` and `kwargs`."""

call_module: Any = nn.Module._call_impl

DDP_RETURNS = "_post_forward"

BATCH_NORM, DROPOUT = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
LOSS_MODULE = nn.modules.loss._Loss
DATA_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter

_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

_WRAPPERS = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
    ("torch", "CheckpointWrapper"): "_checkpoint_wrapped_module",
    ("torch", "OffloadWrapper"): "_checkpoint_wrapped_module",
    ("torch", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("peft", "PeftModel"): "base_model",
    ("peft", "BaseTuner"): "model",
    ("gradcli", "TrainingStep"): "module",
}
"""Classes that only wrap a model, by package and name, and the attribute that holds it."""

_TRANSPARENT = [
    ("torch", n) for n in ("DistributedDataParallel", "DataParallel", "OptimizedModule")
]
"""The wrappers that only compile a module, or keep its replicas alike."""

OPERATOR_TYPES = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets
OPENS_CHECKPOINT = "_open_zipfile_writer"  # in `torch.serialization`

_get_mode = torch._C._get_dispatch_mode
_PROGRAM_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())

autocast_off: Callable[[], AbstractContextManager[Any]] = torch._C._DisableAutocast

is_unobserved: Callable[[], bool] = torch._C._is_torch_function_all_disabled

observed: Callable[[], AbstractContextManager[Any]] = torch._C._EnableTorchFunction

jit_is_tracing: Callable[[], bool] = torch._C._is_tracing


def unobserved() -> AbstractContextManager[Any]:
    """Inside, gradcli's own use of tensors reaches no mode: not the tracer, nor a FLOP counter."""
    if torch._C._len_torch_dispatch_stack() and not ops_are_recorded():
        return _without_any_mode()
    return torch._C.DisableTorchFunction()


@contextmanager
def _without_any_mode() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def subclasses_are_off() -> bool:
    """Whether no tensor's `__torch_function__` is called at present."""
    return not torch._C._is_torch_function_enabled()


def backward_is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def map_leaves(function: Callable[[Any], Any], tree: Any, is_whole: Callable[[Any], bool]) -> Any:
    """Over the containers that torch knows, except those that are to stay whole."""
    return tree_map(function, tree, is_leaf=is_whole)


def modes() -> list[TorchFunctionMode]:
    return [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]


def _set_modes(wanted: list[TorchFunctionMode]) -> None:
    for _ in modes():
        torch._C._pop_torch_function_stack()
    for mode in wanted:
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def modes_set_aside() -> Iterator[None]:
    """Unlike under `unobserved`, a mode that is entered inside still works."""
    present = modes()
    _set_modes([])
    try:
        yield
    finally:
        _set_modes(modes() + present)


def place_mode(mode: TorchFunctionMode, present: bool) -> None:
    """Add or remove a mode beneath the user's, whose `with` blocks each pop the top one."""
    number = torch._C._len_torch_function_stack()
    if not number and present:  # the usual cases, which run several times in every step
        return torch._C._push_on_torch_function_stack(mode)
    if number == 1 and not present and torch._C._get_function_stack_at(0) is mode:
        torch._C._pop_torch_function_stack()
        return None
    others = [other for other in modes() if other is not mode]
    if present:
        others.insert(sum(isinstance(other, DeviceContext) for other in others), mode)
    return _set_modes(others)


def module_calls_through(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """`replacement` takes the place of `call_module`."""
    return patched(nn.Module, "_call_impl", replacement)


def _origin(kind: type) -> tuple[str, str]:
    """A class's package and name, which identify it without importing that package."""
    return str(kind.__module__).partition(".")[0], kind.__name__


@cache
def wrapped_attribute(kind: type) -> str | None:
    """The attribute in which a wrapper of this class holds its model."""
    return next(filter(None, (_WRAPPERS.get(_origin(cls)) for cls in kind.__mro__)), None)


def unwrapped(value: Any) -> Any:
    """The module or function that computes, without `torch.compile` or DDP around it."""
    while True:
        if (origin := _origin(type(value))) in _TRANSPARENT:
            value = getattr(value, _WRAPPERS[origin])
        elif type(value) is FunctionType and "_torchdynamo_orig_callable" in vars(value):
            value = vars(value)["_torchdynamo_orig_callable"]
        else:
            return value


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """The hooks that `register_hook` has put on a leaf."""
    return list((tensor._backward_hooks or {}).values()) if is_leaf(tensor) else []


def default_device() -> torch.device | None:
    """What `torch.set_default_device` has chosen in this thread, if anything."""
    return next((mode.device for mode in modes() if isinstance(mode, DeviceContext)), None)


def saved_tensors_are_hooked() -> bool:
    """Whether tensors that are saved for backward now go through hooks, as in a checkpoint."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("it raises if some are in use"):
            return False
    except RuntimeError:
        return True


def keep_custom_ops() -> None:
    """Keep the exit handlers from unregistering the ops of every `torch.library.Library`."""
    for finalizer, entry in list(vars(weakref.finalize)["_registry"].items()):
        if entry.func is torch.library._del_library:
            finalizer.atexit = False


def autocast_dtypes() -> dict[str, torch.dtype] | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    on = filter(torch.is_autocast_enabled, {"cpu", accelerator.kind() or "cpu"})
    return {device: torch.get_autocast_dtype(device) for device in on}


def collectives_refused() -> AbstractContextManager[Any]:
    """Inside, an op that would wait for other ranks raises."""
    return (
        _Refusing()
        if distributed.is_available() and distributed.is_initialized()
        else nullcontext()
    )


class _Refusing(TorchDispatchMode):
    """A dispatch mode under which a collective raises."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("it would make collectives")
        return func(*args, **(kwargs or {}))


def seeing_inside(see: Callable[[Tensor], object]) -> AbstractContextManager[Any]:
    """Show `see` the results of torch's innermost ops, and of the steps inside a fused one."""
    return _Decomposing(see)


class _Decomposing(TorchDispatchMode):
    """A dispatch mode that also runs each fused op as its parts, to show their results."""

    def __init__(self, see: Callable[[Tensor], object], depth: int = 0) -> None:
        super().__init__()
        self.see, self.depth = see, depth

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch._decomp import decomposition_table

        result = func(*args, **(kwargs or {}))
        if backward_is_running():
            return result
        with torch._C.DisableTorchFunction():
            draws = (
                torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name()
            )
            simple = func.is_view or func._schema.is_mutable or torch.Tag.pointwise in func.tags
            if self.depth < 2 and not (draws or simple):  # beside the real op, whose result stands
                with (
                    suppress(Exception),
                    torch.random.fork_rng([]),
                    _Decomposing(self.see, self.depth + 1),
                ):
                    decomposition_table.get(func, func.decompose)(*args, **(kwargs or {}))
            for each in result if isinstance(result, list | tuple) else [result]:
                if isinstance(each, Tensor):
                    self.see(each)
        return result


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def address(tensor: Tensor) -> int:
    """The same for all views of one memory."""
    return tensor.untyped_storage().data_ptr()


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """The shape, which a lazy parameter and a nested tensor refuse to give."""
    lazy = type(tensor) is not Tensor and nn.parameter.is_lazy(tensor)
    return () if lazy or tensor.is_nested else tensor.shape


def is_leaf(tensor: Tensor) -> bool:
    """For a tensor that may be a view: the attribute raises where `grad_fn` does."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return True


def node_of(tensor: Tensor) -> Any:
    """`grad_fn`, which raises for a view that was made under `no_grad` and then written to."""
    try:
        node = tensor.grad_fn
    except RuntimeError:
        return None
    if node is not None:
        children(node)
    return node


def children(node: Any) -> list[Any]:
    """The nodes that an autograd node sends gradients to, with None for an unused edge.

    torch frees a chain of nodes that Python has seen by recursion, and overflows the C stack on a
    long one. Held in a list too, they are freed by Python, which knows when to stop recursing.
    """
    found: list[Any] | None = node.metadata.get(children)
    if found is None:
        found = node.metadata[children] = [child for child, _ in node.next_functions]
    return found


def saved_tensors(node: Any) -> Iterator[Tensor]:
    """What a node has saved for backward. None under a checkpoint, which would compute them."""
    if saved_tensors_are_hooked():
        return
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):
            held = getattr(node, name)
            yield from (t for t in (held if isinstance(held, tuple) else [held]) if t is not None)


SHOWS_UNPACK_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
_hooked_below = 0  # without that, any node with a lower number may have been made under such hooks


def note_end_of_hooks() -> None:
    """A block of `saved_tensors_hooks`, as of a checkpoint, has just ended."""
    global _hooked_below
    _hooked_below = max(_hooked_below, torch._C._autograd._get_sequence_nr())


def saved(node: Any, name: str) -> Any:
    """One thing that a node has saved. None if that is gone, or if reading it would run a hook."""
    try:
        raw = getattr(node, f"_raw_saved_{name}", None)
        if raw is not None and _may_be_hooked(node, raw):
            return None
        return getattr(node, f"_saved_{name}")
    except RuntimeError:
        return None


def _may_be_hooked(node: Any, raw: Any) -> bool:
    if SHOWS_UNPACK_HOOKS:
        return getattr(raw, "unpack_hook", True) is not None
    return node_number(node) < _hooked_below or saved_tensors_are_hooked()


def signed(number: int) -> int:
    """A node gives a negative integer that it has saved as an unsigned one."""
    return number - 2**64 if number >= 2**63 else number


def node_number(node: Any) -> int:
    """It identifies a node within its thread, and keeps no graph alive."""
    return int(node._sequence_nr())


def gave_first_of_many(iterator: Any) -> bool:
    """Whether a DataLoader's iterator has just given its first batch, of several."""
    if iterator._num_yielded != 1:
        return False
    try:
        return len(iterator) > 1
    except TypeError:  # an iterable data set
        return False


@cache
def _saved_names(kind: Any) -> list[str]:
    raw = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    return [
        "saved_tensors" if "tensors" in name and "apply" in dir(kind) else name[4:] for name in raw
    ]


def base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def in_custom_forward() -> bool:
    """Unlike `no_grad`, the forward of an `autograd.Function` also stops forward-mode AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Under `vmap` or `torch.func`, where tensors are wrappers and `requires_grad` misleads."""
    return bool(torch._C._are_functorch_transforms_active())


def ops_are_recorded() -> bool:
    """Something is building a program from the ops, which compute no real step meanwhile."""
    return (
        (torch._C._len_torch_dispatch_stack() > 0 and any(map(_get_mode, _PROGRAM_MODES)))
        or in_transform()
        or jit_is_tracing()
        or accelerator.is_capturing()
    )


def stand_in_for_builtin(wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
    """TorchScript knows some functions by identity, and would try to compile their wrappers."""
    if op := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, op)


def has_memory(tensor: Tensor) -> bool:
    """Not a batched gradient, nor a parameter that FSDP has freed between two uses."""
    return bool(torch._C._has_storage(tensor)) and tensor.untyped_storage().nbytes() > 0


def is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def has_call_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks]


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def is_compiled(module: nn.Module) -> bool:
    return _origin(type(module)) == ("torch", "OptimizedModule") or bool(module._compiled_call_impl)


COMPILER_QUERY = "torch._dynamo.utils", "is_compile_supported"  # all that torchvision wants of it


CHECKPOINT_HELPER = "_NoopSaveInputs.apply"  # in older releases; it has no backward


def modes_see_collectives() -> bool:
    return not distributed.is_available() or "has_torch_function" in vars(
        distributed.distributed_c10d
    )


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or _origin(type(tensor)) == ("torch", "FakeTensor")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, without any communication; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold this rank's numbers of a subclass, as of a quantized weight."""
    tensor = local_part(tensor)
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for each in inner if isinstance(each, Tensor) for part in stored_parts(each)]


def has_plain_ops(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor once `__torch_function__` is switched off."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def unsharded_params(module: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """FSDP2's sharded parameters, each with the whole one that stands in for it in forward."""
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()  # type: ignore[operator]
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if group:
                for entry in group.fsdp_params:
                    if hasattr(entry, "_unsharded_param"):
                        yield entry.sharded_param, entry._unsharded_param


def flat_shards(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor, Any, Tensor]]:
    """FSDP1's parameters: each one's module, name, local part and whole shape, and the flat one.

    Unless it is told to keep the originals, there is only the flat one that holds them all.
    """
    handle = vars(module).get("_handle") if is_fsdp1(module) else None
    if handle and (flat := handle.flat_param)._params is None:
        yield module.module, "_flat_param", flat, flat._padded_unsharded_size, flat  # type: ignore[misc]
    elif handle:
        for (name, owner, _), part, shape in zip(flat._param_infos, flat._params, flat._shapes):
            yield owner, name, part, shape, flat


def is_fsdp1(module: nn.Module) -> bool:
    return _origin(type(module)) == ("torch", "FullyShardedDataParallel")


def is_flat(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_flat_param", False)


def loss_scale(scaler: Any) -> Tensor | None:
    scale: Tensor | None = scaler._scale
    return scale


def edge_metadata(edge: torch.autograd.graph.GradientEdge) -> Any:
    """The `dtype` and `device` of the gradient that an edge carries."""
    return edge.node._input_metadata[edge.output_nr]


def gradient_dtypes(node: Any) -> list[torch.dtype]:
    """Those of the gradients that an autograd node takes."""
    return [each.dtype for each in getattr(node, "_input_metadata", ())]


def pipeline_stage() -> int | None:
    """The index of the stage of `torch.distributed.pipelining` whose call is running, if any."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    frame: FrameType | None = sys._getframe(1) if module else None
    while frame is not None:
        if frame.f_globals is vars(module) and frame.f_code.co_varnames[:1] == ("self",):
            return getattr(frame.f_locals["self"], "stage_index", None)
        frame = frame.f_back
    return None


def waits_for_every_gradient(model: nn.Module) -> bool:
    """By default, DistributedDataParallel fails in the pass after a gradient is missing."""
    model = getattr(model, "_orig_mod", model)
    return isinstance(model, nn.parallel.DistributedDataParallel) and not (
        model.find_unused_parameters or model.static_graph or not model.require_backward_grad_sync
    )


def inside_optimizer_step(frame: FrameType | None) -> bool:
    """From a step hook's frame: whether another optimizer's `step` is further up the stack."""
    steps = 0
    while frame is not None:
        steps += frame.f_code is _OPTIMIZER_STEP
        frame = frame.f_back
    return steps > 1


def communicates(model: nn.Module) -> bool:
    """Even under `autograd.grad`, which leaves DDP's own hooks alone."""
    return any(
        hasattr(type(module), "_get_fsdp_state")
        or is_fsdp1(module)
        or isinstance(module, nn.SyncBatchNorm)
        or vars(module).get("static_graph")
        for module in model.modules()
    )
