"""`python -m gradcli.launch.child SETTINGS`: one of the runs that `diff --run` compares."""

import pickle
import sys
from pathlib import Path

from gradcli.launch.supervisor import Supervisor

if __name__ == "__main__":
    settings = pickle.loads(Path(sys.argv[1]).read_bytes())
    sys.exit(Supervisor(settings).run(owns_process=True))
