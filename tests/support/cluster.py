"""A real Ray cluster of two nodes on loopback, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import psutil

from tritonproof.cluster.connection import private_to_this_machine

_STORE_BYTES = 200 << 20


@dataclass
class TwoNodes:
    process: subprocess.Popen
    address: str

    def replace_second_node(self, **variables):
        """Start the second node anew, with these environment variables."""
        self._tell(variables)

    def remove_second_node(self):
        self._tell(None)

    def workers(self):
        """Return the processes of this cluster that compare chunks."""
        found = []
        for each in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [each] * ("ChunkWorker" in " ".join(each.cmdline()))
        return found

    def _tell(self, order):
        print(json.dumps(order), file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()


@contextmanager
def two_nodes():
    """Each node has one CPU. This process is set up to reach them on loopback."""
    with (
        private_to_this_machine(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        patch.dict(os.environ, RAY_TMPDIR=folder),
        subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        yield TwoNodes(process, process.stdout.readline().strip())


def _serve():
    from ray.cluster_utils import Cluster

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    size = {"num_cpus": 1, "object_store_memory": _STORE_BYTES}
    with private_to_this_machine():
        cluster = Cluster()
        try:
            cluster.add_node(include_dashboard=False, **size)
            second = cluster.add_node(**size)
            print(cluster.address, file=replies, flush=True)
            for order in map(json.loads, sys.stdin):
                if second:
                    cluster.remove_node(second, allow_graceful=False)
                second = None if order is None else cluster.add_node(env_vars=order, **size)
                print("done", file=replies, flush=True)
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    _serve()
