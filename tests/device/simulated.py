"""`sim`: a second device for a machine with no GPU. Its numbers are the CPU's own.

Its tensors are plain `torch.Tensor`s, so torch itself refuses `.numpy()` and runs backward on a
device thread. Like CUDA it refuses mixed devices, has its own random stream, and has an autocast.
It has no sparse tensors, streams, cuDNN or collectives.

Importing it cannot be undone. `reads` lists each wait for the device, and `broken` makes every
later one raise, as after a failed kernel.
"""

import sys
import types

import torch
import torch._dynamo  # it checks, on import, a function that is replaced below
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
reads: list[str] = []  # for each, the innermost frame outside torch
stream = torch.Generator()
broken = capturing = False

module = types.ModuleType("torch.sim")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    is_current_stream_capturing=lambda: capturing,
    device_count=lambda: 1,
    current_device=lambda: 0,
    manual_seed_all=stream.manual_seed,
    get_rng_state=lambda device=None: stream.get_state(),
    set_rng_state=lambda state, device=None: stream.set_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
_setup_privateuseone_for_python_backend("sim", module)
DEVICE = torch.device("sim", 0)


def _point(tensor, host):
    """Make a device tensor show the memory of a CPU one."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU, tensor, storage, *layout)
    return tensor


def _up(host):
    if not isinstance(host, torch.Tensor):
        return host
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _down(value):
    if isinstance(value, torch.device) and value.type == "sim":
        return torch.device("cpu")
    if not _on_device(value):
        return value
    memory = value.untyped_storage().host
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        memory, value.storage_offset(), value.shape, value.stride()
    )


def _on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _note_read():
    if broken:
        raise RuntimeError("sim error: device-side assert triggered")
    frame = sys._getframe(2)
    while frame.f_back and (frame.f_globals is globals() or "/torch/" in frame.f_code.co_filename):
        frame = frame.f_back
    reads.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def _each(function, value):
    """An op's arguments and results nest only in lists and tuples."""
    if isinstance(value, list | tuple):
        return type(value)([_each(function, item) for item in value])
    return function(value)


WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}
MIXES = {"copy_", "index", "index_put_", "_index_put_impl_", "_ctc_loss"}


def _run(op, *args, **kwargs):
    name, given = op._schema.name[6:], []
    _each(given.append, (args, [*kwargs.values()]))
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    if name not in MIXES and any(t.is_cpu and t.dim() for t in tensors):
        raise RuntimeError(
            "Expected all tensors to be on the same device, "
            f"but found at least two devices, sim:0 and cpu! (in {name})"
        )
    if any(isinstance(each, torch.Generator) for each in given):
        raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
    if name in WAITS or (name == "copy_" and args[0].is_cpu):
        _note_read()
    hosts = {id(t): _down(t) for t in tensors}
    args, values = _each(
        lambda v: hosts[id(v)] if id(v) in hosts else _down(v), (args, [*kwargs.values()])
    )
    seeded, outer = torch.Tag.nondeterministic_seeded in op.tags, None
    if seeded:
        outer = torch.get_rng_state()
        torch.set_rng_state(stream.get_state())
    try:
        result = op(*args, **dict(zip(kwargs, values)))
    finally:
        if seeded:
            stream.set_state(torch.get_rng_state())
            torch.set_rng_state(outer)
    for tensor in filter(_on_device, tensors):  # an op may have resized its `out`
        host = hosts[id(tensor)]
        if (host.shape, host.stride(), host.data_ptr()) != (
            tensor.shape,
            tensor.stride(),
            tensor.data_ptr(),
        ):
            _point(tensor, host)
    originals = {id(hosts[id(t)]): t for t in tensors}
    return _each(lambda v: originals[id(v)] if id(v) in originals else _up(v), result)


def _kernel(op):
    def kernel(*args, **kwargs):
        # Below the dispatcher: no mode, autograd or autocast may see the CPU's work.
        with (
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
        ):
            if op.is_view:
                return op.redispatch(CPU, *args, **kwargs)
            return _run(op, *args, **kwargs)

    return kernel


def _autocast(op):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype("sim")
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            low = [v.to(dtype) if _on_device(v) and v.dtype is torch.float32 else v for v in args]
            return op(*low, **kwargs)

    return kernel


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    write, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (r1, z1, n1), (r2, z2, n2) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (n1 + (r1 + r2).sigmoid() * n2).tanh()
    return new + (z1 + z2).sigmoid() * (hidden - new), new


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_ALSO = ("copy_", "convolution", "convolution_backward", "_foreach_norm.Scalar")  # as under CUDA
for _name in torch._C._dispatch_get_all_op_names():
    _base, _, _overload = _name.removeprefix("aten::").partition(".")
    _has = torch._C._dispatch_has_kernel_for_dispatch_key
    _computes = _name.startswith("aten::") and (_has(_name, "CPU") or _name[6:] in _ALSO)
    if _computes and not _has(_name, "CompositeImplicitAutograd"):
        _op = getattr(getattr(aten, _base), _overload or "default")
        _kernels.impl(_op, _kernel(_op), "PrivateUse1")
for _op in (aten.linear.default, aten.matmul.default, aten.conv2d.default):
    _kernels.impl(_op, _autocast(_op), "AutocastPrivateUse1")
_others = torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _can_take_data(tensor, data):
    """As for CUDA, `Module.to` must keep each Parameter and only assign its `.data`."""
    scripted = isinstance(sys._getframe(2).f_locals.get("self"), torch.jit.ScriptModule)
    with torch._C.DisableTorchFunction():
        moves = _on_device(tensor) != _on_device(data) and not tensor.is_meta
        if moves and tensor.grad is None and not scripted:
            torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
        return _ask(tensor, data)


_ask, torch._has_compatible_shallow_copy_type = (
    torch._has_compatible_shallow_copy_type,
    _can_take_data,
)
