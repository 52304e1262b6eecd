"""Derives flags from the settings' fields, and turns the flags that were given into settings.

Values stay text here. The settings convert and check them, as they do a recipe's.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from treadle.cli.subcommand import COMMON_TOPIC, GENERAL_TOPIC, TopicOption
from treadle.cli.topics import choices, description, topics
from treadle.errors import UserError
from treadle.runtime.settings import CommaSeparated, Settings, toml_or_text

RecipeClasses = Sequence[type[Settings]]


def recipe_options(
    recipe_classes: RecipeClasses, *, without: Collection[str] = (), common: Sequence[str] = ()
) -> list[click.Parameter]:
    """Return a flag for each setting of these recipes that can have one, and `--set`.

    A setting that both domains have is one flag. The help lists the `common` ones first.
    """
    options: dict[str, TopicOption] = {}
    flagless = []
    for topic in topics(*recipe_classes):
        for name, field in topic.fields.items():
            if name in without:
                continue
            if not _has_flag(name, field):
                flagless.append(name)
            elif name in options:
                help_text = options[name].help or ""
                if description(field).replace("`", "") not in help_text:
                    options[name].help = f"{help_text} {_control_help(name, field)}"
            else:
                options[name] = field_option(name, field, topic=topic.title)

    common_options = [options.pop(name) for name in common if name in options]
    for option in common_options:
        option.topic = COMMON_TOPIC
    return [*common_options, *options.values(), _set_option(list(dict.fromkeys(flagless)))]


def field_options(settings_class: type[Settings]) -> list[click.Parameter]:
    """Return a flag for each field of one flat settings class."""
    return [field_option(name, field) for name, field in settings_class.model_fields.items()]


def field_option(
    name: str, field: FieldInfo, *, topic: str = GENERAL_TOPIC, help_text: str | None = None
) -> TopicOption:
    """Return the flag for one setting. Its help is the field's, unless `help_text` is given."""
    flag = name.replace("_", "-")
    if help_text is None:
        help_text = _help(name, field)

    if _is_switch(field):
        spellings = f"--{flag}/--no-{flag}"
        return TopicOption([spellings, name], topic=topic, help=help_text, default=None)
    if _is_switch_or_file(field):
        return TopicOption(
            [f"--{flag}", name],
            topic=topic,
            help=help_text,
            metavar="[FILE]",
            is_flag=False,
            flag_value=True,
            type=click.UNPROCESSED,
        )
    return TopicOption(
        [f"--{flag}", name],
        topic=topic,
        help=help_text,
        metavar=_metavar(name, field),
        multiple=_is_repeatable(name, field),
    )


def given_values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return only the flags that were given, so that no default overrides a recipe."""
    given = {}
    for name, value in flags.items():
        if value is None or value == ():
            continue
        if isinstance(value, tuple):
            given[name] = list(value)
        else:
            given[name] = value
    return given


def recipe_settings(
    recipe_classes: RecipeClasses, flags: Mapping[str, Any], assignments: Sequence[str]
) -> dict[str, Any]:
    """Return the settings that the flags give, with the assignments of `--set` on top."""
    fields: dict[str, FieldInfo] = {}
    for recipe_class in recipe_classes:
        fields.update(recipe_class.model_fields)

    settings = given_values(flags)
    for name, value in settings.items():
        if not isinstance(value, list):
            continue
        # A flag that was given once is plain text, and `--reward a,b --reward c` is `a,b,c`.
        if len(value) == 1 or CommaSeparated in fields[name].metadata:
            settings[name] = ",".join(value)
    if "prompt_template" in settings:
        settings["prompt_template"] = _with_line_breaks(settings["prompt_template"])
    for assignment in assignments:
        _assign(settings, assignment)
    return settings


def _with_line_breaks(text: str) -> str:
    r"""Read `\n` as a line break, which a shell does not do. `\\n` is a backslash and an n."""
    pieces = [piece.replace(r"\n", "\n") for piece in text.split(r"\\n")]
    return r"\n".join(pieces)


def _assign(settings: dict[str, Any], assignment: str) -> None:
    """Apply one assignment of `--set`, such as `lora.alpha=64`."""
    key, equals_sign, text = assignment.partition("=")
    if not equals_sign:
        raise UserError(f"--set {assignment}: write KEY=VALUE, as in --set lora.alpha=64.")
    *section_names, name = key.strip().split(".")
    table = settings
    for section in section_names:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise UserError(f"--set {assignment}: {section} is a single value, not a section.")
    table[name] = toml_or_text(text)


def _set_option(flagless: list[str]) -> click.Option:
    help_text = (
        f"Any setting, with a TOML value or plain text. These have no flag: {', '.join(flagless)}."
    )
    return click.Option(
        ["--set", "assignments"], multiple=True, metavar="KEY=VALUE", help=help_text
    )


def _has_flag(name: str, field: FieldInfo) -> bool:
    is_in_section = "." in name
    holds_tables = get_origin(field.annotation) is dict or name == "stages"
    return not is_in_section and not holds_tables


def _is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def _is_switch_or_file(field: FieldInfo) -> bool:
    return not _is_switch(field) and bool in get_args(field.annotation)


def _is_repeatable(name: str, field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list or name in ("data", "eval_data")


def _help(name: str, field: FieldInfo) -> str:
    text = description(field).replace("`", "")
    if _is_switch(field) or _is_switch_or_file(field):
        return text
    if field.default not in (None, []):
        text += f" Default: {field.default}."
    if _is_repeatable(name, field):
        text += " May be repeated."
    return text


def _control_help(name: str, field: FieldInfo) -> str:
    """Return what to add to the help of a flag whose name a control run's setting has too."""
    text = f"For control: {_help(name, field)}"
    if choices(field):
        text += f" Choices: {', '.join(choices(field))}."
    return text


def _metavar(name: str, field: FieldInfo) -> str:
    """Return the word that stands for a flag's value in the help."""
    if choices(field):
        return "|".join(choices(field))
    types = {field.annotation, *get_args(field.annotation)}
    if int in types:
        return "N"
    if float in types:
        return "X"
    return name.split("_")[-1].upper()
