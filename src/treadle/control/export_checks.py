"""What every export of an actor must compute, and the inputs on which that is checked.

An export's inputs are the observation's parts, then any mask, and then any memory.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from treadle.control.history import History
from treadle.control.names import ACTION
from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Input, Tensors, normalisers_in
from treadle.control.ranges import Ranges, out_of_range
from treadle.control.rate_limit import actions_for_env, resting_action
from treadle.control.spaces import MASK, PREVIOUS_ACTION, Space, Team
from treadle.errors import RunFailed

NEXT_MEMORY = "next_memory"
NEXT_PAST_STEPS = "next_past_steps"
OUT_OF_RANGE = "out_of_range"
CHECKED_OBSERVATIONS = 64
TOLERANCE = 1e-4


def usual_value(part: Input, space: Space) -> torch.Tensor:
    """Return what an export reads in place of a number that is not finite.

    That is the mean in training, or without a normaliser the middle of the bounds. For the previous
    action it is the one from which an episode starts.
    """
    if part.key == PREVIOUS_ACTION:
        return torch.tensor(resting_action(space)).reshape(space.shape)
    normalisers = normalisers_in(part)
    if normalisers:
        return normalisers[0].mean.clone()
    centre = torch.tensor(space.scale.centre)
    if space.kind == "image":
        return centre.reshape(())
    return centre.reshape(space.shape)


def observations_among(inputs: Sequence[torch.Tensor], team: Team) -> Tensors:
    """Return an export's inputs by their keys, without the memory."""
    keys = list(team.observations)
    if team.masked:
        keys.append(MASK)
    return dict(zip(keys, inputs, strict=False))


@torch.inference_mode()
def actor_outputs(
    actor: Actor, team: Team, ranges: Ranges, inputs: Sequence[torch.Tensor]
) -> dict[str, np.ndarray]:
    """Return what an export should return for these inputs, by name."""
    observations = observations_among(inputs, team)
    arrays = {key: values.numpy() for key, values in observations.items()}
    memory = inputs[-1] if actor.memory_size else torch.zeros(0)
    params, memory = actor(observations, memory)
    outputs = {
        ACTION: actions_for_env(team.actions, actor.head.mode(params).numpy(), arrays),
        NEXT_MEMORY: memory.numpy(),
        OUT_OF_RANGE: out_of_range(ranges, team, arrays),
    }
    history = History.of_team(team)
    if history:
        outputs[NEXT_PAST_STEPS] = history.advanced(arrays, outputs[ACTION])
    return outputs


def refuse_other_outputs(
    results: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], whose: str
) -> None:
    """Raise `RunFailed` unless an export's results are the expected ones, but for rounding."""
    for name, result in results.items():
        largest = max(1, np.abs(expected[name]).max())
        if not np.allclose(result, expected[name], rtol=TOLERANCE, atol=TOLERANCE * largest):
            raise RunFailed(
                f"{whose} gives another '{name}' than the policy does, so nothing was written."
            )


def example_inputs(actor: Actor, team: Team, count: int) -> list[torch.Tensor]:
    """Draw a batch of an export's inputs at random."""
    generator = np.random.default_rng(count)
    inputs = []
    for space, part in zip(team.observations.values(), actor.encoder.parts, strict=True):
        inputs.append(_example_part(space, part, count, generator).astype(space.dtype))
    if team.masked:
        inputs.append(generator.random((count, sum(team.actions.choices))) < 0.7)
    if actor.memory_size:
        inputs.append(generator.uniform(-1, 1, (count, actor.memory_size)).astype("float32"))
    return [torch.from_numpy(values) for values in inputs]


def _example_part(
    space: Space, part: Input, count: int, generator: np.random.Generator
) -> np.ndarray:
    """Draw values of one part, like those of training as far as a normaliser remembers them."""
    shape = (count, *space.shape)
    if space.dtype != "float32":
        values = generator.uniform(space.low, np.add(space.high, 1), (count, space.size))
        return np.floor(values).reshape(shape)
    values = generator.standard_normal(shape)
    normalisers = normalisers_in(part)
    if normalisers:
        values = values * normalisers[0].deviation.numpy() + normalisers[0].mean.numpy()
    if part.key == PREVIOUS_ACTION:
        return values.reshape(count, -1).clip(space.low, space.high).reshape(shape)
    return values
