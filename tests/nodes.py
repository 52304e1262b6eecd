"""A real Ray cluster of several nodes on this machine's loopback, and a view of the processes on it. Linux only."""

import ctypes
import ipaddress
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
from ray.cluster_utils import Cluster

from treadle.cluster.scratch import CLEANUP_NAME
from treadle.cluster.session import private_ray

PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def adopting_orphans():
    """Whatever this process starts stays its descendant, so nothing can hide, and nothing foreign is touched."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    before = set(descendants())
    try:
        yield
    finally:
        kill(*set(descendants()) - before)
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def descendants(*marks):
    """The living ones, or those of them with one of the marks in their command line."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            line = " ".join(process.cmdline())
            if process.status() != psutil.STATUS_ZOMBIE and any(
                mark in line for mark in marks or [""]
            ):
                found.append(process)
    return found


def processes_of_runs():
    return descendants("ray::Treadle", "treadle.tasks.processes", CLEANUP_NAME, "kill -KILL")


def assert_only_on_loopback(processes):
    """Check both ends of every socket that the processes have, the listening ones too."""
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert addresses
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def kill(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def eventually(condition, seconds=180):
    """The condition's value, once it is true or the time is up."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


class Nodes:
    def __init__(self, cluster, scratch):
        self._cluster, self.scratch = cluster, scratch
        cluster.add_node(num_cpus=0, include_dashboard=False)
        self.address, self.added = cluster.address, []

    def add(self, cpus, **labels):
        self.added.append(self._cluster.add_node(num_cpus=cpus, labels=labels))
        return self.added[-1]

    def remove(self, node):
        """As if its power were cut."""
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        kill(*raylet.children(recursive=True), raylet)
        self._cluster.remove_node(node, allow_graceful=False)
        self.added.remove(node)


@contextmanager
def local_cluster():
    """A head without cores. The nodes' temporary files go to `scratch`."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch,
        patch.dict(os.environ, {"TMPDIR": scratch, "RAY_TMPDIR": scratch}),
        private_ray(),
        adopting_orphans(),
    ):
        cluster = Cluster()
        try:
            yield Nodes(cluster, Path(scratch))
        finally:
            cluster.shutdown()
