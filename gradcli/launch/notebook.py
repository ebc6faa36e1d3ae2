"""Run a saved notebook's code cells in order, as a kernel would. The file is only read."""

from __future__ import annotations

import json
import linecache
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradcli.errors import GradcliError, require_package
from gradcli.facts.stacks import cell_file
from gradcli.report.disk import read_text

ONLY_WATCHES = re.compile(r"\A\s*%%(time|gradcli)\b.*")
"""These cell magics would run the cell out of sight, and change nothing that it computes."""


class Notebook:
    """A notebook with its code cells. It takes the place of a `Script`."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words, self.command = list(words), shlex.join(words)
        self.file = os.path.abspath(words[0])
        self.cells = _code_cells(Path(words[0]))
        require_package("IPython", "notebook", "running a notebook")

    def advice(self, error: BaseException) -> GradcliError | None:
        return None

    def execute(self) -> None:
        """As under Jupyter, the working directory is the notebook's folder."""
        from gradcli.launch.cells import run_cell

        sys.argv = list(self.words)
        os.chdir(os.path.dirname(self.file))
        sys.path[:1] = [os.getcwd()]
        os.environ.setdefault("MPLBACKEND", "agg")  # so that `show()` waits for no window
        with tempfile.TemporaryDirectory() as profile:
            shell = _shell(profile)
            for number, source in enumerate(self.cells, 1):
                file = cell_file(self.file, number)
                linecache.cache[file] = len(source), None, source.splitlines(True), file
                with shell.builtin_trap:
                    run_cell(shell, ONLY_WATCHES.sub("", source), file)


def _code_cells(path: Path) -> list[str]:
    try:
        notebook = json.loads(read_text(path))
        cells = [each["source"] for each in notebook["cells"] if each["cell_type"] == "code"]
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        sources = ["".join(source).replace("\r\n", "\n") for source in cells]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise GradcliError(
            f"{path} is not a notebook, or is damaged", "open it in Jupyter, and save it again"
        ) from None
    if not str(language).lower().startswith("python"):
        raise GradcliError(f"{path} is a notebook in {language}", "gradcli runs only Python")
    return sources


def _shell(profile: str) -> Any:
    """One that keeps no history, and leaves the user's IPython folder alone."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    settings = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=settings, ipython_dir=profile)
    shell.enable_gui = lambda gui=None: None
    shell.register_magic_function(lambda line: None, "line", "matplotlib")
    return shell
