"""The client's side of the protocol. It only ever connects outwards."""

import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx

from treadle.errors import RunFailed, UserError
from treadle.remote.protocol import GREETING, NAME_HEADER, M, Message, decode, encode
from treadle.runtime.http import TooLarge
from treadle.runtime.settings import LOOPBACK

TIMEOUT, LONGEST_PAUSE = 30, 10  # seconds
LARGEST_ANSWER = 2**28
T = TypeVar("T")


class Unreachable(Exception):
    """For now."""


class Forgotten(Exception):
    """The coordinator has restarted, or took this worker for lost."""


class Over(Exception):
    """There is no more need for what was waited for."""


def checked_url(url: str, key: str, *, plain_http: bool) -> str:
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.userinfo or parts.query:
        raise UserError(
            f"{key}: the URL must hold no secret. The token is read from TREADLE_TOKEN."
        )
    if parts.scheme not in ("http", "https") or not parts.host or (parts.port or 0) > 65535:
        raise UserError(
            f"{key} cannot be '{url}'. Write the run's URL, such as https://example.com:7000."
        )
    if parts.scheme == "http" and parts.host not in LOOPBACK and not plain_http:
        raise UserError(
            f"{key}: {url} would carry the token in the clear. Use https, or add --plain-http."
        )
    return url.rstrip("/")


class Link:
    def __init__(self, url: str, name: str, token: str, certificate: str | None = None) -> None:
        """With a `certificate`, that one alone is trusted, whatever host shows it."""
        self.url, self.name, trust = url, name, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if certificate is not None:
            trust.check_hostname = False
            trust.load_verify_locations(cadata=certificate)
        elif url.startswith("https"):
            try:
                trust = httpx.create_ssl_context()
            except OSError as error:
                raise UserError(
                    f"SSL_CERT_FILE does not name a certificate that can be read: {error}."
                ) from None
        self._client = httpx.Client(
            headers={"authorization": f"Bearer {token}", NAME_HEADER: name, **GREETING},
            verify=trust,
            trust_env=url.startswith("https"),  # a proxy must not see a token
            limits=httpx.Limits(keepalive_expiry=60),
        )

    def call(self, route: str, message: Message, kind: type[M], limit: int = LARGEST_ANSWER) -> M:
        raw = bytearray()
        try:
            with self.stream(route, message, TIMEOUT) as parts:
                for part in parts:
                    raw += part
                    if len(raw) > limit:
                        raise TooLarge
            return decode(kind, bytes(raw), limit)
        except (TooLarge, ValueError):
            raise Unreachable("its answer is malformed or too large") from None

    @contextmanager
    def stream(self, route: str, message: Message, timeout: float) -> Iterator[Iterator[bytes]]:
        """Raises Unreachable, Forgotten, or for a refusal UserError."""
        try:
            with self._client.stream(
                "POST", f"{self.url}/{route}", content=encode(message), timeout=timeout
            ) as answer:
                if (status := answer.status_code) == 200:
                    yield answer.iter_raw()
                    return
                reason = next(answer.iter_raw(), b"")[:200].decode(errors="replace")
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UserError(
                    f"The certificate of {self.url} is not trusted: {error}. If you made it yourself, name a copy in "
                    "SSL_CERT_FILE."
                ) from None
            if "WRONG_VERSION_NUMBER" in str(error):
                raise UserError(
                    f"{self.url} does not answer in TLS. Give the run --tls-cert, or use http."
                ) from None
            may_want_tls = isinstance(error, httpx.RemoteProtocolError) and self.url.startswith(
                "http:"
            )
            hint = " (does it want https?)" if may_want_tls else ""
            raise Unreachable((str(error).rstrip(".") or type(error).__name__) + hint) from None
        if status == 410:
            raise Forgotten
        if status in (408, 429) or status >= 500:
            raise Unreachable(reason)
        raise UserError(f"{self.url} refused this worker: {reason or status}.")

    def close(self) -> None:
        self._client.close()


def persistently(
    attempt: Callable[[], T],
    patience: float,
    over: threading.Event,
    say: Callable[[str], None],
    progress: Callable[[], int],
) -> T:
    """Until it has failed for `patience` seconds without `progress`, however long a download has taken before."""
    deadline, pause, reached = 0.0, 0.0, None
    while not over.wait(
        random.uniform(pause / 2, pause)
    ):  # so that a crowd does not come back at once
        try:
            return attempt()
        except Unreachable as error:
            if reached != (reached := progress()):
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                raise RunFailed(
                    f"The run could not be reached for {patience:g} s (patience): {error}."
                ) from None
            if not pause:
                say(
                    f"The run cannot be reached just now: {error}. Trying again for up to {patience:g} s."
                )
            pause = min(max(0.2, 1.5 * pause), LONGEST_PAUSE)
    raise Over
