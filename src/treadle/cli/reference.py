"""Prints the settings reference: `python -m treadle.cli.reference > docs/settings.md`."""

import json
from collections import defaultdict
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from treadle.cli.subcommand import COMMON_TOPIC
from treadle.cli.topics import COMMON_SETTINGS, choices, description, topics
from treadle.config.recipe import ControlRecipe, LanguageRecipe
from treadle.control.defaults import DEFAULTS

INTRODUCTION = """\
# Settings

<!-- Generated from the settings' fields by `make docs`. -->

A setting has one name: `group_size` in a recipe and in Python, `--group-size` on the command line.
Flags and keyword arguments override the recipe. A name with a dot sits in a section: `[lora]` and
`alpha = 64` in a recipe, `--set lora.alpha=64` on the command line, `lora={"alpha": 64}` in Python.
A list is a repeated flag. Paths in a recipe are relative to the recipe's folder.

Most runs need only the common settings, which come first. All settings then follow by topic."""

GUIDE_TO_TOPICS = """\
## All settings

The sections from "Control: the environment" to "Control: updating the policy" are for
[control runs](control.md), those before them for language models, and those after them for both.
Any that are headed "Experimental" are for language models, and have shown no gain or have not been
measured. A control setting applies only to the algorithms that have a default for it.
[Continuous actions, images](control.md#algorithms) and [warm starts](warm-starts.md) change some
defaults.

`treadle eval` takes the settings of the model, data, rewards and prompts, `seed`, those of `[eval]`
without their prefix, as in `--samples 8`, and [a few of its own](evaluation.md).
For a control run it takes those of the environment, `seed`, `control_rate`, `--episodes`,
`--video`, and [`--record` and `--noise`](offline-rl.md#recording).
`treadle serve --help` lists [a server's](serving.md), `treadle predict --help` those for
[answering a file](predicting.md), and `treadle rollout --help` those for
[rollouts without training](rollouts.md)."""

TABLE_HEADER = "| Setting | Default | Meaning |\n|---|---|---|"


def page() -> str:
    """Return the whole reference as Markdown."""
    parts = [INTRODUCTION, _table(COMMON_TOPIC, _common_rows()), GUIDE_TO_TOPICS]
    control_titles = {topic.title for topic in topics(ControlRecipe)}
    for topic in topics(LanguageRecipe, ControlRecipe):
        rows = _topic_rows(topic.fields, is_control=topic.title in control_titles)
        parts.append(_table(topic.title, rows))
    return "\n\n".join(parts)


def _table(title: str, rows: Iterator[str]) -> str:
    return "\n".join([f"## {title}", "", TABLE_HEADER, *rows])


def _common_rows() -> Iterator[str]:
    """Yield a row for each common setting, with both meanings where the domains differ."""
    for name in COMMON_SETTINGS:
        language_field = LanguageRecipe.model_fields.get(name)
        control_field = ControlRecipe.model_fields.get(name)
        if language_field is None:
            yield from _topic_rows({name: ControlRecipe.model_fields[name]}, is_control=True)
            continue
        meaning = _meaning(language_field)
        if control_field is not None and control_field.description != language_field.description:
            meaning += f" For control: {_meaning(control_field)}"
        yield _row(name, _default(language_field), meaning)


def _topic_rows(fields: dict[str, FieldInfo], *, is_control: bool) -> Iterator[str]:
    for name, field in fields.items():
        default = _default(field)
        if is_control and any(name in defaults for defaults in DEFAULTS.values()):
            default = _defaults_by_algorithm(name)
        yield _row(name, default, _meaning(field))


def _row(name: str, default: str, meaning: str) -> str:
    return f"| `{name}` | {default} | {meaning} |"


def _meaning(field: FieldInfo) -> str:
    text = description(field)
    if choices(field):
        listing = ", ".join(f"`{choice}`" for choice in choices(field))
        text += f" Choices: {listing}."
    return text


def _default(field: FieldInfo) -> str:
    if field.default in (None, [], {}):
        return ""
    return f"`{json.dumps(field.default)}`"


def _defaults_by_algorithm(name: str) -> str:
    """Return a control setting's defaults, each with the algorithms that have it."""
    algorithms_by_value = defaultdict(list)
    for algorithm, defaults in DEFAULTS.items():
        if name in defaults:
            algorithms_by_value[json.dumps(defaults[name])].append(algorithm)

    phrases = []
    for value, algorithms in algorithms_by_value.items():
        phrase = f"`{value}`"
        if value == "null":
            phrase = "unset"
        if len(algorithms) < len(DEFAULTS):
            phrase += f" for {', '.join(algorithms)}"
        phrases.append(phrase)
    return "; ".join(phrases)


if __name__ == "__main__":
    print(page())
