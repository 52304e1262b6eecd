"""The network that acts. It is all that workers get, and all that a run exports."""

from collections.abc import Callable

import torch
from torch import nn

from treadle.control.networks.encoders import Encoder
from treadle.control.networks.heads import Head
from treadle.control.networks.inputs import Image, Tensors
from treadle.control.networks.mlp import MLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import MASK

INHERITED_LOG_STD = -1.5  # for an actor that starts from a deterministic one


class Actor(nn.Module):
    """Observations pass through an encoder, a GRU if it is recurrent, a dense body and a head.

    Each algorithm chooses these parts in its `build_actor`. `build_body` gets the layers' widths.
    """

    def __init__(
        self,
        encoder: Encoder,
        head: Head,
        settings: NetworkSettings,
        build_body: Callable[[list[int]], MLP] = MLP,
    ) -> None:
        super().__init__()
        assert settings.hidden, "the algorithm's defaults are filled in"
        self.encoder = encoder
        self.memory_size = 0
        self.recurrence = None
        if settings.recurrent:
            self.memory_size = settings.hidden[0]
            self.recurrence = nn.GRUCell(encoder.width, self.memory_size)
        self.feature_width = encoder.width + self.memory_size
        self.head = head
        self.body = build_body([self.feature_width, *settings.hidden, head.size])

    @property
    def is_standard(self) -> bool:
        """Return whether it is on the CPU, and has no memory, convolution or code of the user's."""
        has_images = any(isinstance(part, Image) for part in self.encoder.parts)
        is_dense = not (self.memory_size or self.encoder.is_custom or has_images)
        return is_dense and self.head.randomness.is_cpu

    def forward(
        self, observations: Tensors, memory: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the head's parameters for one step, and the next memory, [batch, memory_size]."""
        outputs, memory = self.outputs(observations, memory)
        return self.head.forward(outputs, observations.get(MASK)), memory

    def outputs(
        self, observations: Tensors, memory: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return what the head takes for one step, [batch, head.size], and the next memory."""
        features, memory = self.features(observations, memory)
        return self.body.forward(features), memory

    def action_params(self, observations: Tensors) -> torch.Tensor:
        """Return the head's parameters, for an actor without a memory."""
        return self.params_from_features(self.encoder.forward(observations), observations)

    def params_from_features(self, features: torch.Tensor, observations: Tensors) -> torch.Tensor:
        """Return the head's parameters, under the observations' action mask if they have one."""
        return self.head.forward(self.body.forward(features), observations.get(MASK))

    def features(
        self, observations: Tensors, memory: torch.Tensor, goes_on: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return features, [batch, feature_width], and the memory after each observation.

        `memory` is [slots, memory_size]. With `goes_on`, [steps * slots], the batch is several
        steps of those slots, time first, and a slot forgets all after a step where it is false.
        """
        encoded = self.encoder.forward(observations)
        if self.recurrence is None:
            return encoded, memory
        if goes_on is None:
            memories = self.recurrence(encoded, memory)
        else:
            memories = _unroll(self.recurrence, encoded, memory, goes_on)
        return torch.cat([encoded, memories], 1), memories

    @torch.no_grad()
    def inherit(self, saved: Tensors) -> None:
        """Take over the weights of an actor with the same layers, so as to act as it did.

        Only one of the two heads may take log standard deviations from the body's last layer.
        """
        exploration_buffers = dict(self.head.named_buffers("head"))
        action_size = self.head.space.size
        for name, tensor in self.state_dict().items():
            if name in exploration_buffers:
                continue
            if tensor.shape == saved[name].shape:
                tensor.copy_(saved[name])
                continue
            is_bias = tensor.ndim == 1
            tensor.fill_(INHERITED_LOG_STD if is_bias else 0)
            tensor[:action_size] = saved[name][:action_size]


def _unroll(
    cell: nn.GRUCell, encoded: torch.Tensor, memory: torch.Tensor, goes_on: torch.Tensor
) -> torch.Tensor:
    """Return the memory after each of several steps, [steps * slots, memory_size]."""
    slots = len(memory)
    steps = zip(encoded.split(slots), goes_on.unsqueeze(1).split(slots), strict=True)
    memories = []
    for inputs, keeps_memory in steps:
        memory = cell(inputs, memory)
        memories.append(memory)
        memory = memory * keeps_memory
    return torch.cat(memories)
