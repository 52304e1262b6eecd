"""Gives episodes their addresses. Each process that runs tasks has one gateway for all of them."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from treadle.gateway.retries import Retries
from treadle.tasks.chat import Address, Ask

# The server is slow to import, so that waits until an episode asks for its address.
if TYPE_CHECKING:
    from treadle.gateway.server import Gateway

_start_lock = threading.Lock()


@cache
def _process_gateway() -> "Gateway":
    from treadle.gateway.server import Gateway

    return Gateway("127.0.0.1", port=0)


@contextmanager
def listen(ask: Ask) -> Iterator[Address]:
    """Open an address with a new key, whose requests go to `ask` until the block ends."""
    from treadle.gateway.server import Endpoint

    with _start_lock:
        gateway = _process_gateway()
    name = secrets.token_hex(6)
    key = f"sk-{secrets.token_hex(16)}"
    gateway.endpoints[name] = Endpoint(key, Retries(ask).ask)
    try:
        yield Address(f"{gateway.url}/{name}/v1", key)
    finally:
        del gateway.endpoints[name]
