"""The public function `worker`, which joins a run over HTTP and samples for it."""

import re
import secrets
import socket
from contextlib import closing, suppress
from functools import partial
from typing import Any

from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.errors import UserError
from treadle.launch.first_checks import refuse_a_run_within_a_run
from treadle.remote.connection import Connection, Unreachable, checked_url
from treadle.remote.protocol import Message
from treadle.remote.settings import WorkerSettings, host_and_port
from treadle.remote.tokens import name_in, read_token
from treadle.runtime.security.tokens import server_token
from treadle.runtime.settings import user_path


def worker(join: str, **settings: Any) -> int:
    """Sample for the run at that URL until it ends, and return the number of rows.

    The token is `TREADLE_TOKEN`.
    """
    refuse_a_run_within_a_run()
    worker_settings = validate(WorkerSettings, settings)
    token = read_token()
    if worker_settings.relay:
        # A relay is a server, so this refuses a token that is too weak for its address.
        host, _ = host_and_port(worker_settings.relay)
        server_token(host)
    name = _choose_name(worker_settings.name, token)
    url = checked_url(str(join), "join", plain_http=worker_settings.plain_http)

    with closing(Connection(url, name, token)) as link, Terminal() as terminal:
        # If the run refuses this worker, that is known before the slow imports.
        with suppress(Unreachable):
            link.call("knock", Message(), Message)
        from treadle.launch.remote.build_worker import build_worker
        from treadle.remote.blocks import claim_worker_folder
        from treadle.remote.client import run_worker

        build = partial(build_worker, worker_settings, terminal)
        with claim_worker_folder(user_path(worker_settings.cache)) as folder:
            return run_worker(link, worker_settings, folder, build, terminal.say)


def _choose_name(given: str | None, token: str) -> str:
    """Return the name in the token, or else the given one, or else one after this machine."""
    token_name = name_in(token)
    if token_name:
        if given and given != token_name:
            raise UserError(
                f"This token is {token_name}'s, so the worker has that name. Remove --name."
            )
        return token_name
    if given:
        return given
    machine = re.sub("[^A-Za-z0-9]+", "-", socket.gethostname())[:40].strip("-")
    return f"{machine or 'worker'}-{secrets.token_hex(2)}"
