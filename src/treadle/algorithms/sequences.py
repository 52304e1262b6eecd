"""Statistics of sequences that lie end to end. `sequences` [tokens] numbers each token's own, in rising order."""

import torch


def sequence_sums(values: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
    """[tokens]: each token gets its sequence's sum."""
    return torch.zeros_like(values).index_add(0, sequences, values).index_select(0, sequences)


def sequence_means(values: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
    return sequence_sums(values, sequences) / sequence_sums(torch.ones_like(values), sequences)


def goes_on(sequences: torch.Tensor) -> torch.Tensor:
    """False for each sequence's last token."""
    return torch.cat([sequences[1:] == sequences[:-1], sequences.new_zeros(1, dtype=torch.bool)])
