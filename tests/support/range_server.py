"""A web server on loopback that serves folders and ranges, and notes each range that it sends."""

import re
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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
        server, path = self.server, self.path.partition("?")[0]
        if (data := server.files.get(path)) is None:
            return self.list_folder(path.rstrip("/") + "/")
        headers = {"ETag": f'"{zlib.crc32(data)}"'} if server.versions else {}
        if not (asked := re.findall(r"\d+", self.headers.get("Range", ""))):
            return self.answer(200, data, headers)
        body = data[int(asked[0]) : int(asked[1]) + 1]
        with server.lock:
            number = len(server.ranges)
            server.ranges.append((path, int(asked[0]), len(body)))
        self.answer(server.before(number) or 206, body, headers)

    do_HEAD = do_GET

    def list_folder(self, folder):
        below = (path[len(folder) :] for path in self.server.files if path.startswith(folder))
        names = sorted({"".join(path.partition("/")[:2]) for path in below})
        page = "".join(f'<a href="{folder}{name}">{name}</a>' for name in names)
        self.answer(200 if names else 404, page.encode(), {"Content-Type": "text/html"})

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
