"""MR.Q's networks: an embedding of states, a model of what follows, and values on its features."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import elu

from treadle.control.networks.encoders import LARGE_IMAGE, Encoder
from treadle.control.networks.heads import MASKED_LOGIT, Categorical
from treadle.control.networks.inputs import Image, Tensors
from treadle.control.networks.mlp import NormalisedMLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Space

REWARD_BINS = 65
MAX_LOG_REWARD = 10
GUMBEL_TEMPERATURE = 10


class StateEncoder(Encoder):
    """An encoder followed by dense layers, whose bounded output is MR.Q's state."""

    def __init__(self, spaces: Mapping[str, Space], settings: NetworkSettings) -> None:
        super().__init__(spaces, settings, settings.encoder)
        assert settings.hidden
        state_width = settings.hidden[0]
        self.layers = NormalisedMLP([self.width, *settings.hidden, state_width], activation=elu)
        self.width = state_width
        images = [part for part in self.parts if isinstance(part, Image)]
        self.large_images = [image.key for image in images if min(image.shape[1:]) >= LARGE_IMAGE]

    @property
    def dense_layers(self) -> NormalisedMLP:
        """Return the layers that follow the network."""
        return self.layers

    def forward(self, observations: Tensors, shifts: torch.Tensor | None = None) -> torch.Tensor:
        """Return states, [batch, width], with large images moved by `shifts`, [batch, 2] pixels."""
        prepared = self.prepare(observations)
        if shifts is not None:
            # Small images are grids, whose cells would lose their meaning.
            for key in self.large_images:
                prepared[key] = shifted(prepared[key], shifts)
        features = self.network.forward(prepared)
        return self.layers.activate(self.layers.forward(features))


def shifted(images: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """Move images, [batch, channels, height, width], down and right, and draw their edges out."""
    _, _, height, width = images.shape
    down, right = shifts.T
    rows = (torch.arange(height, device=images.device) - down[:, None]).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) - right[:, None]).clamp(0, width - 1)
    images = images.gather(2, rows[:, None, :, None].expand_as(images))
    return images.gather(3, columns[:, None, None, :].expand_as(images))


def gumbel_softmax(logits: torch.Tensor, gumbel_noise: torch.Tensor) -> torch.Tensor:
    """Return a choice as shares, [batch, choices], that have a gradient (Jang et al., 2017)."""
    return ((logits + gumbel_noise) / GUMBEL_TEMPERATURE).softmax(1)


class GumbelSoftmax(Categorical):
    """Makes one choice: the largest of the Gumbel-softmax's shares, after noise is added."""

    deviation: torch.Tensor  # of the noise on the shares

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.register_buffer("deviation", torch.zeros(()))

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """Draw Gumbel noise and normal noise, [*shape, choices, 2]."""
        gumbel_noise = super().noise(shape, generator)
        normal_noise = generator.standard_normal((*shape, self.size))
        return np.stack([gumbel_noise, normal_noise], -1)

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return noisy choices, or uniformly random ones until learning starts."""
        gumbel_noise = noise[..., 0]
        normal_noise = noise[..., 1]
        if self.randomness:
            return super().sample(np.zeros_like(outputs), gumbel_noise, mask)
        if mask is not None:
            outputs = np.where(mask, outputs, MASKED_LOGIT)
        shares = gumbel_softmax(torch.from_numpy(outputs), torch.from_numpy(gumbel_noise))
        return super().sample(shares.numpy(), self.deviation.item() * normal_noise, mask)


class Prediction(NamedTuple):
    """What the model expects to follow from states and actions."""

    states: torch.Tensor  # [batch, width]
    reward_logits: torch.Tensor  # [batch, REWARD_BINS]
    terminations: torch.Tensor  # [batch, 1]: near 1 where the episode terminates


class WorldModel(nn.Module):
    """Features of a state and an action, of which all that follows is a linear function."""

    bins: torch.Tensor  # [REWARD_BINS] rewards, which lie ever further apart away from 0

    def __init__(self, action_width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        width = hidden[0]
        action_features = math.ceil(width / 2)
        self._outcome_widths = [width, REWARD_BINS, 1]
        self.actions = nn.Linear(action_width, action_features)
        self.joint = NormalisedMLP([width + action_features, *hidden, width], activation=elu)
        self.outcome = nn.Linear(width, sum(self._outcome_widths))
        log_rewards = torch.linspace(-MAX_LOG_REWARD, MAX_LOG_REWARD, REWARD_BINS)
        bins = log_rewards.sign() * log_rewards.abs().expm1()
        self.register_buffer("bins", bins, persistent=False)

    def forward(self, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return features, [batch, width]."""
        return self.joint.forward(torch.cat([states, elu(self.actions(actions))], 1))

    def predict(self, states: torch.Tensor, actions: torch.Tensor) -> Prediction:
        """Predict the next state, the reward, and whether the episode terminates."""
        outcome = self.outcome(self.forward(states, actions))
        return Prediction(*outcome.split(self._outcome_widths, 1))

    def reward_losses(self, logits: torch.Tensor, rewards: torch.Tensor) -> torch.Tensor:
        """Return the cross-entropy to the two nearest bins, in shares whose mean is the reward."""
        upper = torch.searchsorted(self.bins, rewards).clamp(1, REWARD_BINS - 1)
        lower = upper - 1
        upper_share = (rewards - self.bins[lower]) / (self.bins[upper] - self.bins[lower])
        logprobs = logits.log_softmax(-1).gather(-1, torch.stack([lower, upper], -1))
        lower_logprobs, upper_logprobs = logprobs.unbind(-1)
        return -lower_logprobs.lerp(upper_logprobs, upper_share.clamp(0, 1))


class ModelCritic(nn.Module):
    """The world model, and two estimates of Q from its features."""

    scale: torch.Tensor  # the mean size of a reward, which is the unit of the values

    def __init__(self, action_width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.model = WorldModel(action_width, hidden)
        self.values = NormalisedMLP([hidden[0], *hidden, hidden[-1], 1], activation=elu, twins=True)
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Return values, [2, batch], for the model's features, [batch, width]."""
        return self.values.forward(features.expand(2, -1, -1)).squeeze(2)
