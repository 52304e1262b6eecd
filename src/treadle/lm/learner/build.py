"""Puts a language model's learner together from its parts."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle.algorithms.schedules import ScheduledStepSize, StepSizeController
from treadle.algorithms.step_size import AdaptiveStepSize
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.backend import BackendOptions, TrainingBackend
from treadle.lm.learner.critic import Critic, ValueModel, copy_for_critic
from treadle.lm.learner.exporting import ModelExporter, SaveUsage
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.loss import Objective
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, clone, has_adapter
from treadle.lm.model.parity import Parity, check_parity
from treadle.lm.settings import LearnerSettings

CRITIC_LR_FACTOR = 5  # the critic's default rate, as a multiple of the policy's
# Where a rate that sets itself starts, times the model's width. AdamW moves each weight about
# equally far, so a wider layer's output changes more at the same rate.
FIRST_LR_TIMES_WIDTH = 0.023
# An adapter needs so many times the rate of all weights.
ADAPTER_LR_FACTOR = 10
# With much momentum, an update mostly repeats earlier batches. It then overshoots while the policy
# changes quickly, and what it does to its own batch says little about its size.
FIXED_RATE_MOMENTUM = 0.9
ADAPTIVE_RATE_MOMENTUM = 0.7


def build_learner(
    model: Model,
    tokenizer: Any,
    settings: LearnerSettings,
    *,
    parity: Parity,
    hardware: Hardware,
    total_steps: int,
    max_tokens: int,
    pack_tokens: int,
    activation_tokens: int,
    teacher: Model | None = None,
    policy: str = "",
    save_usage: SaveUsage = lambda folder, dtype: None,
    step_size: StepSizeController | None = None,
    coarse_weights: bool = False,
    moments_on_host: bool = False,
    tensor_parallel: int = 1,
) -> LanguageLearner:
    """Return a learner that trains `model` in place. By default, `lr` decides its step size."""
    ranks = ShardingRanks(hardware, tensor_parallel)
    estimator = AdvantageEstimator(settings, max_tokens)
    objective = Objective(settings)
    lr = _first_lr(model, settings)
    momentum = ADAPTIVE_RATE_MOMENTUM if settings.lr == "auto" else FIXED_RATE_MOMENTUM

    # The exporter, the reference and the critic copy the model, so they come before it is sharded.
    exporter = ModelExporter(model, tokenizer, ranks, hardware.dtype, save_usage)
    reference = None
    if teacher is not None:
        reference = ranks.shard(LogprobModel(teacher, check_parity(teacher), hardware))
    elif objective.needs_reference:
        # It is the model as it is now, adapter included, before any checkpoint is restored.
        reference = ranks.shard(LogprobModel(_frozen_copy(model, hardware.dtype), parity, hardware))

    options = BackendOptions(
        pack_tokens=pack_tokens,
        activation_tokens=activation_tokens,
        branching=parity.tree and (reference is None or reference.parity.tree),
        dtype=hardware.dtype,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        momentum=momentum,
        moments_on_host=moments_on_host,
        # An adapter does not start on bfloat16's grid, so its updates act at once anyway.
        dithers=settings.dither and hardware.dtype == torch.bfloat16 and not has_adapter(model),
    )

    critic = None
    if estimator.needs_values:
        critic_lr = settings.critic_lr
        if critic_lr is None:
            critic_lr = CRITIC_LR_FACTOR * lr
        critic_model = copy_for_critic(model, settings, hardware.dtype)
        value_model = partial(ValueModel, parity=parity, hardware=hardware)
        critic_backend = TrainingBackend(critic_model, value_model, ranks, options)
        critic_step_size = _fixed_rate(critic_lr, settings, total_steps)
        critic = Critic(critic_backend, critic_step_size, settings.critic_updates)

    logprob_model = partial(
        LogprobModel, parity=parity, hardware=hardware, replays=settings.replay_routes
    )
    policy_options = replace(options, coarse_weights=coarse_weights)
    return LanguageLearner(
        settings,
        backend=TrainingBackend(model, logprob_model, ranks, policy_options, reference),
        estimator=estimator,
        objective=objective,
        step_size=step_size or _step_size(lr, settings, total_steps),
        critic=critic,
        exports=exporter.exports(),
        policy=policy,
    )


def _first_lr(model: Model, settings: LearnerSettings) -> float:
    assert settings.lr is not None, "the recipe resolves the default"
    if settings.lr != "auto":
        return settings.lr
    lr = FIRST_LR_TIMES_WIDTH / model.get_input_embeddings().weight.shape[1]
    if has_adapter(model):
        return ADAPTER_LR_FACTOR * lr
    return lr


def _step_size(lr: float, settings: LearnerSettings, total_steps: int) -> StepSizeController:
    if settings.lr == "auto":
        return AdaptiveStepSize(lr, settings.lr_schedule, total_steps, settings.warmup_steps)
    return _fixed_rate(lr, settings, total_steps)


def _fixed_rate(lr: float, settings: LearnerSettings, total_steps: int) -> ScheduledStepSize:
    return ScheduledStepSize(lr, settings.lr_schedule, total_steps, settings.warmup_steps)


def _frozen_copy(model: Model, dtype: torch.dtype) -> Model:
    """Return a copy of the trainable weights in `dtype`, which shares the others with `model`."""

    def copy_if_trained(parameter: nn.Parameter) -> torch.Tensor:
        if parameter.requires_grad:
            # Weights that are not yet float32 are copied before they are trained.
            return parameter.to(dtype, copy=parameter.dtype == torch.float32)
        return parameter

    return clone(model, copy_if_trained)
