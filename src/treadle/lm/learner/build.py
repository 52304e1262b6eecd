"""Puts a language model's learner together from its parts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model
from treadle.lm.model.parity import Parity
from treadle.lm.settings import LearnerSettings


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
    save_usage: Callable[[Path, torch.dtype], None] = lambda *_: None,
) -> LanguageLearner:
    """Return a learner that trains `model` in place."""
    return LanguageLearner(
        model,
        tokenizer,
        settings,
        parity=parity,
        hardware=hardware,
        total_steps=total_steps,
        max_tokens=max_tokens,
        pack_tokens=pack_tokens,
        activation_tokens=activation_tokens,
        teacher=teacher,
        policy=policy,
        save_usage=save_usage,
    )
