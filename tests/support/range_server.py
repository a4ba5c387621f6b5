"""A web server on loopback that serves ranges, and notes each one that it sends.

It also lists its files as S3 does, with the first folder of a path as the bucket.
"""

import re
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl


class RangeServer(ThreadingHTTPServer):
    """Serves `files`, by path. `ranges` has the path, offset and length of each range asked for.

    Before it answers one, it calls `before(number of that request)`, which may wait, or return a
    status to fail with. Without `versions`, it tells nothing of a file but its size.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.ranges, self.versions = {}, [], True
        self.before = lambda number: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.released = threading.Lock(), threading.Event()

    def sent(self):
        """Return the bytes of all the ranges so far."""
        return sum(length for _, _, length in self.ranges)

    def stall_first(self):
        """Answer the first range only once `released` is set."""
        self.before = lambda number: None if number else self.released.wait() and None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        if "list-type" in query:
            return self.list_bucket(path.rstrip("/"), dict(parse_qsl(query)))
        if (data := server.files.get(path)) is None:
            return self.answer(404, b"", {})
        headers = {"ETag": f'"{zlib.crc32(data)}"'} if server.versions else {}
        if not (asked := re.findall(r"\d+", self.headers.get("Range", ""))):
            return self.answer(200, data, headers)
        body = data[int(asked[0]) : int(asked[1]) + 1]
        with server.lock:
            number = len(server.ranges)
            server.ranges.append((path, int(asked[0]), len(body)))
        self.answer(server.before(number) or 206, body, headers)

    do_HEAD = do_GET

    def list_bucket(self, bucket, query):
        start, found = f"{bucket}/{query.get('prefix', '')}", set()
        for path, data in self.server.files.items():
            if not path.startswith(start):
                continue
            name, slash, _ = path[len(start) :].partition("/")
            if slash and query.get("delimiter"):
                prefix = f"{start}{name}/"[len(bucket) + 1 :]
                found.add(f"<CommonPrefixes><Prefix>{prefix}</Prefix></CommonPrefixes>")
            else:
                found.add(
                    f"<Contents><Key>{path[len(bucket) + 1 :]}</Key><Size>{len(data)}</Size>"
                    f'<ETag>"{zlib.crc32(data)}"</ETag>'
                    "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                )
        page = f"<KeyCount>{len(found)}</KeyCount>{''.join(sorted(found))}"
        self.answer(200, f"<ListBucketResult>{page}</ListBucketResult>".encode(), {})

    def answer(self, status, body, headers):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def range_server():
    with RangeServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
