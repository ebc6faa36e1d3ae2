"""Tell what the words after `gradcli run` name."""

from __future__ import annotations

from collections.abc import Sequence

from gradcli.launch.command import Command, is_a_program
from gradcli.launch.notebook import Notebook
from gradcli.launch.script import Script

Target = Script | Command | Notebook


def target_of(words: Sequence[str], as_module: bool = False) -> Target:
    if not as_module and words[0].lower().endswith(".ipynb"):
        return Notebook(words)
    if not as_module and is_a_program(words[0]):
        return Command(words)
    return Script(words, as_module)
