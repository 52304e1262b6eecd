"""Decides who may call a run's server, and how often.

The run's own token lets in a worker of any name. A worker that is trusted less gets a personal
token instead: its name, signed with the run's token. So the run need keep no list of tokens, and
a worker that has been barred cannot come back under another name.
"""

import hmac
import os
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from treadle.errors import UserError
from treadle.remote.settings import WORKER_NAME_PATTERN
from treadle.runtime.settings import TOKEN_VARIABLE

# Each name may call at this rate, and make this many calls at once after a rest.
CALLS_A_SECOND = 50
BURST = 500
# With more names than this, the record of their calls starts afresh, so that it cannot fill memory.
MAX_NAMES = 100_000


class RequestRefused(Exception):
    """A request that the server turns down. The caller shows the reason to its user."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def read_token() -> str:
    """Return the token in the environment, or refuse to go on without one."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        raise UserError(
            f"{TOKEN_VARIABLE} is not set. Put the same secret in it on each side; "
            "`openssl rand -hex 24` makes one."
        )
    if not re.fullmatch("[!-~]+", token):
        raise UserError(f"{TOKEN_VARIABLE} can have only ASCII letters, digits and punctuation.")
    return token


def token_for(name: str, secret: str) -> str:
    """Return the personal token of the worker with that name."""
    signature = hmac.new(secret.encode(), name.encode(), "sha256").hexdigest()
    return f"{name}.{signature}"


def name_in(token: str) -> str | None:
    """Return the name in a personal token, or None for any other. The signature is not checked."""
    name, _, signature = token.partition(".")
    if re.fullmatch(WORKER_NAME_PATTERN, name) and re.fullmatch("[0-9a-f]{64}", signature):
        return name
    return None


def revoke(name: str, revoked: Path) -> None:
    """Add a name to the file of barred workers."""
    with revoked.open("a") as file:
        # The user may have edited the file, and left its last line open.
        file.write(f"\n{name}\n")


class TokenAuth:
    """Admits a caller whose token is right, who is not barred, and who does not call too often."""

    def __init__(
        self, secret: str, revoked: Path | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """The file `revoked` lists the barred names. It may change at any time."""
        self._secret = secret
        self._clock = clock
        self._revoked_file = revoked
        self._revoked_names: frozenset[str] = frozenset()
        # The time and the size that the file had when it was last read.
        self._revoked_file_stamp = (0, 0)
        # For each name, when it will have rested enough for a whole burst.
        self._rested_at: dict[str, float] = {}

    def admit(self, name: str, token: str) -> None:
        """Count one call, or raise `RequestRefused`."""
        if not self._is_valid(name, token):
            raise RequestRefused(HTTPStatus.UNAUTHORIZED, f"the token in {TOKEN_VARIABLE} is wrong")
        if name in self.revoked_names():
            raise RequestRefused(HTTPStatus.FORBIDDEN, f"{name} is barred from this run")
        self._limit_rate(name)

    def revoked_names(self) -> frozenset[str]:
        """Return the barred names. The file is read again whenever it has changed."""
        file = self._revoked_file
        if file is None or not file.exists():
            return frozenset()
        status = file.stat()
        stamp = (status.st_mtime_ns, status.st_size)
        if stamp != self._revoked_file_stamp:
            text = file.read_text(encoding="utf-8-sig", errors="replace")
            self._revoked_names = frozenset(text.split())
            self._revoked_file_stamp = stamp
        return self._revoked_names

    def _is_valid(self, name: str, token: str) -> bool:
        if not re.fullmatch(WORKER_NAME_PATTERN, name):
            return False
        valid_tokens = (self._secret, token_for(name, self._secret))
        # The time that this comparison takes gives nothing away about the secret.
        return any(hmac.compare_digest(token.encode(), valid.encode()) for valid in valid_tokens)

    def _limit_rate(self, name: str) -> None:
        """Keep a leaky bucket: each call adds to the rest that is owed, up to a burst's worth."""
        if len(self._rested_at) > MAX_NAMES:
            self._rested_at.clear()
        now = self._clock()
        rested_at = max(now, self._rested_at.get(name, now)) + 1 / CALLS_A_SECOND
        if rested_at > now + BURST / CALLS_A_SECOND:
            raise RequestRefused(
                HTTPStatus.TOO_MANY_REQUESTS, f"a worker may call {CALLS_A_SECOND} times a second"
            )
        self._rested_at[name] = rested_at
