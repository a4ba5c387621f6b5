"""Hosts that are network namespaces. They reach each other, and nothing else."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
INTERFACE = "eth0"
# Gives a command the host's name, and its own view of /dev/shm and of the names of other hosts.
# It runs in new UTS and mount namespaces, so the machine sees none of this.
_ENTER = """
    set -e
    echo "$1" > /proc/sys/kernel/hostname
    mount -t tmpfs shm /dev/shm
    for name in hosts nsswitch.conf; do
        test ! -e /etc/$name || mount --bind "$2/$name" /etc/$name
    done
    shift 2
    exec "$@"
"""


def require_support():
    """End the program with a message, if this machine cannot make the hosts."""
    if sys.platform != "linux":
        sys.exit("The hosts are network namespaces, which only Linux has.")
    if os.geteuid():
        sys.exit("Only root can make network namespaces. Run: sudo make test-hosts")
    for program, package in (("ip", "iproute2"), ("unshare", "util-linux")):
        if shutil.which(program) is None:
            sys.exit(f"The hosts need the program `{program}`. Install the package {package}.")


def _ip(*arguments):
    # In a session of its own, so that Ctrl-C cannot cut it short.
    done = subprocess.run(
        ["ip", *arguments], capture_output=True, text=True, start_new_session=True
    )
    if done.returncode:
        raise SystemExit(
            f"`ip {' '.join(arguments)}` failed: {done.stderr.strip()}\nThe kernel needs bridges "
            "and veth pairs, and a container needs the capabilities SYS_ADMIN and NET_ADMIN."
        )
    return done.stdout


class Host:
    """A network namespace, with a name, an address and a folder."""

    def __init__(self, name, namespace, address, folder):
        self.name, self.namespace, self.address, self.folder = name, namespace, address, folder
        self._started = []

    def start(self, command, environment, log):
        """Start a command in the host's folder. It inherits no keys, proxies or settings."""
        inherited = {
            name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ
        }
        enter = ["unshare", "--uts", "--mount", "sh", "-c", _ENTER, "sh", self.name]
        with open(log, "w") as output:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.namespace, *enter, self.folder.parent, *command],
                env=inherited | {"HOME": self.folder, "TMPDIR": self.folder} | environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            self._started.append(process)
        return process

    def pids(self):
        return [int(pid) for pid in _ip("netns", "pids", self.namespace).split()]

    def kill(self):
        """Send SIGKILL to every process of the host, and return how many there were."""
        killed = set()
        while True:
            # One that has only just started may not be in the namespace yet.
            running = [process.pid for process in self._started if process.poll() is None]
            if not (pids := {*self.pids(), *running}):
                return len(killed)
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            killed |= pids
            time.sleep(0.01)


@contextmanager
def network(names, folder):
    """Yield a host for each name. The first holds the bridge that joins them.

    However the block ends, the hosts' processes are killed and the namespaces deleted. Signals are
    ignored from then on, so that a second Ctrl-C leaves nothing behind either.
    """
    prefix = f"ladle-{secrets.token_hex(4)}"
    # These addresses are reserved for examples, and no host has a route beyond them.
    hosts = [
        Host(name, f"{prefix}-{name}", f"192.0.2.{number}", folder / name)
        for number, name in enumerate(names, 1)
    ]
    lines = [f"{host.address} {host.name}\n::ffff:{host.address} {host.name}\n" for host in hosts]
    (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    for stop in STOPS:
        signal.signal(stop, _stop)
    try:
        for host in hosts:
            _connect(host, hosts[0])
        yield hosts
    finally:
        _ignore_signals()
        existing = _ip("netns", "list").split()
        for host in reversed(hosts):
            if host.namespace in existing:
                host.kill()
                _ip("netns", "delete", host.namespace)


def _stop(number, frame):
    _ignore_signals()
    sys.exit(128 + number)


def _ignore_signals():
    for stop in STOPS:
        signal.signal(stop, signal.SIG_IGN)


def _connect(host, hub):
    host.folder.mkdir()
    _ip("netns", "add", host.namespace)
    on_host, on_hub = ("-n", host.namespace), ("-n", hub.namespace)
    if host is hub:
        _ip(*on_hub, "link", "add", INTERFACE, "type", "bridge")
    else:
        peer = "peer", "name", INTERFACE, "netns", host.namespace
        _ip(*on_hub, "link", "add", host.name, "type", "veth", *peer)
        _ip(*on_hub, "link", "set", host.name, "master", INTERFACE, "up")
    _ip(*on_host, "address", "add", f"{host.address}/24", "dev", INTERFACE)
    for interface in ("lo", INTERFACE):
        _ip(*on_host, "link", "set", interface, "up")
