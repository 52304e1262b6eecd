"""A small actor's forward pass in numpy, whose operations start several times sooner than torch's.

It reads the actor's own memory, so it follows each new version of the weights. The metric
`logprob_gap` compares it with the learner's forward pass on every step.
"""

import numpy as np

from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import MAX_DEVIATIONS, Input, Normaliser
from treadle.control.networks.mlp import MLP
from treadle.control.spaces import Arrays

ENABLED = True

# In one layer. With more, starting an operation costs little beside it, and numpy starts threads.
MAX_MULTIPLICATIONS = 2**18


def applies_to(actor: Actor, slots: int) -> bool:
    """Return whether the actor is only small dense layers on one vector, on the CPU."""
    if not ENABLED or actor.memory_size or actor.encoder.is_custom or type(actor.body) is not MLP:
        return False
    parts = actor.encoder.parts
    if len(parts) > 1 or type(parts[0]) not in (Input, Normaliser):
        return False
    return all(
        weight.is_cpu and slots * weight.numel() <= MAX_MULTIPLICATIONS
        for weight in actor.body.weights
    )


class NumpyForward:
    """Computes the outputs of an actor's body from observations."""

    def __init__(self, actor: Actor) -> None:
        (part,) = actor.encoder.parts
        self._key = part.key
        self._statistics = None
        if isinstance(part, Normaliser):
            self._statistics = (part.mean.numpy(), part.deviation.numpy())
        *self._hidden_layers, self._last_layer = [
            (weight.detach().numpy().T, bias.detach().numpy()) for weight, bias in actor.body.layers
        ]
        self._activation = np.tanh if actor.body.tanh else _relu

    def __call__(self, observations: Arrays) -> np.ndarray:
        values = observations[self._key]
        if self._statistics:
            mean, deviation = self._statistics
            values = (values - mean) / deviation
            values = np.minimum(np.maximum(values, -MAX_DEVIATIONS), MAX_DEVIATIONS)
        values = values.reshape(len(values), -1)
        for weight, bias in self._hidden_layers:
            values = self._activation(values.dot(weight) + bias)
        weight, bias = self._last_layer
        return values.dot(weight) + bias


def _relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0)
