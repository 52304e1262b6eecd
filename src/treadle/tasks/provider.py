"""Somebody else's Chat Completions endpoint."""

import os
import re
import time
from functools import cache
from typing import Any

import httpx

from treadle.errors import ProviderFailed
from treadle.runtime.settings import LOOPBACK

ATTEMPTS = 4
LONGEST_PAUSE = 30  # seconds
TIMEOUT_SECONDS = 600

# A key from OpenAI names its kind, or has "OpenAI" in base64 in its middle. Other servers' keys begin with `sk-` too.
ISSUED_BY_OPENAI = re.compile(r"sk-(proj-|svcacct-|admin-|[\w-]*T3BlbkFJ)")
OPENAI_ADDRESS = re.compile(r"https://([\w-]+\.)+openai\.com(/|$)")
WITHHELD = (
    "OPENAI_API_KEY holds a key from OpenAI, which was not sent to this server. Give this server's own key instead, "
    "or if it is your proxy for OpenAI, name it in OPENAI_BASE_URL."
)


class Provider:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._url = f"{base_url.rstrip('/')}/chat/completions"
        self._withholds_key = _is_meant_for_another_server(api_key, base_url)
        headers = (
            {"authorization": f"Bearer {api_key}"} if api_key and not self._withholds_key else {}
        )
        self._client = httpx.Client(
            headers=headers, timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=10)
        )

    @classmethod
    @cache
    def at(cls, base_url: str, api_key: str | None) -> "Provider":
        return cls(base_url, api_key)

    def complete(self, body: dict[str, Any]) -> dict[str, Any]:
        """From any thread. Failures that may pass are tried again."""
        for attempt in range(ATTEMPTS):
            pause = 0.5 * 2**attempt
            try:
                response = self._client.post(self._url, json=body)
                if response.is_success:
                    return response.json()
                problem = f"answered {response.status_code}: {response.text[:500]}"
                if self._withholds_key and response.status_code in (401, 403):
                    problem += f"\n{WITHHELD}"
                if response.status_code not in (408, 429) and not response.is_server_error:
                    break
                pause = (
                    float(wish)
                    if (wish := response.headers.get("retry-after", "")).isdigit()
                    else pause
                )
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
                problem = f"gave no usable answer: {error!r}"
            time.sleep(min(pause, LONGEST_PAUSE) if attempt + 1 < ATTEMPTS else 0)
        raise ProviderFailed(f"{self._url} {problem}")


def _is_meant_for_another_server(api_key: str | None, base_url: str) -> bool:
    """Many shells always hold OpenAI's key in the default variable, whichever server is being called."""
    if (
        not api_key
        or api_key != os.environ.get("OPENAI_API_KEY")
        or not ISSUED_BY_OPENAI.match(api_key)
    ):
        return False
    if OPENAI_ADDRESS.match(base_url) or base_url.rstrip("/") == os.environ.get(
        "OPENAI_BASE_URL", ""
    ).rstrip("/"):
        return False
    try:
        return httpx.URL(base_url).host not in LOOPBACK
    except httpx.InvalidURL:
        return True
