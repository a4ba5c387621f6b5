"""Starts the interpreter of a worker process, with the training process's settings.

The system limits the size of a command line and of an environment. So `sys.path`, `sys.argv` and
any variables that do not fit reach the worker as the first message on its socket.
"""

import marshal
import os
import signal
import subprocess
import sys

from ladle.fetch.workers.process_main import IN_WORKER, main

# Ctrl-C reaches the whole process group, and is for the training process to act on. Ladle cannot
# be imported before `sys.path` is set, so this reads one message of a `Channel` by itself.
_BOOT = f"""\
import marshal, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
def read(size):
    data = bytearray()
    while len(data) < size:
        data += os.read(arguments[1], size - len(data)) or sys.exit()
    return data
arguments = list(map(int, sys.argv[1:]))
sys.path[:], sys.argv[:], variables = marshal.loads(read(int.from_bytes(read(8), "little")))
os.environ.update(variables)
from {main.__module__} import main
main(*arguments)
"""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_DEFAULTS = {
    "PYTHONHASHSEED": "0",  # or the order of a set would depend on the worker
    "PYTHONUNBUFFERED": "1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_LONGEST_VARIABLE = 128 * 1024  # Linux's MAX_ARG_STRLEN
_COMMAND_BYTES = 16 * 1024
_POINTER_BYTES = 8


def spawn(
    number: int, connection: int, arena: int, files: list[int]
) -> "tuple[subprocess.Popen[bytes], bytes]":
    """Start a worker that inherits these descriptors. Return it, and its first message."""
    early, late = _split(_DEFAULTS | dict(os.environ) | _ONE_THREAD | {IN_WORKER: "1"})
    settings = marshal.dumps((list(map(str, sys.path)), list(map(str, sys.argv)), late))
    arguments = number, connection, arena, os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        # The worker inherits this mask, which holds Ctrl-C back until the worker can ignore it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            pass_fds=[connection, arena, *files],
            env=early,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process, settings


def _split(environment: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that a new process can start with, and the others: the longest."""
    sizes = {name: len(os.fsencode(f"{name}={value}\0")) for name, value in environment.items()}
    room, late = os.sysconf("SC_ARG_MAX") - _COMMAND_BYTES, {}
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name] + _POINTER_BYTES
        if room < 0 or sizes[name] > _LONGEST_VARIABLE:
            late[name] = environment[name]
    return {name: value for name, value in environment.items() if name not in late}, late
