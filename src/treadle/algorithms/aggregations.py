"""How tokens' losses become one number: a weighted sum, over a denominator that spans the batch.

Given the `lengths` of one group's episodes, each entry returns the weight of each episode's tokens, and the group's
share of the denominator. So groups can be learned from as they arrive.
"""

from collections.abc import Callable

import torch

AGGREGATIONS: dict[str, Callable[..., tuple[torch.Tensor, torch.Tensor | float]]] = {
    "token_mean": lambda lengths: (torch.ones_like(lengths), lengths.sum()),
    "episode_mean": lambda lengths: (1 / lengths, len(lengths)),
    "episode_sum": lambda lengths: (torch.ones_like(lengths), len(lengths)),
    "prompt_mean": lambda lengths: (torch.ones_like(lengths) / lengths.sum(), 1),
    "constant": lambda lengths, max_tokens: (torch.ones_like(lengths), len(lengths) * max_tokens),
}
