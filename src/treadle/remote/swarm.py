"""A run's place in a swarm: it shows its latest groups to any peer that asks, and asks its own peers for theirs."""

import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from treadle.errors import UserError
from treadle.remote.link import Forgotten, Link, Unreachable
from treadle.remote.protocol import News, Shared, Since
from treadle.remote.service import Caller, Route, Service
from treadle.remote.settings import RemoteRunSettings
from treadle.remote.tokens import TokenAuth, read_token, token_for

KEPT_GROUPS = 64  # to show, and of each peer's
ASK_SECONDS = 1.0
LARGEST_NEWS = 2**26


class Exchange:
    def __init__(self, settings: RemoteRunSettings, warn: Callable[[str], None]) -> None:
        token = token_for(
            "", read_token()
        )  # which is no worker's, so that a peer cannot join with it
        self._warn, self._over = warn, threading.Event()
        self._serials = itertools.count(time.time_ns())  # so that they go on rising after a restart
        self._shown: deque[tuple[int, Shared]] = deque(maxlen=KEPT_GROUPS)
        self._heard = {url.rstrip("/"): deque[Shared](maxlen=KEPT_GROUPS) for url in settings.peers}
        self._problems: dict[str, str] = {}  # by peer
        self._said: set[str] = set()
        self._service = None
        if settings.share_at:
            routes, auth = {"groups": Route(Since, self._groups)}, TokenAuth(token)
            self._service = Service(
                routes, auth, settings.share_at, settings.tls_cert, settings.tls_key
            )
        for url in self._heard:
            link = Link(url, f"peer-{secrets.token_hex(4)}", token)
            threading.Thread(target=self._follow, args=(link,), daemon=True).start()

    def share(self, group: dict[str, Any]) -> None:
        self._shown.append((next(self._serials), Shared.model_validate(group)))

    def take(self) -> list[dict[str, Any]]:
        """What has come since the last call."""
        for url, problem in list(self._problems.items()):
            if url not in self._said:
                self._said.add(url)
                self._warn(
                    f"The peer {url} gives nothing for now, and is asked again as the run goes on: {problem}"
                )
        return [
            heard.popleft().model_dump()
            for heard in self._heard.values()
            for _ in range(len(heard))
        ]

    def _groups(self, _: Caller, since: Since) -> News:
        new = {serial: group for serial, group in list(self._shown) if serial > since.serial}
        return News(serial=max(new, default=since.serial), groups=list(new.values()))

    def _follow(self, link: Link) -> None:
        serial = 0
        while not self._over.is_set():
            try:
                news = link.call("groups", Since(serial=serial), News, LARGEST_NEWS)
                self._heard[link.url] += news.groups
                serial = news.serial
                self._problems.pop(link.url, None)
            except (Unreachable, Forgotten, UserError) as error:
                self._problems[link.url] = str(error)
            self._over.wait(ASK_SECONDS)
        link.close()

    def close(self) -> None:
        self._over.set()
        if self._service:
            self._service.close()
