"""AdamW on float32 weights, with clipping and a schedule."""

import math
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from treadle.algorithms.schedules import lr_factor
from treadle.errors import UserError
from treadle.lm.learner.ranks import Ranks
from treadle.lm.settings import LearnerSettings


class Optimiser:
    def __init__(self, parameters: dict[str, nn.Parameter], settings: LearnerSettings, total_steps: int, ranks: Ranks):
        self._parameters, self._settings, self._total_steps, self._ranks = parameters, settings, total_steps, ranks
        groups = [
            {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, fused=True)

    def lr(self, step: int) -> float:
        settings = self._settings
        assert settings.lr is not None, "the recipe resolves the default"
        return settings.lr * lr_factor(settings.lr_schedule, step, self._total_steps, settings.warmup_steps)

    def step(self, step: int) -> float:
        """Apply the accumulated gradient unless it is not finite, clear it, and return its norm."""
        parameters = list(self._parameters.values())
        for parameter in parameters:
            if parameter.grad is None:  # unused here; other ranks, or other packings, would have a zero
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self._ranks.add_up(gradients)
        norm = nn.utils.get_total_norm(gradients)
        if math.isfinite(norm):
            nn.utils.clip_grads_with_norm_(parameters, self._settings.max_grad_norm, norm)
            for group in self._adam.param_groups:
                group["lr"] = self.lr(step)
            self._adam.step()
        self._adam.zero_grad()
        return float(norm)

    def save(self, checkpoint: Path) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for name, parameter in self._parameters.items():
            kinds = {"weight": parameter.detach(), **self._adam.state.get(parameter, {})}
            tensors |= {f"{kind}/{name}": tensor.contiguous() for kind, tensor in kinds.items()}
        save_file(tensors, self._shard(checkpoint))

    @torch.no_grad()
    def restore(self, checkpoint: Path) -> None:
        with safe_open(self._shard(checkpoint), "pt") as file:
            keys = [key.split("/", 1) for key in file.keys()]  # noqa: SIM118 (it is no dictionary)
            if differing := {name for _, name in keys} ^ self._parameters.keys():
                raise UserError(f"{checkpoint} is of another model: only one of the two has {min(differing)}.")
            for kind, name in keys:
                parameter, tensor = self._parameters[name], file.get_tensor(f"{kind}/{name}")
                if kind == "weight":
                    parameter.copy_(tensor)
                else:
                    self._adam.state[parameter][kind] = tensor.to(parameter.device, copy=True)

    def _shard(self, checkpoint: Path) -> Path:
        return checkpoint / f"rank-{self._ranks.rank:05d}.safetensors"
