"""Linear attention for a batch of chunks, each of which is a small tree.

Each head has a state S [key dim, value dim]. A token takes its parent's, and computes

    S = decay * S + key^T update
    output = query S

In a state-space layer (Mamba-2; Dao and Gu, 2024), the update is the token's value. Under the
gated delta rule (Yang et al., 2025), it is `strength * (value - key (decay * S))`, which replaces a
part of what S held for that key.

Unrolled, a token's state is the chunk's entry state plus its ancestors' updates, each decayed along
the path between them. So matrix products under a mask of ancestors give all tokens at once.
"""

from typing import NamedTuple

import torch

from treadle.lm.model.recurrent.layout import Level


class ScanInputs(NamedTuple):
    """What a layer computes for each token before the scan."""

    queries: torch.Tensor  # [tokens, heads, key dim]
    keys: torch.Tensor
    values: torch.Tensor  # [tokens, heads, value dim]
    log_decays: torch.Tensor  # [tokens, heads]
    strengths: torch.Tensor | None = None  # [tokens, heads], for the delta rule


def scan_level(
    level: Level,
    inputs: ScanInputs,  # of the level's padded tokens, end to end
    entry_states: torch.Tensor,  # float32 [chunks, heads, key dim, value dim]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the tokens' outputs [padded tokens, heads, value dim], and the exits' states."""

    def by_chunk(tensor: torch.Tensor) -> torch.Tensor:
        """Return float32 [chunks, heads, tokens, dim], where a single number has a dim of 1."""
        return tensor.reshape(*level.rows.shape, tensor.shape[1], -1).transpose(1, 2).float()

    queries = by_chunk(inputs.queries)
    keys = by_chunk(inputs.keys)
    updates = by_chunk(inputs.values)
    ancestors = level.ancestors[:, None]

    # How much is left, at each token, of the entry state and of each ancestor's update.
    log_path_decays = ancestors.float() @ by_chunk(inputs.log_decays)
    entry_decays = log_path_decays.exp()  # [chunks, heads, tokens, 1]
    log_pair_decays = log_path_decays - log_path_decays.mT
    pair_decays = log_pair_decays.masked_fill(~ancestors, -torch.inf).exp()

    if inputs.strengths is None:
        from_entry = entry_decays * (queries @ entry_states)
    else:
        # One product serves both, because reading the states is most of the cost of decoding.
        both = torch.cat([queries, keys], dim=2) @ entry_states
        from_entry, held = (entry_decays * half for half in both.chunk(2, dim=2))
        # Each update depends on those of its ancestors, which is a triangular system.
        strengths = by_chunk(inputs.strengths)
        system = strengths * (keys @ keys.mT) * pair_decays
        updates = torch.linalg.solve_triangular(
            system, strengths * (updates - held), upper=False, unitriangular=True
        )
    outputs = from_entry + ((queries @ keys.mT) * pair_decays) @ updates

    chunks, places = level.exits
    decayed_keys = keys[chunks] * pair_decays[chunks, :, places, :, None]
    exit_states = entry_states.index_select(0, chunks)
    exit_states.mul_(entry_decays[chunks, :, places, :, None])
    exit_states.flatten(0, 1).baddbmm_(decayed_keys.mT.flatten(0, 1), updates[chunks].flatten(0, 1))
    return outputs.transpose(1, 2).flatten(0, 1).to(inputs.values.dtype), exit_states
