"""The least and the greatest value that each of a policy's inputs had in training."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.control.description import damaged_model_error
from treadle.control.fragments import Fragment
from treadle.control.names import ACTION, Label, labels
from treadle.control.spaces import UNBOUNDED, Arrays, Space, Team, count_slots

FILE = "ranges.json"  # in a model's folder
LISTED_SIGNALS = 32
# A value may be beyond a range by this share of its width, since samples fall short of the ends.
MARGIN = 0.05
LARGEST_FLOAT = float(np.finfo(np.float32).max)

# By the key of a part, float32 [2, its size]: the lowest values and the highest. Images have none,
# and neither has a policy that has not seen anything yet, or that Treadle 1.0 trained.
Ranges = dict[str, np.ndarray]


def widened(ranges: Ranges, fragment: Fragment, team: Team) -> Ranges:
    """Return ranges that also hold all the observations that were acted on in a fragment."""
    wider = dict(ranges)
    if not fragment.valid.any():
        return wider
    for key, part in team.observations.items():
        if part.kind == "image":
            continue
        values = fragment.observations[key][:-1][fragment.valid].reshape(-1, part.size)
        if key in ranges:
            values = np.concatenate([values, ranges[key]])
        wider[key] = np.array([values.min(0), values.max(0)], np.float32)
    return wider


def accepted_range(ranges: Ranges, key: str, part: Space) -> np.ndarray:
    """Return the values of a part that raise no flag, as [2, its size], or [2, 1] for an image."""
    if key in ranges and part.kind == "choice":
        return ranges[key]
    if key in ranges:
        low, high = ranges[key].astype(float)
        margin = MARGIN * (high - low)
        accepted = np.array([low - margin, high + margin])
        return accepted.clip(-LARGEST_FLOAT, LARGEST_FLOAT).astype(np.float32)
    if part.kind == "choice":
        return np.array([part.low, part.high], np.float32)
    size = 1 if part.kind == "image" else part.size
    return np.array([[-LARGEST_FLOAT] * size, [LARGEST_FLOAT] * size], np.float32)


def out_of_range(ranges: Ranges, team: Team, observations: Arrays) -> np.ndarray:
    """Return whether each of a batch of observations has a number outside its range, or a NaN."""
    count = count_slots(observations)
    is_within = np.ones(count, bool)
    for key, part in team.observations.items():
        low, high = accepted_range(ranges, key, part)
        values = observations[key].reshape(count, part.size)
        is_within &= ((low <= values) & (values <= high)).all(1)
    return ~is_within


class Signal(NamedTuple):
    """One number that a policy reads or sets."""

    name: str
    unit: str
    # An input's range in training, or an action's bounds. They are None where there are none.
    low: float | None
    high: float | None
    max_change: float | None = None  # of an action, in one step

    def __str__(self) -> str:
        """Return one line of printable text, such as `air [°C]: 165.2 to 201.7`."""
        label = str(Label(self.name, self.unit))
        text = "".join(char if char.isprintable() else " " for char in label)
        if self.low is not None and self.high is not None:
            text += f": {self.low:.6g} to {self.high:.6g}"
        if self.max_change is not None:
            text += f", and at most {self.max_change:.6g} from the last"
        return text


def listing(signals: Sequence[Signal]) -> list[str]:
    """Return a numbered line for each of the first signals, and one that counts any others."""
    lines = [f"{index:2}  {signal}" for index, signal in enumerate(signals[:LISTED_SIGNALS])]
    if len(signals) > LISTED_SIGNALS:
        lines.append(f"and {len(signals) - LISTED_SIGNALS:,} more")
    return lines


def part_signals(ranges: Ranges, key: str, part: Space) -> list[Signal]:
    """Return the numbers of one part, flattened. An image counts as one, and has no range."""
    if part.kind == "image":
        return [Signal(key, "", None, None)]
    bounds = [(None, None)] * part.size
    if key in ranges:
        bounds = ranges[key].T.tolist()
    return [Signal(*label, *bound) for label, bound in zip(labels(key, part), bounds, strict=True)]


def input_signals(team: Team, ranges: Ranges) -> list[Signal]:
    """Return all the numbers that a team's actor sees, part after part."""
    signals = []
    for key, part in team.observations.items():
        signals += part_signals(ranges, key, part)
    return signals


def action_signals(space: Space) -> list[Signal]:
    """Return the numbers of an action, flattened."""
    signals = []
    for index, label in enumerate(labels(ACTION, space)):
        low = space.low[index] if space.low[index] > -UNBOUNDED else None
        high = space.high[index] if space.high[index] < UNBOUNDED else None
        max_change = space.max_change[index] if space.max_change else None
        signals.append(Signal(*label, low, high, max_change))
    return signals


def to_json(ranges_by_team: Mapping[str, Ranges]) -> dict[str, Any]:
    """Return all teams' ranges as a checkpoint and a model folder hold them."""
    return {
        name: {key: bounds.tolist() for key, bounds in ranges.items()}
        for name, ranges in ranges_by_team.items()
    }


def from_json(saved: Mapping[str, Any], teams: Mapping[str, Team]) -> dict[str, Ranges]:
    """Return what `to_json` was given. A team that it does not mention has no ranges."""
    ranges_by_team: dict[str, Ranges] = {name: {} for name in teams}
    for name, ranges in saved.items():
        for key, lists in ranges.items():
            bounds = np.array(lists, np.float32).reshape(2, teams[name].observations[key].size)
            if not np.isfinite(bounds).all():
                raise ValueError(f"the range of '{key}' is not finite")
            ranges_by_team[name][key] = bounds
    return ranges_by_team


def write_ranges(folder: Path, ranges_by_team: Mapping[str, Ranges]) -> None:
    """Write all teams' ranges into a model folder."""
    (folder / FILE).write_text(json.dumps(to_json(ranges_by_team)))


def read_ranges(folder: Path, teams: Mapping[str, Team]) -> dict[str, Ranges]:
    """Return a model folder's ranges by team, or raise `UserError` if they are damaged."""
    path = folder / FILE
    if not path.exists():
        return from_json({}, teams)
    try:
        return from_json(json.loads(path.read_bytes()), teams)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged_model_error(folder, error) from None
