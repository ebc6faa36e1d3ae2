"""Find out which sources of chance a run leaves open, and fix some of them for an experiment."""

from __future__ import annotations

import json
import os
import random
import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gradcli.facts.requests import DigestRequest
from gradcli.launch.script import GRADCLI, once_imported
from gradcli.runtime.patching import patched

ENTROPY_FILE = "entropy"
"""Its lines are the places at which a generator was made without a seed."""


@contextmanager
def sources_fixed(request: DigestRequest) -> Iterator[None]:
    """The script's own seeds come later, and so still count."""
    fixed = request.fixed
    calls: Counter[str] = Counter()  # by place, so that no seed depends on what was imported

    def entropy() -> int | None:
        """Called where a generator would take its seed from the operating system."""
        place = _note_caller(request.folder / ENTROPY_FILE)
        if not place or "entropy" not in fixed:
            return None
        calls[place] += 1
        return 1 + zlib.crc32(f"{place} {calls[place]}".encode(errors="replace"))

    def numpy_imported() -> None:
        module = sys.modules["numpy.random"]
        if "numpy" in fixed:
            module.seed(0)
        draw = module.bit_generator.randbits
        stack.enter_context(
            patched(module.bit_generator, "randbits", lambda n: entropy() or draw(n))
        )

    def torch_imported() -> None:
        torch = sys.modules["torch"]
        if "torch" in fixed:
            torch.manual_seed(0)
        if "kernels" in fixed:
            torch.use_deterministic_algorithms(True, warn_only=True)

    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        original_seed(generator, entropy() if a is None else a, version)

    if "random" in fixed:
        random.seed(0)
    original_seed = random.Random.seed
    with ExitStack() as stack:
        stack.enter_context(patched(random.Random, "seed", seed))
        stack.enter_context(once_imported("numpy.random", numpy_imported))
        stack.enter_context(once_imported("torch", torch_imported))
        yield


def _note_caller(path: Path) -> str:
    """Return its place; none for Python's own generators, as behind temporary files' names."""
    frames = [f for f in traceback.extract_stack() if not f.filename.startswith(GRADCLI)]
    library = os.path.dirname(random.__file__)
    while frames and frames[-1].filename == random.__file__:
        frames.pop()
    if not frames or os.path.dirname(frames[-1].filename) == library:
        return ""
    own = [f for f in frames if "-packages" not in f.filename and os.path.isfile(f.filename)]
    own = [frame for frame in own if not frame.filename.startswith(library)]
    data = sys.modules.get("torch.utils.data")
    in_worker = bool(data and hasattr(data, "get_worker_info") and data.get_worker_info())
    with suppress(OSError), path.open("a", encoding="utf-8") as file:
        if own and file.tell() < 1 << 16:
            is_direct = own[-1] is frames[-1]
            print(json.dumps([is_direct, own[-1].filename, own[-1].lineno, in_worker]), file=file)
    return f"{frames[-1].filename}:{frames[-1].lineno}"
