"""Trains on four hosts that read from S3, kills one, resumes on three, and compares.

    make test-hosts

It fails if the ids or the weights differ from those of an unbroken run, if a rank fetches much more
than its share, or if a file is indexed twice.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

import checks
from launch import Run, Server
from network import network, require_support
from schedule import CHECKPOINT_EVERY

# Not the last, so that the others' ranks change.
KILLED_RANK, KILL_AFTER = 1, CHECKPOINT_EVERY + 7


def run_and_compare(storage, hosts):
    began = time.monotonic()

    def tell(text):
        print(f"{time.monotonic() - began:4.0f} s  {text}", flush=True)

    server = Server(storage)
    tell(f"S3 serves {len(server.sizes)} files of {sum(server.sizes.values()):,} bytes in all.")
    unbroken = Run("unbroken", "first-job", hosts, server)
    unbroken.finish()
    tell(f"The unbroken job has ended on {len(hosts)} hosts.")

    # The second job starts on empty disks, and finds only the indexes on S3.
    for host in hosts:
        for path in (host.folder / "cache", host.folder / "blocks"):
            if path.exists():
                shutil.rmtree(path)
    killed = Run("killed", "second-job", hosts, server)
    killed.wait_for_steps(KILLED_RANK, KILL_AFTER)
    tell(f"Killed the {killed.kill(KILLED_RANK)} processes of {hosts[KILLED_RANK].name}.")
    killed.finish()
    tell("The other hosts have stopped by themselves.")

    survivors = hosts[:KILLED_RANK] + hosts[KILLED_RANK + 1 :]
    resumed = Run("resumed", "second-job", survivors, server)
    resumed.finish()
    tell(f"The resumed job has ended on {len(survivors)} hosts.")
    return [
        *checks.ids(unbroken, killed, resumed),
        *checks.weights(unbroken, resumed),
        *checks.indexes(unbroken, [killed, resumed], server.sizes),
        *checks.traffic(unbroken, server.sizes),
        *checks.traffic(resumed, server.sizes),
    ]


def main():
    parser = argparse.ArgumentParser("make test-hosts", description=__doc__.splitlines()[0])
    parser.add_argument("--keep", action="store_true", help="keep the hosts' folders and logs")
    keep = parser.parse_args().keep
    require_support()
    folder = Path(tempfile.mkdtemp(prefix="ladle-hosts-"))
    try:
        with network(["s3", "host0", "host1", "host2", "host3"], folder) as (storage, *hosts):
            findings = run_and_compare(storage, hosts)
    finally:
        if keep:
            print(f"The hosts' folders are in {folder}.")
        else:
            shutil.rmtree(folder)
    for holds, text in findings:
        print("ok    " if holds else "FAILED", text)
    sys.exit(not all(holds for holds, _ in findings))


if __name__ == "__main__":
    main()
