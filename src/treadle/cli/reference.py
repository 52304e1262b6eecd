"""Prints the settings reference: `python -m treadle.cli.reference > docs/settings.md`."""

import json
from collections import defaultdict
from collections.abc import Iterator

from treadle.cli.flags import choices, topics
from treadle.config.recipe import ControlRecipe, LanguageRecipe
from treadle.control.defaults import DEFAULTS

CONTROL_TOPICS = dict(topics(ControlRecipe))
INTRODUCTION = """\
# Settings

<!-- Generated from the settings' fields by `make docs`. -->

A setting has one name: `group_size` in a recipe and in Python, `--group-size` on the command line. Flags and keyword
arguments override the recipe. A name with a dot sits in a section: `[lora]` and `alpha = 64` in a recipe,
`--set lora.alpha=64` on the command line, `lora={"alpha": 64}` in Python. A list is a repeated flag. Paths in a recipe
are relative to the recipe's folder.

`treadle eval` takes the settings of the model, data, rewards and prompts, `seed`, those of `[eval]` without their
prefix, as in `--samples 8`, and [`--pass-threshold`](getting-started.md#evaluate). For a control run it takes those of
the environment, `seed`, `control_rate`, `--episodes`, `--video`, and [`--record` and `--noise`](offline.md#recording).
`treadle serve --help` lists [a server's](serving.md).

The sections from "The environment" to "Updating the policy" are for [control runs](control.md), those before them for
language models, and those after them for both. A control setting applies only to the algorithms that have a default
for it. [Continuous actions, images](control.md#algorithms) and [head starts](head-starts.md) change some defaults."""


def _lines() -> Iterator[str]:
    yield INTRODUCTION
    for title, fields in topics(LanguageRecipe, ControlRecipe):
        yield f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|"
        for name, field in fields.items():
            default = "" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
            default = (title in CONTROL_TOPICS and _by_algorithm(name)) or default
            options = (
                f" Choices: {', '.join(f'`{choice}`' for choice in choices(field))}."
                if choices(field)
                else ""
            )
            yield f"| `{name}` | {default} | {field.description}{options} |"


def _by_algorithm(name: str) -> str:
    algorithms = defaultdict(list)
    for algorithm, defaults in DEFAULTS.items():
        if name in defaults:
            algorithms[json.dumps(defaults[name])].append(algorithm)
    return "; ".join(
        ("unset" if value == "null" else f"`{value}`")
        + (f" for {', '.join(names)}" if len(names) < len(DEFAULTS) else "")
        for value, names in algorithms.items()
    )


def page() -> str:
    return "\n".join(_lines())


if __name__ == "__main__":
    print(page())
