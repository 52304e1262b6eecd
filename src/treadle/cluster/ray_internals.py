"""Every use of Ray's private modules. Each is here because Ray has no public way to do the same.

Some of Ray's switches do have environment variables, but Ray reads those once, when it is first
imported, and the user's program may have imported it long before a run starts.

All of this is checked against the versions in `SUPPORTED_RAY`, which `pyproject.toml` repeats.
"""

import ipaddress
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray

from treadle.errors import UserError

SUPPORTED_RAY = "ray>=2.61,<2.62"
CONSTANTS = "ray._private.ray_constants"


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make the nodes that this process starts listen on loopback, as they do on macOS.

    An address of 127.0.0.1 does not do that: `ray.init` swaps it for one that others can reach.
    """
    with replacing(CONSTANTS, "ENABLE_RAY_CLUSTER", False):
        if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            raise _unsupported("would open a private cluster to the network")
        yield


def without_api_server() -> AbstractContextManager[None]:
    """Keep Ray from starting the server behind its dashboard.

    It starts even with `include_dashboard=False`. And even with usage statistics turned off, it
    asks the clouds' metadata services where it runs.
    """
    return replacing("ray._private.node:Node", "start_api_server", _do_nothing)


def without_autoscaler_advice() -> AbstractContextManager[None]:
    """Keep Ray from printing advice about adding nodes, which a private cluster cannot do."""
    return replacing(CONSTANTS, "AUTOSCALER_EVENTS", 0)


def without_uv_hook() -> AbstractContextManager[None]:
    """Keep Ray from uploading the working folder and building a new environment under `uv run`."""
    return replacing(CONSTANTS, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def starting_processes_with(popen: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have Ray start its processes with `popen`. It does not tell which ones it has started."""
    return replacing("ray._private.services", "ConsolePopen", popen)


@contextmanager
def replacing(owner_name: str, attribute: str, value: Any) -> Iterator[None]:
    """Replace an attribute of one of Ray's modules or classes, and refuse a Ray that lacks it."""
    try:
        owner = pkgutil.resolve_name(owner_name)
        original = getattr(owner, attribute)
    except (ImportError, AttributeError):
        raise _unsupported(f"has no {attribute} in {owner_name}") from None
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, original)


def _unsupported(problem: str) -> UserError:
    return UserError(
        f"Treadle cannot use Ray {ray.__version__}, which {problem}. "
        f"Run: pip install '{SUPPORTED_RAY}'"
    )


def _do_nothing(*arguments: object, **options: object) -> None:
    return None
