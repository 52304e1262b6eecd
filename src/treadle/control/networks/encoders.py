"""Turns the parts of an observation into one vector of features."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import nn

from treadle.control.envs.making import find_function
from treadle.control.networks.inputs import Image, Input, Tensors, input_for
from treadle.control.networks.mlp import MLP, init_orthogonal
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Space
from treadle.errors import UserError
from treadle.tasks.functions import user_traceback
from treadle.tasks.settings import Function

LARGE_IMAGE = 36  # pixels a side, the least that the large stack of convolutions takes


def _build_cnn(shape: tuple[int, ...]) -> nn.Sequential:
    """Return Mnih et al.'s (2015) network for large images, or two small convolutions for grids."""
    channels, height, width = shape
    side = min(height, width)
    if side >= LARGE_IMAGE:
        features = 512
        convolutions = [
            nn.Conv2d(channels, 32, kernel_size=8, stride=4),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.Conv2d(64, 64, kernel_size=3),
        ]
    else:
        features = 128
        first_stride = 2 if side > 16 else 1
        convolutions = [
            nn.Conv2d(channels, 16, kernel_size=3, stride=first_stride, padding=1),
            nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
        ]

    network = nn.Sequential()
    for convolution in convolutions:
        network.extend([convolution, nn.ReLU()])
    network.append(nn.Flatten())
    flat_width = network(torch.zeros(1, *shape)).shape[1]
    dense = nn.Linear(flat_width, features)
    network.extend([dense, nn.ReLU()])

    for convolution in convolutions:
        init_orthogonal(convolution)
    init_orthogonal(dense)
    return network


class _DefaultNetwork(nn.Module):
    """Concatenates the parts: images after their convolutions, and all else as it is."""

    def __init__(self, parts: Sequence[Input], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        image_keys = [part.key for part in parts if isinstance(part, Image)]
        self._cnn_by_key = {key: _build_cnn(shapes[key]) for key in image_keys}
        self.convolutions = nn.ModuleList(self._cnn_by_key.values())

    def forward(self, observations: Tensors) -> torch.Tensor:
        """Return features, [batch, width]."""
        features = []
        for key, values in observations.items():
            if key in self._cnn_by_key:
                features.append(self._cnn_by_key[key](values))
            elif values.ndim == 2:
                features.append(values)
            else:
                features.append(values.unsqueeze(-1).flatten(1))
        if len(features) == 1:
            return features[0]
        return torch.cat(features, 1)


class Encoder(nn.Module):
    """Prepares each part of an observation, and passes them through a network.

    The user's `custom` network is built from the prepared parts' shapes, and is called with the
    prepared parts.
    """

    def __init__(
        self, spaces: Mapping[str, Space], settings: NetworkSettings, custom: Function | None = None
    ) -> None:
        super().__init__()
        normalise = bool(settings.normalise_observations)
        normalise_images = bool(settings.normalise_images)
        # A plain list is quicker to go through, and the ModuleList makes torch save its modules.
        self.parts = [
            input_for(key, space, normalise=normalise, normalise_images=normalise_images)
            for key, space in spaces.items()
        ]
        self.inputs = nn.ModuleList(self.parts)

        self.is_custom = bool(custom)
        if custom:
            build_network = find_function(custom, "encoder")
        else:
            build_network = partial(_DefaultNetwork, self.parts)
        shapes = {part.key: part.shape for part in self.parts}
        try:
            self.network = build_network(shapes).eval()
            features = self.network({key: torch.zeros(2, *shape) for key, shape in shapes.items()})
        except Exception as error:
            raise UserError(
                f"encoder: it failed on observations of {shapes}:\n{user_traceback(error)}"
            ) from None
        self.width = _checked_width(features)

    @property
    def dense_layers(self) -> MLP | None:
        """Return the layers, each of them activated, that a subclass puts after the network."""
        return None

    def prepare(self, observations: Tensors) -> Tensors:
        """Return each part as floats of about unit size."""
        return {part.key: part.forward(observations[part.key]) for part in self.parts}

    def forward(self, observations: Tensors) -> torch.Tensor:
        """Return features, [batch, width]."""
        return self.network.forward(self.prepare(observations))


def _checked_width(features: object) -> int:
    """Return the width of what an encoder returned, which must be [batch, features]."""
    if not isinstance(features, torch.Tensor):
        returned = type(features).__name__
    elif features.ndim != 2:
        returned = str(tuple(features.shape))
    else:
        return features.shape[1]
    raise UserError(
        f"encoder: it must return a tensor of [batch, features], and returned {returned}."
    )
