"""Worker processes get their rows from the blocks that the training process has read."""

import io
import json
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same
from support.range_server import range_server
from support.records import records, tar
from support.remote_formats import serve

import ladle
from ladle.fetch.workers.job_queue import JobQueue

FILES, ROWS = 24, 50


def parquet(ids):
    table = pa.table({"id": ids, "tokens": [[index] * (index % 5) for index in ids]})
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


def npy(ids):
    np.save(file := io.BytesIO(), ids)
    return file.getvalue()


WRITERS = {
    "parquet": parquet,
    "npy": npy,
    "tar": lambda ids: tar((f"{index}.cls", b"%d" % index) for index in ids),
    "tfrecord": lambda ids: records({"id": index} for index in ids),
    "jsonl": lambda ids: "\n".join(json.dumps({"id": index}) for index in ids).encode(),
}


@pytest.fixture(scope="module")
def web():
    with range_server() as server:
        for ending, write in WRITERS.items():
            for number in range(FILES):
                ids = list(range(number * ROWS, (number + 1) * ROWS))
                server.files[f"/{number:02}.{ending}"] = write(ids)
        yield server


def every_format(web):
    return {ending: ladle.open(f"{web.url}/{{00..23}}.{ending}") for ending in WRITERS}


def id_of(row):
    return row["parquet"]["id"]


def fetches(web):
    return Counter(path for path, _, _ in web.ranges)


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ({"shuffle": True, "prepare": dict}, FILES),
        ({}, FILES),
        ({"order": ladle.Stripes(reshuffle="within"), "shard": ladle.Shard(1, 4)}, FILES // 4),
    ],
    ids=["shuffled", "in stored order", "in stripes"],
)
def test_a_rank_fetches_each_block_once_for_all_its_processes(web, options, files):
    options = options | {"collate": ladle.Pad()}
    expected, source = list(ladle.Loader(every_format(web), 25, **options)), every_format(web)
    web.ranges.clear()
    with ladle.Loader(source, 25, workers=ladle.Processes(2), **options) as loader:
        assert_same(list(loader), expected)
    assert list(fetches(web).values()) == [1] * files * len(WRITERS)
    assert loader.stats.bytes_fetched == web.sent()


def test_workers_read_no_remote_block_of_the_next_epoch_until_it_begins(web, monkeypatch):
    passes, post = set(), JobQueue.post
    monkeypatch.setattr(
        JobQueue, "post", lambda queue, job: (passes.add(job.position[0]), post(queue, job))
    )
    source = ladle.open(f"{web.url}/{{00..23}}.jsonl")
    options = {"order": ladle.Stripes(), "shard": ladle.Shard(1, 4), "workers": ladle.Threads(2)}
    with ladle.Loader(source, 25, **options) as loader:
        for epoch in range(2):
            assert sum(len(batch["id"]) for batch in loader) == FILES * ROWS // 4
            assert passes == set(range(epoch + 1))


def test_wrappers_echo_and_draws_are_supplied_too(web):
    def build(workers):
        first, second = ladle.split(ladle.Concat([every_format(web), every_format(web)]), [0.5] * 2)
        draws = ladle.Draws(2, source=ladle.open(f"{web.url}/{{00..23}}.tfrecord"), callbacks=False)
        web.ranges.clear()
        return ladle.Loader(
            ladle.Mix([first, second]),
            30,
            prepare=id_of,
            echo=ladle.Echo(2),
            draws=draws,
            shuffle=True,
            workers=workers,
        )

    expected = list(islice(build(0), 40))
    with build(ladle.Processes(2)) as loader:
        assert_same(list(islice(loader, 40)), expected)
    assert max(count - path.endswith("tfrecord") for path, count in fetches(web).items()) == 2


def test_samples_in_the_cache_need_no_block(web, tmp_path):
    for wanted in (FILES * len(WRITERS), 0):
        source, cache = every_format(web), ladle.Cache("10MB", path=tmp_path)
        with ladle.Loader(source, 50, prepare=id_of, cache=cache, workers=2) as loader:
            web.ranges.clear()
            assert np.concatenate(list(loader)).tolist() == list(range(FILES * ROWS))
        # The check for frozen randomness may read a sample again.
        assert wanted <= len(web.ranges) <= wanted + len(WRITERS)


def test_a_damaged_block_fails_only_its_own_samples():
    with range_server() as web:
        make = serve(web, "parquet")
        data = web.files["/parquet/1.parquet"]
        web.files["/parquet/1.parquet"] = data[:4] + bytes(40) + data[44:]
        with (
            ladle.Loader(make(), 8, on_error="skip", workers=1) as loader,
            pytest.warns(UserWarning, match="row group 0 cannot be read"),
        ):
            ids = np.concatenate([batch.ids[batch.mask] for batch in loader.batches()])
    assert ids.tolist() == [*range(10), *range(15, 40)]


def test_a_timeout_ends_the_wait_for_a_block():
    with range_server() as web:
        source = serve(web, "npy")()
        web.stall_first()
        with ladle.Loader(source, 8, workers=ladle.Processes(1, timeout=0.5)) as loader:
            assert next(iter(loader)).tolist() == list(range(8))
        web.released.set()
