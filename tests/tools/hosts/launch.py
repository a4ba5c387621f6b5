"""Starts the S3 server and the job on their hosts, and follows them."""

import json
import sys
import time
from pathlib import Path

from dataset import BUCKET
from network import INTERFACE

HERE = Path(__file__).resolve().parent
S3_PORT = 9000
PATIENCE = 300  # seconds: a guard against a hang, far above what any wait needs
_NO_CLOUD = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def json_lines(path):
    """Return the whole lines of a file that may still be growing, or be missing."""
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def wait_until(condition, what, logs):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            fail(f"Waited {PATIENCE} s in vain for {what}.", logs)
        time.sleep(0.02)


def fail(message, logs):
    tails = [f"--- {log.parent.name}/{log.name}\n{log.read_text()[-5000:]}" for log in logs]
    sys.exit("\n".join([*tails, message]))


class Server:
    """The S3 server, once it listens.

    Attributes:
        sizes: the bytes of each data file, by name.
    """

    def __init__(self, host):
        self.url, self._reads = f"http://{host.address}:{S3_PORT}", host.folder / "reads.jsonl"
        log = host.folder / "server.log"
        command = [sys.executable, HERE / "s3_server.py", host.address, str(S3_PORT)]
        process = host.start(command, _NO_CLOUD, log)
        wait_until(lambda: self._reads.exists() or process.poll() is not None, "S3", [log])
        if process.poll() is not None:
            fail("The S3 server did not start.", [log])
        self.sizes = json.loads((host.folder / "sizes.json").read_text())

    def reads(self):
        """Return `[time, address, file, start, stop]` for each read of a data file so far."""
        return json_lines(self._reads)


class Run:
    """One start of a job, with a rank on each host. Runs of one job share their checkpoints.

    Attributes:
        reads: once it has ended, what the server sent to each rank as `(time, file, start, stop)`.
    """

    def __init__(self, name, job, hosts, server):
        self.name, self.hosts, self._server = name, hosts, server
        self._earlier_reads, self._broken = len(server.reads()), False
        self._logs = [host.folder / f"{name}.log" for host in hosts]
        self._processes = [self._start(rank, job) for rank in range(len(hosts))]

    def _start(self, rank, job):
        host = self.hosts[rank]
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1"),
            *(f"--nnodes={len(self.hosts)}", f"--node-rank={rank}"),
            *(f"--master-addr={self.hosts[0].address}", "--master-port=29500"),
            *(HERE / "train.py", f"s3://{BUCKET}", f"s3://{BUCKET}/{job}", f"{self.name}.jsonl"),
        ]
        environment = _NO_CLOUD | {
            "AWS_ENDPOINT_URL": self._server.url,
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "LADLE_CACHE_DIR": host.folder / "cache",
            "OMP_NUM_THREADS": "1",
            # Ladle warns where it cannot share its indexes or its cache, and then goes on.
            "PYTHONWARNINGS": "error::UserWarning:__main__,error::RuntimeWarning:__main__",
        }
        return host.start(command, environment, self._logs[rank])

    def records(self, rank, event):
        lines = json_lines(self.hosts[rank].folder / f"{self.name}.jsonl")
        return [line for line in lines if line["event"] == event]

    def wait_for_steps(self, rank, count):
        self._wait(lambda: len(self.records(rank, "step")) >= count, f"{count} steps")

    def kill(self, rank):
        """Kill every process of a rank's host, and return how many there were."""
        self._broken = True
        return self.hosts[rank].kill()

    def finish(self):
        """Wait until no host has a process left. After a kill, every torchrun must fail."""
        self._wait(lambda: None not in self._codes(), "torchrun to end")
        if any(bool(code) != self._broken for code in self._codes()):
            fail(f"The {self.name} run ended with the codes {self._codes()}.", self._logs)
        self._wait(lambda: not any(host.pids() for host in self.hosts), "the workers to end")
        reads = self._server.reads()[self._earlier_reads :]
        self.reads = [
            [(at, *span) for at, address, *span in reads if address == host.address]
            for host in self.hosts
        ]

    def _codes(self):
        return [process.poll() for process in self._processes]

    def _wait(self, condition, what):
        def reached():
            if any(codes := self._codes()) and not self._broken:
                fail(f"The {self.name} run failed with the codes {codes}.", self._logs)
            return condition()

        wait_until(reached, f"{what} in the {self.name} run", self._logs)
