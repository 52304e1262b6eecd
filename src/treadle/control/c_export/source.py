"""Fills the template of the C file with an actor's numbers and names."""

from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from treadle.control.c_export import network, text
from treadle.control.initial_action import start_in_words
from treadle.control.names import Label
from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import MAX_DEVIATIONS, normalisers_in
from treadle.control.ranges import LARGEST_FLOAT, Ranges, action_signals, input_signals, listing
from treadle.control.rate_limit import move_scale, resting_action, rounding_margin
from treadle.control.spaces import PAST_STEPS, Team
from treadle.runtime.storage.export import C_EXPORT_MARK

FLOAT_BYTES = 4
# These two allow for a 32-bit microcontroller, and a compiler that optimises for size.
CODE_BYTES = 3000
CALL_BYTES = 256  # of stack, besides the arrays

FILTERS = {
    "comment": text.comment,
    "floats": text.floats,
    "integers": text.integers,
    "number": text.number,
    "string": text.string,
    "text": str,
}


def prefix_of(file_stem: str) -> str:
    """Return what the file's identifiers begin with, so that several policies can be linked."""
    prefix = text.identifier(file_stem).lower()
    if prefix[:1].isalpha():
        return prefix
    return f"policy_{prefix}".rstrip("_")


def state_type(team: Team, memory_size: int) -> np.dtype:
    """Return the layout of the structure in which the file keeps its state."""
    fields: list[tuple[str, Any, tuple[int, ...]]] = []
    if team.actions.max_change or team.lags:
        fields.append(("previous_action", np.float32, (team.actions.size,)))
    if memory_size:
        fields.append(("memory", np.float32, (memory_size,)))
    if team.lags:
        fields.append(("past_steps", np.float32, team.observations[PAST_STEPS].shape))
        fields.append(("has_past_steps", np.intc, ()))
    return np.dtype(fields or [("unused", np.float32, ())])


def c_source(actor: Actor, team: Team, ranges: Ranges, file_stem: str, remarks: list[str]) -> str:
    """Return the file's text. `remarks` are the first lines of its opening comment."""
    prefix = prefix_of(file_stem)
    seen = input_signals(team, ranges)
    given = input_signals(team.unlimited, ranges)
    actions = action_signals(team.actions)
    values = _network_values(actor, team, ranges)
    names = [str(Label(signal.name, signal.unit)) for signal in [*seen, *actions]]

    environment = jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(FILTERS)
    template = environment.from_string(files(__package__).joinpath("policy.c.jinja").read_text())
    return template.render(
        values,
        **_needs(values, names),
        state_bytes=state_type(team, actor.memory_size).itemsize,
        mark=C_EXPORT_MARK,
        remarks=remarks,
        p=prefix,
        P=prefix.upper(),
        has_ranges=bool(ranges),
        seen=seen,
        inputs=dict(zip(text.macro_names([own.name for own in given]), given, strict=True)),
        actions=dict(zip(text.macro_names([own.name for own in actions]), actions, strict=True)),
        input_lines=listing(given),
        kept_lines=listing(seen[len(given) :]),
        action_lines=listing(actions),
        start=start_in_words(team.actions),
    )


def _network_values(actor: Actor, team: Team, ranges: Ranges) -> dict[str, Any]:
    """Return all that the template needs to know about the computation."""
    space = team.actions
    table = network.input_table(actor, team, ranges)
    encoder_layers = network.encoder_layers(actor)
    layers = encoder_layers + network.body_layers(actor)
    is_standardised = bool(normalisers_in(actor.encoder))
    return {
        "table": table,
        "max_feature": MAX_DEVIATIONS if is_standardised else LARGEST_FLOAT,
        "layers": layers,
        "encoder_depth": len(encoder_layers),
        "activations": {layer.activation for layer in layers},
        "has_layer_norm": any(layer.is_normalised for layer in layers),
        "width": max(max(layer.weights.shape) for layer in layers),
        "encoded_size": actor.encoder.width,
        "memory_size": actor.memory_size,
        "recurrence": network.recurrence_arrays(actor),
        "head": network.HEAD_MODES[type(actor.head).mode],
        "space": space,
        "action_arrays": _action_arrays(team),
        "lags": team.lags,
        "margin": rounding_margin(space) if space.max_change else None,
        "is_masked": team.masked,
    }


def _action_arrays(team: Team) -> dict[str, np.ndarray]:
    """Return the floats that bound an action, and that take a Box's to its units, by name."""
    space = team.actions
    if space.kind == "choice" and not team.lags:
        return {}
    low = np.array(space.low, np.float32)
    high = np.array(space.high, np.float32)
    # Bounds in float64 are rounded inwards.
    arrays = {
        "low": np.where(low < np.array(space.low), np.nextafter(low, high), low),
        "high": np.where(high > np.array(space.high), np.nextafter(high, low), high),
    }
    if space.max_change or team.lags:
        arrays["initial"] = resting_action(space)
    if space.kind == "choice":
        return arrays
    if space.max_change:
        return arrays | move_scale(space)._asdict()
    return arrays | {"centre": space.scale.centre, "radius": space.scale.radius}


def _needs(values: dict[str, Any], names: list[str]) -> dict[str, int]:
    """Return the bytes of flash and RAM that the file needs, and its multiplications a step."""
    weights = [layer.weights for layer in values["layers"]]
    weights += [array for array in values["recurrence"].values() if array.ndim == 2]
    arrays = [*values["table"], *values["recurrence"].values(), *values["action_arrays"].values()]
    for layer in values["layers"]:
        arrays += [layer.weights, layer.biases]
    # Each name has two pointers, and two zeros at the ends of its strings.
    name_bytes = sum(len(name.encode(errors="replace")) + 10 for name in names)
    return {
        "flash_bytes": FLOAT_BYTES * sum(array.size for array in arrays) + name_bytes + CODE_BYTES,
        "stack_bytes": FLOAT_BYTES * 2 * values["width"] + CALL_BYTES,
        "multiplications": sum(array.size for array in weights),
    }
