"""Counts a model's weights, and what its layers make of one token, from a skeleton."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from treadle.lm.model import pretrained
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.experts import is_stack_of_experts
from treadle.lm.model.loading import Model, ModelFiles, trainable, vision_modules
from treadle.lm.model.quantised.layers import quantisable
from treadle.lm.model.recurrent.mixers import known_mixers, state_size
from treadle.lm.settings import LearnerSettings


@dataclass(frozen=True)
class ModelSizes:
    """All sizes are counts of numbers, and not of bytes."""

    weights: int
    trained_weights: int
    quantisable_weights: int
    # Those outside the layers, which are mostly the embeddings and the head.
    outer_weights: int
    layer_weights: int  # of the largest layer
    vocabulary: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    # No fused kernel computes attention with a soft cap or with sinks.
    has_unfused_attention: bool
    state: int  # of all recurrent layers, for one sequence
    # These are for each token: the cache's keys and values, and what the largest layer computes.
    cached: int
    layer_activations: int
    norms: int  # in that layer

    @classmethod
    def of(cls, files: ModelFiles, learner: LearnerSettings | None) -> "ModelSizes":
        """Count a model as it would be trained with these settings, or without any be sampled."""
        model = files.skeleton()
        config = files.config.get_text_config()
        decoder = model.get_decoder()
        layers = [
            part for part in decoder.modules() if isinstance(part, GradientCheckpointingLayer)
        ]
        layers = layers or [decoder]
        mixers = known_mixers(model)
        heads = getattr(config, "num_attention_heads", 1)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        attention_layers = max(1, config.num_hidden_layers - len(mixers))
        has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        places = quantisable(model, files.stored_format.skipped)
        return cls(
            weights=_count(model),
            quantisable_weights=sum(getattr(module, name).numel() for module, name in places),
            outer_weights=max(0, _count(model) - sum(map(_count, layers))),
            layer_weights=max(map(_count, layers)),
            vocabulary=config.vocab_size,
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=heads,
            key_heads=key_heads,
            head_dim=head_dim,
            has_unfused_attention=has_sinks
            or bool(getattr(config, "attn_logit_softcapping", None)),
            state=sum(map(state_size, mixers)),
            # Each layer keeps a key and a value.
            cached=2 * attention_layers * key_heads * head_dim,
            layer_activations=max(_activations(layer, config) for layer in layers),
            norms=max(map(_count_norms, layers)),
            # This comes last, since it changes the skeleton.
            trained_weights=_count_trained(files, model, learner),
        )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _count_trained(files: ModelFiles, model: Model, learner: LearnerSettings | None) -> int:
    if learner is None:
        return 0
    if files.adapter:
        tensors = pretrained.load_adapter_tensors(files.adapter)
        return sum(tensor.numel() for tensor in tensors.values())
    if learner.lora_rank:
        model = with_new_adapter(model, learner, seed=0)
    elif not learner.train_vision:
        for module in vision_modules(model).values():
            module.requires_grad_(False)
    return sum(parameter.numel() for parameter in trainable(model).values())


def _activations(layer: nn.Module, config: Any) -> int:
    """Count the inputs and outputs of all the products that one token goes through."""
    count = 0
    module: Any
    for module in layer.modules():
        if isinstance(module, nn.Linear | Conv1D):
            count += sum(module.weight.shape)
        elif is_stack_of_experts(module):
            one_expert = sum(module.gate_up_proj.shape[1:]) + sum(module.down_proj.shape[1:])
            count += one_expert * getattr(config, "num_experts_per_tok", 1)
    return count


def _count_norms(layer: nn.Module) -> int:
    return sum("Norm" in type(module).__name__ for module in layer.modules())
