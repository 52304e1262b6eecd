"""Rows that are made, not read: `seeds:N` and `reasoning-gym:NAME?OPTION=VALUE&...`."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

from treadle.errors import UserError, did_you_mean, require
from treadle.runtime.settings import toml_or_text

HELD_OUT_SEEDS = 10**9  # and up. Generators seed a row with seed + index, so sets must lie far apart
MOST_ROWS = 1_000_000
TRAINING_ROWS, HELD_OUT_ROWS = 1000, 100


def _size(text: Any, source: str) -> int:
    if not (str(text).isdecimal() and 0 < int(text) <= MOST_ROWS):
        raise UserError(f"{source}: the number of rows must be from 1 to {MOST_ROWS:,}, not '{text}'.")
    return int(text)


def _seeds(size: str, held_out: bool) -> list[dict[str, Any]]:
    first = HELD_OUT_SEEDS if held_out else 0
    return [{"seed": first + index} for index in range(_size(size, "seeds"))]


def _reasoning_gym(query: str, held_out: bool) -> list[dict[str, Any]]:
    require("reasoning-gym", "This data")
    from reasoning_gym.factory import DATASETS, create_dataset

    name, _, given = query.partition("?")
    if name not in DATASETS:
        raise UserError(f"reasoning-gym has no generator '{name}'.{did_you_mean(name, DATASETS)}")
    options = {"size": HELD_OUT_ROWS if held_out else TRAINING_ROWS, "seed": HELD_OUT_SEEDS if held_out else 0}
    options |= {key: toml_or_text(text) for key, text in parse_qsl(given.replace("+", "%2B"), keep_blank_values=True)}
    _size(options["size"], name)
    try:
        entries, generator = list(create_dataset(name, **options)), json.dumps([name, options])
    except (TypeError, ValueError, AssertionError) as error:
        known = ", ".join(DATASETS[name][1].__dataclass_fields__)
        raise UserError(f"reasoning-gym's {name} refused its options: {error}. They are: {known}.") from None
    return [
        {"prompt": entry["question"], "answer": entry["answer"], "generator": generator, "index": index}
        for index, entry in enumerate(entries)
    ]


GENERATORS: dict[str, Callable[[str, bool], list[dict[str, Any]]]] = {"seeds": _seeds, "reasoning-gym": _reasoning_gym}


def is_generated(name: str) -> bool:
    return ":" in name and name.partition(":")[0] in GENERATORS
