"""A swarm's traffic: a run shows its latest groups to any peer that asks, and asks for theirs."""

import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from treadle.config.recipe import LanguageRecipe
from treadle.errors import UserError
from treadle.remote.connection import Connection, SessionExpired, Unreachable
from treadle.remote.protocol import Digest, Message
from treadle.remote.service import Caller, Route, Service
from treadle.remote.tokens import TokenAuth, read_token, token_for

# How many groups are kept to show, and how many of each peer's.
KEPT_GROUPS = 64
ASK_SECONDS = 1.0
MAX_NEWS_BYTES = 2**26


class SharedReply(Message):
    """One reply, as text and in the tokens of the run that sampled it."""

    text: str
    is_finished: bool
    tokens: list[Annotated[int, Field(ge=0)]]
    logprobs: list[Annotated[float, Field(ge=-1e4, le=0)]]


class SharedGroup(Message):
    """A group, as the other runs of a swarm get it."""

    prompt: Digest
    vocabulary: Digest
    replies: list[SharedReply] = Field(min_length=2, max_length=1024)


class Since(Message):
    """Asks a peer for the groups after the one with this serial number."""

    serial: int = 0


class News(Message):
    """A peer's new groups, and the serial number of the last."""

    serial: int
    groups: list[SharedGroup]


class Exchange:
    """Serves the run's groups at `share_at`, and follows each of its `peers` from a thread."""

    def __init__(self, recipe: LanguageRecipe, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._closed = threading.Event()
        # Serial numbers start from the time, so that they go on rising after a restart.
        self._serials = itertools.count(time.time_ns())
        self._shown: deque[tuple[int, SharedGroup]] = deque(maxlen=KEPT_GROUPS)
        # These are by the peer's URL.
        self._received: dict[str, deque[SharedGroup]] = {
            url.rstrip("/"): deque(maxlen=KEPT_GROUPS) for url in recipe.peers
        }
        self._problems: dict[str, str] = {}
        self._warned_of: set[str] = set()

        # This token is no worker's, so a peer cannot join the run with it.
        token = token_for("", read_token())
        self.service: Service | None = None
        if recipe.share_at:
            routes = {"groups": Route(Since, self._groups_since)}
            self.service = Service(
                routes, TokenAuth(token), recipe.share_at, recipe.tls_cert, recipe.tls_key
            )
        for url in self._received:
            link = Connection(url, f"peer-{secrets.token_hex(4)}", token)
            threading.Thread(target=self._follow, args=(link,), daemon=True).start()

    def share(self, group: SharedGroup) -> None:
        """Show a group to the peers that ask."""
        self._shown.append((next(self._serials), group))

    def take(self) -> list[SharedGroup]:
        """Return the groups that have come since the last call, and warn once of a silent peer."""
        for url, problem in list(self._problems.items()):
            if url not in self._warned_of:
                self._warned_of.add(url)
                self._warn(
                    f"The peer {url} gives nothing for now, and is asked again as the run goes "
                    f"on: {problem}"
                )
        groups = []
        for received in self._received.values():
            # A thread may add more meanwhile. Those wait for the next call.
            for _ in range(len(received)):
                groups.append(received.popleft())
        return groups

    def close(self) -> None:
        """Stop serving, and let the threads end."""
        self._closed.set()
        if self.service:
            self.service.close()

    def _groups_since(self, caller: Caller, since: Since) -> News:
        new = {serial: group for serial, group in list(self._shown) if serial > since.serial}
        return News(serial=max(new, default=since.serial), groups=list(new.values()))

    def _follow(self, link: Connection) -> None:
        serial = 0
        while not self._closed.is_set():
            try:
                news = link.call("groups", Since(serial=serial), News, MAX_NEWS_BYTES)
            except (Unreachable, SessionExpired, UserError) as error:
                self._problems[link.url] = str(error)
            else:
                self._received[link.url] += news.groups
                serial = news.serial
                self._problems.pop(link.url, None)
            self._closed.wait(ASK_SECONDS)
        link.close()
