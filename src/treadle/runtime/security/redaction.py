"""Keeps secrets out of all that is stored, shown or sent.

In settings, a secret gives way to a *reference* such as `<secret:JUDGE_KEY>`, which names the
environment variable that it is read from again. In text it gives way to the *mask*, `<secret>`.
`credentials` decides what counts as a secret.
"""

import json
import os
import re
import secrets
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

from treadle.errors import RunFailed, UserError
from treadle.runtime.extensions import extensions
from treadle.runtime.security import credentials

MASK = "<secret>"
REFERENCE = re.compile(r"<secret:(\w+)>")
# A secret that came from no variable gets one whose name begins like this.
MADE_UP_PREFIX = "TREADLE_SECRET_"

# These settings can hold a secret. The others are numbers, paths, or text for the model to see.
OPTION_SETTINGS = frozenset(
    {
        "reward_options",
        "task_options",
        "method_options",
        "env_args",
        "env_ranges",
        "grid",
        "controller",
        "eval_env_args",
        "wrappers",
        "processor_kwargs",
        "server",
        "command",
        "command_env",
        "base_url",
        *extensions("secret_setting"),
    }
)
# These settings hold further tables of settings.
NESTED_RECIPES = ("tasks", "policies", "stages")
# Under this key an episode's record spells a reply token by token, which cuts a secret up.
TOKEN_TEXTS = "pieces"

# Each secret that this process has met in settings, with the variable that its references name.
_variable_of: dict[str, str] = {}


class _OptionText(NamedTuple):
    """A text within the settings that could hold a secret."""

    text: str
    setting: str  # where it is, such as `task_options.api_key`
    named_secrets: list[str]  # what its key, its flag or its neighbours give away as secret


# Returns the text that takes the place of the given one.
_Rewrite = Callable[[_OptionText], str]


# Secrets in settings


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as they may be stored, with a reference in each secret's place.

    The process remembers these secrets, so that `redact` knows them wherever they turn up.
    """
    in_environment = _secrets_in_environment()

    def hide(option: _OptionText) -> str:
        candidates = {*option.named_secrets, *credentials.in_option(option.text)}
        candidates.update(secret for secret in in_environment if secret in option.text)
        references = {}
        for secret in candidates:
            is_hidden_already = "<secret" in secret
            if not is_hidden_already:
                references[secret] = _reference(_assign_variable(secret, in_environment))
        return _replace_all(option.text, references)

    return _rewrite_settings(settings, hide)


def with_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with each reference filled in, or say how to supply a missing secret."""
    remembered = {}
    # It is copied because another thread may add to it.
    for secret, variable in _variable_of.copy().items():
        if variable.startswith(MADE_UP_PREFIX):
            remembered[variable] = secret

    def fill(option: _OptionText) -> str:
        replacements = {}
        for variable in REFERENCE.findall(option.text):
            secret = os.environ.get(variable) or remembered.get(variable)
            if not secret:
                raise UserError(
                    f"{option.setting} needs a secret, which runs do not store. "
                    f"Put it in the environment variable {variable}, "
                    f"or give the setting again, as in --set {option.setting}=..."
                )
            _variable_of[secret] = variable
            replacements[_reference(variable)] = secret
        return _replace_all(option.text, replacements)

    return _rewrite_settings(settings, fill)


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings for showing and comparing, where secrets and references look alike."""

    def mask(option: _OptionText) -> str:
        return REFERENCE.sub(MASK, option.text)

    return _rewrite_settings(without_secrets(settings), mask)


def references_in(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that these settings refer to, each with a setting that does."""
    setting_of = {}

    def collect(option: _OptionText) -> str:
        for variable in REFERENCE.findall(option.text):
            setting_of[variable] = option.setting
        return option.text

    _rewrite_settings(settings, collect)
    return setting_of


def holds_secrets(settings: Mapping[str, Any]) -> bool:
    """Say whether any secret is spelt out, as in the recipes that older runs stored."""
    return references_in(without_secrets(settings)) != references_in(settings)


def remember(settings: Mapping[str, Any]) -> None:
    """Note the secrets in these settings, so that `redact` knows them wherever they turn up."""
    without_secrets(settings)


def forget() -> None:
    """Forget the secrets that were met in settings, and go on as a new process would."""
    _variable_of.clear()


def _assign_variable(secret: str, in_environment: Mapping[str, str]) -> str:
    """Return the variable that a secret's references name, and remember the secret."""
    if secret in in_environment:
        _variable_of[secret] = in_environment[secret]
    elif secret not in _variable_of:
        # The name is random, so that one run's reference can never fetch another run's secret.
        _variable_of[secret] = MADE_UP_PREFIX + secrets.token_hex(4).upper()
    return _variable_of[secret]


def _reference(variable: str) -> str:
    return f"<secret:{variable}>"


# Secrets in text


def redact(value: Any) -> Any:
    """Mask the secrets in a text, or in all the texts within lists and dictionaries."""
    known_secrets = frozenset([*_variable_of, *_secrets_in_environment()])
    return _redact(value, _masks_by_spelling(known_secrets))


@contextmanager
def redacting_errors() -> Iterator[None]:
    """Mask the secrets in Treadle's own errors, which quote settings and users' tracebacks."""
    try:
        yield
    except (UserError, RunFailed) as error:
        error.args = tuple(redact(error.args))
        raise


def _redact(value: Any, masks: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return credentials.masked_in_text(_replace_all(value, masks), MASK)
    if isinstance(value, list | tuple):
        return [_redact(item, masks) for item in value]
    if not isinstance(value, dict):
        return value
    redacted = {_redact(key, masks): _redact(item, masks) for key, item in value.items()}
    pieces = value.get(TOKEN_TEXTS)
    if isinstance(pieces, list) and all(isinstance(piece, str) for piece in pieces):
        whole_text = _redact("".join(pieces), masks)
        redacted[TOKEN_TEXTS] = _split_like(whole_text, pieces)
    return redacted


def _split_like(text: str, pieces: list[str]) -> list[str]:
    """Split a masked text into as many pieces as it had, so that each keeps its log-probability.

    The pieces before the first mask and after the last stay as they are. One piece gets all that
    lies between, and the others become empty.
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
    emptied = [""] * (last - first)
    return [*pieces[:first], text[start:end], *emptied, *pieces[last + 1 :]]


def _secrets_in_environment() -> dict[str, str]:
    """Return each secret in the environment, with the name of its variable."""
    return _secrets_among(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {
        value.strip(): name
        for name, value in variables
        if credentials.is_secret_variable(name, value.strip())
    }


@lru_cache(maxsize=1)
def _masks_by_spelling(known_secrets: frozenset[str]) -> dict[str, str]:
    """Map each way in which a secret is written in addresses, JSON and tracebacks to the mask."""
    spellings = set()
    for secret in filter(credentials.is_distinctive, known_secrets):
        spellings.add(secret)
        spellings.update([quote(secret, safe=""), quote_plus(secret), unquote(secret)])
        # The slices take the quotation marks off.
        spellings.update([json.dumps(secret)[1:-1], repr(secret)[1:-1]])
    return dict.fromkeys(spellings, MASK)


def _replace_all(text: str, replacements: Mapping[str, str]) -> str:
    """Replace in one pass, the longest first, so that nothing is replaced within a replacement."""
    present = [old for old in replacements if old in text]
    if not present:
        return text
    present.sort(key=len, reverse=True)
    pattern = "|".join(map(re.escape, present))
    return re.sub(pattern, lambda match: replacements[match.group()], text)


# Walking through settings


def _rewrite_settings(
    settings: Mapping[str, Any], rewrite: _Rewrite, prefix: str = ""
) -> dict[str, Any]:
    """Rewrite every text that could hold a secret, also in a mix's tasks, policies and stages."""
    rewritten = dict(settings)
    for key, value in settings.items():
        setting = prefix + key
        if key == "command" and isinstance(value, str):
            rewritten[key] = _rewrite_command(value, rewrite, setting)
        elif key in OPTION_SETTINGS:
            rewritten[key] = _rewrite_option(value, rewrite, setting)
        elif key == "stages" and _is_list_of_tables(value):
            rewritten[key] = [_rewrite_settings(stage, rewrite, prefix) for stage in value]
        elif key in NESTED_RECIPES and _is_table_of_tables(value):
            rewritten[key] = {
                name: _rewrite_settings(table, rewrite, f"{setting}.{name}.")
                for name, table in value.items()
            }
        # A nested recipe of another shape stays as it is, for validation to point out.
    return rewritten


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_table_of_tables(value: Any) -> bool:
    return isinstance(value, dict) and _is_list_of_tables(list(value.values()))


def _rewrite_command(line: str, rewrite: _Rewrite, setting: str) -> str:
    """Rewrite a command word by word, since a secret may need other quotes than its reference."""
    try:
        words = shlex.split(line)
    except ValueError:
        return rewrite(_OptionText(line, setting, named_secrets=[]))
    rewritten = _rewrite_option(words, rewrite, setting)
    if rewritten == words:
        return line
    return shlex.join(rewritten)


def _rewrite_option(
    value: Any, rewrite: _Rewrite, setting: str, name: str = "", is_login: bool = False
) -> Any:
    """Rewrite the texts in an option of any shape.

    `name` is the key or the flag that the value stands under. `is_login` says that a user or a host
    stands beside it.
    """
    if isinstance(value, str):
        named_secrets = credentials.in_named_value(name, value, is_login=is_login)
        return rewrite(_OptionText(value, setting, named_secrets))
    # `--set` reads a password of digits as a number.
    if type(value) is int and credentials.names_a_password(name):
        rewritten = _rewrite_option(str(value), rewrite, setting, name)
        if rewritten != str(value):
            return rewritten
    if type(value) is dict:
        return _rewrite_table(value, rewrite, setting, name)
    if type(value) in (list, tuple):
        return type(value)(_rewrite_list(value, rewrite, setting, name, is_login))
    return value


def _rewrite_table(
    table: dict[Any, Any], rewrite: _Rewrite, setting: str, name: str
) -> dict[Any, Any]:
    is_login = credentials.describes_login(map(str, table))
    # In `api_keys = {openai = ...}` it is the outer name that tells.
    holds_only_secrets = credentials.names_secrets(name)
    rewritten = {}
    for key, item in table.items():
        item_name = name if holds_only_secrets else str(key)
        rewritten[key] = _rewrite_option(item, rewrite, f"{setting}.{key}", item_name, is_login)
    return rewritten


def _rewrite_list(
    items: list[Any], rewrite: _Rewrite, setting: str, name: str, is_login: bool
) -> list[Any]:
    # HTTP clients take `auth` as a pair of a user and a password.
    if name == "auth" or credentials.describes_login(filter(_is_flag, items)):
        is_login = True
    rewritten = []
    item_name = name
    for item in items:
        rewritten.append(_rewrite_option(item, rewrite, setting, item_name, is_login))
        # A word that follows a flag is that flag's value.
        item_name = item if _is_flag(item) else name
    return rewritten


def _is_flag(item: Any) -> bool:
    return isinstance(item, str) and bool(re.fullmatch(r"-[\w-]+", item))
