"""Writes a model as a folder that transformers loads, or its adapter as one that peft does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from treadle.lm.model.loading import Model, clone, has_adapter, without_progress_bars

Rounding = Callable[[torch.Tensor, torch.dtype], torch.Tensor]


def to_nearest(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round as the sampler does, so that a run's model has the weights that were sampled and scored."""
    return weights.to(dtype)


def untied(model: Model) -> Model:
    """A frozen copy whose head has a tensor of its own. The others are shared."""
    model = clone(model)
    head = getattr(model.get_output_embeddings(), "base_layer", model.get_output_embeddings())
    head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    return model


def save_merged(
    model: Model, tokenizer: Any, folder: Path, dtype: torch.dtype, rounding: Rounding = to_nearest
) -> None:
    """The model itself is left as it is."""
    if has_adapter(model):
        model = clone(model, lambda p: p.detach().to("cpu", torch.float32, copy=True)).cpu()
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if hasattr(head, "base_layer") or hasattr(
            embedding, "base_layer"
        ):  # merging into one must spare the other
            model = untied(model)
        model = model.merge_and_unload()
    model = clone(model, lambda p: rounding(p.detach(), dtype))
    # Some versions of transformers refuse to save generation settings that they loaded without complaint.
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    _save(model, tokenizer, folder)
    settings.to_json_file(folder / "generation_config.json")


def save_adapter(
    model: Model, tokenizer: Any, folder: Path, dtype: torch.dtype, rounding: Rounding = to_nearest
) -> None:
    _save(
        clone(model, lambda p: rounding(p.detach(), dtype) if p.requires_grad else p),
        tokenizer,
        folder,
    )
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank form


def _save(model: Model, tokenizer: Any, folder: Path) -> None:
    with without_progress_bars():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
