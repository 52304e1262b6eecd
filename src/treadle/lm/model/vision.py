"""Puts images into the context of a vision-language model.

Each position that an image fills has a negative token id, made of the image's hash and the
position's number. So trees share equal images and tell others apart like any tokens, and only the
embedding has to know what they are.

Qwen's models do two more things. They give an image's tokens positions in the plane (M-RoPE), and
some add further features of the image after each of their first layers (DeepStack).
"""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from treadle.lm.model.attention.spans import TokenSpan, depths_of
from treadle.lm.model.loading import Model
from treadle.runtime.system.machine import to_device
from treadle.tasks.images import open_image

# Their product is small enough for an id to be exact in any reader of JSON.
MAX_IMAGE_TOKENS = 2**14
HASH_VALUES = 2**38

MAX_CACHED_FEATURE_BYTES = 2**29
MAX_CACHED_PLACEHOLDERS = 4096  # images
MAX_CACHED_PROMPTS = 1024

Features = dict[int, torch.Tensor]  # by an image's hash: [its tokens, levels, width]


class Prompt(Protocol):
    """A request or a call. Only its context can have images."""

    @property
    def context(self) -> list[int]:
        """Return the prompt's ids."""

    @property
    def images(self) -> Sequence[str]:
        """Return the data URLs that its negative ids stand for."""


class ImageEncoder:
    """Turns images, given as data URLs, into token ids and into the vectors that they stand for."""

    def __init__(
        self, processor: Any, *, is_frozen: bool, has_plane_positions: bool = False
    ) -> None:
        self.processor = processor
        self.has_plane_positions = has_plane_positions
        # By the id of a context. Each entry holds its context, so that no other gets that id.
        self._shifts: dict[int, tuple[list[int], np.ndarray]] = {}
        self._grid = lru_cache(MAX_CACHED_PROMPTS)(self._compute_grid)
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

    def positions(self, spans: Sequence[TokenSpan], prompts: Sequence[Prompt]) -> np.ndarray:
        """Return the positions [axes, tokens] of each span's new tokens, given its prompt."""
        depths = depths_of(spans)
        if not (self.has_plane_positions and any(prompt.images for prompt in prompts)):
            return depths[None]
        shifts = []
        for (path, new), prompt in zip(spans, prompts, strict=True):
            # A reply's tokens are shifted as far as the end of the prompt.
            columns = np.arange(len(path) - new, len(path)).clip(max=len(prompt.context))
            shifts.append(self._shifts_of(prompt)[:, columns])
        return depths + np.hstack(shifts)

    def _shifts_of(self, prompt: Prompt) -> np.ndarray:
        context = prompt.context
        entry = self._shifts.get(id(context))
        if entry is None:
            if len(self._shifts) >= MAX_CACHED_PROMPTS:
                self._shifts.clear()
            entry = (context, self._compute_shifts(context, prompt.images))
            self._shifts[id(context)] = entry
        return entry[1]

    def _compute_shifts(self, context: list[int], images: Sequence[str]) -> np.ndarray:
        """Return how far the positions are from the depths: [3, tokens + 1].

        An image's tokens count rows and columns from where it begins, along the last two axes. The
        text after it goes on from the largest of those.
        """
        urls = {_hash(url): url for url in images}
        ids = np.array(context)
        hashes, rows_in_image = np.divmod(~ids, MAX_IMAGE_TOKENS)
        shifts = np.zeros((3, len(ids) + 1), np.int64)
        for start in np.flatnonzero((ids < 0) & (rows_in_image == 0)):
            height, width = self._grid(urls[hashes[start]])
            numbers = np.arange(height * width)
            end = start + len(numbers)
            shifts[:, start:end] += np.stack([0 * numbers, *np.divmod(numbers, width)]) - numbers
            shifts[:, end:] += max(height, width) - len(numbers)
        return shifts

    def _compute_grid(self, url: str) -> tuple[int, int]:
        """Return the rows and the columns of an image's tokens."""
        _, height, width = self._process(url)["image_grid_thw"][0].tolist()
        merged = self.processor.image_processor.merge_size
        return height // merged, width // merged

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
            vectors, *later = torch.cat(features).index_select(0, sources).unbind(1)
            later_levels[:] = later
            return embeddings.flatten(0, 1).index_copy(0, targets, vectors).view_as(embeddings)

        def pass_later_levels(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if not later_levels:
                return None
            mask = to_device(ids[None] < 0, later_levels[0].device)
            return args, kwargs | {
                "visual_pos_masks": mask,
                "deepstack_visual_embeds": later_levels,
            }

        later_levels: list[torch.Tensor] = []
        with (
            model.register_forward_pre_hook(restore_placeholders, with_kwargs=True),
            model.get_input_embeddings().register_forward_hook(insert_features),
            model.get_decoder().register_forward_pre_hook(pass_later_levels, with_kwargs=True),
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
        """Return an image's features [its tokens, levels, width], in the dtype of `like`.

        The first level goes among the embeddings.
        """
        accepted = inspect.signature(model.get_image_features).parameters
        processed = self._process(url).to(like.device).to(like.dtype)
        inputs = {name: value for name, value in processed.items() if name in accepted}
        output = model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        width = like.shape[-1]
        flat_levels = [torch.cat([part.reshape(-1, width) for part in parts]) for parts in levels]
        return torch.stack(flat_levels, dim=1).to(like.dtype)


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
