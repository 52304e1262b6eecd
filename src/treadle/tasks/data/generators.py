"""Generates rows for the names `seeds:N?levels=K` and `reasoning-gym:NAME?OPTION=VALUE&...`."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

from treadle.errors import UserError, did_you_mean, require
from treadle.runtime.settings import toml_or_text

# Generators seed a row with seed + index, so held-out seeds must start far from the training ones.
FIRST_HELD_OUT_SEED = 10**9
MOST_ROWS = 1_000_000
DEFAULT_TRAINING_ROWS = 1000
DEFAULT_HELD_OUT_ROWS = 100


def is_generated(name: str) -> bool:
    """Return whether the name is that of generated rows, such as `seeds:100`."""
    generator, colon, _ = name.partition(":")
    return bool(colon) and generator in GENERATORS


def generate_rows(name: str, held_out: bool) -> list[dict[str, Any]]:
    """Return the rows that such a name stands for. Held-out rows come from other seeds."""
    generator, _, query = name.partition(":")
    return GENERATORS[generator](query, held_out)


def parse_count(text: Any, source: str, unit: str = "rows", most: int = MOST_ROWS) -> int:
    """Read a count in the name of generated rows."""
    if not (str(text).isdecimal() and 0 < int(text) <= most):
        raise UserError(f"{source}: the number of {unit} must be from 1 to {most:,}, not '{text}'.")
    return int(text)


def _seed_rows(query: str, held_out: bool) -> list[dict[str, Any]]:
    count_text, _, option = query.partition("?")
    count = parse_count(count_text, "seeds")
    first_seed = FIRST_HELD_OUT_SEED if held_out else 0
    rows = [{"seed": first_seed + index} for index in range(count)]
    if not option:
        return rows
    if not option.startswith("levels="):
        raise UserError(
            f"seeds has no option '{option}'. Its only one is levels, as in seeds:1000?levels=10."
        )
    levels = parse_count(option.removeprefix("levels="), "seeds", unit="levels", most=count)
    return [row | {"difficulty": index % levels} for index, row in enumerate(rows)]


def _reasoning_gym_rows(query: str, held_out: bool) -> list[dict[str, Any]]:
    require("reasoning-gym", "This data")
    from reasoning_gym.factory import DATASETS

    name, _, given_options = query.partition("?")
    if name not in DATASETS:
        raise UserError(f"reasoning-gym has no generator '{name}'.{did_you_mean(name, DATASETS)}")
    options: dict[str, Any] = {"size": DEFAULT_TRAINING_ROWS, "seed": 0}
    if held_out:
        options = {"size": DEFAULT_HELD_OUT_ROWS, "seed": FIRST_HELD_OUT_SEED}
    # In a URL's query a plus stands for a space, but here it is meant as a plus.
    for key, text in parse_qsl(given_options.replace("+", "%2B"), keep_blank_values=True):
        options[key] = toml_or_text(text)

    size = parse_count(options["size"], name)
    if "levels" in options:
        return _curriculum_rows(name, options, size)
    return _create_rows(name, options)


def _curriculum_rows(name: str, options: dict[str, Any], size: int) -> list[dict[str, Any]]:
    """Share out `size` rows among the first levels of a reasoning-gym generator's curriculum."""
    from reasoning_gym.factory import create_curriculum, has_curriculum

    if not has_curriculum(name):
        raise UserError(f"reasoning-gym's {name} has no curriculum. Remove levels.")
    levels = parse_count(options.pop("levels"), name, unit="levels", most=size)
    curriculum = create_curriculum(name)
    rows = []
    for level in range(levels):
        curriculum.set_global_level(level)
        level_options = _changed_fields(curriculum.generate_configuration()) | options
        level_options["size"] = len(range(level, size, levels))
        level_options["seed"] = options["seed"] + level * MOST_ROWS
        for row in _create_rows(name, level_options):
            rows.append(row | {"difficulty": level})
    return rows


def _changed_fields(configuration: Any) -> dict[str, Any]:
    """Return the fields of a configuration that differ from its class's defaults."""
    default_configuration = type(configuration)()
    defaults = vars(default_configuration)
    return {key: value for key, value in vars(configuration).items() if value != defaults[key]}


def _create_rows(name: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    from reasoning_gym.factory import DATASETS, create_dataset

    try:
        entries = list(create_dataset(name, **options))
        # With this and a row's index, the reward can create the same entry again to score a reply.
        generator = json.dumps([name, options])
    except (TypeError, ValueError, AssertionError) as error:
        _, configuration_class = DATASETS[name]
        known = ", ".join(configuration_class.__dataclass_fields__)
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


# Each takes what follows the colon in the name, and whether the rows are held out.
GENERATORS: dict[str, Callable[[str, bool], list[dict[str, Any]]]] = {
    "seeds": _seed_rows,
    "reasoning-gym": _reasoning_gym_rows,
}
