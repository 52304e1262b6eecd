"""Who may come in. A worker's own token is its name, signed with the run's, so the run need keep no list."""

import hmac
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from treadle.errors import UserError
from treadle.remote.settings import NAME
from treadle.runtime.settings import TOKEN_VARIABLE

CALLS_A_SECOND, BURST = 50, 500  # for each name
MOST_NAMES = 100_000


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def read_token() -> str:
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise UserError(
            f"{TOKEN_VARIABLE} is not set. Put the same secret in it on each side; `openssl rand -hex 24` makes one."
        )
    if not re.fullmatch("[!-~]+", token):
        raise UserError(f"{TOKEN_VARIABLE} can have only ASCII letters, digits and punctuation.")
    return token


def token_for(name: str, secret: str) -> str:
    return f"{name}.{hmac.new(secret.encode(), name.encode(), 'sha256').hexdigest()}"


def name_in(token: str) -> str | None:
    name, _, signature = token.partition(".")
    return name if re.fullmatch(NAME, name) and re.fullmatch("[0-9a-f]{64}", signature) else None


def revoke(name: str, revoked: Path) -> None:
    with revoked.open("a") as file:
        file.write(f"\n{name}\n")


class TokenAuth:
    def __init__(
        self, secret: str, revoked: Path | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`revoked` lists names, and is read again whenever it changes."""
        self._secret, self._file, self._clock = secret, revoked, clock
        self._names, self._stamp = frozenset[str](), (0, 0)
        self._rested_at: dict[str, float] = {}  # by name: when its whole burst is allowed again

    @property
    def revoked(self) -> frozenset[str]:
        if not (self._file and self._file.exists()):
            return frozenset()
        if (stamp := ((stat := self._file.stat()).st_mtime_ns, stat.st_size)) != self._stamp:
            self._names, self._stamp = (
                frozenset(self._file.read_text("utf-8-sig", "replace").split()),
                stamp,
            )
        return self._names

    def admit(self, name: str, token: str) -> None:
        rightful = self._secret.encode(), token_for(name, self._secret).encode()
        if not (
            re.fullmatch(NAME, name)
            and any(hmac.compare_digest(token.encode(), own) for own in rightful)
        ):
            raise Refusal(401, f"the token in {TOKEN_VARIABLE} is wrong")
        if name in self.revoked:
            raise Refusal(403, f"{name} is barred from this run")
        if len(self._rested_at) > MOST_NAMES:
            self._rested_at.clear()
        now = self._clock()
        if (
            rested_at := max(now, self._rested_at.get(name, now)) + 1 / CALLS_A_SECOND
        ) > now + BURST / CALLS_A_SECOND:
            raise Refusal(429, f"a worker may call {CALLS_A_SECOND} times a second")
        self._rested_at[name] = rested_at
