"""The row `import`: the time of one import statement in a fresh interpreter."""

import os
import subprocess
import sys

from .table import Contender, Table, versus

PROGRAM = "from time import perf_counter as now; start = now(); import {}; print(now() - start)"


def measure(contender, settings):
    # This process has imported NumPy already, so another must do the timing.
    command = [sys.executable, "-c", PROGRAM.format(contender.library)]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return {"time": float(subprocess.check_output(command, env=env)) * 1e3}


IMPORT = Table(
    name="import",
    workload="One import statement in a fresh interpreter, with warm .pyc files.",
    contenders={
        "ladle": Contender("ladle", "`import ladle`"),
        "spdl": Contender("spdl.pipeline", "`import spdl.pipeline`"),
        "torch": Contender("torch", "`import torch`"),
        "grain": Contender("grain", "`import grain`"),
        "numpy": Contender("numpy", "limit: `import numpy`"),
    },
    metrics={"time": "ms"},
    # The untimed run writes the .pyc files.
    check=measure,
    measure=measure,
    targets=lambda medians: [versus(medians, "time", "numpy", "<=", 1.5)],
)
