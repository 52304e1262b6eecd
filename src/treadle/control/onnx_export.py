"""An actor as one ONNX graph, from the environment's raw observation to the action that it takes."""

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
from treadle.control.networks.inputs import Input, Tensors, normaliser_of
from treadle.control.spaces import MASK, WHOLE, Space, Team
from treadle.errors import RunFailed

ACTION = "action"
MEMORY = "memory"
NEXT_MEMORY = "next_memory"
INTERNAL_PREFIX = "treadle::"  # of every value inside the graph, so that none has the name of an observation's part
CHECKED_OBSERVATIONS = 64
TOLERANCE = 1e-4


class _Acting(nn.Module):
    """Takes the parts of the observation, then the mask and the memory if there are any.

    A graph cannot raise an error, so it reads a number that is not finite as that input's usual value.
    """

    def __init__(self, actor: Actor, team: Team) -> None:
        super().__init__()
        self.actor = actor
        self._keys = [*team.observations, MASK] if team.masked else list(team.observations)
        self._scale = [torch.tensor(part) for part in team.actions.scale]
        self._usual_values = {
            part.key: _usual_value(part, team.observations[part.key])
            for part in actor.encoder.parts
            if team.observations[part.key].dtype == "float32"
        }

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        observations = dict(zip(self._keys, inputs, strict=False))
        for key, usual in self._usual_values.items():
            observations[key] = _finite_or(observations[key], usual)
        memory = _finite_or(inputs[-1], 0.0) if self.actor.memory_size else None
        parameters, memory = self.actor(observations, memory)
        best = self.actor.head.best(
            _finite_or(parameters, 0.0)
        )  # a huge input can overflow on the way

        space = self.actor.head.space
        low, high, centre, radius = self._scale
        action = best + low if space.kind == "choice" else (centre + radius * best).clamp(low, high)
        action = action.view(-1, *space.shape).to(getattr(torch, space.dtype))
        if self.actor.memory_size:
            return action, _finite_or(memory, 0.0)
        return (action,)


def _finite_or(values: torch.Tensor, stand_in: torch.Tensor | float) -> torch.Tensor:
    return torch.where(values.isfinite(), values, stand_in)


def _usual_value(part: Input, space: Space) -> torch.Tensor:
    """Return the mean in training. Without a normaliser it is unknown, and the middle of the bounds stands in."""
    normaliser = normaliser_of(part)
    if normaliser:
        return normaliser.mean.clone()
    _, _, centre, _ = space.scale
    return torch.tensor(centre).reshape(space.shape if space.kind == "vector" else ())


def write_onnx(actor: Actor, team: Team, path: Path) -> None:
    """Raises RunFailed unless ONNX Runtime then acts as the actor does."""
    outputs = [ACTION, NEXT_MEMORY] if actor.memory_size else [ACTION]
    model = _exported(_Acting(actor, team).eval(), _example_inputs(actor, team, 2))
    onnx.save(_with_names(model, _input_names(actor, team, outputs), outputs), path)
    _compare(actor, team, path)


def _exported(graph: nn.Module, example: Sequence[torch.Tensor]) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(
        logging.ERROR
    )  # it lists the optional packages that it could use
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                graph, tuple(example), dynamic_shapes=(tuple({0: "batch"} for _ in example),)
            )
        except torch.onnx.OnnxExporterError as error:
            raise RunFailed(
                f"PyTorch cannot write this network as ONNX: {error.__cause__ or error}"
            ) from None
    assert program is not None
    return program.model_proto


def _input_names(actor: Actor, team: Team, outputs: Sequence[str]) -> list[str]:
    """A part has its key as its name. If the graph needs that name itself, the part is `observation/KEY`."""
    others = [MASK] * team.masked + [MEMORY] * bool(actor.memory_size)
    names = []
    for key in team.observations:
        taken = {*others, *outputs, *team.observations} - {key}
        name = key
        if key in (*others, *outputs):
            name = f"{WHOLE}/{key}"
        while name in taken:
            name = f"{WHOLE}/{name}"
        names.append(name)
    return names + others


def _with_names(
    model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Name the graph's inputs and outputs. PyTorch would let them collide with its own names, such as `linear`."""
    model = onnx.compose.add_prefix(model, INTERNAL_PREFIX)
    for value, name in zip(model.graph.input, inputs, strict=True):
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [value.name]))
        value.name = name
    for value, name in zip(model.graph.output, outputs, strict=True):
        model.graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name = name
    return model


def _compare(actor: Actor, team: Team, path: Path) -> None:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for count in (1, CHECKED_OBSERVATIONS):
        inputs = _example_inputs(actor, team, count)
        feed = {
            end.name: values.numpy()
            for end, values in zip(session.get_inputs(), inputs, strict=True)
        }
        theirs = session.run(None, feed)

        observations: Tensors = dict(zip(team.observations, inputs, strict=False))
        if team.masked:
            observations[MASK] = inputs[len(team.observations)]
        with torch.inference_mode():
            parameters, memory = actor(
                observations, inputs[-1] if actor.memory_size else torch.zeros(0)
            )
            ours = team.actions.for_env(actor.head.best(parameters).numpy()), memory.numpy()
        for end, got, expected in zip(session.get_outputs(), theirs, ours, strict=False):
            if not np.allclose(
                got, expected, TOLERANCE, TOLERANCE * max(1, np.abs(expected).max())
            ):
                raise RunFailed(
                    f"ONNX Runtime gives another '{end.name}' than the policy does, so nothing was written."
                )


def _example_inputs(actor: Actor, team: Team, count: int) -> list[torch.Tensor]:
    """Draw the graph's inputs at random, and like those of training as far as the normaliser remembers them."""
    generator = np.random.default_rng(count)
    inputs = []
    for space, part in zip(team.observations.values(), actor.encoder.parts, strict=True):
        shape = (count, *space.shape)
        if space.dtype == "float32":
            values = generator.standard_normal(shape)
            normaliser = normaliser_of(part)
            if normaliser:
                values = values * normaliser.deviation.numpy() + normaliser.mean.numpy()
        else:
            values = np.floor(
                generator.uniform(space.low, np.add(space.high, 1), (count, space.size))
            ).reshape(shape)
        inputs.append(values.astype(space.dtype))
    if team.masked:
        inputs.append(generator.random((count, sum(team.actions.choices))) < 0.7)
    if actor.memory_size:
        inputs.append(generator.uniform(-1, 1, (count, actor.memory_size)).astype("float32"))
    return [torch.from_numpy(values) for values in inputs]
