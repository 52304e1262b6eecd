"""One gateway for each process that runs tasks. It starts when an episode first asks for its address."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from treadle.tasks.chat import Address, Ask

if TYPE_CHECKING:
    from treadle.gateway.server import Gateway

_starting = threading.Lock()


@cache
def _gateway() -> "Gateway":
    from treadle.gateway.server import Gateway

    return Gateway("127.0.0.1", 0)


@contextmanager
def listen(ask: Ask) -> Iterator[Address]:
    from treadle.gateway.server import Endpoint

    with _starting:
        gateway = _gateway()
    name, key = secrets.token_hex(6), f"sk-{secrets.token_hex(16)}"
    gateway.desks[name] = Endpoint(key, lambda request, _: ask(request))
    try:
        yield Address(f"{gateway.url}/{name}/v1", key)
    finally:
        del gateway.desks[name]
