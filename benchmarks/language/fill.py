"""The row `fill`: the padding that best fit leaves, on documents that are up to a row long."""

import numpy as np

from ..table import Contender, Table, Target, figure
from .documents import LENGTH, lengths


def corpora():
    rng = np.random.default_rng(0)
    return {
        "few": lengths(3000, rng).clip(max=LENGTH),
        "many": lengths(100_000, rng).clip(max=LENGTH),
        "even": rng.integers(1, LENGTH + 1, 100_000),
    }


def with_ladle(sizes):
    """Return the rows, and in how many parts the documents come."""
    import ladle

    pack = ladle.Pack([np.ones(size, np.uint8) for size in sizes], LENGTH, method="fit")
    parts = tokens = 0
    for batch in ladle.Loader(pack, 256):
        real = batch["document_ids"] >= 0
        parts += np.count_nonzero(real & (batch["position_ids"] == 0))
        tokens += np.count_nonzero(real)
    if tokens != sizes.sum():
        raise RuntimeError(f"The rows hold {tokens} of {sizes.sum()} tokens.")
    return len(pack), parts


def measure(contender, settings):
    found = {"cut": 0}
    for name, sizes in corpora().items():
        rows, parts = contender.run(sizes)
        found[f"padding_{name}"] = 100 * (1 - int(sizes.sum()) / (rows * LENGTH))
        found["cut"] += int(parts) - len(sizes)
    return found


PADDING = [f"padding_{name}" for name in ("few", "many", "even")]

FILL = Table(
    "fill",
    f"Rows of {LENGTH:,}. 3,000 documents (few) and 100,000 (many) of lognormal lengths, and "
    "100,000 of evenly spread lengths (even).",
    {
        "ladle": Contender("ladle", '`method="fit"`', with_ladle),
        "unpacked": Contender("numpy", "a row each", lambda sizes: (len(sizes), len(sizes))),
    },
    {name: f"{name.replace('_', ', ')}, %" for name in PADDING} | {"cut": "documents cut"},
    lambda contender, settings: None,
    measure,
    lambda medians: [
        *(
            Target(f"{name.replace('_', ', ')}, %", figure(medians, name), "<", 0.5)
            for name in PADDING
        ),
        Target("documents cut", figure(medians, "cut"), "<=", 0),
    ],
    exact=True,
)
