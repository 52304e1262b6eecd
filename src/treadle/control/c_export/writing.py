"""Writes the C file, and checks it against the actor."""

import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from treadle.control.c_export.compiled import CompiledPolicy, NoCompiler
from treadle.control.c_export.source import c_source
from treadle.control.export_checks import (
    CHECKED_OBSERVATIONS,
    NEXT_MEMORY,
    NEXT_PAST_STEPS,
    OUT_OF_RANGE,
    actor_outputs,
    example_inputs,
    observations_among,
    refuse_other_outputs,
)
from treadle.control.names import ACTION
from treadle.control.networks.actor import Actor
from treadle.control.ranges import Ranges
from treadle.control.spaces import MASK, PAST_STEPS, PREVIOUS_ACTION, Team, select
from treadle.errors import RunFailed

COMMENT_WIDTH = 96  # characters
CHECKED = f"It was compiled, and acted as the policy does on {CHECKED_OBSERVATIONS} random inputs."
UNCHECKED = "It has NOT been checked, since no compiler built it where it was exported."


def write_c(actor: Actor, team: Team, path: Path, ranges: Ranges, warning: str = "") -> None:
    """Write the file. If it can be compiled here, raise `RunFailed` unless it acts as the actor.

    Any `warning` about the policy goes at its head.
    """
    if not all(tensor.isfinite().all() for tensor in actor.state_dict().values()):
        raise RunFailed("The policy has weights that are not finite, so nothing was written.")
    warning_lines = textwrap.wrap(warning, COMMENT_WIDTH)
    path.write_text(c_source(actor, team, ranges, path.stem, [*warning_lines, CHECKED]), "utf-8")
    try:
        compiled = CompiledPolicy(path, team, actor.memory_size)
    except NoCompiler:
        remarks = [*warning_lines, UNCHECKED]
        path.write_text(c_source(actor, team, ranges, path.stem, remarks), "utf-8")
        return
    _check_against_actor(compiled, actor, team, ranges)


def _check_against_actor(
    compiled: CompiledPolicy, actor: Actor, team: Team, ranges: Ranges
) -> None:
    inputs = example_inputs(actor, team, CHECKED_OBSERVATIONS)
    arrays = {key: values.numpy() for key, values in observations_among(inputs, team).items()}
    results: dict[str, list[Any]] = defaultdict(list)
    for row in range(CHECKED_OBSERVATIONS):
        seen = select(arrays, row)
        compiled.reset(seen.get(PREVIOUS_ACTION))
        if actor.memory_size:
            compiled.state["memory"] = inputs[-1][row].numpy()
        if team.lags:
            compiled.state["past_steps"] = seen[PAST_STEPS]
            compiled.state["has_past_steps"] = 1

        flat = np.concatenate([seen[key].ravel() for key in team.unlimited.observations])
        action, flag = compiled.act(flat, seen.get(MASK))
        results[ACTION].append(action)
        results[OUT_OF_RANGE].append(flag)
        if actor.memory_size:
            results[NEXT_MEMORY].append(compiled.state["memory"].copy())
        if team.lags:
            results[NEXT_PAST_STEPS].append(compiled.state["past_steps"].copy())

    batches = {name: np.array(rows) for name, rows in results.items()}
    refuse_other_outputs(batches, actor_outputs(actor, team, ranges, inputs), "The compiled C file")
