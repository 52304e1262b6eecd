"""Reads the settings that vary an environment: ranges, noise on its sensors, and a grid."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from treadle.runtime.settings import as_list, toml_or_text

CHOICES = "choices"  # the key of a range that lists its values
ALL_OBSERVATIONS = "all"  # the key of the noise on every number that has no entry of its own


def listed_values(given: Any) -> list[Any]:
    """Return a list of values, which a flag gives as text such as `30,50`."""
    if isinstance(given, range):
        return list(given)
    # This is one of NumPy's arrays.
    if hasattr(given, "tolist"):
        return list(as_list(given.tolist()))
    if not isinstance(given, str):
        return list(as_list(given))
    as_toml = toml_or_text(f"[{given}]")
    if isinstance(as_toml, list):
        return as_toml
    return [toml_or_text(item) for item in as_list(given)]


def read_ranges(given: Any) -> Any:
    """Return each range as `[low, high]`, or as `{"choices": [...]}`."""
    if not isinstance(given, Mapping):
        return given
    return {name: _read_range(name, value) for name, value in given.items()}


def _read_range(name: str, given: Any) -> Any:
    advice = f"write {name} as [LOW, HIGH], or as {{{CHOICES} = [...]}}"
    if isinstance(given, Mapping):
        if given.keys() != {CHOICES} or not listed_values(given[CHOICES]):
            raise ValueError(advice)
        return {CHOICES: listed_values(given[CHOICES])}

    values = listed_values(given)
    if len(values) < 2:
        raise ValueError(f"{advice}. A single value belongs in env_args")
    if len(values) > 2 or not all(map(_is_number, values)):
        return {CHOICES: values}
    low, high = values
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise ValueError(f"{name} needs finite bounds, with the lower one first")
    return values


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def read_noise(given: Any) -> Any:
    """Return deviations by name, given those, or one for all numbers, or a list of one for each."""
    if isinstance(given, Mapping):
        return _flattened(given)
    values = listed_values(given)
    if _is_number(given) or (isinstance(given, str) and len(values) == 1):
        return {ALL_OBSERVATIONS: values[0]}
    return {str(index): value for index, value in enumerate(values)}


def read_grid(given: Any) -> Any:
    """Return each axis with its list of values."""
    if not isinstance(given, Mapping):
        return given
    grid = {}
    for axis, values in _flattened(given).items():
        listed = listed_values(values)
        if not listed:
            raise ValueError(f"{axis} needs values, as in --grid {axis}=1,2,3")
        grid[axis.removeprefix("env_args.")] = listed
    return grid


def _flattened(table: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested tables with dots, at which `--set` and TOML have split them."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
