"""Joins the changes that several models made to one base. `changes` is always [models, ...]."""

import torch

ACTIVE = 1e-5  # a smaller change is noise
BOOST = 1.05  # the most that `ram` multiplies a change by


def active_counts(changes: torch.Tensor) -> torch.Tensor:
    """Return [models, 2]: how many weights each model changed along with another, and alone."""
    is_active = changes.flatten(1).abs() > ACTIVE
    is_shared = is_active.sum(0) > 1
    shared = (is_active & is_shared).sum(1)
    alone = (is_active & ~is_shared).sum(1)
    return torch.stack([shared, alone], 1)


def ram(changes: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Average the changes to a weight over the models that changed it (reinforced agent merging).

    A change that one model made alone is boosted a little, if that model's other changes were
    mostly averaged. `counts` is the sum of `active_counts` over all the models' tensors.
    """
    shared, alone = counts.T
    overlap = (shared / alone.clamp(min=1)).clamp(max=1)
    boosts = 1 + (BOOST - 1) * overlap  # [models]

    is_active = changes.abs() > ACTIVE
    active_changes = changes * is_active
    active_models = is_active.sum(0)
    boosted = torch.tensordot(boosts.to(active_changes), active_changes, 1)
    averaged = active_changes.sum(0) / active_models.clamp(min=1)
    return torch.where(active_models == 1, boosted, averaged)


def average(changes: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Average the changes over all the models."""
    return changes.mean(0)


MERGES = {"ram": ram, "average": average}
