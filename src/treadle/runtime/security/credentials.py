"""Tells credentials from other text, by the name that they stand under or by their shape.

A name alone is not always enough. `api_key` is a secret whatever it holds. But `answer_key`,
`stop_token` and a guessing game's `secret` are none, so under such names the value has to look like
a credential too.

Any text that a model writes is searched, so the patterns for it have only bounded repetitions.
"""

import os
import re
from collections.abc import Iterable

# A text of fewer characters turns up by chance, so it is not looked for elsewhere.
SHORTEST_DISTINCTIVE = 8
# A longer run of letters is no ordinary word.
LONGEST_WORD = 15

# People give these to servers that need no key.
PLACEHOLDERS = ("", "none", "empty", "dummy", "unused", "not-needed", "true", "false")
COMMON_PASSWORDS = ("password", "postgres", "changeme", "12345678", "123456789")

# Names. These patterns match a name in lower case, with its words joined by underscores.

SURE_NAME = re.compile(
    r"(api|access|secret|private|auth|license|subscription|signing|encryption|master|account)_?key$"
    r"|(api|access|auth|bearer|refresh|hf|hub|github|oauth|session)_?token$"
    r"|(client|api|app|webhook|signing|jwt|shared)_?secret$"
    r"|(^|_)authorization$"
    r"|(db|database|pg|postgres|mysql|redis|smtp|proxy|admin|login|ssh)_?(pass|pwd)$"
)
PASSWORD_NAME = re.compile(r"(password|passwd|passphrase)$")
LIKELY_NAME = re.compile(r"(^|_)(pwd|pw|pass|secret|credential|cred|auth|cookie|bearer)$")
TOKEN_NAME = re.compile(r"(^|_)token$")
KEY_NAME = re.compile(r"(^|_)(key|pat|sig|signature|appid)$|secret_key")
HARMLESS_NAME = re.compile(
    r"(^|_)(stop|eos|bos|pad|unk|sep|mask|end|start|special|image|think|max|answer|solution|label"
    r"|target|sort|cache|obs|observation|action|reward|state|info|metric|column|prompt|text|input"
    r"|output|primary|public|id|group|field)_(key|token)$"
    r"|(^|_)(must|should|to|min|max|first|second|forward|backward)_pass$"
)
LOGIN_NAME = re.compile(
    r"(^|_)(user|username|uid|login|email|host|hostname|server|url|database|account)$"
)

# Shapes.

# Providers mark their keys with a prefix.
PROVIDER_KEY = re.compile(
    r"(?<![\w-])(?:"
    r"sk-(?=[\w-]{0,200}\d)[\w-]{20,400}"  # OpenAI and Anthropic
    r"|[sr]k_(?:live|test)_\w{16,200}"  # Stripe
    r"|(?:hf|gsk|r8)_[A-Za-z0-9]{30,200}"  # Hugging Face, Groq and Replicate
    r"|gh[opsur]_[A-Za-z0-9]{30,200}|github_pat_\w{30,200}"  # GitHub
    r"|glpat-[\w-]{20,200}"  # GitLab
    r"|xox[abprs]-[\w-]{20,200}"  # Slack
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}"  # AWS
    r"|AIza[\w-]{35}"  # Google
    r"|eyJ[\w-]{8,2000}\.eyJ[\w-]{8,8000}\.[\w-]{8,2000}"  # a JSON Web Token
    r")"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]{40,8000}"
    r"(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
    re.ASCII,
)
# Text without any of these holds no such key, and looking for them is much quicker.
PROVIDER_HINT = re.compile(r"k[-_]|hf_|r8_|gh._|_pat_|glpat|xox|A[KS]IA|AIza|eyJ|PRIVATE KEY")
# This matches `://user:password@host` and `://token@host`.
URL_LOGIN = re.compile(
    r"://(?:(?P<user>[^\s:/@]{0,200}):)?(?P<value>[^\s/?#'\"<>]{1,400})@(?=[\w\[])"
)
# People paste passwords with an unescaped / or # in them, which can be read only if the address is
# the whole text. What follows the colon is a port only if it is all digits.
WHOLE_URL_LOGIN = re.compile(
    r"[\w+]+://[^\s:/@\[<]*:(?!\d+[/?#])(?P<value>\S+)@[\w.:-]+(?:[/?][^\s@]*)?"
)
URL_PARAMETER = re.compile(r"[?&](?P<name>[\w.-]{1,60})=(?P<value>[^\s&#'\"<>\\]{1,2000})")
WEBHOOK = re.compile(
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<value>[\w/-]{16,200})"
)
BEARER = re.compile(r"\bBearer ((?=[\w.~+/-]{0,200}[\d=-])[\w.~+/=-]{8,2000})")
# "Basic" begins sentences too, so what follows it has to be base64 and no ordinary word.
BASIC_LOGIN = re.compile(r"\bBasic ((?![A-Z]?[a-z/]+\b(?!=))[A-Za-z0-9+/]{8,2000}={0,2})(?![\w-])")
# This matches `NAME=value`, `--name value`, a header's `Name: value` and JSON's `"name": "value"`.
# It only looks ahead, so that an assignment is also found within the value of another.
ASSIGNMENT = re.compile(
    r"(?<![\w</-])(?="
    r"(?P<name>--[\w-]{1,60}(?= )|[\w-]{1,60}(?=[\"']?[=:]| =))"
    r"(?P<sign> =|[\"']?[=: ]) ?[\"']?"
    r"(?:Bearer |Basic |Token )?"
    r"(?P<value>[^\s&;,'\"]{1,2000})"
    r")"
)


def in_named_value(name: str, value: str, *, is_login: bool = False) -> list[str]:
    """Return the secret that a value is, going by its key or flag, as a list of one or none.

    `is_login` says that a user or a host stands beside it.
    """
    # curl takes a login as `-u user:password`.
    if name in ("-u", "--user") and ":" in value:
        _, _, password = value.partition(":")
        if not password:
            return []
        return [password]
    # A game may have a `secret` beside a `user`, so a login does not speak for that name.
    if _is_secret(name, value, is_login=is_login and name != "secret"):
        return [re.sub("^(Bearer|Basic|Token) ", "", value)]
    return []


def in_option(text: str) -> list[str]:
    """Return the secrets within a setting's text, such as an address or a shell command."""
    secrets = []
    for pattern in (PROVIDER_KEY, WEBHOOK, BEARER, BASIC_LOGIN):
        secrets += pattern.findall(text)
    secrets += _in_url_logins(text)
    for parameter in URL_PARAMETER.finditer(text):
        if _is_secret_parameter(parameter):
            secrets.append(parameter["value"])
    secrets += _in_assignments(text)
    return secrets


def _in_url_logins(text: str) -> list[str]:
    whole_login = WHOLE_URL_LOGIN.fullmatch(text)
    if whole_login:
        return [whole_login["value"]]
    secrets = []
    for login in URL_LOGIN.finditer(text):
        # A word that stands alone is a token or a user's name, as in `ssh://git@host`.
        if login["user"] is not None or _looks_random(login["value"]):
            secrets.append(login["value"])
    return secrets


def _in_assignments(text: str) -> list[str]:
    assignments = []
    for assignment in ASSIGNMENT.finditer(text):
        # Prose has bare colons too, so before one only a sure name counts.
        if assignment["sign"] != ":" or names_secrets(assignment["name"]):
            assignments.append(assignment)
    is_login = describes_login(assignment["name"] for assignment in assignments)
    return [
        assignment["value"]
        for assignment in assignments
        if _is_secret(assignment["name"], assignment["value"], is_login=is_login)
    ]


def masked_in_text(text: str, mask: str) -> str:
    """Mask what is a credential by its shape alone.

    This masks less than `in_option` finds, because models write much that looks like an assignment.
    """

    def mask_login(login: re.Match[str]) -> str:
        if _is_secret_login(login):
            return _with_value(login, mask)
        return login.group()

    def mask_parameter(parameter: re.Match[str]) -> str:
        if _is_secret_parameter(parameter) and is_distinctive(parameter["value"]):
            return _with_value(parameter, mask)
        return parameter.group()

    if holds_provider_key(text):
        text = PROVIDER_KEY.sub(mask, text)
    if "://" in text:
        text = URL_LOGIN.sub(mask_login, text)
        text = URL_PARAMETER.sub(mask_parameter, text)
    return text


def _with_value(match: re.Match[str], value: str) -> str:
    """Return the matched text with another text in the place of its group `value`."""
    before = match.string[match.start() : match.start("value")]
    after = match.string[match.end("value") : match.end()]
    return before + value + after


def holds_provider_key(text: str) -> bool:
    """Say whether a text holds a key with a well-known provider's prefix."""
    return bool(PROVIDER_HINT.search(text) and PROVIDER_KEY.search(text))


def is_secret_variable(name: str, value: str) -> bool:
    """Say whether an environment variable holds a secret that can be told from other text."""
    if not is_distinctive(value):
        return False
    return _is_secret(name, value, is_login=True) or bool(PROVIDER_KEY.fullmatch(value))


def is_distinctive(secret: str) -> bool:
    """Say whether a text that equals this secret is likely to be it, and no coincidence."""
    if len(secret) < SHORTEST_DISTINCTIVE:
        return False
    return secret.lower() not in (*PLACEHOLDERS, *COMMON_PASSWORDS)


def names_secrets(name: str) -> bool:
    """Say whether all that stands under this name is secret, as under `api_keys`."""
    return bool(SURE_NAME.search(_normalised(name)))


def names_a_password(name: str) -> bool:
    """Say whether a name ends in `password` or the like."""
    return bool(PASSWORD_NAME.search(_normalised(name)))


def describes_login(names: Iterable[str]) -> bool:
    """Say whether any of these names is that of a user, a host or another part of a login."""
    return any(LOGIN_NAME.search(_normalised(name)) for name in names)


def _is_secret(name: str, value: str, *, is_login: bool) -> bool:
    """Judge a value under a name. The less the name says, the more the value has to."""
    name = _normalised(name)
    if value.lower() in PLACEHOLDERS or _is_indirect(value) or HARMLESS_NAME.search(name):
        return False
    if SURE_NAME.search(name) or PASSWORD_NAME.search(name):
        is_credential = True
    elif LIKELY_NAME.search(name):
        is_credential = is_login or not _is_everyday(value)
    elif TOKEN_NAME.search(name):
        is_one_word = bool(re.fullmatch(r"[\w.~+/=:|-]{8,}", value, re.ASCII))
        is_credential = is_one_word and not _is_everyday(value)
    elif KEY_NAME.search(name):
        is_credential = _looks_random(value)
    else:
        is_credential = False
    # The name of a file that holds a key is not itself a secret.
    return is_credential and not _is_path(value)


def _is_secret_login(login: re.Match[str]) -> bool:
    """Judge a match of `URL_LOGIN` in free text, where it may be only an example."""
    value = login["value"]
    if _is_indirect(value):
        return False
    if login["user"] is None:
        return _looks_random(value)
    return is_distinctive(value)


def _is_secret_parameter(parameter: re.Match[str]) -> bool:
    """Judge a match of `URL_PARAMETER`."""
    name = parameter["name"].lower()
    # Azure's functions take their key as `code`.
    if name == "code":
        return _looks_random(parameter["value"])
    # In an address, a bare `key` or `token` is a credential whatever it looks like.
    if name in ("key", "token"):
        name = f"api_{name}"
    return _is_secret(name, parameter["value"], is_login=True)


def _normalised(name: str) -> str:
    """Spell `X-Api-Key`, `apiKeys` and `API_KEY_2` alike: in snake case, and in the singular."""
    without_camel_case = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    snake_case = "_".join(re.findall("[a-z]+", without_camel_case))
    return re.sub("(key|token|secret|password|credential|cred|cookie)s$", r"\1", snake_case)


def _is_indirect(value: str) -> bool:
    """Say whether it is no value at all: `{column}`, `$VARIABLE`, `<secret>` or the next flag."""
    return bool(re.fullmatch(r"\$?\{\w+\}|\$[A-Z_]+|<.*>|--[a-z-]+", value))


def _is_everyday(value: str) -> bool:
    """Say whether it is what a game would use: a word or two, or a short number."""
    return len(value) <= LONGEST_WORD and all(map(_is_word_or_number, value.split(" ")))


def _is_word_or_number(text: str) -> bool:
    if text.isalpha():
        return len(text) <= LONGEST_WORD
    return bool(re.fullmatch(r"\d{0,6}", text))


def _looks_random(value: str) -> bool:
    """Say whether it is too long and too mixed to be the name of a column or a metric."""
    if not re.fullmatch(r"[\w.~+/=:%-]{12,}", value, re.ASCII):
        return False
    if all(map(_is_word_or_number, re.split("[_./]", value))):
        return False
    return len(value) > LONGEST_WORD or any(map(str.isdigit, value))


def _is_path(value: str) -> bool:
    if value.endswith((".pem", ".json", ".key", ".txt")) or value.startswith(("~/", "./")):
        return True
    # `Path.exists` would raise for a text that is too long to be a path.
    return value.startswith("/") and os.path.exists(value)  # noqa: PTH110
