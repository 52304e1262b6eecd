"""Joins a Ray cluster, or starts a private one that nothing else can reach."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, services

from treadle.cluster.reaper import janitor
from treadle.cluster.scratch import scratch_folder
from treadle.cluster.settings import LOCAL, ScaleSettings
from treadle.errors import UserError

OBJECT_STORE_BYTES = 2**29  # for rows and for blobs on their way; Ray would take 30% of the memory
UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "include_dashboard": False}


@contextmanager
def private_ray() -> Iterator[None]:
    """Ray's nodes that start meanwhile bind loopback and call nobody."""
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_task_events_report_interval_ms"] = (
        "0"  # it would remember every call, for a dashboard
    )
    with (
        patch.dict(os.environ, environment),
        patch.object(
            ray_constants, "ENABLE_RAY_CLUSTER", False
        ),  # read from the environment on import
        patch.object(
            ray_constants, "AUTOSCALER_EVENTS", 0
        ),  # advice about nodes that cannot be added
        # Even without a dashboard or statistics, this server asks the clouds' metadata services where it runs.
        patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def connected(settings: ScaleSettings, cpus: int) -> Iterator[None]:
    """`cpus` is what a private cluster offers."""
    if ray.is_initialized():
        if settings.ray != "auto":
            raise UserError(
                "This program has started Ray already. Pass ray='auto' to use that cluster."
            )
        yield
        return
    with ExitStack() as stack:
        os.environ.setdefault(
            "RAY_COLOR_PREFIX", "0"
        )  # it would colour what the actors print even in a pipe
        if (
            UV_HOOK not in os.environ
        ):  # under `uv run`, Ray would upload this folder and build a new environment
            stack.enter_context(patch.object(ray_constants, UV_HOOK, False))
        if settings.joins:
            _join(settings.ray, settings.cluster.start_timeout)
        else:
            # Not in TMPDIR, which can be too long a path for Ray's sockets.
            folder = stack.enter_context(
                scratch_folder(Path(tempfile.mkdtemp(prefix="treadle-", dir="/tmp")))
            )
            stack.enter_context(private_ray())
            with (
                _own_signal_handler(),
                patch.object(services, "ConsolePopen", stack.enter_context(janitor())),
            ):
                ray.init(
                    LOCAL,
                    num_cpus=cpus,
                    object_store_memory=OBJECT_STORE_BYTES,
                    _temp_dir=str(folder),
                    **QUIET,
                )
        stack.callback(ray.shutdown)
        yield


@contextmanager
def _own_signal_handler() -> Iterator[None]:
    """Ray's would exit on SIGTERM without a checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _join(address: str, timeout: float) -> None:
    """On a thread, since Ray itself would go on trying for many minutes."""
    joined: Future[object] = Future()

    def join() -> None:
        try:
            if address != "auto":
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout).close()
            joined.set_result(ray.init(address, **QUIET))
        except Exception as error:  # Ray's refusals share no class
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    try:
        joined.result(timeout)
    except Exception as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {str(error) or f'it did not answer in {timeout:g} s'}\n"
            "Check the address with `ray status`, that this machine is one of its nodes, and its token."
        ) from None
