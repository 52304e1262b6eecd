"""Writes an actor as one ONNX graph, from the environment's raw observation to its action."""

import contextlib
import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Input, Tensors, normalisers_in
from treadle.control.spaces import MASK, WHOLE, Space, Team
from treadle.errors import RunFailed

ACTION = "action"
MEMORY = "memory"
NEXT_MEMORY = "next_memory"
# Every value inside the graph gets this, so that none has the name of an observation's part.
INTERNAL_PREFIX = "treadle::"
CHECKED_OBSERVATIONS = 64
TOLERANCE = 1e-4


def write_onnx(actor: Actor, team: Team, path: Path) -> None:
    """Write the graph, and raise `RunFailed` unless ONNX Runtime then acts as the actor does."""
    output_names = [ACTION]
    if actor.memory_size:
        output_names.append(NEXT_MEMORY)
    model = _export(_ActingGraph(actor, team).eval(), _example_inputs(actor, team, count=2))
    model = _with_names(model, _input_names(actor, team, output_names), output_names)
    onnx.save(model, path)
    _check_against_actor(path, actor, team)


def _observations_among(inputs: Sequence[torch.Tensor], team: Team) -> Tensors:
    """Name the graph's inputs, which are the parts, then any mask, and then any memory."""
    keys = list(team.observations)
    if team.masked:
        keys.append(MASK)
    return dict(zip(keys, inputs, strict=False))


class _ActingGraph(nn.Module):
    """The actor, with the conversion of its actions to the environment's units.

    A graph cannot raise an error, so it reads a number that is not finite as its usual value.
    """

    def __init__(self, actor: Actor, team: Team) -> None:
        super().__init__()
        self.actor = actor
        self._team = team
        self._scale = [torch.tensor(array) for array in team.actions.scale]
        self._usual_values = {}
        for part in actor.encoder.parts:
            space = team.observations[part.key]
            if space.dtype == "float32":
                self._usual_values[part.key] = _usual_value(part, space)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the actions, and the next memory if the actor has one."""
        observations = _observations_among(inputs, self._team)
        for key, usual in self._usual_values.items():
            observations[key] = _finite_or(observations[key], usual)
        memory = None
        if self.actor.memory_size:
            memory = _finite_or(inputs[-1], 0.0)

        params, memory = self.actor(observations, memory)
        # A huge input can overflow on the way.
        actions = self._in_env_units(self.actor.head.mode(_finite_or(params, 0.0)))
        if self.actor.memory_size:
            return actions, _finite_or(memory, 0.0)
        return (actions,)

    def _in_env_units(self, actions: torch.Tensor) -> torch.Tensor:
        """Do in torch what `Space.for_env` does."""
        space = self._team.actions
        low, high, centre, radius = self._scale
        if space.kind == "choice":
            values = actions + low
        else:
            values = (centre + radius * actions).clamp(low, high)
        return values.view(-1, *space.shape).to(getattr(torch, space.dtype))


def _finite_or(values: torch.Tensor, stand_in: torch.Tensor | float) -> torch.Tensor:
    return torch.where(values.isfinite(), values, stand_in)


def _usual_value(part: Input, space: Space) -> torch.Tensor:
    """Return the mean in training, or without a normaliser the middle of the bounds."""
    normalisers = normalisers_in(part)
    if normalisers:
        return normalisers[0].mean.clone()
    centre = torch.tensor(space.scale.centre)
    if space.kind == "image":
        return centre.reshape(())
    return centre.reshape(space.shape)


def _export(graph: nn.Module, example: Sequence[torch.Tensor]) -> onnx.ModelProto:
    # The exporter would otherwise list the optional packages that it could use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch_axes = tuple({0: "batch"} for _ in example)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(graph, tuple(example), dynamic_shapes=(batch_axes,))
        except torch.onnx.OnnxExporterError as error:
            raise RunFailed(
                f"PyTorch cannot write this network as ONNX: {error.__cause__ or error}"
            ) from None
    assert program is not None
    return program.model_proto


def _input_names(actor: Actor, team: Team, output_names: Sequence[str]) -> list[str]:
    """Name each part by its key, or `observation/KEY` if the graph needs that name itself."""
    other_inputs = []
    if team.masked:
        other_inputs.append(MASK)
    if actor.memory_size:
        other_inputs.append(MEMORY)
    reserved = {*other_inputs, *output_names}

    names = []
    for key in team.observations:
        taken = reserved | (team.observations.keys() - {key})
        name = key
        while name in taken:
            name = f"{WHOLE}/{name}"
        names.append(name)
    return names + other_inputs


def _with_names(
    model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Name the inputs and outputs. PyTorch would let them collide with its own, like `linear`."""
    model = onnx.compose.add_prefix(model, INTERNAL_PREFIX)
    for value, name in zip(model.graph.input, inputs, strict=True):
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [value.name]))
        value.name = name
    for value, name in zip(model.graph.output, outputs, strict=True):
        model.graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name = name
    return model


def _check_against_actor(path: Path, actor: Actor, team: Team) -> None:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    input_names = [node.name for node in session.get_inputs()]
    output_names = [node.name for node in session.get_outputs()]
    for count in (1, CHECKED_OBSERVATIONS):
        inputs = _example_inputs(actor, team, count)
        feed = {name: values.numpy() for name, values in zip(input_names, inputs, strict=True)}
        results = session.run(None, feed)
        expected = _actor_outputs(actor, team, inputs)
        for name, result in zip(output_names, results, strict=True):
            largest = max(1, np.abs(expected[name]).max())
            if not np.allclose(result, expected[name], rtol=TOLERANCE, atol=TOLERANCE * largest):
                raise RunFailed(
                    f"ONNX Runtime gives another '{name}' than the policy does, "
                    "so nothing was written."
                )


@torch.inference_mode()
def _actor_outputs(
    actor: Actor, team: Team, inputs: Sequence[torch.Tensor]
) -> dict[str, np.ndarray]:
    """Return what the graph should return for these inputs, by name."""
    memory = inputs[-1] if actor.memory_size else torch.zeros(0)
    params, memory = actor(_observations_among(inputs, team), memory)
    actions = team.actions.for_env(actor.head.mode(params).numpy())
    return {ACTION: actions, NEXT_MEMORY: memory.numpy()}


def _example_inputs(actor: Actor, team: Team, count: int) -> list[torch.Tensor]:
    """Draw a batch of the graph's inputs at random."""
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
    if not normalisers:
        return values
    return values * normalisers[0].deviation.numpy() + normalisers[0].mean.numpy()
