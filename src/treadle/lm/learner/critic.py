"""A second copy of the model, which predicts before each sampled token the reward that is still to come."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.microbatches import MicrobatchRunner
from treadle.lm.learner.optimiser import Optimiser
from treadle.lm.learner.packing import ByToken, Pack
from treadle.lm.learner.precision import WorkingCopy
from treadle.lm.model import loading
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.head import hidden_states
from treadle.lm.model.parity import Parity
from treadle.lm.settings import LearnerSettings
from treadle.runtime.groups import Metrics
from treadle.runtime.machine import to_device

LR_FACTOR = 5
FOLDER = "critic"  # within a checkpoint


class _Valuer(LogprobModel):
    def __init__(self, model: loading.Model, parity: Parity, hardware: Hardware) -> None:
        super().__init__(model, parity, hardware)
        head = self.model.get_output_embeddings().weight
        self.head = nn.Linear(head.shape[1], 1, device=head.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, pack: Pack, entropies: bool = False) -> torch.Tensor:
        rows = to_device(np.array(pack.rows), self._device)
        with self._showing(pack):
            states = hidden_states(self.model, self._inputs(pack)).index_select(0, rows)
        return self.head(states.to(self.head.weight.dtype)).float()


def _copy(policy: loading.Model, dtype: torch.dtype, *, attention: bool) -> loading.Model:
    """It trains what the policy trains, but for the head. An adapter's base is shared."""
    parts = loading.unwrapped(policy)
    frozen = set(parts.get_output_embeddings().parameters()) - set(
        parts.get_input_embeddings().parameters()
    )
    if not attention:
        frozen |= {
            p
            for m in parts.modules()
            if type(m).__name__.endswith("Attention")
            for p in m.parameters()
        }
    copy = loading.clone(
        policy,
        lambda p: p.to(dtype if p in frozen else p.dtype, copy=True) if p.requires_grad else p,
    )
    for name, parameter in loading.trainable(policy).items():
        copy.get_parameter(name).requires_grad_(parameter not in frozen)
    return copy


class Critic:
    def __init__(
        self,
        policy: loading.Model,
        settings: LearnerSettings,
        parity: Parity,
        hardware: Hardware,
        passes: MicrobatchRunner,
        total_steps: int,
    ) -> None:
        model, ranks = (
            _copy(policy, hardware.dtype, attention=settings.critic_attention),
            passes.ranks,
        )
        self._working = WorkingCopy(model, hardware.dtype if ranks.size == 1 else None)
        self._valuer, self._passes = (
            ranks.shard(_Valuer(self._working.model, parity, hardware)),
            passes,
        )
        self._device, self._updates = hardware.device, settings.critic_updates
        lr = LR_FACTOR * (settings.lr or 0) if settings.critic_lr is None else settings.critic_lr
        trained = loading.trainable(model) | dict(self._valuer.head.named_parameters("value_head"))
        self._optimiser = Optimiser(
            trained, settings.model_copy(update={"lr": lr}), total_steps, ranks
        )
        self._returns: ByToken = {}
        self._values: ByToken = {}

    def values(self, returns: ByToken) -> ByToken:
        """The same pass takes the gradient for `update`, since the targets do not depend on the values."""
        self._working.refresh()
        self._returns |= returns
        results = self._passes.run(self._valuer, returns, partial(self._fit, returns), learn=True)
        self._values |= (values := {call: own[:, 0] for call, own in results.items()})
        return values

    def _fit(self, returns: ByToken, pack: Pack) -> torch.Tensor:
        rows = [
            np.stack([returns[c], c.chosen], 1) if c in returns else np.zeros((1, 2))
            for c in pack.calls
        ]
        targets, is_real = to_device(np.concatenate(rows, dtype=np.float32), self._device).T
        values = self._valuer(pack)
        (0.5 * (values[:, 0] - targets).square() * is_real).sum().backward()
        return values

    def update(self, step: int) -> Metrics:
        if not any(any(call.chosen) for call in self._returns):
            return {}
        targets = np.concatenate([own[call.chosen] for call, own in self._returns.items()])
        values = np.concatenate([self._values[call][call.chosen] for call in self._returns])
        for update in range(self._updates):
            if update:
                self.values(self._returns)
            self._optimiser.step(step, 1 / len(targets))
        self._returns, self._values = {}, {}
        explained = (
            float(1 - (targets - values).var() / targets.var()) if targets.var() > 1e-12 else None
        )
        return {
            "value_loss": float(0.5 * np.square(targets - values).mean()),
            "explained_variance": explained,
        }

    def save(self, checkpoint: Path) -> None:
        (checkpoint / FOLDER).mkdir(exist_ok=True)
        self._optimiser.save(checkpoint / FOLDER)

    def restore(self, checkpoint: Path) -> None:
        if (checkpoint / FOLDER).exists():  # not if the run had no critic so far
            self._optimiser.restore(checkpoint / FOLDER)
