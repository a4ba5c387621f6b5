"""Remote files that change, stall or are refused, and the secrets in their URLs."""

import io
import os
import re
import signal
import socket
import ssl
import tarfile
import threading
import traceback
import zipfile
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from support.records import records, tar

import ladle
from ladle.cli import inspect
from ladle.sources.adapt import as_reader
from ladle.sources.io.files import identities
from ladle.sources.io.paths import find
from ladle.sources.remote import connections, urls
from ladle.sources.remote import file_system as remote

SECRET = "hush" + "hush"


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def parquet(ids):
    pyarrow.parquet.write_table(pyarrow.table({"id": ids}), file := io.BytesIO())
    return file.getvalue()


FORMATS = {
    "npy": npy,
    "parquet": parquet,
    "csv": lambda ids: b"id\n" + b"".join(b"%d\n" % index for index in ids),
    "tar": lambda ids: tar((f"{index}.id", b"%d" % index) for index in ids),
    "tfrecord": lambda ids: records({"id": index} for index in ids),
}


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, with the headers of `server.signs`. It ignores If-Match."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.command)
        fault = server.faults.pop(0) if server.faults else server.always
        data = server.files.get(self.path, server.files.get(self.path.partition("?")[0]))
        if fault == "stall":
            return server.released.wait()
        if fault == "redirect":
            self.send_response(302)
            self.send_header("Location", f"/elsewhere?grant={SECRET}")
            return self.end_headers()
        if isinstance(fault, int) or data is None:
            return self.send_error(fault or 404)
        asked = [int(place) for place in re.findall(r"\d+", self.headers.get("Range", ""))]
        body = data[asked[0] : asked[1] + 1] if asked else data
        self.send_response(206 if asked else 200)
        mark = zlib.crc32(data)
        headers = {
            "strong": ("ETag", f'"a/{mark}"'),
            "weak": ("ETag", f'W/"{mark}"'),
            "bare": ("ETag", mark),
            "date": ("Last-Modified", f"Mon, 01 Jan {2000 + mark % 7000} 00:00:00 GMT"),
            "md5": ("Content-MD5", f"{zlib.crc32(body):022}=="),
            "range": ("Content-Range", f"bytes {(asked or [0])[0]}-0/{len(data)}"),
        }
        for sign in server.signs:
            self.send_header(*headers[sign])
        self.send_header("Content-Length", len(body))
        self.end_headers()
        with suppress(ConnectionError):
            self.send_body(body if self.command == "GET" else b"", fault)

    do_HEAD = do_GET

    def send_body(self, body, fault):
        if fault == "slow":
            for place in range(len(body)):
                self.wfile.write(body[place : place + 1])
                self.server.released.wait(0.02)
            return
        self.wfile.write(body[:1] if fault in ("cut", "stall in body") else body)
        if fault == "stall in body":
            self.server.released.wait()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "PAUSES", (0,) * len(remote.PAUSES))
    monkeypatch.setenv("LADLE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.signs = {"/a": b"0123456789" * 4}, ["strong"]
        server.faults, server.always, server.requests = [], None, []
        server.released = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.signed = f"http://me:{SECRET}@127.0.0.1:{server.server_port}/%s?sig={SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()


def told(error):
    """Return all that can be read from an error, even from the causes that it suppresses."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))
    return own + told(error.__cause__) + told(error.__context__)


@pytest.mark.parametrize("signs", ["strong", "weak", "bare", "date", "md5 date", "weak md5 date"])
def test_a_change_on_the_web_is_seen_in_one_request(web, signs):
    web.signs = signs.split()
    (file,) = find(f"{web.url}/a")
    web.requests.clear()
    assert file.read(2, 3) == b"234"
    web.files["/a"] = b"x" * 40
    with pytest.raises(ladle.FormatError, match="/a: the file has changed"):
        file.read(2, 3)
    assert web.requests == ["GET", "GET"]


@pytest.mark.parametrize(("signs", "size"), [(["range"], 41), ([], 3)])
def test_a_server_that_tells_only_the_size(web, signs, size):
    web.signs = signs
    (file,) = find(f"{web.url}/a")
    assert file.read(2, 3) == b"234"
    web.files["/a"] = b"x" * size
    with pytest.raises(ladle.FormatError, match="has changed"):
        file.read(2, 3)


@pytest.mark.parametrize("ending", FORMATS)
def test_each_reader_tells_of_faults_and_not_of_secrets(web, tmp_path, ending):
    name, old = f"a.{ending}", FORMATS[ending](range(10, 30))
    options = {"headers": {"X-Key": SECRET}}
    faults = [
        (FORMATS[ending](range(30, 50)), None, ladle.FormatError, "has changed"),
        (None, None, ladle.FormatError, "removed"),
        (old, 403, ladle.SampleError, "refused with status 403"),
    ]
    for data, status, kind, message in faults:
        web.files[f"/{name}"], web.always = old, None
        source = ladle.open(web.signed % name, storage_options=options)
        web.files[f"/{name}"], web.always = data, status
        with pytest.raises(kind, match=message) as caught, ladle.Loader(source, 4) as loader:
            list(loader)
        assert f"{web.url}/{name}" in str(caught.value)
        assert SECRET not in told(caught.value) + repr(source) + repr(
            as_reader(source).cache_identity()
        )
    web.always, web.files[f"/{name}"] = None, old[:-9]
    result = CliRunner().invoke(inspect.command, [web.signed % name, "--json"])
    assert SECRET not in result.output + told(result.exception)
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*.index"))


def test_worker_processes_check_the_version_and_skip_no_further(web):
    web.files = {"/0.npy": npy(range(10)), "/1.npy": npy(range(10, 20))}
    source = ladle.Npy(web.signed % "{0,1}.npy")
    web.files["/1.npy"] = npy(range(20, 30))
    options = {"on_error": "skip", "workers": ladle.Processes(1)}
    with ladle.Loader(source, 20, **options) as loader, pytest.warns(match="changed") as caught:
        assert [batch.tolist() for batch in loader] == [list(range(10))]
        assert loader.stats.skipped == list(range(10, 20))
    assert SECRET not in repr(loader.stats.errors) + str(caught[0].message)


@pytest.mark.parametrize(
    ("status", "kind", "message", "requests"),
    [
        (401, PermissionError, "refused with status 401", 1),
        (403, PermissionError, "refused with status 403", 1),
        (404, FileNotFoundError, "found", 1),
        (400, OSError, "status 400", 1),
        (408, OSError, "6 times.*408", 6),
        (429, OSError, "6 times.*429", 6),
        (500, OSError, "6 times.*500", 6),
        ("redirect", OSError, "Redirects", None),
    ],
)
def test_statuses(web, status, kind, message, requests):
    (file,) = find(web.signed % "a")
    web.always = status
    for use in (file.read, lambda: find(web.signed % "a"), lambda: find(f"{web.url}/*")):
        web.requests.clear()
        with pytest.raises(kind, match=message) as caught:
            use()
        assert requests in (None, web.requests.count("GET")) and SECRET not in told(caught.value)


def test_stalls_on_the_web(web, monkeypatch):
    monkeypatch.setattr(connections, "STALL", 0.3)
    web.faults = ["stall", "stall"]
    (file,) = find(f"{web.url}/a")
    web.faults = ["stall", "stall in body", "cut"]
    assert file.read() == web.files["/a"] and not web.faults
    web.always = "slow"
    assert file.read() == web.files["/a"]
    monkeypatch.setattr(remote, "PAUSES", (0,))
    web.always = "stall in body"
    with pytest.raises(OSError, match="/a at byte 0 failed 2 times, the last with a timeout"):
        file.read()


def test_a_stall_on_s3(web, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(connections, "STALL", 0.3)
    web.files["/bucket/a"], web.signs = b"0123456789", ["strong", "date"]
    (file,) = find("s3://bucket/a", {"endpoint_url": web.url, "key": "a", "secret": SECRET})
    web.faults = ["stall in body", "cut"]
    assert file.read() == b"0123456789" and not web.faults
    web.always = 403
    for use in (file.read, lambda: find("s3://bucket/*", file.remote.options)):
        with pytest.raises(PermissionError, match="refused with status 403"):
            use()


def test_ctrl_c_and_close_do_not_wait_for_a_stall(web, monkeypatch):
    monkeypatch.setattr(connections, "STALL", 1000)
    web.files = {"/a.npy": npy(range(9)), "/a.tar": FORMATS["tar"](range(9))}
    loader, files = ladle.Loader(ladle.Npy(f"{web.url}/a.npy"), 3), find(f"{web.url}/a.tar")

    class Interrupting(list):
        def append(self, _):
            web.requests = []
            os.kill(os.getpid(), signal.SIGINT)

    web.always = "stall"
    for use in (lambda: ladle.Tar(files), lambda: list(loader)):
        web.requests = Interrupting()
        with pytest.raises(KeyboardInterrupt):
            use()
    loader.close()
    web.always = 404


class Flaky(fsspec.AbstractFileSystem):
    """Holds one file, and first commits each of `faults`. No two threads may share an instance."""

    protocol, faults = "flaky", ()

    def info(self, path, **_):
        return {"name": path, "size": 3, "type": "file", "mtime": 1}

    def cat_file(self, path, start=None, end=None, **_):
        assert not getattr(self, "busy", False)
        self.busy = True
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, Exception):
            raise fault
        if fault is not None:
            fault.wait()
        self.busy = False
        return b"abc"[start:end]


@pytest.fixture
def flaky(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(Flaky, "faults", [])
    return find("flaky://host/a", {"token": SECRET})[0]


def test_stalls_of_any_file_system(flaky, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(connections, "STALL", 0.1)
    Flaky.faults += [released] * 6
    with pytest.raises(OSError, match="host/a at byte 0 timed out"):
        flaky.read()
    Flaky.faults[:] = [released]
    assert flaky.read() == b"abc"
    # The first try ends only once the second has begun, and the second never does.
    starter = type("Starter", (), {"wait": lambda _: (slow.set(), released.wait())})
    Flaky.faults[:] = [slow := threading.Event(), starter(), *[released] * 4]
    assert flaky.read() == b"abc"
    released.set()


def test_threads_do_not_share_an_instance(flaky):
    Flaky.faults += [threading.Barrier(4)] * 4
    files, found = find(["flaky://host/a"] * 4), []
    threads = [threading.Thread(target=lambda f=f: found.append(f.read())) for f in files]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert found == [b"abc"] * 4


def failure(name, **attributes):
    error = type(name, (Exception,), {})(f"with {SECRET}")
    vars(error).update(attributes)
    return error


@pytest.mark.parametrize(
    ("error", "kind", "message", "tries"),
    [
        # As gcsfs raises them, and then adlfs.
        (OSError(f"Forbidden: b/a\n{SECRET}"), PermissionError, "status 403", 1),
        (failure("HttpError", code=401), PermissionError, "status 401", 1),
        (failure("HttpError", code=503), OSError, "status 503", 6),
        (failure("HttpResponseError", status_code=403), PermissionError, "status 403", 1),
        (failure("ClientAuthenticationError"), PermissionError, "refused", 1),
        (ValueError(f"unable to connect with {SECRET}"), ValueError, "unable to connect", 1),
        (ssl.SSLCertVerificationError("self-signed"), OSError, "certificate was not", 1),
        (socket.gaierror(socket.EAI_NONAME, "unknown"), OSError, "does not resolve", 6),
        (ConnectionResetError(), OSError, "ConnectionResetError", 6),
    ],
)
def test_errors_of_other_libraries(flaky, error, kind, message, tries):
    Flaky.faults += [error] * 6
    with pytest.raises(kind, match=message) as caught:
        flaky.read()
    assert len(Flaky.faults) == 6 - tries and SECRET not in told(caught.value)


def test_a_name_that_does_not_resolve(web, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(OSError, match="failed on a host name that does not resolve"):
        find(web.url.replace("127.0.0.1", "localhost") + "/a")


def archive(kind, first):
    members = {f"d/{n:02}.npy": npy(np.full((50, 64), first + n)) for n in range(20)}
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as packed:
            for name, data in members.items():
                packed.writestr(name, data)
    else:
        with tarfile.open(fileobj=file, mode="w") as packed:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(data), 1
                packed.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("place", ["disk", "web"])
def test_archives(web, tmp_path, kind, place):
    def put(first):
        web.files["/x"] = archive(kind, first)
        (tmp_path / "x").write_bytes(web.files["/x"])
        os.utime(tmp_path / "x", (first + 1, first + 1))

    put(0)
    url = f"{kind}://d/*.npy::{tmp_path / 'x' if place == 'disk' else web.signed % 'x'}"
    source, unread = ladle.Npy(url), ladle.Npy(url)
    workers = ladle.Processes(1) if (kind, place) == ("tar", "disk") else None
    with ladle.Loader(source, 100, shuffle=True, workers=workers) as loader:
        assert all((batch.data[:, 0] == batch.ids // 50).all() for batch in loader.batches())
    put(100)
    with pytest.raises(ladle.FormatError, match=r"d/00\.npy: the file has changed"):
        unread[0]
    assert ladle.Npy(url)[0][0] == 100


def test_a_caching_layer_and_memory(web, tmp_path):
    (file,) = find(f"simplecache::{web.signed % 'a'}", {"cache_storage": str(tmp_path)})
    assert file.read(1, 2) == b"12" and SECRET not in repr(file) + repr(identities([file]))
    web.requests.clear()
    assert file.read(3, 2) == b"34" and not web.requests
    memory, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe(f"{folder}/a", b"old")
    files = find([folder, f"{folder}/*", f"{folder}/**", f"{folder}/a"])
    assert [file.read() for file in files] == [b"old"] * 4
    memory.pipe(f"{folder}/a", b"new")
    for file in files:
        with pytest.raises(ladle.FormatError, match="has changed"):
            file.read()


def test_patterns_on_the_web(web):
    web.files = {"/d[1]/": b'<a href="x%5B1%5D.npy"><a href="../">', "/d[1]/x[1].npy": b"found"}
    web.files = {
        name.replace("[", "%5B").replace("]", "%5D"): data for name, data in web.files.items()
    }
    for pattern in ("d[1]/*.npy", "d[1]/x[1]*", "d[1]/x[1].npy"):
        assert [file.read() for file in find(f"{web.url}/{pattern}")] == [b"found"]


@pytest.mark.parametrize(
    ("url", "unsigned", "shown"),
    [
        ("https://u:p@h/a?id=1&X-Amz-Date=2&X-Amz-Signature=3", "https://h/a?id=1", None),
        ("https://h/a?Expires=1&Policy=2&Signature=3&Key-Pair-Id=4", "https://h/a", None),
        ("https://h/a?sv=1&se=2&sp=r&sig=3", "https://h/a", None),
        ("https://h/a?se=2&expires=1&", "https://h/a?se=2&expires=1&", None),
        ("https://token@h/a@b?access_token=1&st=2", "https://h/a@b?st=2", None),
        ("https://h/a?key=abc", "https://h/a?key=abc", "https://h/a?key=***"),
        ("zip://a::ftp://u:p/q@h/b", "zip://a::ftp://u@h/b", None),
        ("abfs://box@account/a?.npy", "abfs://box@account/a?.npy", None),
    ],
)
def test_what_is_secret(url, unsigned, shown):
    assert (urls.unsigned(url), urls.shown(url)) == (unsigned, shown or unsigned)


def test_a_new_signature_finds_the_index_and_another_query_does_not(web):
    web.files["/a"] = FORMATS["tar"]([1])
    first = ladle.Tar(f"{web.url}/a?Expires=1&Signature=one")
    web.requests.clear()
    assert (
        as_reader(ladle.Tar(f"{web.url}/a?Expires=2&Signature=two")).cache_identity()
        == as_reader(first).cache_identity()
    )
    assert web.requests == ["HEAD"]
    # These have one size and one ETag, so only their URLs tell them apart.
    web.files = {f"/a?{name}={n}": b"same" for name in ("id", "key", "token") for n in (1, 2)}
    for name in ("id", "key", "token"):
        one, two = find(f"{web.url}/a?{name}={{1,2}}")
        assert one != two and identities([one]) != identities([two])
    assert find(f"{web.url}/a?key=1")[0].identity == f"{web.url}/a?key=1"
