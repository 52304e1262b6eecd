"""Turns a network's outputs into actions.

Actions are [batch, dimensions]: indices from 0, or floats on a scale of -1 to 1. Workers sample in
numpy, with noise that is drawn for a whole rollout at once, from the lease's own seed. The learner
computes log-probabilities and entropies in torch.
"""

import math

import numpy as np
import torch
from torch import nn

from treadle.control.spaces import Space

# The logit of a masked choice. It is finite, so that a probability of 0 times its logarithm is 0.
MASKED_LOGIT = -1e30
LOG_SQRT_2PI = math.log(math.tau) / 2
MIN_LOG_STD = -20
MAX_LOG_STD = 2
WHOLE_EPISODE = 2.0**30  # steps


class Head(nn.Module):
    """The distribution of actions, given the `size` outputs of the actor's body.

    Its buffers reach the workers with the weights, so they are how the learner sets exploration.
    """

    # The share of uniformly random actions, for algorithms that explore so.
    randomness: torch.Tensor
    # The steps that a guide plays at the start of each episode, in a run that has one.
    guided_steps: torch.Tensor

    def __init__(self, space: Space, size: int) -> None:
        super().__init__()
        self.space = space
        self.size = size
        self.register_buffer("randomness", torch.ones(()))
        self.register_buffer("guided_steps", torch.tensor(WHOLE_EPISODE))

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """Draw the noise for `shape` actions, [*shape, ...]."""
        return generator.standard_normal((*shape, self.space.size), np.float32)

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return the exploring actions for one step's outputs and noise."""
        raise NotImplementedError

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """Return the distribution's parameters, which the methods below take."""
        return outputs

    def mode(self, params: torch.Tensor) -> torch.Tensor:
        """Return the actions to take without exploration."""
        raise NotImplementedError

    def log_prob(self, params: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return log-probabilities, [batch]. They are 0 for heads whose algorithms use none."""
        return params.new_zeros(len(actions))

    def entropy(self, params: torch.Tensor) -> torch.Tensor:
        """Return entropies in nats, [batch]."""
        raise NotImplementedError


class Categorical(Head):
    """A softmax for each dimension of a Discrete, MultiDiscrete or MultiBinary action.

    The outputs are all dimensions' logits end to end. The parameters are the same logits as
    [batch, dimensions, the most choices], padded where a dimension has fewer.
    """

    # Both are [dimensions, the most choices].
    columns: torch.Tensor  # where each logit is among the outputs
    padding: torch.Tensor

    def __init__(self, space: Space) -> None:
        super().__init__(space, size=sum(space.choices))
        counts = np.array(space.choices)[:, None]
        choices = np.arange(counts.max())
        padding = choices >= counts
        first_columns = counts.cumsum(0) - counts
        # Padding repeats a dimension's first choice, so that an argmax never picks it.
        self._columns = first_columns + np.where(padding, 0, choices)
        self._has_padding = padding.any()
        self.register_buffer("columns", torch.tensor(self._columns), persistent=False)
        self.register_buffer("padding", torch.tensor(padding), persistent=False)

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """Draw Gumbel noise. The argmax of logits plus such noise is a sample of their softmax."""
        return generator.gumbel(size=(*shape, self.size))

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return each dimension's allowed choice with the highest noisy output."""
        scores = outputs + noise
        if mask is not None:
            scores = np.where(mask, scores, MASKED_LOGIT)
        return scores.take(self._columns, 1).argmax(2)

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """Return masked logits, [batch, dimensions, the most choices]."""
        if mask is not None:
            outputs = outputs.masked_fill(~mask, MASKED_LOGIT)
        if self._has_padding:
            return outputs[:, self.columns].masked_fill(self.padding, 2 * MASKED_LOGIT)
        return outputs.view(-1, *self._columns.shape)

    def mode(self, params: torch.Tensor) -> torch.Tensor:
        """Return each dimension's likeliest choice."""
        return params.argmax(2)

    def log_prob(self, params: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return the sum of the dimensions' log-probabilities, [batch]."""
        return params.log_softmax(2).gather(2, actions.unsqueeze(2)).sum((1, 2))

    def entropy(self, params: torch.Tensor) -> torch.Tensor:
        """Return the sum of the dimensions' entropies, [batch]."""
        logprobs = params.log_softmax(2)
        return -(logprobs.exp() * logprobs).sum((1, 2))


class EpsilonGreedy(Categorical):
    """Takes the choice with the highest Q-value, or a random one with the chance `randomness`."""

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """Draw noise that either drowns the values or is absent."""
        is_random = generator.random((*shape, 1)) < self.randomness.item()
        drowning_noise = generator.random((*shape, self.size)) * 1e20
        return np.where(is_random, drowning_noise, 0.0)


class Gaussian(Head):
    """A normal distribution around the outputs, whose samples the environment gets clipped.

    Its standard deviation is learned, and is the same in every state.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space, size=space.size)
        self.log_deviation = nn.Parameter(torch.full((space.size,), -0.5))

    def noise(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """Draw normal noise with the learned standard deviation."""
        return super().noise(shape, generator) * self.log_deviation.exp().numpy(force=True)

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return the mean plus the noise."""
        return outputs + noise

    def mode(self, params: torch.Tensor) -> torch.Tensor:
        """Return the mean."""
        return params

    def log_prob(self, params: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return log-densities, [batch]."""
        standardised = (actions - params) / self.log_deviation.exp()
        return -(standardised.square() / 2 + (self.log_deviation + LOG_SQRT_2PI)).sum(1)

    def entropy(self, params: torch.Tensor) -> torch.Tensor:
        """Return the one entropy of all states, [batch]."""
        return (self.log_deviation + (LOG_SQRT_2PI + 0.5)).sum().expand(len(params))


class SquashedGaussian(Head):
    """The tanh of a Gaussian. The outputs are its means and then its log standard deviations."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, size=2 * space.size)

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return samples, or uniformly random actions until learning starts."""
        if self.randomness:
            return _to_uniform(noise)
        mean = outputs[:, : self.space.size]
        log_std = outputs[:, self.space.size :].clip(MIN_LOG_STD, MAX_LOG_STD)
        return np.tanh(mean + noise * np.exp(log_std))

    def rsample(
        self, params: torch.Tensor, noise: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return actions and their log-probabilities, [batch], which both have gradients."""
        mean, log_std = params.chunk(2, 1)
        log_std = log_std.clamp(MIN_LOG_STD, MAX_LOG_STD)
        unsquashed = torch.addcmul(mean, noise, log_std.exp())

        # The slope of tanh is 1 / cosh², so log p(tanh u) = log N(u) + 2 log cosh(u). Written as
        # 2 log(e^u + e^-u) - log 4, the last term cannot overflow.
        constant = noise.square().mul_(-0.5).sub_(LOG_SQRT_2PI + math.log(4))
        log_2cosh = torch.logaddexp(unsquashed, -unsquashed)
        actions = unsquashed.tanh()
        logprobs = torch.add(constant - log_std, log_2cosh, alpha=2).sum(1)
        return actions, logprobs

    def mode(self, params: torch.Tensor) -> torch.Tensor:
        """Return the tanh of the mean."""
        return params[:, : self.space.size].tanh()


class Deterministic(Head):
    """The tanh of the outputs, to which workers add normal noise."""

    deviation: torch.Tensor  # of that noise

    def __init__(self, space: Space) -> None:
        super().__init__(space, size=space.size)
        self.register_buffer("deviation", torch.zeros(()))

    def sample(self, outputs: np.ndarray, noise: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return noisy actions, or uniformly random ones until learning starts."""
        if self.randomness:
            return _to_uniform(noise)
        return (np.tanh(outputs) + self.deviation.item() * noise).clip(-1, 1)

    def mode(self, params: torch.Tensor) -> torch.Tensor:
        """Return the actions without noise."""
        return params.tanh()


def _to_uniform(normal: np.ndarray) -> np.ndarray:
    """Turn standard normal noise into noise that is uniform from -1 to 1."""
    return torch.erf(torch.from_numpy(normal) / math.sqrt(2)).numpy()
