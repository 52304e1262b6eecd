"""Writes a model as a folder that transformers loads, or its adapter as one that peft loads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from treadle.lm.model.loading import Model, clone, has_adapter
from treadle.lm.model.pretrained import without_progress_bars

Rounding = Callable[[torch.Tensor, torch.dtype], torch.Tensor]


def to_nearest(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round as the sampler does, so that a run's model has the weights that were scored."""
    return weights.to(dtype)


def untied(model: Model) -> Model:
    """Return a frozen copy whose head has a tensor of its own. Its other tensors are shared."""
    model = clone(model)
    head = model.get_output_embeddings()
    # An adapter on the head wraps the layer that holds the weight.
    head = getattr(head, "base_layer", head)
    head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    return model


def save_merged(
    model: Model, tokenizer: Any, folder: Path, dtype: torch.dtype, rounding: Rounding = to_nearest
) -> None:
    """Save a whole model, with any adapter merged into it. The model itself is left as it is."""
    if has_adapter(model):
        model = _merged_copy(model)
    model = clone(model, lambda parameter: rounding(parameter.detach(), dtype))
    # Some versions of transformers refuse to save generation settings that they loaded without
    # complaint, so those are written separately.
    generation_config = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    _save(model, tokenizer, folder)
    generation_config.to_json_file(folder / "generation_config.json")


def save_adapter(
    model: Model, tokenizer: Any, folder: Path, dtype: torch.dtype, rounding: Rounding = to_nearest
) -> None:
    """Save only a model's adapter. The model itself is left as it is."""

    def round_if_trained(parameter: nn.Parameter) -> torch.Tensor:
        if parameter.requires_grad:
            return rounding(parameter.detach(), dtype)
        return parameter

    _save(clone(model, round_if_trained), tokenizer, folder)
    # peft writes a blank form of a model card.
    (folder / "README.md").unlink(missing_ok=True)


def _merged_copy(model: Model) -> Model:
    """Return a float32 copy on the CPU, with the adapter added into its weights."""
    model = clone(model, lambda parameter: parameter.detach().to("cpu", torch.float32, copy=True))
    model = model.cpu()
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(hasattr(table, "base_layer") for table in tables):
        # Merging an adapter into one of two tied tables must spare the other.
        model = untied(model)
    return model.merge_and_unload()


def _save(model: Model, tokenizer: Any, folder: Path) -> None:
    with without_progress_bars():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
