"""Tells credentials from other text, by the name that they stand under or by their shape.

A name alone is not always enough. `api_key` is a secret whatever it holds, but `answer_key`, `stop_token` and a
guessing game's `secret` are none, so under such names the value has to look like a credential too.
"""

import os
import re
from collections.abc import Iterable

SHORTEST_DISTINCTIVE = (
    8  # characters; a shorter text turns up by chance, so it is not looked for elsewhere
)
LONGEST_WORD = 15  # letters; a longer run of them is no ordinary word

# These match a name in lower case, with its words joined by underscores.
SURE_NAME = re.compile(
    r"(api|access|secret|private|auth|license|subscription|signing|encryption|master|account)_?key$"
    r"|(api|access|auth|bearer|refresh|hf|hub|github|oauth|session)_?token$"
    r"|(client|api|app|webhook|signing|jwt|shared)_?secret$|(^|_)authorization$"
    r"|(db|database|pg|postgres|mysql|redis|smtp|proxy|admin|login|ssh)_?(pass|pwd)$"
)
PASSWORD_NAME = re.compile(r"(password|passwd|passphrase)$")
LIKELY_NAME = re.compile(r"(^|_)(pwd|pw|pass|secret|credential|cred|auth|cookie|bearer)$")
TOKEN_NAME = re.compile(r"(^|_)token$")
KEY_NAME = re.compile(r"(^|_)(key|pat|sig|signature|appid)$|secret_key")
HARMLESS_NAME = re.compile(
    r"(^|_)(stop|eos|bos|pad|unk|sep|mask|end|start|special|image|think|max|answer|solution|label|target|sort|cache"
    r"|obs|observation|action|reward|state|info|metric|column|prompt|text|input|output|primary|public|id|group|field)_(key|token)$"
    r"|(^|_)(must|should|to|min|max|first|second|forward|backward)_pass$"
)
LOGIN_NAME = re.compile(
    r"(^|_)(user|username|uid|login|email|host|hostname|server|url|database|account)$"
)
STAND_INS = (
    "",
    "none",
    "empty",
    "dummy",
    "unused",
    "not-needed",
    "true",
    "false",
)  # for servers that need no key
COMMON_PASSWORDS = ("password", "postgres", "changeme", "12345678", "123456789")

# Keys that providers mark with a prefix. All repetitions are bounded, since any text of a model's is searched.
PROVIDER_KEY = re.compile(
    r"(?<![\w-])(?:sk-(?=[\w-]{0,200}\d)[\w-]{20,400}|[sr]k_(?:live|test)_\w{16,200}|(?:hf|gsk|r8)_[A-Za-z0-9]{30,200}"
    r"|gh[opsur]_[A-Za-z0-9]{30,200}|github_pat_\w{30,200}|glpat-[\w-]{20,200}|xox[abprs]-[\w-]{20,200}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,2000}\.eyJ[\w-]{8,8000}\.[\w-]{8,2000})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]{40,8000}(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
    re.ASCII,
)
# Text without any of these holds no such key, and looking for them is much quicker.
PROVIDER_HINT = re.compile(r"k[-_]|hf_|r8_|gh._|_pat_|glpat|xox|A[KS]IA|AIza|eyJ|PRIVATE KEY")
URL_LOGIN = re.compile(
    r"://(?:(?P<user>[^\s:/@]{0,200}):)?(?P<value>[^\s/?#'\"<>]{1,400})@(?=[\w\[])"
)
# People paste passwords with / or # in them unescaped. What follows the colon is a port only if it is all digits.
WHOLE_URL_LOGIN = re.compile(
    r"[\w+]+://[^\s:/@\[<]*:(?!\d+[/?#])(?P<value>\S+)@[\w.:-]+(?:[/?][^\s@]*)?"
)
URL_PARAMETER = re.compile(r"[?&](?P<name>[\w.-]{1,60})=(?P<value>[^\s&#'\"<>\\]{1,2000})")
WEBHOOK = re.compile(
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<value>[\w/-]{16,200})"
)
# "Basic" begins sentences too, so what follows it has to be base64.
BEARER = re.compile(r"\bBearer ((?=[\w.~+/-]{0,200}[\d=-])[\w.~+/=-]{8,2000})")
BASIC_LOGIN = re.compile(r"\bBasic ((?![A-Z]?[a-z/]+\b(?!=))[A-Za-z0-9+/]{8,2000}={0,2})(?![\w-])")
# `NAME=value`, `--name value`, a header's `Name: value` or JSON's `"name": "value"`, within a longer text.
ASSIGNMENT = re.compile(
    r"(?<![\w</-])(?=(?P<name>--[\w-]{1,60}(?= )|[\w-]{1,60}(?=[\"']?[=:]| =))(?P<sign> =|[\"']?[=: ]) ?[\"']?"
    r"(?:Bearer |Basic |Token )?(?P<value>[^\s&;,'\"]{1,2000}))"
)


def in_named_value(name: str, value: str, *, is_login: bool = False) -> list[str]:
    """Return the secret that a value is, going by its key or flag. `is_login` says that a user or host is beside it."""
    if name in ("-u", "--user") and ":" in value:  # as curl takes a login
        return list(filter(None, [value.partition(":")[2]]))
    if _is_secret(name, value, is_login=is_login and name != "secret"):
        return [re.sub("^(Bearer|Basic|Token) ", "", value)]
    return []


def in_option(text: str) -> list[str]:
    """Return the secrets within a setting's text, such as an address, a connection string or a shell command."""
    found = PROVIDER_KEY.findall(text)
    for pattern in (WEBHOOK, BEARER, BASIC_LOGIN):
        found += pattern.findall(text)
    whole_login = WHOLE_URL_LOGIN.fullmatch(text)
    if whole_login:
        found.append(whole_login["value"])
    for login in () if whole_login else URL_LOGIN.finditer(text):
        if login["user"] is not None or _looks_random(login["value"]):
            found.append(login["value"])
    for parameter in URL_PARAMETER.finditer(text):
        if _is_secret_parameter(parameter):
            found.append(parameter["value"])
    # Prose has bare colons too, so there only a sure name counts.
    assignments = [
        one for one in ASSIGNMENT.finditer(text) if one["sign"] != ":" or names_secrets(one["name"])
    ]
    is_login = describes_login(assignment["name"] for assignment in assignments)
    for assignment in assignments:
        if _is_secret(assignment["name"], assignment["value"], is_login=is_login):
            found.append(assignment["value"])
    return found


def masked_in_text(text: str, mask: str) -> str:
    """Mask what is a credential by its shape alone. It masks less than `in_option`, as models write such text."""

    def mask_value(found: re.Match[str]) -> str:
        return (
            text[found.start() : found.start("value")]
            + mask
            + text[found.end("value") : found.end()]
        )

    def mask_login(found: re.Match[str]) -> str:
        is_secret = (
            is_distinctive(found["value"])
            if found["user"] is not None
            else _looks_random(found["value"])
        )
        return mask_value(found) if is_secret and _is_literal(found["value"]) else found[0]

    def mask_parameter(found: re.Match[str]) -> str:
        return (
            mask_value(found)
            if _is_secret_parameter(found) and is_distinctive(found["value"])
            else found[0]
        )

    if holds_provider_key(text):
        text = PROVIDER_KEY.sub(mask, text)
    if "://" in text:
        text = URL_LOGIN.sub(mask_login, text)
        text = URL_PARAMETER.sub(mask_parameter, text)
    return text


def holds_provider_key(text: str) -> bool:
    return bool(PROVIDER_HINT.search(text) and PROVIDER_KEY.search(text))


def is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret that can be told from other text."""
    if not is_distinctive(value):
        return False
    return _is_secret(name, value, is_login=True) or bool(PROVIDER_KEY.fullmatch(value))


def is_distinctive(secret: str) -> bool:
    """Whether a text that equals this secret is likely to be it."""
    return len(secret) >= SHORTEST_DISTINCTIVE and secret.lower() not in (
        *STAND_INS,
        *COMMON_PASSWORDS,
    )


def names_secrets(name: str) -> bool:
    """Whether all that stands under this name is secret, as under `api_keys`."""
    return bool(SURE_NAME.search(_plain(name)))


def names_a_password(name: str) -> bool:
    return bool(PASSWORD_NAME.search(_plain(name)))


def describes_login(names: Iterable[str]) -> bool:
    return any(LOGIN_NAME.search(_plain(name)) for name in names)


def _is_secret(name: str, value: str, *, is_login: bool) -> bool:
    name = _plain(name)
    if value.lower() in STAND_INS or not _is_literal(value) or HARMLESS_NAME.search(name):
        return False
    if SURE_NAME.search(name) or PASSWORD_NAME.search(name):
        return not _is_path(value)
    if LIKELY_NAME.search(name):
        return (is_login or not _is_everyday(value)) and not _is_path(value)
    if TOKEN_NAME.search(name):
        is_one_word = re.fullmatch(r"[\w.~+/=:|-]{8,}", value, re.ASCII)
        return bool(is_one_word) and not _is_everyday(value) and not _is_path(value)
    return bool(KEY_NAME.search(name)) and _looks_random(value) and not _is_path(value)


def _is_secret_parameter(parameter: re.Match[str]) -> bool:
    """In an address, a bare `key` or `token` is a credential whatever it looks like."""
    name = parameter["name"].lower()
    if name == "code":  # as Azure's functions take their key
        return _looks_random(parameter["value"])
    return _is_secret(
        f"api_{name}" if name in ("key", "token") else name, parameter["value"], is_login=True
    )


def _plain(name: str) -> str:
    """Spell `X-Api-Key`, `apiKeys` and `API_KEY_2` alike."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return re.sub("(key|token|secret|password|credential|cred|cookie)s$", r"\1", "_".join(words))


def _is_literal(value: str) -> bool:
    """A column, a shell's variable or a reference only stands for a value, and a flag follows one that has none."""
    return not re.fullmatch(r"\$?\{\w+\}|\$[A-Z_]+|<.*>|--[a-z-]+", value)


def _is_everyday(value: str) -> bool:
    """Whether it is what a game would use: a word or two, or a short number."""
    return len(value) <= LONGEST_WORD and _is_words(value.split(" "))


def _is_words(pieces: list[str]) -> bool:
    return all(
        (word.isalpha() and len(word) <= LONGEST_WORD) or re.fullmatch(r"\d{0,6}", word)
        for word in pieces
    )


def _looks_random(value: str) -> bool:
    """Whether it is too long and too mixed to be a column's or a metric's name."""
    if not re.fullmatch(r"[\w.~+/=:%-]{12,}", value, re.ASCII) or _is_words(
        re.split("[_./]", value)
    ):
        return False
    return len(value) > LONGEST_WORD or any(map(str.isdigit, value))


def _is_path(value: str) -> bool:
    """The name of a file that holds a key is not itself a secret."""
    is_named_like_one = value.endswith((".pem", ".json", ".key", ".txt")) or value.startswith(
        ("~/", "./")
    )
    return is_named_like_one or (value.startswith("/") and os.path.exists(value))  # noqa: PTH110 (pathlib's can raise)
