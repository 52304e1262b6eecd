"""Writes a model as a folder that transformers loads, or its adapter as one that peft loads."""

import gc
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from treadle.lm.model.loading import Model, clone, has_adapter
from treadle.lm.model.pretrained import without_progress_bars
from treadle.lm.model.quantised.layers import dequantise_model

Rounding = Callable[[torch.Tensor, torch.dtype], torch.Tensor]

# A model is written in parts of about so many weights. Only one part is ever in main memory.
PART_WEIGHTS = 2**29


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
    """Save a whole model, with any adapter merged into it. The model itself is left as it is.

    A quantised base is saved as the numbers that its codes stand for.
    """
    parts = list(_parts(model))
    names = [SAFE_WEIGHTS_NAME]
    if len(parts) > 1:
        names = [f"model-{1 + i:05d}-of-{len(parts):05d}.safetensors" for i in range(len(parts))]
    for number, part in enumerate(parts):
        if number:
            # Modules refer to themselves, so the last part's copies are not freed at once.
            gc.collect()
        _save_part(_plain_copy(model, part, dtype, rounding), folder, with_buffers=number == 0)
        # Under its final name, transformers would delete it as a leftover of an earlier model.
        (folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{number}")
    for number, name in enumerate(names):
        (folder / f"part-{number}").rename(folder / name)
    if len(parts) > 1:
        _write_index(folder, names)
    tokenizer.save_pretrained(folder)


def save_adapter(
    model: Model, tokenizer: Any, folder: Path, dtype: torch.dtype, rounding: Rounding = to_nearest
) -> None:
    """Save only a model's adapter. The model itself is left as it is."""

    def round_if_trained(parameter: nn.Parameter) -> torch.Tensor:
        if parameter.requires_grad:
            return rounding(parameter.detach(), dtype)
        return parameter

    with without_progress_bars():
        clone(model, round_if_trained).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # peft writes a blank form of a model card.
    (folder / "README.md").unlink(missing_ok=True)


def merged_tensors(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each parameter of the merged model in float32, with its name. A tied one comes once."""

    def keep(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # Each is made float32 only when its turn comes.
        return weights

    for part in _parts(model):
        for name, parameter in _plain_copy(model, part, torch.float32, keep).named_parameters():
            if not parameter.is_meta:
                yield name, parameter.detach().float()
        # Modules refer to themselves, so the part's copies are not freed at once.
        gc.collect()


def save_tensors(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Save a model's weights as they come, each in a file of its own."""
    files = []
    for number, (name, tensor) in enumerate(tensors):
        files.append(f"model-{number:05d}.safetensors")
        save_file({name: tensor.contiguous()}, folder / files[-1], metadata={"format": "pt"})
    _write_index(folder, files)


def _parts(model: Model) -> Iterator[set[nn.Parameter]]:
    """Yield the parameters in parts. A layer's stay together, since they are merged together."""
    units = [unit for unit in model.modules() if isinstance(unit, GradientCheckpointingLayer)]
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    are_tied = not set(tables[0].parameters()).isdisjoint(tables[1].parameters())
    units.extend([nn.ModuleList(tables)] if are_tied else tables)

    part = set(model.parameters()).difference(*(unit.parameters() for unit in units))
    for unit in units:
        weights = set(unit.parameters())
        if part and sum(map(_most_weights, part | weights)) > PART_WEIGHTS:
            yield part
            part = set()
        part |= weights
    yield part


def _most_weights(parameter: nn.Parameter) -> int:
    """A quantised parameter holds up to two weights in each of its bytes."""
    return parameter.numel() if parameter.is_floating_point() else 2 * parameter.numel()


def _plain_copy(
    model: Model, part: set[nn.Parameter], dtype: torch.dtype, rounding: Rounding
) -> Model:
    """Return the model as transformers has it, on the CPU. Only the part's tensors have memory."""
    merges = has_adapter(model)

    def copy_to_host(parameter: nn.Parameter) -> torch.Tensor:
        device = "cpu" if parameter in part else "meta"
        if merges and parameter.is_floating_point():
            return parameter.detach().to(device, torch.float32, copy=True)
        return parameter.detach().to(device)

    def round_if_held(parameter: nn.Parameter) -> torch.Tensor:
        return parameter.to(dtype) if parameter.is_meta else rounding(parameter.detach(), dtype)

    model = clone(model, copy_to_host)
    dequantise_model(model)
    if merges:
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        if any(hasattr(table, "base_layer") for table in tables):
            # Merging an adapter into one of two tied tables must spare the other.
            model = untied(model)
        model = model.merge_and_unload()
    return clone(model, round_if_held)


def _save_part(model: Model, folder: Path, *, with_buffers: bool) -> None:
    """Write the model's config, and those of its tensors that have memory."""
    tensors = {
        name: tensor.detach().cpu()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if not tensor.is_meta and (with_buffers or isinstance(tensor, nn.Parameter))
    }
    # Some versions of transformers refuse to save generation settings that they loaded without
    # complaint, so those are written separately.
    generation_config = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    with without_progress_bars():
        model.save_pretrained(folder, state_dict=tensors)
    generation_config.to_json_file(folder / "generation_config.json")


def _write_index(folder: Path, files: list[str]) -> None:
    """Write which file has which tensor."""
    weight_map = {}
    for file in files:
        with safe_open(folder / file, "pt") as tensors:
            weight_map.update(dict.fromkeys(tensors.keys(), file))
    total_size = sum((folder / file).stat().st_size for file in files)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
