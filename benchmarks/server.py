"""A file server on loopback that delays each request, and counts requests and bytes.

    with serving(folder, delay=0.03) as server:
        ladle.Tar(f"{server.url}/data/{{000..099}}.tar")
        ladle.Tar("s3://data/*.tar", storage_options=server.s3_options)
        print(server.counts(reset=True))

It serves ranges with ETags, and a page of links for a folder. It also speaks enough of S3 to list,
write and delete, with each subfolder as a bucket. It runs in a process of its own and costs little,
since it shares the cores with what is measured. `Server(url)` reaches it from another process.
"""

import argparse
import asyncio
import bisect
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from email.utils import formatdate
from html import escape
from http import HTTPStatus
from http.client import HTTPConnection
from urllib.parse import parse_qsl, quote, unquote

PAGE = 1000  # keys in one answer to a listing, as on S3
LARGE = 2**16  # bytes from which a body is sent as a `Span`
COUNTS = "/.counts"


class Server:
    """The client's side of a running server."""

    def __init__(self, url):
        self.url = url
        self.s3_options = {
            "endpoint_url": url,
            "key": "any",
            "secret": "any",
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def counts(self, reset=False):
        """Return `requests`, the `bytes` of files sent, `by_method`, and `bytes_by_path`."""
        connection = HTTPConnection(self.url.removeprefix("http://"))
        try:
            connection.request("DELETE" if reset else "GET", COUNTS)
            return json.load(connection.getresponse())
        finally:
            connection.close()


@contextmanager
def serving(folder, delay=0.0, refuse=()):
    """Serve a folder until the block ends. `refuse` has methods, or "LIST", that get status 403."""
    command = [sys.executable, "-I", __file__, str(folder), f"--delay={delay}", "--refuse", *refuse]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Server(process.stdout.readline().decode().strip())
        finally:
            process.kill()


class Span:
    """A body that is a range of an open file. The kernel sends it, which costs no copy."""

    def __init__(self, file, start, stop):
        self.file, self.start, self.stop = open(os.dup(file.fileno()), "rb"), start, stop  # noqa: SIM115

    def __len__(self):
        return self.stop - self.start

    async def send(self, writer):
        with self.file:
            if writer.is_closing():
                raise ConnectionResetError
            loop = asyncio.get_running_loop()
            await loop.sendfile(writer.transport, self.file, self.start, len(self))


class Files:
    """Answers requests with a status, headers and a body."""

    def __init__(self, folder, refused):
        self.folder, self.refused = os.path.abspath(folder), refused
        self.methods, self.sent = Counter(), Counter()
        self.listed = {}  # the keys of each listing whose later pages may be asked for

    def counts(self, reset):
        totals = {"requests": self.methods.total(), "bytes": self.sent.total()}
        body = json.dumps(totals | {"by_method": self.methods, "bytes_by_path": self.sent})
        if reset:
            self.methods, self.sent = Counter(), Counter()
        return 200, {}, body.encode()

    def answer(self, method, target, headers, body):
        name, _, query = target.partition("?")
        name, query = unquote(name).strip("/"), dict(parse_qsl(query))
        path = os.path.join(self.folder, name)
        method = "LIST" if "list-type" in query else method
        self.methods[method] += 1
        if method in self.refused or ".." in name.split("/"):
            return error(403, "AccessDenied")
        try:
            if method == "LIST":
                return self.list(path, query)
            if method == "PUT":
                return self.write(path, headers, body)
            if method == "DELETE":
                with suppress(FileNotFoundError):
                    os.remove(path)
                return 204, {}, b""
            if target.endswith("/") or ("/" not in name and os.path.isdir(path)):
                links = (f'<a href="{quote(one)}"></a>' for one in sorted(os.listdir(path)))
                return 200, {"Content-Type": "text/html"}, "\n".join(links).encode()
            return self.read(method, name, path, headers)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return error(404, "NoSuchKey")

    def read(self, method, name, path, headers):
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            size, date = status.st_size, formatdate(status.st_mtime_ns // 10**9, usegmt=True)
            ours = {"ETag": etag(status), "Last-Modified": date, "Accept-Ranges": "bytes"}
            if headers.get("if-match", ours["ETag"]) != ours["ETag"]:
                return error(412, "PreconditionFailed")
            if method == "HEAD":
                return 200, ours | {"Content-Length": size}, b""
            start, stop = 0, size
            if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("range", "")):
                start = int(asked[1]) if asked[1] else max(0, size - int(asked[2]))
                stop = min(size, int(asked[2]) + 1) if asked[1] and asked[2] else size
                if start >= stop:
                    return error(416, "InvalidRange")
                ours["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
            self.sent[name] += stop - start
            large = stop - start > LARGE
            body = (
                Span(file, start, stop) if large else os.pread(file.fileno(), stop - start, start)
            )
            return 206 if asked else 200, ours, body

    def write(self, path, headers, body):
        if headers.get("if-none-match") == "*" and os.path.exists(path):
            return error(412, "PreconditionFailed", "<Condition>If-None-Match</Condition>")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(body)
        return 200, {"ETag": etag(os.stat(path))}, b""

    def list(self, bucket, query):
        prefix, flat = query.get("prefix", ""), "delimiter" not in query
        keys = self.listed.get((bucket, prefix, flat)) if "continuation-token" in query else None
        if keys is None:
            keys = self.listed[bucket, prefix, flat] = sorted(keys_in(bucket, prefix, flat))
        after = query.get("continuation-token") or query.get("start-after", "")
        first = bisect.bisect_right(keys, after)
        page = keys[first : first + min(PAGE, int(query.get("max-keys", PAGE)))]
        more = first + len(page) < len(keys)
        parts = [f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(more).lower()}</IsTruncated>"]
        if more:
            parts.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
        for key in page:
            if key.endswith("/"):
                parts.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
                continue
            with suppress(FileNotFoundError):
                status = os.stat(os.path.join(bucket, key))
                # With milliseconds, which some servers list and no header holds.
                seconds, rest = divmod(status.st_mtime_ns // 10**6, 1000)
                date = time.strftime(f"%Y-%m-%dT%H:%M:%S.{rest:03}Z", time.gmtime(seconds))
                parts.append(
                    f"<Contents><Key>{escape(key)}</Key><LastModified>{date}</LastModified>"
                    f"<ETag>{etag(status)}</ETag><Size>{status.st_size}</Size></Contents>"
                )
        return 200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()


def keys_in(bucket, prefix, flat):
    """Yield the keys that start with `prefix`. Unless `flat`, a subfolder is one key."""
    folder = prefix[: prefix.rfind("/") + 1]
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in os.scandir(os.path.join(bucket, folder)):
            key = folder + entry.name + "/" * entry.is_dir()
            if key.startswith(prefix):
                yield from keys_in(bucket, key, flat) if flat and entry.is_dir() else [key]


def etag(status):
    version = f"{status.st_ino}/{status.st_size}/{status.st_mtime_ns}"
    return f'"{hashlib.sha256(version.encode()).hexdigest()[:32]}"'


def error(status, code, more=""):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message>{more}</Error>".encode()


async def converse(files, delay, reader, writer):
    """Answer the requests of one connection."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
            method, target, _ = first.split(" ")
            pairs = (line.partition(":") for line in lines)
            headers = {name.lower(): value.strip() for name, _, value in pairs}
            if "expect" in headers:
                writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            if target == COUNTS:
                status, ours, body = files.counts(reset=method == "DELETE")
            else:
                await asyncio.sleep(delay)
                status, ours, body = files.answer(method, target, headers, body)
            lines = [f"{k}: {v}\r\n" for k, v in ({"Content-Length": len(body)} | ours).items()]
            writer.write(
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{''.join(lines)}\r\n".encode()
            )
            if isinstance(body, Span):
                await body.send(writer)
            elif method != "HEAD":
                writer.write(body)
            await writer.drain()
    writer.close()


async def main():
    parser = argparse.ArgumentParser(description="Serves a folder until standard input ends.")
    parser.add_argument("folder")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds before each answer")
    parser.add_argument("--refuse", nargs="*", default=[], help="methods, or LIST")
    args = parser.parse_args()
    files = Files(args.folder, args.refuse)
    server = await asyncio.start_server(
        lambda *ends: converse(files, args.delay, *ends), "127.0.0.1", 0, backlog=1024
    )
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    # So the server ends with the process that started it, even if that is killed.
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
