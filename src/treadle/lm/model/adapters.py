"""Wraps a model in a new LoRA adapter, and chooses the layers that it adapts."""

import torch
import transformers
from torch import nn

from treadle.errors import UserError, did_you_mean
from treadle.lm.model.loading import Model, vision_modules
from treadle.lm.model.pretrained import import_peft
from treadle.lm.settings import LearnerSettings

EVERY_LINEAR_LAYER = "all-linear"  # peft's name


def refuse_unknown_layers(model: Model, targets: list[str]) -> None:
    """Refuse a misspelt name of a layer, which peft passes over as long as another name fits."""
    layers = [f".{name}" for name, _ in model.named_modules()]
    for target in targets:
        if not any(name.endswith(f".{target}") for name in layers):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in layers})
            raise UserError(f"lora.target_modules: the model has no layer '{target}'.{hint}")


def with_new_adapter(
    model: Model,
    settings: LearnerSettings,
    seed: int,
    revision: str | None = None,
    *,
    adapts_head: bool = False,
    adapts_every_part: bool = False,
) -> Model:
    """Wrap a model in a blank adapter, which records the `revision` of a base from the Hub.

    With `adapts_every_part`, it also takes in any experts, and a vision tower that is not used.
    """
    peft = import_peft()
    excluded = []
    if not settings.train_vision:
        excluded = list(vision_modules(model, with_unused=not adapts_every_part))
    has_transposed_layers = any(
        isinstance(module, transformers.pytorch_utils.Conv1D) for module in model.modules()
    )
    skipped = set() if adapts_every_part else _names_of_expert_blocks(model)
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora.alpha or 2 * settings.lora_rank,
        target_modules=_targets(model, settings.lora.target_modules, skipped, adapts_head),
        exclude_modules=excluded or None,
        fan_in_fan_out=has_transposed_layers,
        task_type="CAUSAL_LM",
        revision=revision,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            return peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise UserError(f"lora.target_modules: {error}") from None


def _names_of_expert_blocks(model: Model) -> set[str]:
    """Return what a mixture of experts calls its feed-forward blocks, such as "mlp".

    An adapter on experts is added to all of their weights in every pass, so by default there is
    none. peft takes the name of a dense block's layer for an expert's too, so those go as well.
    """
    return {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(getattr(module, "experts", None), nn.Module)
    }


def _targets(
    model: Model, chosen: list[str], skipped: set[str], adapts_head: bool
) -> list[str] | str:
    if not (adapts_head or skipped):
        return chosen or EVERY_LINEAR_LAYER
    # That name leaves the head out and cannot be changed, so the layers are listed.
    head = model.get_output_embeddings()
    targets = list(chosen)
    for name, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear | transformers.pytorch_utils.Conv1D)
        if module is head:
            is_target = adapts_head
        else:
            is_target = is_linear and not chosen and skipped.isdisjoint(name.split("."))
        if is_target:
            targets.append(name)
    return targets
