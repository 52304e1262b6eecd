"""An actor as one ONNX graph, from the environment's raw observation to the action that it takes."""

import contextlib
import io
import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Normaliser, Tensors
from treadle.control.spaces import MASK, Team
from treadle.errors import RunFailed

MEMORY = "memory"
CHECKED_OBSERVATIONS = 64
TOLERANCE = 1e-4


class _Acting(nn.Module):
    def __init__(self, actor: Actor, names: list[str]) -> None:
        super().__init__()
        self.actor, self._names = actor, names
        self._scale = [torch.tensor(part) for part in actor.head.space.scale]

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self._names, inputs, strict=True))
        parameters, memory = self.actor(named, named.get(MEMORY))
        best, space, (low, high, centre, radius) = self.actor.head.best(parameters), self.actor.head.space, self._scale
        action = best + low if space.kind == "choice" else (centre + radius * best).clamp(low, high)
        action = action.view(-1, *space.shape).to(getattr(torch, space.dtype))
        return (action, memory) if self.actor.memory_size else (action,)


def write_onnx(actor: Actor, team: Team, path: Path) -> None:
    """Raises RunFailed unless ONNX Runtime then acts as the actor does."""
    example = _inputs(actor, team, 2)
    graph, outputs = _Acting(actor, list(example)).eval(), ["action", *["next_memory"] * bool(actor.memory_size)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it could use
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            torch.onnx.export(
                graph,
                tuple(example.values()),
                path,
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=(tuple({0: "batch"} for _ in example),),
                external_data=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise RunFailed(f"PyTorch cannot write this network as ONNX: {error.__cause__ or error}") from None
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for inputs in (_inputs(actor, team, 1), _inputs(actor, team, CHECKED_OBSERVATIONS)):
        theirs = session.run(None, {own.name: inputs[own.name].numpy() for own in session.get_inputs()})
        with torch.inference_mode():
            parameters, memory = actor(inputs, inputs.get(MEMORY, torch.zeros(0)))
            ours = team.actions.for_env(actor.head.best(parameters).numpy()), memory.numpy()
        for name, got, expected in zip(outputs, theirs, ours, strict=False):
            if not np.allclose(got, expected, TOLERANCE, TOLERANCE * max(1, np.abs(expected).max())):
                raise RunFailed(f"ONNX Runtime gives another '{name}' than the policy does, so nothing was written.")


def _inputs(actor: Actor, team: Team, count: int) -> Tensors:
    """Random, and like those of training as far as the normaliser remembers them."""
    generator, inputs = np.random.default_rng(count), {}
    for (key, space), part in zip(team.observations.items(), actor.encoder.parts, strict=True):
        shape = (count, *space.shape)
        if space.dtype == "float32":
            values = generator.standard_normal(shape)
            values = values * part.deviation.numpy() + part.mean.numpy() if isinstance(part, Normaliser) else values
        else:
            values = np.floor(generator.uniform(space.low, np.add(space.high, 1), (count, space.size))).reshape(shape)
        inputs[key] = values.astype(space.dtype)
    if team.masked:
        inputs[MASK] = generator.random((count, sum(team.actions.choices))) < 0.7
    if actor.memory_size:
        inputs[MEMORY] = generator.uniform(-1, 1, (count, actor.memory_size)).astype("float32")
    return {key: torch.from_numpy(values) for key, values in inputs.items()}
