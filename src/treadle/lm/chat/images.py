"""Fetches a prompt's images, and puts them among its tokens."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from treadle.lm.model.vision import ImageEncoder
from treadle.tasks.images import as_data_url
from treadle.tasks.messages import Prompt, images_in

RETRY_IMAGE_SECONDS = 60


class _FetchFailure(NamedTuple):
    """Why an image could not be fetched, and the `time.monotonic()` at which to try again."""

    reason: str
    retry_at: float


class PromptImages:
    """The part of rendering that only a vision-language model needs.

    The texts of its ValueErrors continue "has an image that".
    """

    def __init__(self, encoder: ImageEncoder | None, hosts: Sequence[str]) -> None:
        """`encoder` is None for a model that is used for text only."""
        self._encoder = encoder
        self._hosts = hosts
        self._failures: dict[str, _FetchFailure] = {}
        self.are_supported = encoder is not None
        # The text that the chat template writes for an image.
        self.placeholder = encoder.placeholder if encoder else None

    def sources_in(self, prompt: Prompt) -> list[str]:
        """Return the paths, addresses or data URLs of the images that the model is to see."""
        if not self.are_supported:
            return []
        return images_in(prompt)

    def fetch(self, source: str) -> str:
        """Return an image as a data URL.

        Images are not cached, since an address may show another picture each time. Failures are,
        so that an address which hangs does not hold up each episode in turn.
        """
        now = time.monotonic()
        self._failures = {
            failed: failure for failed, failure in self._failures.items() if failure.retry_at > now
        }
        if source in self._failures:
            raise ValueError(self._failures[source].reason)
        try:
            return as_data_url(source, self._hosts)
        except ValueError as error:
            retry_at = time.monotonic() + RETRY_IMAGE_SECONDS
            self._failures[source] = _FetchFailure(str(error), retry_at)
            raise

    def insert(self, images: list[str], tokens: list[int]) -> list[int]:
        """Replace each placeholder token by the ids that stand for its image."""
        if self._encoder is None or not images:
            return tokens
        if tokens.count(self._encoder.token) != len(images):
            raise ValueError("the chat template has no place for")
        remaining = iter(images)
        expanded: list[int] = []
        for token in tokens:
            if token == self._encoder.token:
                expanded += self._encoder.placeholder_ids(next(remaining))
            else:
                expanded.append(token)
        return expanded


def without_images(tokens: Sequence[int]) -> list[int]:
    """Return the tokens that the tokenizer knows. Those that stand for an image are negative."""
    return [token for token in tokens if token >= 0]
