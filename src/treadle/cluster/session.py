"""Joins a Ray cluster, or starts a private one that no other machine can reach."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from treadle.cluster import ray_internals
from treadle.cluster.reaper import reaped_popen
from treadle.cluster.scratch import scratch_folder
from treadle.cluster.settings import LOCAL, ScaleSettings
from treadle.errors import UserError

# The object store holds only rows, and blobs on their way. Ray would give it 30% of the memory.
OBJECT_STORE_BYTES = 2**29
QUIET_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "include_dashboard": False}
# What the processes of a private cluster inherit.
PRIVATE_ENVIRONMENT = {
    # Despite its name, this keeps them on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would remember every call, for a dashboard that is not there.
    "RAY_task_events_report_interval_ms": "0",
}


@contextmanager
def connected(settings: ScaleSettings, cpus: int) -> Iterator[None]:
    """Connect this process to the cluster in the settings. A private one has `cpus` cores."""
    if ray.is_initialized():
        if settings.ray != "auto":
            raise UserError(
                "This program has started Ray already. Pass ray='auto' to use that cluster."
            )
        yield
        return

    # Ray would colour what the actors print, even in a pipe.
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    with ExitStack() as stack:
        if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
            stack.enter_context(ray_internals.without_uv_hook())
        if settings.joins:
            _join_cluster(settings.ray, settings.cluster.start_timeout)
        else:
            _start_private_cluster(cpus, stack)
        stack.callback(ray.shutdown)
        yield


@contextmanager
def private_ray() -> Iterator[None]:
    """Make the Ray nodes that start within this block listen on loopback, and call nobody."""
    with (
        _environment(PRIVATE_ENVIRONMENT),
        ray_internals.loopback_only(),
        ray_internals.without_api_server(),
        ray_internals.without_autoscaler_advice(),
    ):
        yield


def _start_private_cluster(cpus: int, stack: ExitStack) -> None:
    """Start a cluster of one node, whose processes and files go when the stack closes."""
    # TMPDIR can be too long a path for Ray's sockets.
    folder = Path(tempfile.mkdtemp(prefix="treadle-", dir="/tmp"))
    stack.enter_context(scratch_folder(folder))
    stack.enter_context(private_ray())
    popen = stack.enter_context(reaped_popen())
    with _keeping_sigterm_handler(), ray_internals.starting_processes_with(popen):
        ray.init(
            LOCAL,
            num_cpus=cpus,
            object_store_memory=OBJECT_STORE_BYTES,
            # Ray documents this argument, despite its underscore.
            _temp_dir=str(folder),
            **QUIET_OPTIONS,
        )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables. Afterwards undo that, and whatever Ray has set meanwhile."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put this process's handler of SIGTERM back. Ray's would exit without a checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _join_cluster(address: str, timeout: float) -> None:
    """Join a cluster, or give up after `timeout` seconds.

    Ray itself would go on trying for many minutes, so it does that on a thread that can be left.
    """
    joined: Future[object] = Future()

    def join() -> None:
        try:
            if address != "auto":
                # A closed port is found at once this way.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout).close()
            joined.set_result(ray.init(address, **QUIET_OPTIONS))
        except Exception as error:
            # Ray's refusals have no class in common.
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    try:
        joined.result(timeout)
    except Exception as error:
        reason = str(error)
        if not reason:
            reason = f"it did not answer in {timeout:g} s"
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {reason}\n"
            "Check the address with `ray status`, that this machine is one of its nodes, "
            "and its token."
        ) from None
