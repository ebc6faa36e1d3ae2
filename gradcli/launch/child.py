"""`python -m gradcli.launch.child FOLDER [-m] SCRIPT ...`: a rank that a script has started."""

import sys
from pathlib import Path

from gradcli.launch.children import supervisor_in
from gradcli.launch.script import Script

if __name__ == "__main__":
    folder, *words = sys.argv[1:]
    as_module = words[0] == "-m"
    sys.exit(supervisor_in(Path(folder)).run(Script(words[as_module:], as_module)))
