"""Command-line flags, derived from the settings' fields."""

import argparse
from collections.abc import Collection, Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from treadle.config.recipe import sections
from treadle.errors import UserError
from treadle.runtime.settings import CommaSeparated, Settings, toml_or_text

Kinds = Collection[type[Settings]]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def topics(*kinds: type[Settings]) -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """Each topic's title and fields, the shared ones last. The fields of a section are named `section.field`."""
    bases = [topic for kind in kinds for topic in kind.__bases__]
    for topic in sorted(dict.fromkeys(bases), key=bases.count):
        assert issubclass(topic, Settings)
        nested = dict(sections(topic))
        fields = {name: field for name, field in topic.model_fields.items() if name not in nested}
        fields |= {
            f"{name}.{own}": f
            for name, section in nested.items()
            for own, f in section.model_fields.items()
        }
        yield str(topic.__doc__), fields


def has_flag(name: str, field: FieldInfo) -> bool:
    return "." not in name and get_origin(field.annotation) is not dict and name != "stages"


def choices(field: FieldInfo) -> tuple[str, ...]:
    annotations = [field.annotation, *get_args(field.annotation)]
    return next(
        (get_args(annotation) for annotation in annotations if get_origin(annotation) is Literal),
        (),
    )


def add_flags(parser: argparse.ArgumentParser, kinds: Kinds, without: Collection[str] = ()) -> None:
    """Values stay text here; the settings convert and check them. A name that two domains have is one flag."""
    rarer, added = [], dict[str, argparse.Action]()
    for title, fields in topics(*kinds):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            if not has_flag(name, field):
                rarer.append(name)
            elif name in added:
                options = f" Choices: {', '.join(choices(field))}." if choices(field) else ""
                added[
                    name
                ].help = (
                    f"{added[name].help} For control: {_behaviour(name, field)['help']}{options}"
                )
            elif name not in without:
                added[name] = add_flag(group, name, field)
    text = f"Any setting, with a TOML value or plain text. These have no flag: {', '.join(rarer)}."
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)


def add_flag(group: Any, name: str, field: FieldInfo, **changes: Any) -> argparse.Action:
    return group.add_argument(
        flag(name), default=argparse.SUPPRESS, **_behaviour(name, field) | changes
    )


def _behaviour(name: str, field: FieldInfo) -> dict[str, Any]:
    text = str(field.description).replace("`", "").replace("%", "%%")
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction, "help": text}
    if bool in get_args(field.annotation):
        return {"nargs": "?", "const": True, "help": text, "metavar": "FILE"}
    repeatable = get_origin(field.annotation) is list or name in ("data", "eval_data")
    text += "" if field.default in (None, []) else f" Default: {field.default}."
    text += " May be repeated." if repeatable else ""
    number = {int, float} & {field.annotation, *get_args(field.annotation)}
    metavar = "|".join(choices(field)) or (
        "N" if int in number else "X" if number else name.split("_")[-1].upper()
    )
    return {"action": "append" if repeatable else "store", "help": text, "metavar": metavar}


def settings_from(arguments: argparse.Namespace, kinds: Kinds) -> dict[str, Any]:
    fields = {name: field for kind in kinds for name, field in kind.model_fields.items()}
    settings = {name: value for name, value in vars(arguments).items() if name in fields}
    for name, value in settings.items():
        if isinstance(value, list) and (len(value) == 1 or CommaSeparated in fields[name].metadata):
            settings[name] = ",".join(value)
    for assignment in arguments.set:
        key, equals, text = assignment.partition("=")
        *path, last = key.strip().split(".")
        if not equals:
            raise UserError(f"--set {assignment}: write KEY=VALUE, as in --set lora.alpha=64.")
        table = settings
        for part in path:
            if not isinstance(table := table.setdefault(part, {}), dict):
                raise UserError(f"--set {assignment}: {part} is a single value, not a section.")
        table[last] = toml_or_text(text)
    return settings
