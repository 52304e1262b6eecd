"""Writes an actor as one ONNX graph, from the environment's raw observation to its action."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import nn

from treadle.control.export_checks import (
    CHECKED_OBSERVATIONS,
    NEXT_MEMORY,
    NEXT_PAST_STEPS,
    OUT_OF_RANGE,
    actor_outputs,
    example_inputs,
    observations_among,
    refuse_other_outputs,
    usual_value,
)
from treadle.control.initial_action import INITIAL_ACTION
from treadle.control.names import ACTION
from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Tensors
from treadle.control.ranges import Ranges, accepted_range, action_signals, part_signals
from treadle.control.rate_limit import move_scale, resting_action, rounding_margin
from treadle.control.spaces import MASK, PAST_STEPS, PREVIOUS_ACTION, WHOLE, Team
from treadle.errors import RunFailed

MEMORY = "memory"
PREVIOUS_ACTION_INPUT = "previous_action"
# Every value inside the graph gets this, so that none has the name of an observation's part.
INTERNAL_PREFIX = "treadle::"


def write_onnx(actor: Actor, team: Team, path: Path, ranges: Ranges) -> None:
    """Write the graph, and raise `RunFailed` unless ONNX Runtime then acts as the actor does."""
    output_names = [ACTION]
    if actor.memory_size:
        output_names.append(NEXT_MEMORY)
    if team.lags:
        output_names.append(NEXT_PAST_STEPS)
    output_names.append(OUT_OF_RANGE)
    input_names = _input_names(actor, team, output_names)
    graph = _ActingGraph(actor, team, ranges).eval()
    model = _export(graph, example_inputs(actor, team, count=2))
    model = _with_names(model, input_names, output_names)
    onnx.helper.set_model_props(model, _metadata(team, ranges, input_names))
    onnx.save(model, path)
    _check_against_actor(path, actor, team, ranges)


def _metadata(team: Team, ranges: Ranges, input_names: Sequence[str]) -> dict[str, str]:
    """Return the names, units and ranges of the graph's numbers, and any start, as JSON."""
    inputs = {}
    for name, (key, part) in zip(input_names, team.observations.items(), strict=False):
        inputs[name] = [signal._asdict() for signal in part_signals(ranges, key, part)]
    outputs = {ACTION: [signal._asdict() for signal in action_signals(team.actions)]}
    metadata = {"inputs": json.dumps(inputs), "outputs": json.dumps(outputs)}
    if team.actions.max_change or team.lags:
        metadata[INITIAL_ACTION] = json.dumps(resting_action(team.actions).tolist())
    return metadata


class _ActingGraph(nn.Module):
    """The actor, with the conversion of its actions to the environment's units.

    A graph cannot raise an error, so it reads a number that is not finite as its usual value.
    """

    def __init__(self, actor: Actor, team: Team, ranges: Ranges) -> None:
        super().__init__()
        self.actor = actor
        self._team = team
        self._scale = [torch.tensor(array) for array in team.actions.scale]
        if team.actions.max_change:
            self._move_scale = [torch.tensor(array) for array in move_scale(team.actions)]
        self._usual_values = {}
        self._accepted_ranges = {}
        for part in actor.encoder.parts:
            space = team.observations[part.key]
            self._accepted_ranges[part.key] = torch.tensor(accepted_range(ranges, part.key, space))
            if space.dtype == "float32":
                self._usual_values[part.key] = usual_value(part, space)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the actions, any next memory, any next past steps, and the flags."""
        observations = observations_among(inputs, self._team)
        flags = self._out_of_range(observations)
        for key, usual in self._usual_values.items():
            observations[key] = _finite_or(observations[key], usual)
        if self._team.actions.max_change:
            observations[PREVIOUS_ACTION] = self._within_bounds(observations[PREVIOUS_ACTION])
        memory = None
        if self.actor.memory_size:
            memory = _finite_or(inputs[-1], 0.0)

        params, memory = self.actor(observations, memory)
        # A huge input can overflow on the way.
        actions = self._in_env_units(self.actor.head.mode(_finite_or(params, 0.0)), observations)
        outputs = [actions]
        if self.actor.memory_size:
            outputs.append(_finite_or(memory, 0.0))
        if self._team.lags:
            outputs.append(self._next_past_steps(observations_among(inputs, self._team), actions))
        return (*outputs, flags)

    def _next_past_steps(self, observations: Tensors, actions: torch.Tensor) -> torch.Tensor:
        """Do in torch what `History.advanced` does."""
        parts = [observations[key] for key in self._team.unlimited.observations]
        columns = [values.unsqueeze(-1).flatten(1).float() for values in [*parts, actions]]
        latest = torch.cat(columns, 1).unsqueeze(1)
        return torch.cat([latest, observations[PAST_STEPS]], 1)[:, : self._team.lags]

    def _out_of_range(self, observations: Tensors) -> torch.Tensor:
        """Return whether any input is outside its range, [batch]. NaN is within no range."""
        are_within = []
        for key, (low, high) in self._accepted_ranges.items():
            values = observations[key].unsqueeze(-1).flatten(1).float()
            if key == PREVIOUS_ACTION:
                values = torch.where(values.isfinite(), self._within_bounds(values), values)
            are_within.append((low <= values) & (values <= high))
        return ~torch.cat(are_within, 1).all(1)

    def _within_bounds(self, positions: torch.Tensor) -> torch.Tensor:
        low, high, _, _ = self._scale
        flat = positions.unsqueeze(-1).flatten(1)
        return flat.clamp(low.float(), high.float()).view_as(positions)

    def _in_env_units(self, actions: torch.Tensor, observations: Tensors) -> torch.Tensor:
        """Do in torch what `actions_for_env` does."""
        space = self._team.actions
        low, high, centre, radius = self._scale
        if space.kind == "choice":
            values = actions + low
        elif space.max_change:
            previous = observations[PREVIOUS_ACTION].view(-1, space.size)
            values = self._moved(previous, actions).to(low.dtype).clamp(low, high)
        else:
            values = (centre + radius * actions).clamp(low, high)
        return values.view(-1, *space.shape).to(getattr(torch, space.dtype))

    def _moved(self, previous: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        gain, slope, centre, limits = self._move_scale
        moves = gain * actions - slope * (previous - centre)
        margin = rounding_margin(self._team.actions) * (previous.abs() + limits)
        return previous + (limits - margin).clamp(min=0) * moves.clamp(-1, 1)


def _finite_or(values: torch.Tensor, stand_in: torch.Tensor | float) -> torch.Tensor:
    return torch.where(values.isfinite(), values, stand_in)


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
    if team.actions.max_change:
        other_inputs.insert(0, PREVIOUS_ACTION_INPUT)
    if team.lags:
        other_inputs.insert(0, PAST_STEPS.replace(" ", "_"))
    reserved = {*other_inputs, *output_names}

    names = []
    for key in team.unlimited.observations:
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


def _check_against_actor(path: Path, actor: Actor, team: Team, ranges: Ranges) -> None:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    input_names = [node.name for node in session.get_inputs()]
    output_names = [node.name for node in session.get_outputs()]
    for count in (1, CHECKED_OBSERVATIONS):
        inputs = example_inputs(actor, team, count)
        feed = {name: values.numpy() for name, values in zip(input_names, inputs, strict=True)}
        results = dict(zip(output_names, session.run(None, feed), strict=True))
        refuse_other_outputs(results, actor_outputs(actor, team, ranges, inputs), "ONNX Runtime")
