"""Reads numbered blocks of one file through a local cache, in tests and in their programs."""

import os
import random
import traceback
from contextlib import suppress
from pathlib import Path

import ladle
from ladle.sources.io.paths import find
from ladle.sources.local_cache import through

BLOCK = 40_000
DATA = random.Random(0).randbytes(64 * BLOCK)


def budget_for(blocks):
    """Return a budget that holds so many blocks, each in a subfolder of its own."""
    return 2 * 4096 + blocks * (10 * 4096 + 256 + 4096)


def cached(url, folder, budget="1GB"):
    (file,) = through(find(url), ladle.Cache(budget, path=folder))
    return file


def check(file, numbers, block=BLOCK):
    for number in numbers:
        assert file.read(number * block, block) == DATA[number * block : (number + 1) * block]


def entries(folder):
    return sorted(Path(folder).glob("ladle-blocks-1/*/*.block"))


def disk_use(folder):
    """Return the bytes that the cache takes, by the larger of the two measures of each file."""
    total = 0
    for path in Path(folder).rglob("*"):
        with suppress(FileNotFoundError):
            status = path.lstat()
            total += max(status.st_size, 512 * status.st_blocks)
    return total


def forked(work, *arguments):
    """Run `work` in a child process, and return its id."""
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
