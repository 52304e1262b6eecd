"""Keeps secrets out of all that is stored, shown or sent.

In settings, a secret gives way to a reference such as `<secret:JUDGE_KEY>`, which names the environment variable
that it is read from again. In text it gives way to `<secret>`. What counts as a secret is in `credentials`.
"""

import json
import os
import re
import secrets
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from treadle.errors import RunFailed, UserError
from treadle.runtime import credentials

MASK = "<secret>"
REFERENCE = re.compile(r"<secret:(\w+)>")
MADE_UP_NAME = "TREADLE_SECRET_"  # begins the variable of a secret that came from none

# The settings that can hold a secret. The others are numbers, paths, or text that the model is meant to see.
OPTION_SETTINGS = frozenset(
    {"reward_options", "task_options", "method_options", "env_args", "eval_env_args", "wrappers"}
    | {"processor_kwargs", "server", "command", "command_env", "base_url", "peers"}
)
NESTED_RECIPES = ("tasks", "policies", "stages")
TOKEN_TEXTS = "pieces"  # under this key an episode's record spells a reply token by token, which cuts a secret up

# Each secret that this process has met in settings, with the variable that its references name.
_variable_of: dict[str, str] = {}

# It gets a piece of text, the secrets that its name or its neighbours give away, and the setting that holds it.
Change = Callable[[str, list[str], str], str]


def remember(settings: Mapping[str, Any]) -> None:
    """Note the secrets in these settings, so that `redact` knows them wherever they turn up."""
    without_secrets(settings)


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as they may be stored, with a reference in each secret's place."""
    in_environment = _secrets_in_environment()

    def hide(text: str, named: list[str], place: str) -> str:
        found = {
            *named,
            *credentials.in_option(text),
            *(secret for secret in in_environment if secret in text),
        }
        found = {secret for secret in found if "<secret" not in secret}
        if not found:
            return text
        for secret in found:
            # The name is random, so that one run's reference can never fetch another run's secret.
            made_up = _variable_of.get(secret) or MADE_UP_NAME + secrets.token_hex(4).upper()
            _variable_of[secret] = in_environment.get(secret, made_up)
        return _replaced(text, {secret: f"<secret:{_variable_of[secret]}>" for secret in found})

    return _changed_settings(settings, hide)


def holds_secrets(settings: Mapping[str, Any]) -> bool:
    """Whether any is spelt out, as in the recipes that older runs stored."""
    return references_in(without_secrets(settings)) != references_in(settings)


def with_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with each reference filled in, or say how to supply a secret that is missing."""
    remembered = {
        name: secret
        for secret, name in _variable_of.copy().items()
        if name.startswith(MADE_UP_NAME)
    }

    def fill(text: str, named: list[str], place: str) -> str:
        values = {}
        for name in REFERENCE.findall(text):
            secret = os.environ.get(name) or remembered.get(name)
            if not secret:
                raise UserError(
                    f"{place} needs a secret, which runs do not store. Put it in the environment variable {name}, "
                    f"or give the setting again, as in --set {place}=..."
                )
            _variable_of[secret] = name
            values[f"<secret:{name}>"] = secret
        return _replaced(text, values)

    return _changed_settings(settings, fill)


def references_in(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that these settings refer to, each with a setting that does."""
    places: dict[str, str] = {}

    def note(text: str, named: list[str], place: str) -> str:
        places.update(dict.fromkeys(REFERENCE.findall(text), place))
        return text

    _changed_settings(settings, note)
    return places


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings for showing and comparing: all secrets look alike, whether stored or referred to."""
    return _changed_settings(
        without_secrets(settings), lambda text, named, place: REFERENCE.sub(MASK, text)
    )


def redact(value: Any) -> Any:
    """Mask the secrets in a text, or in all the texts within lists and dictionaries."""
    spellings = _spellings(frozenset([*_variable_of, *_secrets_in_environment()]))

    def visit(item: Any) -> Any:
        if isinstance(item, str):
            return credentials.masked_in_text(_replaced(item, spellings), MASK)
        if isinstance(item, dict):
            shown = {visit(key): visit(inner) for key, inner in item.items()}
            pieces = item.get(TOKEN_TEXTS)
            if isinstance(pieces, list) and all(isinstance(piece, str) for piece in pieces):
                shown[TOKEN_TEXTS] = _split_alike(visit("".join(pieces)), pieces)
            return shown
        if isinstance(item, list | tuple):
            return [visit(inner) for inner in item]
        return item

    return visit(value)


def _split_alike(text: str, pieces: list[str]) -> list[str]:
    """Split a masked text into as many pieces as it had before, so that each still has its log-probability.

    The pieces before the first mask and after the last stay. One piece gets all between, and the others nothing.
    """
    if text == "".join(pieces):
        return pieces
    first = 0
    start = 0
    while first < len(pieces) - 1 and text.startswith(pieces[first], start):
        start += len(pieces[first])
        first += 1
    last = len(pieces) - 1
    end = len(text)
    while last > first and text.endswith(pieces[last], start, end):
        end -= len(pieces[last])
        last -= 1
    return [*pieces[:first], text[start:end], *[""] * (last - first), *pieces[last + 1 :]]


@contextmanager
def redacting_errors() -> Iterator[None]:
    """Mask the secrets in the messages of Treadle's own errors, which quote settings and users' tracebacks."""
    try:
        yield
    except (UserError, RunFailed) as error:
        error.args = tuple(redact(error.args))
        raise


def _secrets_in_environment() -> dict[str, str]:
    """Return each secret with the name of its variable."""
    return _secrets_among(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {
        value.strip(): name
        for name, value in variables
        if credentials.is_secret_variable(name, value.strip())
    }


@lru_cache(maxsize=1)
def _spellings(known: frozenset[str]) -> dict[str, str]:
    """Map the ways in which a secret is written in messages, addresses and JSON to the mask."""
    spellings = set()
    for secret in filter(credentials.is_distinctive, known):
        spellings |= {secret, quote(secret, safe=""), quote_plus(secret), unquote(secret)}
        spellings |= {json.dumps(secret)[1:-1], repr(secret)[1:-1]}
    return dict.fromkeys(spellings, MASK)


def _replaced(text: str, replacements: Mapping[str, str]) -> str:
    """Replace in one pass, the longest first, so that nothing is replaced within a replacement."""
    present = sorted((old for old in replacements if old in text), key=len, reverse=True)
    if not present:
        return text
    return re.sub("|".join(map(re.escape, present)), lambda found: replacements[found[0]], text)


def _changed_settings(
    settings: Mapping[str, Any], change: Change, prefix: str = ""
) -> dict[str, Any]:
    """Apply `change` to every text that could hold a secret, also in a mix's tasks, in policies and in stages."""
    changed = dict(settings)
    for key, value in settings.items():
        if key == "command" and isinstance(value, str):
            changed[key] = _changed_command(value, change, prefix + key)
        elif key in OPTION_SETTINGS:
            changed[key] = _changed_option(value, change, prefix + key)
        elif key == "stages" and _are_tables(value, list):
            changed[key] = [_changed_settings(stage, change, prefix) for stage in value]
        elif key in NESTED_RECIPES and _are_tables(value, dict):
            changed[key] = {
                name: _changed_settings(value[name], change, f"{prefix}{key}.{name}.")
                for name in value
            }
    return changed


def _are_tables(value: Any, container: type) -> bool:
    """Malformed settings are left for validation to name."""
    if not isinstance(value, container):
        return False
    tables: Any = value.values() if isinstance(value, dict) else value
    return all(isinstance(table, dict) for table in tables)


def _changed_command(line: str, change: Change, place: str) -> str:
    """It is changed word by word, since a secret may need other quotes than its reference."""
    try:
        words = shlex.split(line)
    except ValueError:
        return change(line, [], place)
    changed = _changed_option(words, change, place)
    return line if changed == words else shlex.join(changed)


def _changed_option(
    value: Any, change: Change, place: str, name: str = "", is_login: bool = False
) -> Any:
    """`name` is the key or the flag that the value stands under, and `is_login` whether a user or host is beside it."""
    if isinstance(value, str):
        return change(value, credentials.in_named_value(name, value, is_login=is_login), place)
    if type(value) is int and credentials.names_a_password(
        name
    ):  # `--set` reads digits as a number
        changed_digits = _changed_option(str(value), change, place, name)
        return value if changed_digits == str(value) else changed_digits
    if type(value) is dict:
        is_login = credentials.describes_login(map(str, value))
        changed = {}
        for key, item in value.items():
            # In `api_keys = {openai = ...}` it is the outer name that tells.
            inner_name = name if credentials.names_secrets(name) else str(key)
            changed[key] = _changed_option(item, change, f"{place}.{key}", inner_name, is_login)
        return changed
    if type(value) in (list, tuple):
        flags = [
            item if isinstance(item, str) and re.fullmatch(r"-[\w-]+", item) else ""
            for item in value
        ]
        is_login = (
            is_login or credentials.describes_login(flags) or name == "auth"
        )  # HTTP clients take a pair
        names = [flag or name for flag in ["", *flags]]  # a word that follows a flag is its value
        return type(value)(
            _changed_option(item, change, place, names[i], is_login) for i, item in enumerate(value)
        )
    return value
