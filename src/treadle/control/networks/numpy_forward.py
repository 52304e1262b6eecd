"""A small actor's forward pass in numpy, whose operations start several times sooner than torch's.

It reads the actor's own memory, so it follows each new version. `logprob_gap` compares the two on every step.
"""

from collections.abc import Callable

import numpy as np

from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import MAX_DEVIATIONS, Input, Normaliser
from treadle.control.networks.mlp import MLP
from treadle.control.spaces import Arrays

MOST_MULTIPLICATIONS = (
    2**18
)  # in one layer. Beyond this the start no longer matters, and numpy starts threads


def shortcut(actor: Actor, lanes: int) -> Callable[[Arrays], np.ndarray] | None:
    """From observations to the body's outputs, if the actor is dense layers on one vector."""
    part, *others = actor.encoder.parts
    has_more = others or actor.memory_size or actor.encoder.is_own or type(actor.body) is not MLP
    is_plain = not has_more and type(part) in (Input, Normaliser)
    if not is_plain or any(
        not w.is_cpu or lanes * w.numel() > MOST_MULTIPLICATIONS for w in actor.body.weights
    ):
        return None
    *hidden, last = [
        (weight.detach().numpy().T, bias.detach().numpy()) for weight, bias in actor.body.layers
    ]
    standard = (part.mean.numpy(), part.deviation.numpy()) if isinstance(part, Normaliser) else None
    activation = np.tanh if actor.body.tanh else lambda values: np.maximum(values, 0)

    def outputs(observations: Arrays) -> np.ndarray:
        values = observations[part.key]
        if standard:
            values = np.minimum(
                np.maximum((values - standard[0]) / standard[1], -MAX_DEVIATIONS), MAX_DEVIATIONS
            )
        values = values.reshape(lanes, -1)
        for weight, bias in hidden:
            values = activation(values.dot(weight) + bias)
        return values.dot(last[0]) + last[1]

    return outputs
