"""A Ray on this machine that tries no outside address. Import this before Ray.

By default Ray asks a public address for the node's own, and cloud metadata servers for the
provider's name, even with its usage statistics off.
"""

import atexit
import os
import shutil
import socket
import tempfile
from pathlib import Path

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps to 127.0.0.1
    GLOO_SOCKET_IFNAME=next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
)


def start():
    # Not just any temporary folder: Ray's sockets lie below it, and their paths must be short.
    home = os.environ["HOME"] = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # With this file at hand, Ray does not look for a cloud provider.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")

    import ray

    atexit.register(ray.shutdown)
    ray.init(
        address="local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=home,
    )
