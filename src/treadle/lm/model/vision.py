"""Images in a model's context.

Each place that an image fills has a negative token id, made of that image's hash and the place's number. So trees
share equal images and tell others apart like any tokens, and only the embedding has to know what they are.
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
from treadle.runtime.machine import to_device
from treadle.tasks.images import opened

PLACES, HASHES = 2**14, 2**38  # so that an id is exact in any reader of JSON
KEPT_BYTES, KEPT_SPELLINGS = 2**29, 4096

Features = dict[int, torch.Tensor]  # by an image's hash: [its places, width]


def _hash(url: str) -> int:
    return int.from_bytes(hashlib.sha256(url.encode()).digest()[:8]) % HASHES


def inject_image_features(
    image_encoder: "ImageEncoder | None",
    model: Model,
    tokens: Sequence[int],
    images: Iterable[str],
    known: Features,
) -> AbstractContextManager[None]:
    """For one forward pass over those tokens. `known` has what a trained tower has made of images as it is now."""
    return (
        image_encoder.inject_image_features(model, tokens, images, known)
        if image_encoder and min(tokens) < 0
        else nullcontext()
    )


class ImageEncoder:
    """Images are data URLs here."""

    def __init__(self, processor: Any, *, is_frozen: bool) -> None:
        self.processor, self.placeholder = processor, str(processor.image_token)
        self.token: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self._spellings: dict[int, list[int]] = {}
        self._frozen: Features | None = (
            {} if is_frozen else None
        )  # which a process's sampler and learner share

    def _process(self, url: str) -> Any:
        inputs = {"text": [self.placeholder], "images": [[opened(url)]]}
        try:
            return self.processor(**inputs, add_special_tokens=False, return_tensors="pt")
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"the model's processor refused ({error})") from None

    def placeholder_ids(self, url: str) -> list[int]:
        """What stands for the image in a context, with any text that the processor puts around it."""
        if (key := _hash(url)) not in self._spellings:
            tokens = self._process(url)["input_ids"][0].numpy()
            if (count := np.count_nonzero(tokens == self.token)) > PLACES:
                raise ValueError(f"takes {count} tokens, over the limit of {PLACES}")
            tokens[tokens == self.token] = ~(key * PLACES + np.arange(count))
            if len(self._spellings) == KEPT_SPELLINGS:
                self._spellings.clear()
            self._spellings[key] = tokens.tolist()
        return self._spellings[key]

    @contextmanager
    def inject_image_features(
        self, model: Model, tokens: Sequence[int], images: Iterable[str], known: Features
    ) -> Iterator[None]:
        ids, known = np.array(tokens), known if self._frozen is None else self._frozen
        places = np.flatnonzero(ids < 0)
        keys, rows = np.divmod(~ids[places], PLACES)
        distinct, which = np.unique(keys, return_inverse=True)
        urls = {_hash(url): url for url in set(images)}

        def as_the_model_expects(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {
                "input_ids": kwargs["input_ids"].masked_fill(kwargs["input_ids"] < 0, self.token)
            }

        def fill(_: nn.Module, args: Any, vectors: torch.Tensor) -> torch.Tensor:
            features = [
                self._features(model, key, urls[key], known, vectors) for key in distinct.tolist()
            ]
            starts = np.cumsum([0, *map(len, features)])
            into, out_of = to_device(np.stack([places, starts[which] + rows]), vectors.device)
            seen = torch.cat(features).index_select(0, out_of)
            return vectors.flatten(0, 1).index_copy(0, into, seen).view_as(vectors)

        with (
            model.register_forward_pre_hook(as_the_model_expects, with_kwargs=True),
            model.get_input_embeddings().register_forward_hook(fill),
        ):
            yield

    def _features(
        self, model: Model, key: int, url: str, known: Features, like: torch.Tensor
    ) -> torch.Tensor:
        if key not in known:
            takes = inspect.signature(model.get_image_features).parameters
            processed = self._process(url).to(like.device).to(like.dtype)
            inputs = {name: own for name, own in processed.items() if name in takes}
            parts = model.get_image_features(**inputs, return_dict=True).pooler_output
            while sum(own.nbytes for own in known.values()) > KEPT_BYTES:
                del known[next(iter(known))]
            known[key] = torch.cat([part.reshape(-1, like.shape[-1]) for part in parts]).to(
                like.dtype
            )
        return known[key]
