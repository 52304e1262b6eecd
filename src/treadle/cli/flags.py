"""Command-line flags, derived from the settings' fields."""

import argparse
import tomllib
from collections.abc import Collection, Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from treadle.errors import UserError
from treadle.launch.recipe import sections
from treadle.runtime.settings import CommaSeparated, Settings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def topics(kind: type[Settings]) -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """Each topic's title and fields. The fields of a section are named `section.field`."""
    for topic in kind.__bases__:
        assert issubclass(topic, Settings)
        nested = dict(sections(topic))
        fields = {name: field for name, field in topic.model_fields.items() if name not in nested}
        fields |= {f"{name}.{own}": f for name, section in nested.items() for own, f in section.model_fields.items()}
        yield str(topic.__doc__), fields


def has_flag(name: str, field: FieldInfo) -> bool:
    return "." not in name and get_origin(field.annotation) is not dict


def choices(field: FieldInfo) -> tuple[str, ...]:
    annotation = get_args(field.annotation)[0] if get_origin(field.annotation) is list else field.annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings], without: Collection[str] = ()) -> None:
    """Values stay text here; the settings convert and check them."""
    rarer = []
    for title, fields in topics(kind):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            if not has_flag(name, field):
                rarer.append(name)
            elif name not in without:
                group.add_argument(flag(name), default=argparse.SUPPRESS, **_behaviour(name, field))
    text = f"Any setting, with a TOML value or plain text. These have no flag: {', '.join(rarer)}."
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)


def _behaviour(name: str, field: FieldInfo) -> dict[str, Any]:
    text = str(field.description).replace("`", "").replace("%", "%%")
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text}
    repeatable = get_origin(field.annotation) is list or name in ("data", "eval_data")
    text += "" if field.default in (None, []) else f" Default: {field.default}."
    text += " May be repeated." if repeatable else ""
    number = {int, float} & {field.annotation, *get_args(field.annotation)}
    metavar = "|".join(choices(field)) or ("N" if int in number else "X" if number else name.split("_")[-1].upper())
    return {"action": "append" if repeatable else "store", "help": text, "metavar": metavar}


def settings_from(arguments: argparse.Namespace, kind: type[Settings]) -> dict[str, Any]:
    settings = {name: value for name, value in vars(arguments).items() if name in kind.model_fields}
    for name, value in settings.items():
        if isinstance(value, list) and (len(value) == 1 or CommaSeparated in kind.model_fields[name].metadata):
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
        table[last] = _value(text)
    return settings


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
