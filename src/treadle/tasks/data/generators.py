"""Rows that are made, not read: `seeds:N?levels=K` and `reasoning-gym:NAME?OPTION=VALUE&...`."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

from treadle.errors import UserError, did_you_mean, require
from treadle.runtime.settings import toml_or_text

HELD_OUT_SEEDS = (
    10**9
)  # and up. Generators seed a row with seed + index, so sets must lie far apart
MOST_ROWS = 1_000_000
TRAINING_ROWS, HELD_OUT_ROWS = 1000, 100


def _size(text: Any, source: str, of: str = "rows", most: int = MOST_ROWS) -> int:
    if not (str(text).isdecimal() and 0 < int(text) <= most):
        raise UserError(f"{source}: the number of {of} must be from 1 to {most:,}, not '{text}'.")
    return int(text)


def _seeds(query: str, held_out: bool) -> list[dict[str, Any]]:
    size, _, given = query.partition("?")
    rows = [{"seed": HELD_OUT_SEEDS * held_out + index} for index in range(_size(size, "seeds"))]
    if not given:
        return rows
    if not given.startswith("levels="):
        raise UserError(
            f"seeds has no option '{given}'. Its only one is levels, as in seeds:1000?levels=10."
        )
    levels = _size(given.removeprefix("levels="), "seeds", "levels", len(rows))
    return [row | {"difficulty": index % levels} for index, row in enumerate(rows)]


def _reasoning_gym(query: str, held_out: bool) -> list[dict[str, Any]]:
    require("reasoning-gym", "This data")
    from reasoning_gym.factory import DATASETS, create_curriculum, has_curriculum

    name, _, given = query.partition("?")
    if name not in DATASETS:
        raise UserError(f"reasoning-gym has no generator '{name}'.{did_you_mean(name, DATASETS)}")
    options = {
        "size": HELD_OUT_ROWS if held_out else TRAINING_ROWS,
        "seed": HELD_OUT_SEEDS if held_out else 0,
    }
    options |= {
        key: toml_or_text(text)
        for key, text in parse_qsl(given.replace("+", "%2B"), keep_blank_values=True)
    }
    size = _size(options["size"], name)
    if "levels" not in options:
        return _generated(name, options)
    if not has_curriculum(name):
        raise UserError(f"reasoning-gym's {name} has no curriculum. Remove levels.")
    levels, curriculum, rows = (
        _size(options.pop("levels"), name, "levels", size),
        create_curriculum(name),
        [],
    )
    for level in range(levels):
        curriculum.set_global_level(level)
        configuration = vars(curriculum.generate_configuration())
        usual = vars(type(curriculum.generate_configuration())())
        own = {key: value for key, value in configuration.items() if value != usual[key]} | options
        own |= {
            "size": len(range(level, size, levels)),
            "seed": options["seed"] + level * MOST_ROWS,
        }
        rows += [row | {"difficulty": level} for row in _generated(name, own)]
    return rows


def _generated(name: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    from reasoning_gym.factory import DATASETS, create_dataset

    try:
        entries, generator = list(create_dataset(name, **options)), json.dumps([name, options])
    except (TypeError, ValueError, AssertionError) as error:
        known = ", ".join(DATASETS[name][1].__dataclass_fields__)
        raise UserError(
            f"reasoning-gym's {name} refused its options: {error}. They are: {known}."
        ) from None
    return [
        {
            "prompt": entry["question"],
            "answer": entry["answer"],
            "generator": generator,
            "index": index,
        }
        for index, entry in enumerate(entries)
    ]


GENERATORS: dict[str, Callable[[str, bool], list[dict[str, Any]]]] = {
    "seeds": _seeds,
    "reasoning-gym": _reasoning_gym,
}


def is_generated(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in GENERATORS
