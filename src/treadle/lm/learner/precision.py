"""Mixed precision: the learner computes in the sampler's dtype, and adds up in float32.

In the same dtype the two agree on log-probabilities. But a small update would be lost if it were
added to a bfloat16 weight, so the weights and their gradients are kept in float32.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from treadle.lm.model.loading import Model, clone, trainable


class WorkingCopy:
    """A model with rounded copies of its trainable weights. Gradients land in the originals."""

    def __init__(self, model: Model, dtype: torch.dtype | None) -> None:
        """With None, or in float32, the model is its own working copy."""
        self.model = model
        self._pairs: list[tuple[nn.Parameter, nn.Parameter]] = []
        if dtype is None or dtype == torch.float32:
            return

        def round_if_trained(parameter: nn.Parameter) -> torch.Tensor:
            return parameter.to(dtype) if parameter.requires_grad else parameter

        self.model = clone(model, round_if_trained)
        for name, original in trainable(model).items():
            rounded = self.model.get_parameter(name).requires_grad_()
            # Every step uses the same buffer, because new ones would fragment the heap.
            buffer = torch.empty_like(original)
            rounded.register_post_accumulate_grad_hook(partial(_move_gradient, original, buffer))
            self._pairs.append((rounded, original))

    @torch.no_grad()
    def refresh(self) -> None:
        """Round the originals again, in case they have changed."""
        for rounded, original in self._pairs:
            rounded.copy_(original)


def _move_gradient(original: nn.Parameter, buffer: torch.Tensor, rounded: torch.Tensor) -> None:
    """Add a rounded weight's gradient to its original's, in float32, and free it."""
    assert rounded.grad is not None
    if original.grad is None:
        original.grad = buffer.copy_(rounded.grad)
    else:
        original.grad.add_(rounded.grad)
    rounded.grad = None


def sum_lookups_in_float32(model: Model) -> None:
    """Make the input embeddings add up each token's gradients in float32.

    The CPU would add them up in the embeddings' own dtype, where a frequent token's sum stalls.
    """
    embedding = model.get_input_embeddings()
    embedding.forward = partial(_look_up_once, embedding.forward)


def _look_up_once(
    look_up: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor
) -> torch.Tensor:
    """Look each distinct token up once, and repeat its vector in float32."""
    distinct_tokens, indices = tokens.unique(return_inverse=True)
    vectors = look_up(distinct_tokens[None])[0]  # [distinct tokens, width]
    return F.embedding(indices, vectors.float()).to(vectors.dtype)
