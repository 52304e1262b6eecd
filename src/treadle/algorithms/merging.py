"""Joins the changes that several models made to one base. `changes` is [models, ...]."""

import torch

ACTIVE = 1e-5  # a smaller change is noise
BOOST = 1.05


def active_counts(changes: torch.Tensor) -> torch.Tensor:
    """[models, 2]: the places that each changed together with another, and alone."""
    is_active = changes.flatten(1).abs() > ACTIVE
    is_shared = is_active.sum(0) > 1
    return torch.stack([(is_active & is_shared).sum(1), (is_active & ~is_shared).sum(1)], 1)


def ram(changes: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Reinforced agent merging: where several changed a weight their mean, and where one did its whole change.

    That is boosted a little for a model whose other changes were mostly averaged. `counts` are the whole models'.
    """
    shared, alone = counts.T
    boosts = 1 + (BOOST - 1) * (shared / alone.clamp(min=1)).clamp(max=1)
    is_active = changes.abs() > ACTIVE
    active, kept = is_active.sum(0), changes * is_active
    return torch.where(
        active == 1, torch.tensordot(boosts.to(kept), kept, 1), kept.sum(0) / active.clamp(min=1)
    )


def average(changes: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return changes.mean(0)


MERGES = {"ram": ram, "average": average}
