"""Show the tracer what a torch function mode cannot see, and hide it from what it would change."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.variable import VariableMeta

from gradcli.facts import ops
from gradcli.runtime import callsites, private, pytree
from gradcli.runtime.patching import patched
from gradcli.trace.functions import CustomFunctions
from gradcli.trace.tape import Tape
from gradcli.trace.tracer import Tracer


class Recorder(Protocol):
    """What these patches need of the recorder that has installed them."""

    tracer: Tracer
    functions: CustomFunctions

    def mode_off(self) -> AbstractContextManager[None]: ...


_recorders: list[Recorder] = []
_tapes: list[Tape] = []

_apply = vars(Function)["apply"]
_new_parameter = nn.Parameter.__new__
_enter_inference = torch.inference_mode.__enter__
_has_torch_function = torch.overrides.has_torch_function


def _tracing() -> Recorder | None:
    """The recorder whose tracer sees this thread's ops right now."""
    if private.jit_is_tracing():
        return None
    return next((r for r in reversed(_recorders) if r.tracer in private.modes()), None)


@contextmanager
def covered(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, replacement in [
            (nn.Parameter, "__new__", staticmethod(_parameter)),
            (VariableMeta, "__call__", _variable),
            (Function, "apply", classmethod(_function_apply)),
            (torch.inference_mode, "__enter__", _inference),
            (torch.overrides, "has_torch_function", _overridden_by_others),
            (warnings, "_showwarnmsg", _reissuing(vars(warnings)["_showwarnmsg"])),
            *((kind, "__call__", _scripted(kind.__call__)) for kind in private.SCRIPT_CALLABLES),
        ]:
            stack.enter_context(patched(owner, name, replacement))
        for name in () if private.modes_see_collectives() else ops.GATHERS:
            if gather := getattr(torch.distributed, name, None):
                stack.enter_context(patched(torch.distributed, name, _announced(gather)))
        _recorders.append(recorder)
        stack.callback(_recorders.remove, recorder)
        yield


@contextmanager
def covered_for(tape: Tape) -> Iterator[None]:
    show = _reissuing(vars(warnings)["_showwarnmsg"])
    apply = classmethod(_function_apply)
    with patched(Function, "apply", apply), patched(warnings, "_showwarnmsg", show):
        _tapes.append(tape)
        try:
            yield
        finally:
            _tapes.remove(tape)


def _rewrapped(op: str, result: Tensor, data: Any) -> Tensor:
    if recorder := _tracing():
        tracer = recorder.tracer
        with tracer.guard:
            sources = [tracer.value_of(data)] if isinstance(data, Tensor) else []
            tracer.produce(op, result, sources)
    return result


def _parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Tensor:
    return _rewrapped("Parameter", _new_parameter(cls, data, requires_grad), data)


def _variable(cls: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _rewrapped("Variable", type.__call__(cls, *args, **kwargs), args[0] if args else None)


def _inference(context: Any) -> None:
    if (recorder := _tracing()) and torch.is_grad_enabled():
        recorder.tracer.switched_off = callsites.here()
    _enter_inference(context)


def _announced(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _tracing() and _has_torch_function(args):
            return torch.overrides.handle_torch_function(function, (), *args, **kwargs)
        return function(*args, **kwargs)

    return call


def _overridden_by_others(tensors: Any) -> bool:
    """Attention layers leave their fused path, and round differently, under any mode."""
    recorder = _tracing()
    if recorder is None:
        return _has_torch_function(tensors)
    with recorder.mode_off():
        return _has_torch_function(tensors)


private.stand_in_for_builtin(_overridden_by_others, _has_torch_function)


def _reissuing(show: Callable[[warnings.WarningMessage], None]) -> Callable[..., None]:
    """torch puts a warning on its caller, which is a mode or a patch of ours. Move it on."""

    def reissue(warning: warnings.WarningMessage) -> None:
        blamed = next(
            (f for f in callsites.frames() if f.f_code.co_filename == warning.filename), None
        )
        frame = callsites.caller()
        if not (blamed and frame and warning.filename.startswith(callsites.GRADCLI)):
            return show(warning)
        blamed.f_globals.get("__warningregistry__", {}).clear()  # another line may give it too
        warnings.warn_explicit(
            warning.message,
            warning.category,
            frame.f_code.co_filename,
            frame.f_lineno,
            frame.f_globals.get("__name__"),
            frame.f_globals.setdefault("__warningregistry__", {}),
        )

    return reissue


def _scripted(call: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = _tracing()
        if recorder is None:
            return call(script, *args, **kwargs)
        with recorder.mode_off():
            result = call(script, *args, **kwargs)
        record_opaque(recorder.tracer, "TorchScript", (args, kwargs), result)
        return result

    return wrapper


def record_opaque(tracer: Tracer, op: str, arguments: Any, result: Any) -> None:
    """Record a call that ran out of sight, as if each result came from every argument."""
    with tracer.guard:
        given = [tensor for _, tensor in pytree.tensors(arguments)]
        sources = tuple(map(tracer.value_of, given))
        for _, tensor in pytree.tensors(result):
            if not any(tensor is argument for argument in given):
                value = tracer.value_of(tensor)
                value.op, value.opaque, value.foreign = op, True, False
                value.sources += sources


def _function_apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Code like `square = Square.apply` keeps this wrapper for good, so it must work on its own.
    if torch.compiler.is_dynamo_compiling():
        return cls.apply(*args, **kwargs)
    if _tapes and not _tapes[-1].inside:
        return _tapes[-1].whole(cls.apply, partial(_traced_apply, cls), args, kwargs)
    return _traced_apply(cls, *args, **kwargs)


def _traced_apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply = _apply.__get__(None, cls)
    recorder = _tracing()
    if not recorder or recorder.tracer.in_function or private.in_transform():
        return apply(*args, **kwargs)
    return recorder.functions.apply(cls, apply, args, kwargs)


_function_apply.__name__ = "apply"  # the name under which a bound method is pickled
