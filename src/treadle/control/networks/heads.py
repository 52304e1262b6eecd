"""From a network's outputs to actions: [batch, dimensions], as indices from 0 or as floats on a scale of -1 to 1.

Workers sample in numpy, with noise that is drawn for a whole rollout at once, from the lease's own seed.
"""

import math

import numpy as np
import torch
from torch import nn

from treadle.control.spaces import Space

FORBIDDEN = -1e30  # finite, so that a probability of 0 times its logarithm is 0
LOG_ROOT_TAU = math.log(math.tau) / 2
LOG_DEVIATIONS = -20, 2
ALL_THE_WAY = 2.0**30  # steps
GUMBEL_TEMPERATURE = 10


class Head(nn.Module):
    randomness: (
        torch.Tensor
    )  # the share of uniformly random actions, for algorithms that explore so
    guided_steps: torch.Tensor  # at the start of each episode, in a run that has a guide

    def __init__(self, space: Space, size: int | None = None) -> None:
        super().__init__()
        self.space, self.size = space, size or space.size  # of the network's output
        self.register_buffer("randomness", torch.ones(()))
        self.register_buffer("guided_steps", torch.tensor(ALL_THE_WAY))

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        return generator.standard_normal((*shape, self.space.size), np.float32)

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        raise NotImplementedError

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """The parameters that the methods below take."""
        return outputs

    def best(self, parameters: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def assess(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Log-probabilities, [batch]. Algorithms that replay have no use for them."""
        return parameters.new_zeros(len(actions))

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Choices(Head):
    """Discrete, MultiDiscrete and MultiBinary alike. The parameters are [batch, dimensions, the most choices]."""

    places: torch.Tensor
    padding: torch.Tensor

    def __init__(self, space: Space) -> None:
        super().__init__(space, sum(space.choices))
        counts = np.array(space.choices)[:, None]
        padding = np.arange(counts.max()) >= counts
        self._places = (
            counts.cumsum(0) - counts + np.arange(counts.max()) * ~padding
        )  # padding repeats the first
        self._is_ragged = padding.any()
        self.register_buffer("places", torch.tensor(self._places), persistent=False)
        self.register_buffer("padding", torch.tensor(padding), persistent=False)

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        return generator.gumbel(size=(*shape, self.size))

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        scores = outputs + noise if mask is None else np.where(mask, outputs + noise, FORBIDDEN)
        return scores.take(self._places, 1).argmax(2)

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        outputs = outputs if mask is None else outputs.masked_fill(~mask, FORBIDDEN)
        if self._is_ragged:
            return outputs[:, self.places].masked_fill(self.padding, 2 * FORBIDDEN)
        return outputs.view(-1, *self._places.shape)

    def best(self, parameters: torch.Tensor) -> torch.Tensor:
        return parameters.argmax(2)

    def assess(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return parameters.log_softmax(2).gather(2, actions.unsqueeze(2)).sum((1, 2))

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        logprobs = parameters.log_softmax(2)
        return -(logprobs.exp() * logprobs).sum((1, 2))


class Greedy(Choices):
    """The parameters are action values. Noise either drowns them or is absent."""

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        is_random = generator.random((*shape, 1)) < self.randomness.item()
        return is_random * generator.random((*shape, self.size)) * 1e20


class Relaxed(Choices):
    """One choice, as shares that a gradient can pass through (Jang et al., 2017). The largest is taken."""

    deviation: torch.Tensor  # of the noise on the shares

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.register_buffer("deviation", torch.zeros(()))

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        return np.stack(
            [super().noise(shape, generator), generator.standard_normal((*shape, self.size))], -1
        )

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        if self.randomness:
            return super().sample(np.zeros_like(outputs), noise[..., 0], mask)
        parameters = torch.from_numpy(
            outputs if mask is None else np.where(mask, outputs, FORBIDDEN)
        )
        shares = self.shares(parameters, torch.from_numpy(noise[..., 0])).numpy()
        return super().sample(shares, self.deviation.item() * noise[..., 1], mask)

    @staticmethod
    def shares(logits: torch.Tensor, gumbel: torch.Tensor) -> torch.Tensor:
        return ((logits + gumbel) / GUMBEL_TEMPERATURE).softmax(1)


class Gaussian(Head):
    """With a deviation that is learned, but the same in every state. The environment gets its samples clipped."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.log_deviation = nn.Parameter(torch.full((space.size,), -0.5))

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        return super().noise(shape, generator) * self.log_deviation.exp().numpy(force=True)

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        return outputs + noise

    def best(self, parameters: torch.Tensor) -> torch.Tensor:
        return parameters

    def assess(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        deviations = (actions - parameters) / self.log_deviation.exp()
        return -(deviations.square() / 2 + (self.log_deviation + LOG_ROOT_TAU)).sum(1)

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        return (self.log_deviation + (LOG_ROOT_TAU + 0.5)).sum().expand(len(parameters))


def _uniform(normal: np.ndarray) -> np.ndarray:
    return torch.erf(torch.from_numpy(normal) / math.sqrt(2)).numpy()


class Squashed(Head):
    """The tanh of a Gaussian, whose mean and log-deviation are the parameters' halves."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, 2 * space.size)

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        mean, log_deviation = (
            outputs[:, : self.space.size],
            outputs[:, self.space.size :].clip(*LOG_DEVIATIONS),
        )
        return _uniform(noise) if self.randomness else np.tanh(mean + noise * np.exp(log_deviation))

    def draw(
        self, parameters: torch.Tensor, noise: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Actions and their log-probabilities, both differentiable."""
        mean, log_deviation = parameters.chunk(2, 1)
        log_deviation = log_deviation.clamp(*LOG_DEVIATIONS)
        free = torch.addcmul(mean, noise, log_deviation.exp())
        constant = noise.square().mul_(-0.5).sub_(LOG_ROOT_TAU + math.log(4))
        log_cosh = torch.logaddexp(
            free, -free
        )  # plus log 2. The slope of tanh is 1 / cosh², and this cannot overflow
        return free.tanh(), torch.add(constant - log_deviation, log_cosh, alpha=2).sum(1)

    def best(self, parameters: torch.Tensor) -> torch.Tensor:
        return parameters[:, : self.space.size].tanh()


class Deterministic(Head):
    deviation: torch.Tensor  # of the noise that it explores with

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.register_buffer("deviation", torch.zeros(()))

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        return (
            _uniform(noise)
            if self.randomness
            else (np.tanh(outputs) + self.deviation.item() * noise).clip(-1, 1)
        )

    def best(self, parameters: torch.Tensor) -> torch.Tensor:
        return parameters.tanh()
