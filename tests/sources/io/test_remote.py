"""Remote files: against an S3 server and a faulty web server, both started here on loopback."""

import gzip
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow.parquet
import pytest
from support import every_worker
from support.records import records, refusal, tar

import ladle
from ladle.sources.io.paths import find
from ladle.sources.remote import file_system as remote


def numbered(ids, padding=0):
    return records({"id": index, "padding": bytes(padding)} for index in ids)


def seen(source, **options):
    with ladle.Loader(source, 7, shuffle=True, **options) as loader:
        return sorted(int(index) for data in loader for index in data["id"])


S3_SERVER = """
import threading
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
threading.Event().wait()
"""


@pytest.fixture(scope="module")
def s3():
    """The storage options of a server with one bucket, and a client of it."""
    import s3fs

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen([sys.executable, "-c", S3_SERVER], **pipes)
        try:
            port = int(server.stdout.readline())
            options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "a", "secret": "hush"}
            options["client_kwargs"] = {"region_name": "us-east-1"}
            client = s3fs.S3FileSystem(**options, skip_instance_cache=True)
            client.call_s3("create_bucket", Bucket="data")
            yield options, client
        finally:
            server.kill()
            server.communicate()


@every_worker
def test_tfrecords_on_s3(s3, workers):
    options, client = s3
    client.pipe("data/train/0.tfrecord", numbered(range(30)))
    client.pipe("data/train/1.tfrecord", gzip.compress(numbered(range(30, 50))))
    client.pipe({"data/train/info.json": b"{}", "data/train/deeper/2.tfrecord": b"?"})
    for paths in (
        "s3://data/train",
        "s3://data/train/*.tfrecord",
        "s3://data/train/{0..1}.tfrecord",
    ):
        source = ladle.TFRecords(paths, storage_options=options)
        assert len(source) == 50 and "hush" not in repr(source)
    assert seen(source, workers=workers) == list(range(50))


def test_changed_damaged_and_missing_objects(s3):
    options, client = s3
    client.pipe("data/one", numbered([1, 2]))
    old = ladle.TFRecords("s3://data/one", storage_options=options)
    client.pipe("data/one", numbered([3, 4]))
    assert seen(ladle.TFRecords("s3://data/one", storage_options=options)) == [3, 4]
    with pytest.raises(ladle.FormatError, match="s3://data/one: the file has changed"):
        old[0]
    client.pipe("data/one", numbered([1, 2])[:-1])
    cut = ladle.TFRecords("s3://data/one", storage_options=options)
    assert refusal(cut, 1, "the file ends").path == "s3://data/one"
    for path in ("s3://data/two", "s3://data/two*", "s3://no-bucket/one"):
        with pytest.raises(FileNotFoundError, match="No TFRecord files"):
            ladle.TFRecords(path, storage_options=options)


def test_a_read_on_s3_is_tied_to_its_version(s3):
    options, client = s3
    client.pipe({"data/v[1]/a": b"abcdef", "data/v1/a": b"other", "data/v[1]/b/c": b"deep"})
    (file,) = find("s3://data/v[1]/*", options)
    assert find("s3://data/v[1]/a", options)[0].stamp == file.stamp and file.read(4, 2) == b"ef"
    assert [one.read() for one in find("s3://data/**/c", options)] == [b"deep"]
    for data in (b"ABCDEF", b"abcdefg", b"a"):
        client.pipe("data/v[1]/a", data)
        with pytest.raises(ladle.FormatError, match=r"s3://data/v\[1\]/a: the file has changed"):
            file.read(4, 2)
    client.rm_file("data/v[1]/a")
    with pytest.raises(ladle.FormatError, match="removed"):
        file.read(4, 2)


def test_other_formats_on_s3(s3):
    options, client = s3
    client.pipe("data/other/x.tar", tar((f"{index}.id", b"%d" % index) for index in range(20)))
    client.pipe("data/other/x.csv", b"id;x\n" + b"".join(b"%d;0,5\n" % n for n in range(20)))
    with client.open("data/other/x.parquet", "wb") as file:
        pyarrow.parquet.write_table(pyarrow.table({"id": range(20)}), file, row_group_size=6)
    with client.open("data/other/x.npz", "wb") as file:
        np.savez(file, id=np.arange(20))
    for ending in ("tar", "csv", "parquet", "npz"):
        source = ladle.open(f"s3://data/other/*.{ending}", storage_options=options)
        assert seen(source) == seen(source, workers=0) == list(range(20))


def test_many_names_and_an_index_dir_on_s3(s3, tmp_path, monkeypatch):
    options, client = s3
    names = [f"data/kept/a b+{number}%.tfrecord" for number in range(9)]
    client.pipe({name: numbered([number]) for number, name in enumerate(names)})
    urls = [f"s3://{name}" for name in names]
    assert find(urls, options) == [find(url, options)[0] for url in urls]
    for paths in (urls, "s3://data/kept/*"):
        monkeypatch.setenv("LADLE_CACHE_DIR", str(cache := tmp_path / str(len(paths))))
        source = ladle.TFRecords(paths, storage_options=options, index_dir="s3://data/kept")
        assert seen(source) == list(range(9)) and cache.exists() == (paths is urls)
    assert len(client.ls("data/kept", refresh=True)) == len(names) + 2


class Handler(BaseHTTPRequestHandler):
    """Serves ranges of `server.data`, but first commits each of `server.faults`."""

    def do_HEAD(self):
        self.answer(
            self.server.head_faults.pop(0) if self.server.head_faults else 200, self.server.data
        )

    def do_GET(self):
        data, fault = self.server.data, self.server.faults.pop(0) if self.server.faults else None
        first, _, last = (
            self.headers.get("Range", f"=0-{len(data)}").partition("=")[2].partition("-")
        )
        body = data if fault == "whole" else data[int(first) : int(last) + 1]
        self.server.sent.append(len(body))
        if fault != "hang up":
            self.answer(
                fault if isinstance(fault, int) else 206, body[:-1] if fault == "short" else body
            )

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hash(self.server.data)}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0,) * len(remote.PAUSES))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data, server.faults, server.head_faults, server.sent = (
            numbered(range(50)),
            [],
            [],
            [],
        )
        server.url = f"http://127.0.0.1:{server.server_port}/file?signature=1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_ranges_are_read_once_there_is_an_index(web):
    web.data = numbered(range(24), padding=2**20)
    ladle.TFRecords(web.url)
    web.sent.clear()
    source = ladle.TFRecords(web.url, ["id"])
    assert not web.sent
    assert source[20] == {"id": 20} and len(web.sent) == 1 and web.sent[0] < 9 * 2**20
    assert seen(source) == list(range(24)) and sum(web.sent) == len(web.data)


def test_retries(web):
    web.head_faults, web.faults = [503], [503]
    source = ladle.TFRecords(web.url)
    assert not web.faults
    web.faults = [500, "hang up", "short", 429]
    assert seen(source) == list(range(50)) and not web.faults


def test_faults_that_last(web):
    source = ladle.TFRecords(web.url)
    web.faults = [503] * 6
    with pytest.raises(OSError, match=r"/file.* at byte 0 failed 6 times.*503"):
        source[0]
    web.faults = [404, "unused"]
    with pytest.raises(FileNotFoundError):
        ladle.TFRecords(web.url)[0]
    web.faults = [403, "unused"]
    with pytest.raises(PermissionError, match="refused with status 403"):
        source[0]
    assert source[0]["id"] == 0
    web.data, web.faults = numbered(range(60)), ["whole"]
    with pytest.raises(ValueError, match="ignores ranges"):
        ladle.TFRecords(web.url)
