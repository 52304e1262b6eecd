"""Somebody else's Chat Completions endpoint."""

import time
from functools import cache
from typing import Any

import httpx

from treadle.errors import ProviderFailed

ATTEMPTS, LONGEST_PAUSE, TIMEOUT_SECONDS = 4, 30, 600


class Provider:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._url = f"{base_url.rstrip('/')}/chat/completions"
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.Client(headers=headers, timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=10))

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
                if response.status_code not in (408, 429) and not response.is_server_error:
                    break
                pause = float(wish) if (wish := response.headers.get("retry-after", "")).isdigit() else pause
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
                problem = f"gave no usable answer: {error!r}"
            time.sleep(min(pause, LONGEST_PAUSE) if attempt + 1 < ATTEMPTS else 0)
        raise ProviderFailed(f"{self._url} {problem}")
