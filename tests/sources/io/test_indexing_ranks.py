"""Real processes that index one set of files together, from a server that counts bytes."""

import os
import signal
import subprocess
import threading

import pytest
from support import on_ranks, printed, script, until
from support.served import data_sent, ids_in, serving, write_shards

import ladle
from ladle.sources.formats.tar import indexing
from ladle.sources.io.indexes import claims

pytestmark = pytest.mark.usefixtures("new_machine")

# It builds a reader for each line that it is sent, and prints its length and its scans.
RANK = """
import os, sys, threading, ladle
from ladle.sources.formats.tar import indexing
from ladle.sources.io.indexes import claims

build, scanned = indexing.build, []
def noted(limit, file, advance):
    scanned.append(file.path)
    if job.get("stall"):
        os.write(1, b"stalled\\n")
        threading.Event().wait()
    return build(limit, file, advance)
indexing.build = noted

for line in sys.stdin:
    job, scanned[:] = eval(line), []
    os.environ["LADLE_CACHE_DIR"], claims.LEASE = job["cache"], job.get("lease", 30)
    try:
        print(len(ladle.Tar(job["paths"], **job["options"])), len(scanned), flush=True)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""


class Rank:
    def __init__(self, command, number):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | {"RANK": str(number)}, **pipes)

    def send(self, **job):
        print(job, file=self.process.stdin, flush=True)

    def answer(self):
        return self.process.stdout.readline().split()


@pytest.fixture
def start(tmp_path):
    command, ranks = script(tmp_path, RANK), []

    def started():
        ranks.append(Rank(command, len(ranks)))
        return ranks[-1]

    yield started
    for rank in ranks:
        rank.process.kill()
        rank.process.communicate()


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path, delay=0.02) as server:
        yield server


def lone_bytes(server, paths):
    """Return the bytes that one process needs to index the files."""
    ladle.Tar(paths)
    return data_sent(server)


def test_ranks_scan_each_file_once(tmp_path, server, start):
    write_shards(tmp_path / "data", "tar", 40)
    paths, ranks = f"{server.url}/data/{{00..39}}.tar", [start() for _ in range(3)]
    expected = lone_bytes(server, paths)
    on_s3 = {"index_dir": "s3://data/remote", "storage_options": server.s3_options}
    ways = {
        "one machine": (paths, {}),
        "shared": (paths, {"index_dir": str(tmp_path / "data" / "shared")}),
        "remote": ("s3://data/{00..39}.tar", on_s3),
    }
    for way, (paths, options) in ways.items():
        for number, rank in enumerate(ranks):
            cache = tmp_path / f"{way}-{number if options else 0}"
            rank.send(paths=paths, options=options, cache=str(cache))
        lengths, scanned = zip(*(map(int, rank.answer()) for rank in ranks), strict=True)
        assert (lengths, sum(scanned)) == ((80, 80, 80), 40), way
        assert data_sent(server) == expected, way
    for way in ("shared", "remote"):
        assert sorted(one.suffix for one in (tmp_path / "data" / way).iterdir()) == [
            ".catalog",
            ".pack",
        ]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["killed", "Ctrl-C"])
@pytest.mark.parametrize("way", ["one machine", "index_dir"])
def test_a_claimant_that_stops_hangs_nobody(tmp_path, start, monkeypatch, way, ending):
    ids = write_shards(tmp_path / "data", "tar", 6)
    options = {"index_dir": str(tmp_path / "indexes")} if way == "index_dir" else {}
    cache = str(tmp_path / "other") if options else os.environ["LADLE_CACHE_DIR"]
    # A claim that is given up must not have to run out.
    lease = 0.3 if ending == signal.SIGKILL and options else 10_000
    monkeypatch.setattr(claims, "LEASE", lease)
    (rank := start()).send(
        paths=str(tmp_path / "data"), options=options, cache=cache, stall=True, lease=lease
    )
    assert rank.answer() == ["stalled"]
    sources = []
    waiter = threading.Thread(
        target=lambda: sources.append(ladle.Tar(tmp_path / "data", **options)), daemon=True
    )
    waiter.start()
    rank.process.send_signal(ending)
    waiter.join()
    assert ids_in(sources[0]) == ids
    assert not list(tmp_path.glob("indexes/*.work*"))


def test_a_living_claim_is_waited_for_and_ctrl_c_ends_the_wait(tmp_path, start, monkeypatch):
    write_shards(tmp_path / "data", "tar", 1)
    options = {"index_dir": str(tmp_path / "indexes")}
    job = {"paths": str(tmp_path / "data"), "options": options, "cache": str(tmp_path / "other")}
    (rank := start()).send(**job, stall=True, lease=0.06)
    assert rank.answer() == ["stalled"]
    # This clock is a lease further on each time that the claim has been renewed twice.
    (claim,), seen = (tmp_path / "indexes").glob("*.work"), set()

    def clock():
        seen.add(claim.read_bytes())
        if len(seen) == 8:
            seen.add(None)
            os.kill(os.getpid(), signal.SIGINT)
        return len(seen) * claims.LEASE / 2.5

    monkeypatch.setattr(claims, "monotonic", clock)
    monkeypatch.setattr(indexing, "build", lambda *_: pytest.fail("The claim was taken over."))
    with pytest.raises(KeyboardInterrupt):
        ladle.Tar(tmp_path / "data", **options)
    until(lambda: not any(one.name == "ladle-claims" for one in threading.enumerate()))


def test_ranks_with_no_folder_in_common_use_the_store_of_their_group(tmp_path, server):
    write_shards(tmp_path / "data", "tar", 24)
    for name in ("alone", "late", "full", "bad"):
        write_shards(tmp_path / name, "tar", 4)
    (tmp_path / "bad" / "02.tar").write_bytes(b"no tar" * 200)
    expected = lone_bytes(server, f"{server.url}/data/{{00..23}}.tar")
    program = """
        import os, sys, warnings, torch.distributed as dist, ladle
        from ladle.backends import key_value

        dist.init_process_group("gloo")
        rank, url = dist.get_rank(), sys.argv[1]
        os.environ["LADLE_CACHE_DIR"] = f"cache-{rank}"
        store = dist.distributed_c10d._get_default_store()
        held = lambda: store.add("ladle-1/bytes", 0)

        key_value.PIECE_BYTES = 100
        assert len(ladle.Tar(url + "/data/{00..23}.tar")) == 48
        dist.barrier()
        assert held() == 0
        dist.barrier()
        for turn in range(2):
            if turn == rank:
                assert len(ladle.Tar(url + "/late/{00..03}.tar")) == 8
            dist.barrier()
        if rank == 1:
            assert len(ladle.Tar(url + "/alone/{00..03}.tar")) == 8
        try:
            sys.exit(ladle.Tar(url + "/bad/{00..03}.tar"))
        except ladle.FormatError as error:
            assert "02.tar" in str(error)
        dist.barrier()

        key_value.PIECE_BYTES, large = 2**22, os.urandom(9 * 2**20)
        key_value.job_store().put(f"large-{rank}", large)
        assert key_value.job_store().get(f"large-{rank}") == large
        dist.barrier()
        key_value.BUDGET = 0
        with warnings.catch_warnings(record=True) as caught:
            assert len(ladle.Tar(url + "/full/{00..03}.tar")) == 8
        if any("too large for the store" in str(one.message) for one in caught):
            os.write(1, b"warned")
        dist.barrier()
    """
    assert "warned" in printed(on_ranks(tmp_path, 2, program, server.url))
    sent = data_sent(server)
    assert {path: count for path, count in sent.items() if path.startswith("data/")} == expected
    assert sent["late/00.tar"] == sent["alone/00.tar"] == expected["data/00.tar"]
