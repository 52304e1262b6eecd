"""The calling side of HTTP. A worker only ever connects outwards, so it needs no open port."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import httpx

from treadle.errors import UserError
from treadle.remote.protocol import NAME_HEADER, VERSION_HEADERS, Message, MessageT, decode, encode
from treadle.remote.settings import MAX_PORT
from treadle.runtime.settings import LOOPBACK
from treadle.runtime.system.http import BodyTooLarge

TIMEOUT_SECONDS = 30
KEEP_ALIVE_SECONDS = 60
MAX_REPLY_BYTES = 2**28
# So much of a refusal's text is shown to the user.
MAX_REASON_BYTES = 200


class Unreachable(Exception):
    """The server gave no usable answer. That may pass, so the caller should try again."""


class SessionExpired(Exception):
    """The coordinator has restarted, or took this worker for gone. The worker has to join again."""


def checked_url(url: str, key: str, *, plain_http: bool) -> str:
    """Return the URL in the setting `key`, or refuse one that is malformed or unsafe."""
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        # An empty URL is refused below.
        parts = httpx.URL()
    if parts.userinfo or parts.query:
        raise UserError(
            f"{key}: the URL must hold no secret. The token is read from TREADLE_TOKEN."
        )
    has_bad_port = parts.port is not None and parts.port > MAX_PORT
    if parts.scheme not in ("http", "https") or not parts.host or has_bad_port:
        raise UserError(
            f"{key} cannot be '{url}'. Write the run's URL, such as https://example.com:7000."
        )
    if parts.scheme == "http" and parts.host not in LOOPBACK and not plain_http:
        raise UserError(
            f"{key}: {url} would carry the token in the clear. Use https, or add --plain-http."
        )
    return url.rstrip("/")


class Connection:
    """Makes requests to one server, in one worker's name. Several threads may use it at once.

    A request fails with `Unreachable` if trying again may help, with `SessionExpired` if joining
    again will, and with `UserError` if the server refuses this worker.
    """

    def __init__(self, url: str, name: str, token: str, certificate: str | None = None) -> None:
        """If a `certificate` is given then it alone is trusted, whatever host shows it."""
        self.url = url
        self.name = name
        self._client = httpx.Client(
            headers={"authorization": f"Bearer {token}", NAME_HEADER: name, **VERSION_HEADERS},
            verify=_tls_context(url, certificate),
            # A proxy that the environment names would see the token, unless it is encrypted.
            trust_env=url.startswith("https"),
            limits=httpx.Limits(keepalive_expiry=KEEP_ALIVE_SECONDS),
        )

    def call(
        self, route: str, request: Message, reply_type: type[MessageT], limit: int = MAX_REPLY_BYTES
    ) -> MessageT:
        """Send a request, and return the reply, which may have `limit` bytes."""
        body = bytearray()
        try:
            with self.stream(route, request, TIMEOUT_SECONDS) as chunks:
                for chunk in chunks:
                    body += chunk
                    if len(body) > limit:
                        raise BodyTooLarge
            return decode(reply_type, bytes(body), limit)
        except (BodyTooLarge, ValueError):
            raise Unreachable("its answer is malformed or too large") from None

    @contextmanager
    def stream(self, route: str, request: Message, timeout: float) -> Iterator[Iterator[bytes]]:
        """Send a request, and yield the reply's bytes as they arrive."""
        url = f"{self.url}/{route}"
        try:
            with self._client.stream(
                "POST", url, content=encode(request), timeout=timeout
            ) as reply:
                if reply.status_code != HTTPStatus.OK:
                    raise self._error_for_status(reply)
                yield reply.iter_raw()
        except httpx.HTTPError as error:
            raise self._error_for_network_fault(error) from None

    def close(self) -> None:
        """Close the open sockets."""
        self._client.close()

    def _error_for_status(self, reply: httpx.Response) -> Exception:
        status = reply.status_code
        first_chunk = next(reply.iter_raw(), b"")
        reason = first_chunk[:MAX_REASON_BYTES].decode(errors="replace")
        if status == HTTPStatus.GONE:
            return SessionExpired()
        is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        if is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return Unreachable(reason)
        if not reason:
            reason = str(status)
        return UserError(f"{self.url} refused this worker: {reason}.")

    def _error_for_network_fault(self, error: httpx.HTTPError) -> Exception:
        """Tell a mistake about TLS, which no waiting mends, from a fault that may pass."""
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return UserError(
                f"The certificate of {self.url} is not trusted: {error}. If you made it yourself, "
                "name a copy in SSL_CERT_FILE."
            )
        if "WRONG_VERSION_NUMBER" in str(error):
            return UserError(
                f"{self.url} does not answer in TLS. Give the run --tls-cert, or use http."
            )
        reason = str(error).rstrip(".")
        if not reason:
            reason = type(error).__name__
        if isinstance(error, httpx.RemoteProtocolError) and self.url.startswith("http:"):
            reason += " (does it want https?)"
        return Unreachable(reason)


def _tls_context(url: str, certificate: str | None) -> ssl.SSLContext:
    """Return what decides which servers are trusted."""
    if certificate is not None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(cadata=certificate)
        return context
    if not url.startswith("https"):
        # Plain HTTP has no use for the system's certificates, so they are not loaded.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise UserError(
            f"SSL_CERT_FILE does not name a certificate that can be read: {error}."
        ) from None
