"""Runs a table's contenders in turn, each time in a fresh process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 300


class TrialError(Exception):
    """A contender crashed, hung or delivered the wrong data."""


def run_trial(table, name, action, settings, folder):
    output, log = folder / "result.json", folder / "log.txt"
    arguments = [table.name, name, action, json.dumps(settings), output]
    with log.open("w") as stream:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.trial", *arguments],
            cwd=ROOT,
            stdout=stream,
            stderr=stream,
            process_group=0,
        )
    try:
        status = process.wait(TIMEOUT)
    except subprocess.TimeoutExpired:
        raise TrialError(f"The {action} did not end within {TIMEOUT} s.") from None
    finally:
        # A worker left behind would take CPU time from the next contender.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    if status != 0:
        tail = log.read_text(errors="replace")[-2000:].strip()
        raise TrialError(f"The {action} ended with status {status}:\n{tail}")
    return json.loads(output.read_text())


def run_table(table, names, repeats):
    """Check each contender once, then measure them in turn. One that fails drops out."""
    runs, failures = {name: [] for name in names}, {}
    with tempfile.TemporaryDirectory(prefix="ladle-benchmarks-") as path:
        folder = Path(path)
        settings = table.prepare(folder)
        for turn, action in enumerate(["check"] + ["measure"] * (1 if table.exact else repeats)):
            # A different contender leads each round, so none always meets the same drift.
            lead = turn % len(names)
            for name in names[lead:] + names[:lead]:
                if name in failures:
                    continue
                try:
                    result = run_trial(table, name, action, settings | table.vary(turn), folder)
                except TrialError as error:
                    failures[name] = str(error)
                    del runs[name]
                else:
                    if action == "measure":
                        runs[name].append(result)
    return {"settings": settings, "runs": runs, "failures": failures}
