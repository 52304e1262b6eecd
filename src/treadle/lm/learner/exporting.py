"""Writes what a run delivers: its model and, if it trained one, its adapter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.model.loading import Model, has_adapter
from treadle.lm.model.saving import save_adapter, save_merged

# Completes an exported folder. It is told the coarsest dtype that the folder's model can run in.
SaveUsage = Callable[[Path, torch.dtype], None]


class ModelExporter:
    """Exports a model as it is at the time. Every rank takes part, and the first one writes."""

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        ranks: ShardingRanks,
        compute_dtype: torch.dtype,
        save_usage: SaveUsage,
    ) -> None:
        """It must be made before the model is sharded."""
        self._has_adapter = has_adapter(model)
        self._tokenizer = tokenizer
        self._save_usage = save_usage
        self._compute_dtype = compute_dtype
        # The weights that were sampled and scored are the rounded ones, and unrounded they would
        # be another model. But an adapter that is merged into its base would be rounded away.
        self._export_dtype = torch.float32 if self._has_adapter else compute_dtype
        self._gather_model = ranks.gatherer(model, None if self._has_adapter else compute_dtype)

    def exports(self) -> dict[str, Callable[[Path], None]]:
        """Return the function that writes each result folder, by name, in calling order."""
        if not self._has_adapter:
            return {"model": self._export_model}
        # The model comes last, because it is large, and the disk may have no room for it.
        return {"adapter": self._export_adapter, "model": self._export_model}

    def _export_model(self, folder: Path) -> None:
        model = self._gather_model()
        if model is not None:
            save_merged(model, self._tokenizer, folder, self._export_dtype)
            self._save_usage(folder, self._export_dtype)

    def _export_adapter(self, folder: Path) -> None:
        model = self._gather_model()
        if model is not None:
            save_adapter(model, self._tokenizer, folder, self._export_dtype)
            # An adapter is rounded apart from its base, as it was in the run, and any 16 bits do.
            is_rounded = self._compute_dtype != torch.float32
            self._save_usage(folder, torch.bfloat16 if is_rounded else torch.float32)
