"""Holds the C kernel against its twin on mangled records.

    PYTHONPATH=tests python -m tools.fuzz_tfrecords SEED ROUNDS

It builds the kernel with the address and undefined-behaviour sanitizers, and runs under them.
"""

import importlib.util
import os
import random
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter

import numpy as np
from support import ROOT, TESTS
from support.records import entry, field, record, varint

from ladle.sources.blocks.extents import EXTENT
from ladle.sources.formats.tfrecord import fallback

NAMES = ["", "a", "ab", "abcd", "abcdefgh", "a long name, 1 of 2", "a long name, 2 of 2"]


def stray(rng):
    """Mostly nothing, and else a field of any number and wire type."""
    if rng.random() < 0.93:
        return b""
    kind = rng.choice([0, 0, 1, 2, 2, 5, 5, 3, 7])
    body = {0: varint(rng.getrandbits(64)), 1: bytes(8), 2: b"\x02\x08\x01", 5: bytes(4)}
    return varint(rng.choice([0, 1, 1, 2, 3, 4, 1000]) << 3 | kind) + body.get(kind, b"")


def some(rng, make, counts=(0, 1, 1, 1, 1, 1, 2, 3)):
    return b"".join(stray(rng) + make() for _ in range(rng.choice(counts))) + stray(rng)


def any_feature(rng, usual):
    def numbers():
        return some(rng, lambda: varint(rng.getrandbits(rng.choice([3, 14, 40, 64]))))

    runs = {
        1: lambda: field(1, rng.randbytes(rng.choice([0, 1, 5, 200]))),
        2: lambda: rng.choice([field(1, rng.randbytes(12)), b"\x0d" + rng.randbytes(4)]),
        3: lambda: rng.choice([field(1, numbers()), b"\x08" + varint(rng.getrandbits(64))]),
    }

    def one_list():
        kind = usual if rng.random() < 0.8 else rng.randint(1, 3)
        return field(kind, some(rng, runs[kind]))

    return some(rng, one_list)


def any_payload(rng):
    def one_entry(section):
        name = rng.choice(NAMES)

        def feature():
            return any_feature(rng, len(name) % 3 + 1)

        value = feature() if section == 1 else some(rng, lambda: field(1, feature()))
        odd = field(1, stray(rng), field(2, value), field(1, name.encode()), stray(rng))
        return entry(name, value) if rng.random() < 0.8 else odd

    def one_map():
        section = rng.randint(1, 2)
        return field(section, some(rng, lambda: one_entry(section), range(6)))

    return some(rng, one_map)


def mangled(rng, data, chance):
    data = bytearray(data)
    while data and rng.random() < chance:
        at = rng.randrange(len(data))
        new = [b"", rng.randbytes(1), b"\x80", b"\xff" * 9, varint(2**64 - 1), bytes(12)]
        data[at : at + rng.choice([0, 1, 1, 1, 2, len(data)])] = rng.choice(new)
    return bytes(data)


def exact(data):
    """A buffer with no byte after its end, so that the sanitizer sees one read too many."""
    return np.frombuffer(data, np.uint8).copy().data


def fuzz(kernel, seed, rounds):
    """Return how often `parse` ended in each fault, or in none."""
    rng, outcomes = random.Random(seed), Counter()

    def both(name, *arguments):
        ours, theirs = getattr(kernel, name)(*arguments), getattr(fallback, name)(*arguments)
        assert ours == theirs, (name, arguments, ours, theirs)
        return ours

    for _ in range(rounds):
        payloads = [mangled(rng, any_payload(rng), 0.15) for _ in range(rng.randint(1, 3))]
        whole = b"".join(map(record, payloads))
        flipped = whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:]
        data = exact(mangled(rng, whole if rng.random() < 0.9 else flipped, 0.15))
        noise = exact(rng.randbytes(rng.choice([9, 200, 3000]))[rng.randrange(9) :])
        assert both("checksum", noise) == kernel.checksum(noise, True)
        both("find_header", data[rng.randrange(3) :])
        both("scan", data, rng.choice([100, 2**31]), rng.random() < 0.5)
        extents = np.frombuffer(both("scan", exact(whole), 2**31, True), EXTENT).copy()
        if rng.random() < 0.05:
            start, size = rng.choice([-1, 1, 2**63 - 1, len(data)]), rng.choice([0, 16, 2**32 - 1])
            extents[-1] = start, size, struct.unpack("<I", whole[-4:])[0]
        keys = [(section, name.encode()) for section in (1, 2) for name in NAMES]
        known = rng.sample(keys, len(keys) - rng.choice([0, 0, 1]))
        both("survey", data, extents, tuple((*key, fallback.NO_KIND) for key in known))
        kinds = {0: [fallback.BYTES, fallback.RAW], 1: [fallback.FLOATS], 2: [fallback.INTS]}
        wanted = tuple((*key, rng.choice(kinds[len(key[1]) % 3])) for key in known[:4])
        wanted = wanted if rng.random() < 0.95 else ((1, b"", fallback.PAYLOAD),)
        ids = np.array(rng.choices(range(len(extents)), k=rng.randrange(5)), np.int64)
        firsts = np.array([0, 1, 1, len(extents)])
        request = [data] * 3, firsts, extents, ids, rng.random() < 0.5, wanted
        tickets = [kernel.begin(*request) for _ in range(3)]
        del tickets[rng.randrange(3)]
        early = kernel.collect(tickets.pop())
        parsed = both("parse", *request)
        assert early == kernel.collect(tickets.pop()) == parsed
        outcomes[parsed[0] if isinstance(parsed, tuple) else 0] += 1
    return outcomes


def sanitized(seed, rounds):
    """Fuzz in a new process, and return what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/_kernel.so"
        flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        source = ROOT / "kernel" / "module.c"
        include = f"-I{sysconfig.get_path('include')}"
        subprocess.run(
            ["gcc", "-shared", "-fPIC", *flags, include, source, "-o", library], check=True
        )
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        setting = {
            "LD_PRELOAD": runtime,
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",
        }
        command = [sys.executable, "-m", "tools.fuzz_tfrecords", str(seed), str(rounds), library]
        return subprocess.check_output(command, cwd=TESTS, env=os.environ | setting, text=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(sanitized(*sys.argv[1:]), end="")
    else:
        spec = importlib.util.spec_from_file_location("sanitized._kernel", sys.argv[3])
        found = fuzz(importlib.util.module_from_spec(spec), *map(int, sys.argv[1:3]))
        print(dict(sorted(found.items())))
