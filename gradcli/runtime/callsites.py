"""Where in the user's code something happens."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from itertools import dropwhile
from types import FrameType
from typing import Any, Literal

import numpy
import torch

from gradcli.facts.stacks import Frame, Stack
from gradcli.runtime.boundary import as_if_from, outermost
from gradcli.runtime.private import MODULE_CALL, THIN_FILES

TORCH = os.path.dirname(torch.__file__) + os.sep
GRADCLI = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HIDDEN = (TORCH, GRADCLI, os.path.dirname(numpy.__file__) + os.sep, "<frozen", "<eval_with_key")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_RELAY = re.compile("backward|step|zero_grad")
OWN_REFERENCES = 3  # to a frame's `f_locals`: the frame's, a variable and `getrefcount`'s own
_claimed: list[str] = []


def claim(path: str) -> None:
    """The code that the user names is theirs, even where it lies among installed packages."""
    if owner(path := os.path.abspath(path)) != "library":
        return
    folder = os.path.dirname(path)
    shared = folder in (*site.getsitepackages(), site.getusersitepackages())
    _claimed.append(path if shared else folder + os.sep)
    owner.cache_clear()


@cache
def owner(file: str) -> Literal["hidden", "library", "user"]:
    if file.startswith(_HIDDEN):
        return "hidden"
    below = min((file.removeprefix(path) for path in ("", *_claimed)), key=len)
    if {"site-packages", "dist-packages"}.intersection(below.split(os.sep)):
        return "library"
    standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return "hidden" if standard else "user"


_BOUNDARY, _RESUMED = outermost.__code__, as_if_from.__code__


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Every frame up to `outermost`, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None and frame.f_code is not _BOUNDARY and frame.f_code is not _RESUMED:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's local variables.

    Before Python 3.13, reading `f_locals` leaves a copy with the frame, which would keep alive a
    model that the script goes on to delete. It is emptied, unless a debugger or the script uses it.
    """
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    is_copy = type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None and sys.getrefcount(snapshot) <= OWN_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def caller() -> FrameType | None:
    """The innermost frame outside torch and gradcli."""
    return next((f for f in frames() if owner(f.f_code.co_filename) != "hidden"), None)


def locate(frame: FrameType | None = None) -> tuple[Stack, bool]:
    """The stack, and whether a module is being called."""
    # This runs once per op, which is why it does not go through `frames`.
    found, in_call = [], False
    frame = frame or sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not _BOUNDARY:
        if (kind := owner(code.co_filename)) != "hidden":
            place = code.co_filename, frame.f_lineno, code.co_name, kind == "library"
            found.append(tuple.__new__(Frame, place))
        elif code is MODULE_CALL:
            in_call = True
        elif code is _RESUMED:
            return (*found, *frame.f_locals["stack"]), in_call
        frame = frame.f_back
    return tuple(found), in_call


def here(frame: FrameType | None = None) -> Stack:
    return locate(frame)[0]


def loop_call() -> Stack:
    """Where a loop calls `backward`, `step` or `zero_grad`, past a library that only relays it."""
    stack = here()
    rest = tuple(dropwhile(lambda f: f.library and _RELAY.search(f.function), stack))
    return rest if rest and not rest[0].library else stack


def torch_frames() -> Iterator[FrameType]:
    """The frames of torch between the running op and the code that asked for it."""
    for frame in frames():
        if frame.f_code.co_filename.startswith(TORCH):
            yield frame
        elif owner(frame.f_code.co_filename) != "hidden":
            return


def called_directly(or_by_a_module: bool = False) -> bool:
    """The running op was called by the user's code, not by a layer or helper of torch's."""
    thin = (*THIN_FILES, "module.py", "loss.py") if or_by_a_module else THIN_FILES
    return all(frame.f_code.co_filename.endswith(thin) for frame in torch_frames())


def line_matching(pattern: str, near: Stack) -> Stack:
    """For what no observer sees: the first such line in the user's files on a stack."""
    for file in dict.fromkeys(frame.file for frame in near if not frame.library):
        for number, line in enumerate(linecache.getlines(file), 1):
            if re.search(pattern, line.partition("#")[0]):
                return (Frame(file, number),)
    return ()
