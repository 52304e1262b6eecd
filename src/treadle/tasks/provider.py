"""A client for a model that somebody else serves, through the Chat Completions API."""

import os
import re
import time
from functools import cache
from http import HTTPStatus
from typing import Any

import httpx

from treadle.errors import ProviderFailed
from treadle.runtime.settings import LOOPBACK

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30
TIMEOUT_SECONDS = 600
CONNECT_SECONDS = 10
RETRIED_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
KEY_ERRORS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

# Other servers' keys begin with `sk-` too. A key from OpenAI also names its kind, or has "OpenAI"
# in base64 in its middle.
ISSUED_BY_OPENAI = re.compile(r"sk-(proj-|svcacct-|admin-|[\w-]*T3BlbkFJ)")
OPENAI_ADDRESS = re.compile(r"https://([\w-]+\.)+openai\.com(/|$)")
KEY_WITHHELD = (
    "OPENAI_API_KEY holds a key from OpenAI, which was not sent to this server. "
    "Give this server's own key instead, or if it is your proxy for OpenAI, "
    "name it in OPENAI_BASE_URL."
)


class Provider:
    """One Chat Completions endpoint. Any thread may use it."""

    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._url = f"{base_url.rstrip('/')}/chat/completions"
        self._withholds_key = _is_meant_for_another_server(api_key, base_url)
        headers = {}
        if api_key and not self._withholds_key:
            headers["authorization"] = f"Bearer {api_key}"
        timeout = httpx.Timeout(TIMEOUT_SECONDS, connect=CONNECT_SECONDS)
        self._client = httpx.Client(headers=headers, timeout=timeout)

    @classmethod
    @cache
    def at(cls, base_url: str, api_key: str | None) -> "Provider":
        """Return this process's client for an endpoint, so that its connections are reused."""
        return cls(base_url, api_key)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """Post a request and return the response's JSON. Failures that may pass are tried again."""
        for attempt in range(ATTEMPTS):
            pause = FIRST_PAUSE_SECONDS * 2**attempt
            try:
                response = self._client.post(self._url, json=body)
                if response.is_success:
                    return response.json()
                problem = self._describe_failure(response)
                if not (response.is_server_error or response.status_code in RETRIED_CLIENT_ERRORS):
                    break
                retry_after = response.headers.get("retry-after", "")
                if retry_after.isdigit():
                    pause = float(retry_after)
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
                problem = f"gave no usable answer: {error!r}"
            if attempt + 1 < ATTEMPTS:
                time.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        raise ProviderFailed(f"{self._url} {problem}")

    def _describe_failure(self, response: httpx.Response) -> str:
        problem = f"answered {response.status_code}: {response.text[:500]}"
        if self._withholds_key and response.status_code in KEY_ERRORS:
            problem += f"\n{KEY_WITHHELD}"
        return problem


def _is_meant_for_another_server(api_key: str | None, base_url: str) -> bool:
    """Say whether this is OpenAI's key, on its way to a server that is not OpenAI's or the user's.

    Many shells always hold that key in the default variable, whichever server is being called.
    """
    if not api_key or api_key != os.environ.get("OPENAI_API_KEY"):
        return False
    if not ISSUED_BY_OPENAI.match(api_key) or OPENAI_ADDRESS.match(base_url):
        return False
    proxy_url = os.environ.get("OPENAI_BASE_URL", "")
    if base_url.rstrip("/") == proxy_url.rstrip("/"):
        return False
    try:
        return httpx.URL(base_url).host not in LOOPBACK
    except httpx.InvalidURL:
        return True
