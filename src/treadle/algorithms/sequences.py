"""Statistics of sequences that lie end to end in one flat tensor.

`sequences` [tokens] numbers each token's sequence, in rising order: [0, 0, 0, 1, 1] is a sequence
of three tokens and one of two. Every result is [tokens] too.
"""

import torch


def sequence_sums(values: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
    """Give each token the sum of its sequence's values."""
    sums = torch.zeros_like(values).index_add(0, sequences, values)
    return sums.index_select(0, sequences)


def sequence_means(values: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
    """Give each token the mean of its sequence's values."""
    lengths = sequence_sums(torch.ones_like(values), sequences)
    return sequence_sums(values, sequences) / lengths


def goes_on(sequences: torch.Tensor) -> torch.Tensor:
    """Return a mask that is false for each sequence's last token, and true for the others."""
    same_as_next = sequences[1:] == sequences[:-1]
    return torch.cat([same_as_next, sequences.new_zeros(1, dtype=torch.bool)])
