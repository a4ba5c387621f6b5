"""Datasets and helpers shared by the tests. Worker processes import this, so keep it light."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from itertools import islice
from pathlib import Path

import cloudpickle
import numpy as np

import ladle

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
GOLDEN = TESTS / "compatibility" / "golden"


def __getattr__(name):
    """Make the marks on demand. Importing pytest would double the time a worker takes to start."""
    if name not in ("every_worker", "both_pools"):
        raise AttributeError(name)
    import pytest

    if name == "both_pools":
        return pytest.mark.parametrize("pool", [ladle.Threads, ladle.Processes])
    kinds = {"inline": 0, "threads": ladle.Threads(2), "processes": ladle.Processes(2)}
    return pytest.mark.parametrize("workers", list(kinds.values()), ids=list(kinds))


class Calls:
    """A dataset whose sample `index` is `function(index)`."""

    def __init__(self, length, function=int):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class BulkCalls(Calls):
    def __getitems__(self, indices):
        return [self.function(index) for index in indices]


class Counting:
    """A stream with a state of its own."""

    def __init__(self, n, function=int):
        self.n, self.function, self.next = n, function, 0

    def __iter__(self):
        while self.next < self.n:
            self.next += 1
            yield self.function(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Log:
    """Lines that any process can append to."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.write_text("")

    def __call__(self, value):
        with self.path.open("a") as file:
            file.write(f"{value}\n")
        return value

    def lines(self):
        return self.path.read_text().splitlines()

    def numbers(self):
        return list(map(int, self.lines()))


def ship_by_value(module):
    """Send a test module's functions and classes whole, so that no worker imports it and pytest."""
    cloudpickle.register_pickle_by_value(sys.modules[module])


def ids_of(loader, steps=None):
    """The ids of each batch in one loop, which is broken off after `steps`."""
    return [batch.ids.tolist() for batch in islice(loader.batches(), steps)]


def flat(batches):
    return [index for batch in batches for index in batch]


def assert_same(left, right):
    """Equal in structure, type, dtype and value."""
    assert type(left) is type(right)
    if isinstance(left, np.ndarray):
        # NumPy's assertion explains a difference well, and is slow to find that there is none.
        if left.dtype != right.dtype or not np.array_equal(left, right):
            np.testing.assert_array_equal(left, right, strict=True)
    elif hasattr(left, "toarray"):
        assert_same(left.toarray(), right.toarray())
    elif isinstance(left, dict):
        assert left.keys() == right.keys()
        for key in left:
            assert_same(left[key], right[key])
    elif isinstance(left, (tuple, list)):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    elif hasattr(left, "__dataclass_fields__"):
        assert_same(vars(left), vars(right))
    else:
        assert left == right


def as_version_1(state):
    """A state as version 1 spells it, but without the checksum, which version 1 may lack."""
    old = {key: value for key, value in state.items() if key not in ("checksum", "history")}
    size, stream = state["size"]["value"], state["stream"] and json.loads(state["stream"])
    if state["shares"] is None:
        del old["shares"]
    return old | {
        "version": 1,
        "data": {key: state["data"][key] for key in ("samples", "fingerprint")},
        "size": state["size"] | {"value": size if isinstance(size, int) else dict([size])},
        "stream": stream and {key: stream[key] for key in ("item", "state")},
    }


def script(folder, code):
    """Write a program, and return the command that runs it."""
    path = Path(folder, "program.py")
    path.write_text(textwrap.dedent(code))
    return [sys.executable, str(path)]


def _execute(command, folder, arguments, environment):
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | environment,
        check=False,
    )


def printed(done):
    """Return what a program printed, which must have ended well."""
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run(folder, code, *arguments, prefix=(), **environment):
    """Run a program in a fresh interpreter, and return what it printed."""
    return printed(_execute([*prefix, *script(folder, code)], folder, arguments, environment))


# A gloo thread drops a collective's tensors after the caller has gone on, and needs the GIL for
# that. If Python is finalising by then, it ends the thread inside a C++ destructor, which aborts.
# destroy_process_group joins those threads only if nothing else, such as a DDP model, holds the
# group. So a rank runs its exit handlers, and leaves before Python finalises.
_LEAVE = """
if __name__ == "__main__":
    import atexit, os, sys
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(0)
"""


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def on_ranks(folder, ranks, code, *arguments, **environment):
    """Run a program under torchrun, on loopback only. Return the CompletedProcess, good or bad."""
    torchrun = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"),
        # Port 0, as another test could take one that was found free beforehand.
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"),
        *("--local-addr=127.0.0.1", "--no-python"),
    ]
    command = [*torchrun, *script(folder, textwrap.dedent(code) + _LEAVE)]
    return _execute(command, folder, arguments, {"GLOO_SOCKET_IFNAME": loopback()} | environment)


def on_two_ranks(folder, code):
    """Run a program on two ranks, and return what they printed."""
    return printed(on_ranks(folder, 2, code))


def until(condition):
    """Wait for something that is bound to happen. The suite's timeout ends a hopeless wait."""
    while not condition():
        time.sleep(0.01)
