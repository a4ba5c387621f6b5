"""Measure Ladle beside its peers. Exits with 1 if a target is missed or a contender fails.

A run of all the default rows replaces the figures in the manual. A run of some rows only prints.
"""

import argparse
import json
import sys
import time
from dataclasses import asdict

from . import manual, report, runner
from .rows import HEADLINES, ROWS

OUTPUT = runner.ROOT / "build" / "benchmarks.json"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"{', '.join(ROWS)} (default: up to {[*HEADLINES][-1]})",
    )
    parser.add_argument("--repeats", type=int, default=5, help="runs per contender (default: 5)")
    parser.add_argument("--only", metavar="NAMES", help="the contenders to run, such as ladle,bare")
    args = parser.parse_args()

    if sys.platform != "linux":
        parser.error("The benchmarks need Linux: they fork workers and read /proc.")
    if args.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {args.repeats}.")
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"No row is called {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    tables = [table for row in args.rows or HEADLINES for table in ROWS[row]]
    known = sorted({name for table in tables for name in table.contenders})
    chosen = args.only.split(",") if args.only else known
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"No contender is called {unknown[0]!r}. Choose from {', '.join(known)}.")
    return tables, chosen, args.repeats


def is_whole(record):
    """Tell whether a run has every contender of every default row, five times or more."""
    runs = {name: set(table["runs"]) for name, table in record["tables"].items()}
    tables = (table for row in HEADLINES.values() for table in row)
    return record["repeats"] >= 5 and all(
        runs.get(one.name) == set(one.contenders) for one in tables
    )


def main():
    tables, chosen, repeats = parse_arguments()
    record = {"machine": report.machine(), "repeats": repeats, "tables": {}}
    print(report.heading(record["machine"], repeats), flush=True)
    OUTPUT.parent.mkdir(exist_ok=True)
    failed = []
    for table in tables:
        names = [name for name in table.contenders if name in chosen]
        if not names:
            continue
        began = time.monotonic()
        result = runner.run_table(table, names, repeats)
        result["seconds"] = round(time.monotonic() - began)
        targets = table.targets(report.medians(result["runs"], table.metrics))
        print(report.section(table, result, targets), flush=True)
        if result["failures"] or any(target.verdict == "MISSED" for target in targets):
            failed.append(table.name)

        verdicts = [asdict(target) | {"verdict": target.verdict} for target in targets]
        record["tables"][table.name] = result | {"metrics": table.metrics, "targets": verdicts}
        # After every table, so that an interrupted run keeps what it measured.
        OUTPUT.write_text(json.dumps(record, indent=2) + "\n")
    if is_whole(record):
        manual.publish(record)
    if failed:
        sys.exit(f"Missed or failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
