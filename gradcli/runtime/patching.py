"""Every attribute of torch or Python that gradcli replaces, and the one function that does so."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

PATCHES: dict[str, dict[str, str]] = {
    # While a loop is observed. Optimizers' steps are seen through torch's own global hooks.
    "loop/hooks.py": {
        "Tensor.backward autograd.backward autograd.grad": "to see each backward pass",
        "Optimizer.add_param_group": "to see optimizers being made",
        "Optimizer.zero_grad Module.zero_grad": "for the line that clears gradients",
        "GradScaler.__init__ GradScaler.scale": "to unscale the figures",
        "GradScaler.unscale_ GradScaler.step": "to see unscaling, and steps that are skipped",
        "GradScaler.update Parameter.__deepcopy__": "to keep their ops off the tape",
        "LRScheduler.__init__ LRScheduler.step": "for the lines that set the learning rate",
        "utils.clip_grad_norm_ utils.clip_grad_value_ utils.clip_grads_with_norm_": "to see clips",
        "clip_grad.clip_grad_norm_ clip_grad.clip_grad_value_": "likewise",
        "DistributedDataParallel.__init__": "for the weights that it keeps alike",
        "DistributedDataParallel._post_forward": "to see whether a pass will be averaged",
        "_BaseDataLoaderIter.__next__": "to see batches, and to keep loading off the tape",
        "saved_tensors_hooks.__exit__": "in older releases of torch, to run no unpack hook",
        "Module.train": "for the line that sets a mode",
        "set_grad_enabled.__init__": "for the line that left gradients off",
        "torch.compile": "to keep the tracer out of compiled code",
    },
    "drive/training.py": {"threading.excepthook": "to see the thread that trains die"},
    "trace/tape.py": {"Module._call_impl": "to keep a module's call as one entry"},
    "trace/origins.py": {
        "Module.__init__ Module.__setstate__": "to know which modules exist",
        "Module.__setattr__ Module.add_module": "for the line at which a layer is assigned",
        "Module.register_parameter Module.register_buffer": "likewise",
        "utils.weakref": "to hide gradcli's weak references from `swap_tensors`",
    },
    # While a pass is traced.
    "trace/blindspots.py": {
        "Parameter.__new__ VariableMeta.__call__": "to see a tensor being rewrapped",
        "Function.apply ScriptFunction.__call__ ScriptMethod.__call__": "to see opaque calls",
        "inference_mode.__enter__": "for the line that switched gradients off",
        "overrides.has_torch_function": "to keep attention on its fused path",
        "warnings._showwarnmsg": "to keep an op's warning at the script's line",
        "distributed.all_gather distributed.all_gather_into_tensor": "in older releases of torch",
        "distributed.all_gather_single distributed.all_to_all": "likewise",
        "distributed.all_to_all_single": "likewise",
    },
    # Under `--verify`.
    "trace/tampering.py": {
        "Tensor.register_hook Module.register_full_backward_hook": "to see what a hook returns",
        "Module.register_full_backward_pre_hook": "likewise",
        "saved_tensors_hooks.__init__": "to compare what a checkpoint recomputes",
    },
    # Under `gradcli run`.
    "launch/children.py": {
        "BaseProcess.start BaseProcess.run": "to follow a child of `multiprocessing`",
        "BaseProcess.terminate": "to tell a worker that is dismissed from one that is cut short",
        "distributed_c10d._new_process_group_helper": "to notice that such a child trains",
        "Popen.__init__ os.system": "to follow any other Python process",
    },
    "launch/attach.py": {"sys.excepthook": "to end quietly at a step limit"},
    "launch/seeding.py": {
        "Random.seed bit_generator.randbits": "under `diff --run`, to see generators without a seed"
    },
    "launch/supervisor.py": {"os._exit": "to report before the process ends"},
    "launch/signals.py": {
        "signal.signal signal.getsignal signal.set_wakeup_fd": "to hide gradcli's own handlers",
    },
    # While a script's code runs again.
    "experiment/sandbox.py": {
        "builtins.open io.open os.open serialization._open_zipfile_writer": "to write no file",
        "os.remove os.unlink os.rename os.replace os.mkdir os.rmdir": "to change no file",
        "sys.stdin sys.stdout sys.stderr Logger.callHandlers": "to read and print nothing",
        "sys.breakpointhook Bdb.set_trace": "to start no debugger",
        "os.kill socket.connect": "to reach no other process",
    },
    # While a model's file is imported.
    "load/usercode.py": {"sys.argv": "so that its argument parser does not see gradcli's"},
}
"""By the file that makes them: the attributes, and why. `patched` refuses any other."""

_LISTED = {name for table in PATCHES.values() for names in table for name in names.split()}


def _is_listed(owner: Any, name: str) -> bool:
    if isinstance(owner, ModuleType):
        owners = [owner.__name__.rpartition(".")[2]]
    else:
        owners = [
            cls.__name__ for cls in (owner if isinstance(owner, type) else type(owner)).__mro__
        ]
    return any(f"{each}.{name}" in _LISTED for each in owners)


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute for a while."""
    assert _is_listed(owner, name), f"{owner}.{name} is missing from PATCHES"
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is not replacement:
            pass  # someone has wrapped ours since; theirs must stay
        elif original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
