"""Turns each part of an observation into floats of about unit size."""

import math

import torch
from torch import nn

from treadle.control.spaces import UNBOUNDED, Space

# Observations by key, each [batch, ...], or weights by name.
Tensors = dict[str, torch.Tensor]

MAX_DEVIATIONS = 10.0  # from the mean, at which a standardised value is clipped
NEVER_VARIED = 1e30  # as a standard deviation, it makes the input 0
ROUNDING = 1e-7  # of a mean. A smaller standard deviation is only float32's rounding


class Input(nn.Module):
    """Prepares the part `key` of an observation, as [batch, *shape]. The base changes nothing."""

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.key = key
        self.shape = shape

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return the prepared values."""
        return values


class Normaliser(Input):
    """Standardises values by their running mean and standard deviation.

    The learner updates it between versions, so that it and the workers standardise alike. A number
    that has never varied is ignored, since nothing has been learned about its other values.
    """

    count: torch.Tensor
    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        super().__init__(key, shape)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("deviation", torch.ones(shape))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return the standardised and clipped values."""
        return (values - self.mean).div_(self.deviation).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def observe(self, values: torch.Tensor) -> None:
        """Add a batch to the statistics, by Chan's formula for the variance of two samples."""
        batch_variance, batch_mean = torch.var_mean(values.double(), 0, correction=0)
        share = len(values) / (self.count.double() + len(values))
        shift = batch_mean - self.mean
        old_variance = torch.where(self.deviation < NEVER_VARIED, self.deviation.double() ** 2, 0)
        variance = share * batch_variance + (1 - share) * (old_variance + share * shift**2)

        self.count += len(values)
        self.mean += share * shift
        deviation = variance.sqrt().float()
        has_varied = deviation > ROUNDING * self.mean.abs()
        self.deviation.copy_(torch.where(has_varied, deviation, NEVER_VARIED))


class OneHot(Input):
    """Turns discrete values into one-hot vectors, which are laid end to end."""

    # For each column of the result: the dimension that it looks at, and the value that sets it.
    dimensions: torch.Tensor
    values: torch.Tensor

    def __init__(self, key: str, space: Space) -> None:
        super().__init__(key, (sum(space.choices),))
        dimensions = []
        values = []
        for dimension, count in enumerate(space.choices):
            for offset in range(count):
                dimensions.append(dimension)
                values.append(int(space.low[dimension]) + offset)
        self.register_buffer("dimensions", torch.tensor(dimensions), persistent=False)
        self.register_buffer("values", torch.tensor(values), persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return ones and zeros, [batch, all choices]."""
        flat = values.unsqueeze(-1).flatten(1)
        return (flat[:, self.dimensions] == self.values).float()


class Image(Input):
    """Scales pixels, and lays them out as [channels, height, width]. Frames become channels."""

    def __init__(self, key: str, space: Space) -> None:
        shape = space.shape
        if len(shape) == 2:
            shape = (1, *shape)
        channels_last = shape[-1] < shape[-3]
        if channels_last:
            *frames, height, width, channels = shape
        else:
            *frames, channels, height, width = shape
        super().__init__(key, (math.prod(frames) * channels, height, width))
        self._channels_last = channels_last
        peak = max(-space.low[0], space.high[0])
        self._scale = 1 / peak if 0 < peak < UNBOUNDED else 1.0

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return floats, [batch, channels, height, width]."""
        if self._channels_last:
            values = values.movedim(-1, -3)
        return values.reshape(values.shape[0], *self.shape).float() * self._scale


class StandardisedImage(Image):
    """An array that has an image's shape, but numbers in any units, such as a stack of tables."""

    def __init__(self, key: str, space: Space) -> None:
        super().__init__(key, space)
        self.normaliser = Normaliser(key, space.shape)
        self._scale = 1.0

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return the standardised values, laid out as an image."""
        return super().forward(self.normaliser.forward(values))


def normalisers_in(network: nn.Module) -> list[Normaliser]:
    """Return every normaliser that a module is or holds."""
    return [module for module in network.modules() if isinstance(module, Normaliser)]


def input_for(key: str, space: Space, *, normalise: bool, normalise_images: bool) -> Input:
    """Return the module that prepares a part of this space."""
    if space.kind == "choice":
        return OneHot(key, space)
    if space.kind == "image":
        if normalise_images and space.is_unscaled_image:
            return StandardisedImage(key, space)
        return Image(key, space)
    if normalise:
        return Normaliser(key, space.shape)
    return Input(key, space.shape)
