"""Have gradcli follow this Python process, once it imports torch.

`gradcli run` puts this folder on the `PYTHONPATH` of the commands that it or its script starts.
This file runs in any Python. In one without gradcli it only leaves a mark if a gradient is
computed, so that such training does not pass unseen.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

FAMILY = os.environ.get("GRADCLI_FAMILY", "")


class _TorchFinder:
    """An import hook that calls `_follow` when torch has been imported."""

    def find_spec(
        self, name: str, path: list[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _TorchFinder))
        found = (each.find_spec(name, path) for each in others if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:  # type: ignore[comparison-overlap]
                    sys.meta_path.remove(self)  # type: ignore[arg-type]
                    _follow()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _follow() -> None:
    if "gradcli.cli" in sys.modules or "gradcli.launch.children" in sys.modules:
        return  # this is gradcli itself, or a process that it follows already
    try:
        from gradcli.launch.attach import attach

        attach(FAMILY)
    except Exception:
        _mark_backward()


def _mark_backward() -> None:
    """Wrap the function behind both `backward` and `autograd.grad`."""
    graph = sys.modules.get("torch.autograd", sys)
    original = vars(graph).get("_engine_run_backward")
    marks = [os.path.join(os.path.dirname(FAMILY), "unobserved")]
    if original is None:
        return

    @functools.wraps(original)
    def run_backward(*args: object, **kwargs: object) -> object:
        if marks and (mark := marks.pop()):
            with contextlib.suppress(OSError), open(mark, "w", encoding="utf-8") as file:
                file.write(ascii(os.path.basename(sys.argv[0]))[1:-1])
        return original(*args, **kwargs)

    vars(graph)["_engine_run_backward"] = run_backward


def _run_the_hidden_sitecustomize() -> None:
    """This file hides any other of its name."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if FAMILY:
        sys.meta_path.insert(0, _TorchFinder())  # type: ignore[arg-type]
    _run_the_hidden_sitecustomize()
