"""AdamW on float32 weights, with clipping and a schedule."""

import math
from pathlib import Path

import torch
from torch import nn

from treadle.algorithms.schedules import lr_factor
from treadle.lm.settings import LearnerSettings
from treadle.runtime.ranks import Ranks
from treadle.runtime.shards import load_shards, local_shard, read_facts, save_shards

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimiser:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        settings: LearnerSettings,
        total_steps: int,
        ranks: Ranks,
    ):
        self._parameters, self._settings, self._total_steps, self._ranks = (
            parameters,
            settings,
            total_steps,
            ranks,
        )
        groups = [
            {
                "params": [p for p in parameters.values() if p.ndim > 1],
                "weight_decay": settings.weight_decay,
            },
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, fused=True)

    def lr(self, step: int) -> float:
        settings = self._settings
        assert settings.lr is not None, "the recipe resolves the default"
        return settings.lr * lr_factor(
            settings.lr_schedule, step, self._total_steps, settings.warmup_steps
        )

    def step(self, step: int, scale: float) -> float:
        """Apply `scale` times the accumulated gradient unless it is not finite, clear it, and return its norm."""
        for parameter in self._parameters.values():
            if parameter.grad is None:  # unused here; other packings would have a zero
                parameter.grad = torch.zeros_like(parameter)
        gradients = [local_shard(parameter.grad).values for parameter in self._parameters.values()]
        norm = scale * math.sqrt(
            self._ranks.add_up(nn.utils.get_total_norm(gradients).double().square())
        )
        if math.isfinite(norm):
            torch._foreach_mul_(
                gradients, scale * min(1, self._settings.max_grad_norm / (norm + 1e-6))
            )
            for group in self._adam.param_groups:
                group["lr"] = self.lr(step)
            self._adam.step()
        self._adam.zero_grad()
        return norm

    def save(self, checkpoint: Path) -> None:
        steps = max((int(state["step"]) for state in self._adam.state.values()), default=0)
        save_shards(checkpoint, self._ranks.rank, self._tensors(), {"adam_steps": steps})

    def restore(self, checkpoint: Path) -> None:
        steps = read_facts(checkpoint)["adam_steps"]
        self._adam.state.clear()
        for parameter in self._parameters.values() if steps else ():
            moments = {kind: torch.zeros_like(parameter) for kind in MOMENTS}
            self._adam.state[parameter] = {
                "step": torch.tensor(float(steps), device=parameter.device),
                **moments,
            }
        load_shards(checkpoint, self._tensors())

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {
            f"weight/{name}": p for name, p in self._parameters.items()
        }
        for name, parameter in self._parameters.items():
            if state := self._adam.state.get(parameter):
                tensors |= {f"{kind}/{name}": state[kind] for kind in MOMENTS}
        return tensors
