"""Each part of an observation becomes floats of about unit size."""

import math

import torch
from torch import nn

from treadle.control.spaces import UNBOUNDED, Space

Tensors = dict[str, torch.Tensor]  # observations by key, each [batch, ...]

MAX_DEVIATIONS = 10.0
NEVER_VARIED = 1e30  # as a deviation, it makes the input 0
ROUNDING = 1e-7  # of a mean: a smaller deviation is only that of float32


class Input(nn.Module):
    def __init__(self, key: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.key, self.shape = key, shape  # the shape of its result

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values


class Normaliser(Input):
    """The learner updates it between versions, so that it and the workers standardise alike.

    A number that has never varied is ignored, since nothing has been learned about its other values.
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
        return (values - self.mean).div_(self.deviation).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def observe(self, values: torch.Tensor) -> None:
        """Chan's formula for the variance of two samples together."""
        variance, mean = torch.var_mean(values.double(), 0, correction=0)
        share, shift = len(values) / (self.count.double() + len(values)), mean - self.mean
        earlier_variance = torch.where(
            self.deviation < NEVER_VARIED, self.deviation.double() ** 2, 0
        )
        variance = share * variance + (1 - share) * (earlier_variance + share * shift**2)
        self.count += len(values)
        self.mean += share * shift
        deviation = variance.sqrt().float()
        self.deviation.copy_(
            torch.where(deviation > ROUNDING * self.mean.abs(), deviation, NEVER_VARIED)
        )


class OneHot(Input):
    places: torch.Tensor
    values: torch.Tensor

    def __init__(self, key: str, space: Space) -> None:
        super().__init__(key, (sum(space.choices),))
        pairs = [
            (i, int(space.low[i]) + value)
            for i, count in enumerate(space.choices)
            for value in range(count)
        ]
        for name, column in zip(("places", "values"), zip(*pairs, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(column), persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return (values.unsqueeze(-1).flatten(1)[:, self.places] == self.values).float()


class Image(Input):
    """[channels, height, width]. Stacked frames become channels."""

    def __init__(self, key: str, space: Space) -> None:
        *frames, first, _, last = shape = space.shape if len(space.shape) > 2 else (1, *space.shape)
        self._channels_last = last < first
        height, width = shape[-3:-1] if self._channels_last else shape[-2:]
        super().__init__(key, (math.prod(frames) * min(first, last), height, width))
        peak = max(-space.low[0], space.high[0])
        self._scale = 1 / peak if 0 < peak < UNBOUNDED else 1.0

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        values = values.movedim(-1, -3) if self._channels_last else values
        return values.reshape(values.shape[0], *self.shape).float() * self._scale


class StandardisedImage(Image):
    """An array that has an image's shape, but numbers in any units, such as a stack of tables."""

    def __init__(self, key: str, space: Space) -> None:
        super().__init__(key, space)
        self.normaliser = Normaliser(key, space.shape)
        self._scale = 1.0

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return super().forward(self.normaliser.forward(values))


def normaliser_of(part: Input) -> Normaliser | None:
    return next((module for module in part.modules() if isinstance(module, Normaliser)), None)


def input_for(key: str, space: Space, *, normalise: bool, normalise_images: bool = False) -> Input:
    if space.kind == "vector":
        return (Normaliser if normalise else Input)(key, space.shape)
    if normalise_images and space.is_unscaled_image:
        return StandardisedImage(key, space)
    return (Image if space.kind == "image" else OneHot)(key, space)
