"""One check or one measurement of one contender. The runner starts this in a fresh process."""

import importlib
import json
import os
import sys
from pathlib import Path

from .rows import TABLES


def main(table_name, contender_name, action, settings, output):
    table = TABLES[table_name]
    contender = table.contenders[contender_name]
    if contender.run:
        importlib.import_module(contender.library)
    result = getattr(table, action)(contender, json.loads(settings))
    Path(output).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
    # A framework takes up to a second to shut down, and the runner ends any worker that is left.
    os._exit(0)
