"""Serves the dataset with moto's S3 server, and records what each address is sent.

python s3_server.py ADDRESS PORT
"""

import json
import logging
import sys
import threading
import time
from pathlib import Path

import dataset
from moto.server import create_backend_app
from werkzeug import Client, Request
from werkzeug.serving import make_server
from werkzeug.wrappers import Response


def serve(address, port):
    moto, lock = create_backend_app("s3"), threading.Lock()
    client, sizes = Client(moto), {}
    assert client.put(f"/{dataset.BUCKET}").status_code == 200
    for name, data in dataset.files():
        assert client.put(f"/{dataset.BUCKET}/{name}", data=data).status_code == 200
        sizes[name] = len(data)

    @Request.application
    def recorded(request):
        # S3's conditional writes are atomic, and moto's are not.
        with lock:
            response = Response.from_app(moto, request.environ, buffered=True)
            name = request.path.removeprefix(f"/{dataset.BUCKET}/")
            if request.method == "GET" and name in sizes:
                span = response.content_range
                start, stop = (span.start, span.stop) if span else (0, sizes[name])
                entry = [time.monotonic(), request.remote_addr, name, start, stop]
                print(json.dumps(entry), file=reads, flush=True)
        return response

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = make_server(address, port, recorded, threaded=True)
    Path("sizes.json").write_text(json.dumps(sizes))
    with open("reads.jsonl", "w") as reads:
        server.serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
