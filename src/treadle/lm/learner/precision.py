"""The learner computes in the sampler's dtype, while its weights and their gradients add up in float32."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from treadle.lm.model.loading import Model, clone, trainable


class WorkingCopy:
    """A model's trainable weights, rounded. What the copy learns lands in the originals' `grad`."""

    def __init__(self, model: Model, dtype: torch.dtype | None) -> None:
        """With None, or in float32, the model is its own working copy."""
        self.model, self._pairs = model, []
        if dtype not in (None, torch.float32):
            self.model = clone(model, lambda p: p.to(dtype) if p.requires_grad else p)
            self._pairs = [
                (self.model.get_parameter(name), p) for name, p in trainable(model).items()
            ]
        for rounded, original in self._pairs:
            total = torch.empty_like(
                original
            )  # kept: a new one for each step would scatter the heap
            rounded.requires_grad_().register_post_accumulate_grad_hook(
                partial(_hand_over, original, total)
            )

    @torch.no_grad()
    def refresh(self) -> None:
        for rounded, original in self._pairs:
            rounded.copy_(original)


def _hand_over(original: nn.Parameter, total: torch.Tensor, rounded: torch.Tensor) -> None:
    gradient, rounded.grad = rounded.grad, None
    assert gradient is not None
    original.grad = total.copy_(gradient) if original.grad is None else original.grad.add_(gradient)


def sum_lookups_in_float32(model: Model) -> None:
    """The CPU adds up a token's gradients in the embedding's own dtype, where a frequent token's sum soon stalls."""
    embedding = model.get_input_embeddings()
    embedding.forward = partial(_look_up_once, embedding.forward)


def _look_up_once(
    look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor
) -> torch.Tensor:
    distinct, places = tokens.unique(return_inverse=True)
    vectors = look_up(distinct[None])[0]
    return F.embedding(places, vectors.float()).to(vectors.dtype)
