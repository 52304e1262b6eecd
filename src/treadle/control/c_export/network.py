"""Reads an actor as the plain arrays that its C file holds, or says why it has no such file."""

from typing import NamedTuple

import numpy as np
import torch

from treadle.control.export_checks import usual_value
from treadle.control.networks.actor import Actor
from treadle.control.networks.heads import Categorical, Deterministic, Gaussian, SquashedGaussian
from treadle.control.networks.inputs import Image, Normaliser
from treadle.control.networks.mlp import MLP, NormalisedMLP
from treadle.control.ranges import Ranges, accepted_range
from treadle.control.spaces import Team
from treadle.errors import UserError

# What each kind of head does to the last layer's outputs when it does not explore.
HEAD_MODES = {
    Categorical.mode: "argmax",
    Gaussian.mode: "identity",
    SquashedGaussian.mode: "tanh",
    Deterministic.mode: "tanh",
}


class Layer(NamedTuple):
    """A dense layer, and what follows it."""

    weights: np.ndarray  # [outputs, inputs]
    biases: np.ndarray
    is_normalised: bool  # whether layer normalisation comes before the activation
    activation: str | None


class InputTable(NamedTuple):
    """How each number of the flattened parts is checked and prepared. Each array is [numbers]."""

    low: np.ndarray
    high: np.ndarray
    usual: np.ndarray  # stands in for a value that is not finite
    offset: np.ndarray  # the mean, or a discrete number's first choice
    deviation: np.ndarray
    choices: np.ndarray  # 0 for a number that is not discrete


def refuse_unless_dense(actor: Actor, algorithm: str) -> None:
    """Raise `UserError` unless the actor consists of parts that the C file has."""
    if type(actor) is not Actor or type(actor.head).mode not in HEAD_MODES:
        raise UserError(
            f"A policy of {algorithm} does more than one pass through a network, so it cannot be "
            "written as C. Train a student with --algorithm distill --teacher RUN, and export that."
        )
    if actor.encoder.is_custom:
        raise UserError("An encoder of your own cannot be written as C. Use --format onnx.")
    for part in actor.encoder.parts:
        if isinstance(part, Image):
            raise UserError(
                f"'{part.key}' goes through convolutions, as an image does, and those cannot be "
                "written as C. Use --format onnx, or train with the wrapper FlattenObservation."
            )


def encoder_layers(actor: Actor) -> list[Layer]:
    """Return the dense layers between the prepared inputs and any memory."""
    mlp = actor.encoder.dense_layers
    if mlp is None:
        return []
    return _layers(mlp, activates_last=True)


def body_layers(actor: Actor) -> list[Layer]:
    """Return the dense layers between any memory and the head."""
    return _layers(actor.body, activates_last=False)


def _layers(mlp: MLP, *, activates_last: bool) -> list[Layer]:
    layers = []
    for number, (weights, biases) in enumerate(mlp.layers, 1):
        is_activated = activates_last or number < len(mlp.layers)
        layers.append(
            Layer(
                weights=weights.numpy(force=True),
                biases=biases.numpy(force=True),
                is_normalised=is_activated and isinstance(mlp, NormalisedMLP),
                activation=mlp.activation_name if is_activated else None,
            )
        )
    return layers


def recurrence_arrays(actor: Actor) -> dict[str, np.ndarray]:
    """Return the GRU's weights and biases by name. Their rows are its three gates in turn."""
    cell = actor.recurrence
    if cell is None:
        return {}
    tensors: dict[str, torch.Tensor] = {
        "input_weights": cell.weight_ih,
        "input_biases": cell.bias_ih,
        "memory_weights": cell.weight_hh,
        "memory_biases": cell.bias_hh,
    }
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def input_table(actor: Actor, team: Team, ranges: Ranges) -> InputTable:
    """Return the table of all the numbers that the actor sees."""
    tables = []
    for part in actor.encoder.parts:
        space = team.observations[part.key]
        low, high = accepted_range(ranges, part.key, space)
        zeros = np.zeros(space.size)
        table = InputTable(low, high, zeros, zeros, np.ones(space.size), zeros.astype(int))
        if space.kind == "choice":
            first = np.array(space.low)
            table = table._replace(usual=first, offset=first, choices=np.array(space.choices))
        else:
            table = table._replace(usual=usual_value(part, space).numpy().ravel())
        if isinstance(part, Normaliser):
            table = table._replace(
                offset=part.mean.numpy().ravel(), deviation=part.deviation.numpy().ravel()
            )
        tables.append(table)
    return InputTable(*(np.concatenate(columns) for columns in zip(*tables, strict=True)))
