"""Inspects and resizes a model's embeddings and output head, which have a row for each token."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

# A row is untrained if it is this near to another, as a share of the usual distance from a row to
# the mean of all.
UNTRAINED_DISTANCE = 0.1
ROWS_AT_ONCE = 8192


def saved_vocabulary_size(model: Any, tensors: Mapping[str, torch.Tensor]) -> int | None:
    """Return the number of tokens in the embeddings among an adapter's tensors, if it has any."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [f".{name}." for name, module in model.named_modules() if module in tables]
    for key, tensor in tensors.items():
        is_whole_table = key.endswith(".weight") and "lora_" not in key
        if is_whole_table and any(name in key for name in names):
            return len(tensor)
    return None


@torch.no_grad()
def resize(model: Any, size: int) -> None:
    """Give the model this many tokens.

    A new row is the mean of the old ones, and not random, so that all processes load the same.
    """
    old_size = len(model.get_input_embeddings().weight)
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[old_size:] = table.weight[:old_size].mean(0)


@torch.no_grad()
def has_untrained_output(model: Any, tokens: Collection[int]) -> bool:
    """Return whether the output head could never make one of these tokens the likeliest.

    That is so if the token's row is all but the same as another's, as are those of tokens that
    pretraining never saw. It is also so if the row is still zero or the mean, as that of a newly
    added token is.
    """
    head = model.get_output_embeddings().weight  # [vocabulary, width]
    # Only one block at a time is in float32, since a whole head can take gigabytes.
    blocks = head.split(ROWS_AT_ONCE)
    mean = torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(head)

    def distances_from(row: torch.Tensor) -> torch.Tensor:
        return torch.cat([(block.float() - row).norm(dim=1) for block in blocks])

    limit = UNTRAINED_DISTANCE * distances_from(mean).median()
    for token in tokens:
        row = head[token].float()
        distances = distances_from(row)
        distances[token] = torch.inf
        if min(distances.min(), (row - mean).norm(), row.norm()) < limit:
            return True
    return False
