"""`ladle plan` says what the ranks of a real job fetch and hold."""

import gzip
import io
import re
import tracemalloc

import numpy as np
import pytest
from support import ROOT
from support.commands import facts, ladle_command, refusal
from support.records import records
from support.served import npz, parquet, serving

import ladle
from ladle.orders.blocks import Blocks
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import order_spec
from ladle.orders.stripes import StripedOrder
from ladle.report.formatting import size
from ladle.sources.reader import reader_of

pytestmark = pytest.mark.filterwarnings("ignore:.* times its share")

WINDOW = "32KiB"
ORDERS = {
    "stored": {},
    "shuffle": {"shuffle": True},
    "stripes": {"order": ladle.Stripes()},
    "stripes:8": {"order": ladle.Stripes(8)},  # a rank of 2 reads 4 stripes
    "stripes:3": {"order": ladle.Stripes(3)},  # and here all of them
}


def texts(number, rows):
    """Rows whose size, and how well they compress, differ from file to file."""
    rng = np.random.default_rng(number)
    return [rng.bytes(40 + 3 * number).hex() + "x" * 20 * (number % 5) for _ in range(rows)]


def npy(rows):
    np.save(stream := io.BytesIO(), np.array(rows, "S300"))
    return stream.getvalue()


def jsonl(rows):
    return "".join(f'{{"text": "{row}"}}\n' for row in rows).encode()


FORMATS = {
    "parquet": lambda rows: parquet({"text": rows, "other": rows[::-1]}, row_group_size=25),
    "tfrecord": lambda rows: records({"text": row.encode()} for row in rows),
    "jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "csv.gz": lambda rows: gzip.compress("\n".join(["text", *rows]).encode()),
    "npy": npy,
    "npz": lambda rows: npz(text=np.array(rows, "S300")),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    pytest.importorskip("pyarrow")
    pytest.importorskip("aiohttp")
    folder = tmp_path_factory.mktemp("served")
    for ending, write in FORMATS.items():
        for number in range(20):
            (folder / f"{number:02}.{ending}").write_bytes(write(texts(number, 40 + number)))
    with serving(folder) as server:
        yield folder, server.url


def real_pass(paths, rank, ranks, order, **options):
    """Return the bytes that a rank fetches, and the room that it has for blocks."""
    source = ladle.open(paths, **options)
    # Threads would read several of these tiny windows apart, and so fetch some blocks twice.
    shard = ladle.Shard(rank, ranks)
    with ladle.Loader(source, 16, shard=shard, workers=0, **ORDERS[order]) as loader:
        for _ in loader:
            pass
        (store,) = reader_of(source).block_stores()
        return loader.stats.bytes_fetched, min(store._forecast.room, store.blocks.nbytes.sum())


@pytest.mark.parametrize(
    ("ending", "order"),
    [(ending, order) for ending in ("parquet", "tfrecord", "jsonl.gz") for order in ORDERS]
    + [(ending, "stripes") for ending in ("csv.gz", "npy", "npz")],
)
def test_it_agrees_with_a_real_pass(served, ending, order):
    folder, url = served
    paths = f"{url}/{{00..19}}.{ending}"
    options = {"shuffle_window": WINDOW, "index_dir": str(folder / "indexes")}
    line = f"plan '{paths}' --replicas 2 --order {order} -o shuffle_window={WINDOW}"
    if ending == "parquet":
        options["columns"], line = ["text"], f"{line} -o \"columns=['text']\""
    plan = facts(f"{line} --index-dir {options['index_dir']}")
    fetched, rooms = zip(*(real_pass(paths, r, 2, order, **options) for r in (0, 1)), strict=True)
    # Where ranks share a stripe, chance decides who reads a row group of one or two rows.
    assert plan["fetch_bytes"] == pytest.approx(fetched, rel=0.02 if order == "stripes:3" else 0.01)
    assert (plan["least_fetch_bytes"], plan["most_fetch_bytes"]) == (*sorted(plan["fetch_bytes"]),)
    assert plan["job_fetch_bytes"] == pytest.approx(sum(fetched), rel=0.01)
    assert rooms == (plan["window_bytes"],) * 2


def test_a_compressed_file_of_several_blocks(served):
    folder, url = served
    rows = [text + "x" * 2**15 for text in texts(300, 800)]
    (folder / "long.jsonl.gz").write_bytes(gzip.compress(jsonl(rows), 1))
    plan = facts(f"plan {url}/long.jsonl.gz --replicas 2 --order stripes")
    fetched = [real_pass(f"{url}/long.jsonl.gz", rank, 2, "stripes")[0] for rank in (0, 1)]
    assert plan["blocks"] == 4 and plan["fetch_bytes"] == pytest.approx(fetched, rel=0.02)


@pytest.mark.parametrize("order", ["stored", "shuffle", "stripes:3"])
def test_blocks_with_fewer_rows_than_there_are_ranks(order):
    """A rank then meets only some of the blocks, and the plan gives the expected number."""
    plan = facts(f"plan --size 6MB --block-size 1KB --samples 24000 --replicas 8 --order {order}")
    ids = np.arange(0, 24_000, 8)
    if order != "stored":
        blocks = Blocks(np.arange(6001) * 4, np.full(6000, 1000), 2**28)
        striping = order_spec(ladle.Stripes(3)).striping
        real = ladle.Shuffle() if order == "shuffle" else StripedOrder(striping, 24_000, blocks)
        ids = real.ids(ids, PassInfo(24_000, 0, 0))
    assert plan["fetch_bytes"][0] == pytest.approx(1000 * len(set(ids // 4)), rel=0.03)


@pytest.mark.parametrize("order", ["shuffle", "stripes"])
def test_plain_local_files_are_read_by_sample(served, tmp_path, order):
    folder, _ = served
    plan = facts(f"plan '{folder}/*.tfrecord' --replicas 4 --order {order}")
    total = sum(path.stat().st_size for path in folder.glob("*.tfrecord"))
    assert plan["fetch_bytes"] == [round(total / 4)] * 4
    assert (plan["blocks"], plan["window_bytes"], plan["advice"]) == (0, 0, [])
    # Beside a compressed file, which all ranks read whole.
    (tmp_path / "a.jsonl").write_bytes(plain := jsonl(texts(0, 400)))
    (tmp_path / "b.jsonl.gz").write_bytes(packed := gzip.compress(jsonl(texts(0, 400))))
    plan = facts(f"plan {tmp_path} --replicas 4 --order {order}")
    readers = 4 if order == "shuffle" else 2
    assert plan["job_fetch_bytes"] == pytest.approx(len(plain) + readers * len(packed), abs=2)


def test_the_index_is_what_a_reader_keeps(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"a": 1}\n' * 50_000)
    predicted = facts(f"plan {tmp_path} --replicas 64")["index_bytes"]
    tracemalloc.start()
    try:
        source = ladle.Jsonl(tmp_path)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert predicted == pytest.approx(kept, rel=0.05) and predicted > 16 * len(source)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--replicas 8 --order stripes", []),
        ("--replicas 8 --order stripes:16", []),
        ("--order shuffle", []),
        ("--replicas 8", ["read by 8 of them. Use order=ladle.Stripes(shuffle=False)"]),
        ("--replicas 8 --order shuffle", ["read by 8 of them. Use order=ladle.Stripes(),"]),
        ("--replicas 6 --order stripes:8", ["3 ranks read each stripe. Use 4 or 8 ranks"]),
        ("--replicas 16 --order stripes:8", ["Use 8 ranks, or begin the run with Stripes(16)"]),
        ("--replicas 300 --order stripes", ["too few blocks, 3.3 on average"]),
        ("--replicas 2 --order stripes:128", ["it reads 64 stripes"]),
    ],
)
def test_advice(options, words):
    line = f"plan --size 10GB --block-size 10MB {options}"
    advice, shown = facts(line)["advice"], " ".join(ladle_command(line).out.split())
    assert len(advice) == len(words)
    assert all(part in one and one in shown for part, one in zip(words, advice, strict=True))


def test_steps_and_bytes_in_one_answer():
    line = "plan --size 10GB --block-size 10MB --replicas 16 --order stripes"
    plan, alone = facts(f"{line} --samples 1e6 --batch-size 10"), facts(line)
    assert (plan["steps_per_epoch"], plan["stripes"], plan["fetch_bytes"]) == (6250, 16, None)
    assert plan["most_fetch_bytes"] == alone["most_fetch_bytes"] == 630_000_000
    assert alone.keys() == plan.keys() == facts("plan --samples 9 --batch-size 2").keys()
    assert facts(f"{line} -o shuffle_window=16GB")["window_bytes"] > 4 * plan["window_bytes"]


def test_the_table_for_100_tb():
    page = (ROOT / "docs/guides/training/scaling.md").read_text()
    (line,) = re.findall(r"`ladle (plan .*) --replicas RANKS --order ORDER`", page)
    rows = re.findall(r"^\| `(st\S+|shuffle)` \| ([\d,]+) \| (.*) \|$", page, re.MULTILINE)
    assert {ranks for _, ranks, _ in rows} >= {"1", "8", "64", "1,024"}
    for order, ranks, shown in rows:
        plan = facts(f"{line} --replicas {ranks} --order {order}")
        most, held = plan["most_fetch_bytes"], (plan["window_bytes"], plan["order_bytes"])
        cells = size(most), f"{most / plan['share_bytes']:,.2f}", *map(size, held)
        assert shown == " | ".join(cells)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--size 1GB", 2, "together"),
        ("a.npy --size 1GB --block-size 1MB", 2, "not both"),
        ("--samples 9 --batch-size 2 --order stripes", 2, "--order needs"),
        ("--size 1GB --block-size 1MB --epochs 2", 2, "one of --batch-size"),
        ("--size 1GB --block-size 1MB -o columns=1", 2, "only shuffle_window"),
        *((f"--size={text}", 2, "bytes above 0") for text in ["0", "-1", "1XB", "9" * 400]),
        *((f"--order={text}", 2, "stripes:64") for text in ["random", "stripes:0", "shuffle:2"]),
        ("--size 100TB --block-size 1KB", 1, "larger ones"),
        ("--size 1GB --block-size 1MB --samples 10", 1, "cannot fill"),
        ("--size 1GB --block-size 1MB --order stripes:1e7", 1, "the limit is"),
    ],
)
def test_bad_options(options, status, words):
    assert words in refusal(f"plan {options}", status)
