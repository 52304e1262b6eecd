"""From an observation's parts to one vector of features."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from treadle.control.envs.making import find_function
from treadle.control.networks.inputs import Image, Input, Tensors, input_for
from treadle.control.networks.mlp import NormalisedMLP, orthogonal
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Space
from treadle.errors import UserError
from treadle.tasks.functions import user_traceback
from treadle.tasks.settings import Function

LARGE_IMAGE = 36  # pixels a side, the least that the large stack of convolutions takes


def cnn(shape: tuple[int, ...]) -> nn.Sequential:
    """Mnih et al.'s (2015) for large images, and two small convolutions for grids."""
    channels, side = shape[0], min(shape[1:])
    if side >= LARGE_IMAGE:
        convolutions, width = (
            [nn.Conv2d(channels, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)],
            512,
        )
    else:
        convolutions, width = (
            [nn.Conv2d(channels, 16, 3, 1 + (side > 16), 1), nn.Conv2d(16, 32, 3, 2, 1)],
            128,
        )
    network = nn.Sequential(
        *[part for layer in convolutions for part in (layer, nn.ReLU())], nn.Flatten()
    )
    dense = nn.Linear(network(torch.zeros(1, *shape)).shape[1], width)
    for layer in (*convolutions, dense):
        orthogonal(layer)
    return network.append(dense).append(nn.ReLU())


class _SideBySide(nn.Module):
    """Images through convolutions, and all else as it is."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        super().__init__()
        self._by_key = {part.key: cnn(part.shape) for part in inputs if isinstance(part, Image)}
        self.convolutions = nn.ModuleList(self._by_key.values())

    def forward(self, observations: Tensors) -> torch.Tensor:
        features = [
            self._by_key[key](x)
            if key in self._by_key
            else x
            if x.ndim == 2
            else x.unsqueeze(-1).flatten(1)
            for key, x in observations.items()
        ]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def normalising(settings: NetworkSettings) -> dict[str, Any]:
    """Return the arguments that tell an encoder which of its inputs to standardise."""
    return {
        "normalise": bool(settings.normalise_observations),
        "normalise_images": bool(settings.normalise_images),
    }


class Encoder(nn.Module):
    def __init__(
        self,
        parts: Mapping[str, Space],
        *,
        normalise: bool,
        normalise_images: bool = False,
        own: Function | None = None,
    ) -> None:
        """The user's `own` is built from the prepared parts' shapes, and called with the prepared parts."""
        super().__init__()
        inputs = [
            input_for(key, space, normalise=normalise, normalise_images=normalise_images)
            for key, space in parts.items()
        ]
        self.inputs, self.parts, self.is_own = nn.ModuleList(inputs), inputs, bool(own)
        shapes = {part.key: part.shape for part in inputs}
        build = find_function(own, "encoder") if own else lambda _: _SideBySide(inputs)
        try:
            self.network = build(shapes).eval()
            features = self.network({key: torch.zeros(2, *shape) for key, shape in shapes.items()})
        except Exception as error:
            raise UserError(
                f"encoder: it failed on observations of {shapes}:\n{user_traceback(error)}"
            ) from None
        if not isinstance(features, torch.Tensor) or features.ndim != 2:
            found = (
                tuple(features.shape)
                if isinstance(features, torch.Tensor)
                else type(features).__name__
            )
            raise UserError(
                f"encoder: it must return a tensor of [batch, features], and returned {found}."
            )
        self.width = features.shape[1]

    def forward(self, observations: Tensors) -> torch.Tensor:
        return self.network.forward(
            {part.key: part.forward(observations[part.key]) for part in self.parts}
        )


class Embedding(Encoder):
    """The same, and then dense layers to a bounded vector: MR.Q's state."""

    def __init__(self, parts: Mapping[str, Space], hidden: Sequence[int], **options: Any) -> None:
        super().__init__(parts, **options)
        self.layers = NormalisedMLP([self.width, *hidden, hidden[0]], activation=nn.functional.elu)
        self.width = hidden[0]
        self.large_images = {
            p.key for p in self.parts if isinstance(p, Image) and min(p.shape[1:]) >= LARGE_IMAGE
        }

    def forward(self, observations: Tensors, shifts: torch.Tensor | None = None) -> torch.Tensor:
        """Large images are moved by `shifts`, [batch, 2] in pixels. A grid's cells would lose their meaning."""
        prepared = {part.key: part.forward(observations[part.key]) for part in self.parts}
        if shifts is not None:
            prepared |= {key: shifted(prepared[key], shifts) for key in self.large_images}
        return self.layers.activate(self.layers.forward(self.network.forward(prepared)))


def shifted(images: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """[batch, channels, height, width], with the edges drawn out."""
    for axis, shift in zip((2, 3), shifts.T, strict=True):
        size = images.shape[axis]
        places = (torch.arange(size, device=images.device) - shift[:, None]).clamp(0, size - 1)
        images = images.gather(axis, places[:, None].unsqueeze(5 - axis).expand_as(images))
    return images
