"""Puts images into the context of a vision-language model.

Each position that an image fills has a negative token id, made of the image's hash and the
position's number. So trees share equal images and tell others apart like any tokens, and only the
embedding has to know what they are.
"""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from treadle.lm.model.loading import Model
from treadle.runtime.system.machine import to_device
from treadle.tasks.images import open_image

# Their product is small enough for an id to be exact in any reader of JSON.
MAX_IMAGE_TOKENS = 2**14
HASH_VALUES = 2**38

MAX_CACHED_FEATURE_BYTES = 2**29
MAX_CACHED_PLACEHOLDERS = 4096  # images

Features = dict[int, torch.Tensor]  # by an image's hash: [its tokens, width]


class ImageEncoder:
    """Turns images, given as data URLs, into token ids and into the vectors that they stand for."""

    def __init__(self, processor: Any, *, is_frozen: bool) -> None:
        self.processor = processor
        self.placeholder = str(processor.image_token)
        self.token: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self._placeholder_ids: dict[int, list[int]] = {}  # by an image's hash
        # The features of frozen vision modules never change, so sampler and learner share them.
        self._is_frozen = is_frozen
        self._frozen_features: Features = {}

    def placeholder_ids(self, url: str) -> list[int]:
        """Return the ids that stand for an image, with any text that the processor adds."""
        image_hash = _hash(url)
        if image_hash in self._placeholder_ids:
            return self._placeholder_ids[image_hash]

        tokens = self._process(url)["input_ids"][0].numpy()
        is_image = tokens == self.token
        count = np.count_nonzero(is_image)
        if count > MAX_IMAGE_TOKENS:
            raise ValueError(f"takes {count} tokens, over the limit of {MAX_IMAGE_TOKENS}")
        tokens[is_image] = ~(image_hash * MAX_IMAGE_TOKENS + np.arange(count))

        if len(self._placeholder_ids) == MAX_CACHED_PLACEHOLDERS:
            self._placeholder_ids.clear()
        self._placeholder_ids[image_hash] = tokens.tolist()
        return self._placeholder_ids[image_hash]

    @contextmanager
    def inject_image_features(
        self, model: Model, tokens: Sequence[int], images: Iterable[str], cache: Features
    ) -> Iterator[None]:
        """Make the model embed the negative ones of these tokens as their images' features."""
        if self._is_frozen:
            cache = self._frozen_features
        ids = np.array(tokens)
        positions = np.flatnonzero(ids < 0)
        hashes, rows_in_image = np.divmod(~ids[positions], MAX_IMAGE_TOKENS)
        distinct_hashes, image_numbers = np.unique(hashes, return_inverse=True)
        urls = {_hash(url): url for url in set(images)}

        def restore_placeholders(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            input_ids = kwargs["input_ids"]
            return args, kwargs | {"input_ids": input_ids.masked_fill(input_ids < 0, self.token)}

        def insert_features(_: nn.Module, args: Any, embeddings: torch.Tensor) -> torch.Tensor:
            features = []
            for image_hash in distinct_hashes.tolist():
                if image_hash not in cache:
                    _make_room(cache)
                    cache[image_hash] = self._encode(model, urls[image_hash], like=embeddings)
                features.append(cache[image_hash])
            first_rows = np.cumsum([0, *map(len, features)])
            rows = first_rows[image_numbers] + rows_in_image
            targets, sources = to_device(np.stack([positions, rows]), embeddings.device)
            vectors = torch.cat(features).index_select(0, sources)
            return embeddings.flatten(0, 1).index_copy(0, targets, vectors).view_as(embeddings)

        with (
            model.register_forward_pre_hook(restore_placeholders, with_kwargs=True),
            model.get_input_embeddings().register_forward_hook(insert_features),
        ):
            yield

    def _process(self, url: str) -> Any:
        image = open_image(url)
        try:
            return self.processor(
                text=[self.placeholder],
                images=[[image]],
                add_special_tokens=False,
                return_tensors="pt",
            )
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"the model's processor refused ({error})") from None

    def _encode(self, model: Model, url: str, like: torch.Tensor) -> torch.Tensor:
        """Return an image's features [its tokens, width], to go among embeddings `like` these."""
        accepted = inspect.signature(model.get_image_features).parameters
        processed = self._process(url).to(like.device).to(like.dtype)
        inputs = {name: value for name, value in processed.items() if name in accepted}
        parts = model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat([part.reshape(-1, like.shape[-1]) for part in parts]).to(like.dtype)


def inject_image_features(
    image_encoder: ImageEncoder | None,
    model: Model,
    tokens: Sequence[int],
    images: Iterable[str],
    cache: Features,
) -> AbstractContextManager[None]:
    """Return the context for one forward pass over these tokens, which may stand for images.

    If the vision modules are trained, `cache` keeps their features. It is valid for one version.
    """
    if image_encoder is None or min(tokens) >= 0:
        return nullcontext()
    return image_encoder.inject_image_features(model, tokens, images, cache)


def _hash(url: str) -> int:
    return int.from_bytes(hashlib.sha256(url.encode()).digest()[:8]) % HASH_VALUES


def _make_room(cache: Features) -> None:
    while sum(features.nbytes for features in cache.values()) > MAX_CACHED_FEATURE_BYTES:
        oldest = next(iter(cache))
        del cache[oldest]
