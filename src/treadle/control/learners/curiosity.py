"""Random network distillation (Burda et al., 2019): one network imitates a random other, and errs where all is new."""

import torch
from torch import nn

from treadle.control.fragments import Fragment, flat
from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.optimiser import Optimiser
from treadle.control.networks.encoders import Encoder
from treadle.control.networks.inputs import Normaliser, Tensors
from treadle.control.networks.mlp import MLP
from treadle.control.spaces import Team, select
from treadle.runtime.ranks import Ranks

WIDTHS = (64, 64, 32)
MINIBATCH_SIZE, PASSES = 128, 2


def _network(team: Team, normalise_images: bool) -> nn.Module:
    encoder = Encoder(team.parts, normalise=True, normalise_images=normalise_images)
    return nn.Sequential(encoder, MLP([encoder.width, *WIDTHS], tanh=False, last_gain=1.0))


class Curiosity(nn.Module):
    mean_error: torch.Tensor
    rollouts: torch.Tensor

    def __init__(
        self, team: Team, device: torch.device, ranks: Ranks, normalise_images: bool = False
    ) -> None:
        super().__init__()
        self.riddle = _network(team, normalise_images).to(device).requires_grad_(False)
        self.guess = _network(team, normalise_images).to(device)
        self.optimiser, self._ranks = Optimiser(self.guess.parameters(), torch.inf, ranks), ranks
        self.register_buffer("mean_error", torch.zeros((), device=device))
        self.register_buffer("rollouts", torch.zeros((), device=device))

    def marvel(self, fragment: Fragment, turn: UpdateContext) -> torch.Tensor:
        """How new what each step led to was, [steps, lanes], where the run's mean is 1. Then it is less new."""
        reached, rows = flat(fragment.reached()), fragment.valid.flatten().nonzero()[:, 0]
        for normaliser in (
            () if self.rollouts else (own for own in self.modules() if isinstance(own, Normaliser))
        ):
            normaliser.observe(
                reached[normaliser.key][rows]
            )  # or the first errors would set a false scale
        batches = rows[
            torch.randperm(len(rows), generator=turn.generator, device=rows.device)
        ].split(MINIBATCH_SIZE)
        errors = torch.zeros_like(fragment.rewards).flatten()
        with torch.no_grad():
            for batch in batches:
                errors[batch] = self._errors(select(reached, batch))
        for batch in batches * PASSES:
            own = self._errors(select(reached, batch[self._ranks.rank :: self._ranks.size]))
            self.optimiser.minimise(own.sum() / len(batch), turn.lr)
        self.rollouts += 1
        self.mean_error.lerp_(errors[rows].mean(), 1 / self.rollouts)
        return errors.view_as(fragment.rewards) / self.mean_error.clamp(min=1e-12)

    def _errors(self, observations: Tensors) -> torch.Tensor:
        return (self.guess(observations) - self.riddle(observations)).square().mean(1)
