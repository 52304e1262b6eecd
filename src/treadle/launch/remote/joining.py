"""`work`: a remote worker."""

import re
import secrets
import socket
from contextlib import closing, suppress
from functools import partial
from typing import Any

from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.errors import UserError
from treadle.launch.conflicts import refuse_a_run_within_a_run
from treadle.remote.link import Link, Unreachable, checked_url
from treadle.remote.protocol import Message
from treadle.remote.settings import WorkerSettings, host_and_port
from treadle.remote.tokens import name_in, read_token
from treadle.runtime.settings import user_path
from treadle.runtime.tokens import server_token


def worker(join: str, **settings: Any) -> int:
    """Sample for the run at that URL until it ends, and return the number of rows. The token is `TREADLE_TOKEN`."""
    refuse_a_run_within_a_run()
    own, token = validate(WorkerSettings, settings), read_token()
    if own.relay:
        server_token(host_and_port(own.relay)[0])
    if own.name and name_in(token) not in (None, own.name):
        raise UserError(
            f"This token is {name_in(token)}'s, so the worker has that name. Remove --name."
        )
    machine = re.sub("[^A-Za-z0-9]+", "-", socket.gethostname())[:40].strip("-") or "worker"
    name = own.name or name_in(token) or f"{machine}-{secrets.token_hex(2)}"
    url = checked_url(str(join), "join", plain_http=own.plain_http)
    with closing(Link(url, name, token)) as link, Terminal() as terminal:
        with suppress(Unreachable):  # a refusal need not wait for torch to be imported
            link.call("knock", Message(), Message)
        from treadle.launch.remote.build_worker import build_worker
        from treadle.remote.blocks import own_folder
        from treadle.remote.client import work_shifts

        with own_folder(user_path(own.cache)) as folder:
            return work_shifts(
                link, own, folder, partial(build_worker, own, terminal), terminal.say
            )
