"""Splits a text into the words, numbers and signs that `exact` and `f1` compare.

The patterns use the package `regex`, since Python's `re` knows neither scripts nor combining marks.
"""

import unicodedata
from decimal import Decimal
from itertools import pairwise

import regex

from treadle.tasks.rewards.characters import normalize_characters

# These scripts put no spaces between words.
UNSPACED_SCRIPTS = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
)
UNSPACED_LETTER = rf"[{UNSPACED_SCRIPTS}&&[\p{{L}}\p{{Nl}}]]"
# This is a letter or an accent of any other script.
LETTER = rf"[[\p{{L}}\p{{M}}\p{{Nl}}\p{{No}}_\u200d]--{UNSPACED_LETTER}]"
WORD_CHARACTER = rf"[{LETTER}0-9]"
# In this position a dash is a minus sign, and not a hyphen or a subtraction.
TOKEN_START = rf"(?<![{WORD_CHARACTER})\]%.+\-])"

# It matches 1,000,000, and India's 10,00,000.
GROUPED_DIGITS = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"
# It matches 12, 1,200.5 and .5.
NUMBER = rf"(?:(?:{GROUPED_DIGITS})(?!,?\d)|\d+)(?:\.\d+)?|{TOKEN_START}\.\d+"
TOKEN = regex.compile(
    rf"""
    # A compound's parts mean nothing apart.
    (?P<compound>
        (?:{TOKEN_START}-)?
        (?: \d+(?:\.\d+){{2,}}                       # a version: 1.2.3
          | (?:{NUMBER})(?:[-/:^]-?(?:{NUMBER}))+    # a date, a time or a fraction: 12:30
          | (?<!\d,)(?!(?:{GROUPED_DIGITS})(?!\d))
            \d+(?:\.\d{{3}})*,\d+(?!,?\d)            # a decimal comma: 1.234,5
        )
    )
    | (?P<number>                                    # -2.5e3
        (?:{TOKEN_START}[-+])? (?:{NUMBER}) (?:e[-+]?\d{{1,3}}(?!{WORD_CHARACTER}))?
      )
    | {UNSPACED_LETTER}\p{{M}}*                      # one character, with its accents
    | (?:{TOKEN_START}(?:--?|\.))?                   # a word, which may begin as -x or .net
      (?: {LETTER}{WORD_CHARACTER}{{0,2}}[-*](?![{WORD_CHARACTER}(*-])       # a-, a*
        | {LETTER}{WORD_CHARACTER}*(?:\+\+|[+\#](?![{WORD_CHARACTER}(]))?    # cat, c++, a+
      )
    | (?<={WORD_CHARACTER})(?:'+\(|!\))              # the signs in f'(x) and O(n!)
    | [<>!=]=
    | \n[^\S\n]*(?=\S)                               # a line break, with its indentation
    | \S
    """,
    regex.VERBOSE | regex.V1,
)
FINAL_PUNCTUATION = ".,;:!?。、।؟\N{ARABIC FULL STOP}"
# A token counts in `f1` if it has a letter, a digit or a symbol, and is not mere punctuation.
MEANINGFUL = regex.compile(r"[[\p{L}\p{M}\p{N}\p{S}%‰#&@*/]--[`]]|'\(|!\)", regex.V1)

MARKDOWN_EMPHASIS = regex.compile(
    r"""
    (?<![\w*]) (?P<mark>\*{1,3}|_{1,3})              # as in **bold** or _slanted_
    (?=[^\s*_]) (?P<text>[^*\n]{1,200}?) (?<=\S)
    (?P=mark) (?![\w*])
    """,
    regex.VERBOSE,
)
MARKDOWN_BULLET_OR_HEADING = regex.compile(r"^ *(?:\*|#+) +(?=\S)", regex.MULTILINE)

# It matches "Python 3.10" and "section 2.1", but not "about 2.50", "Total 2.50" or "Mass 2.50 kg".
VERSION = regex.compile(
    r"""
    \b(?: (?i:version|release|section|chapter|figure|table|rule|python)[ ]
        | (?i:v)
        | (?!(?i:about|around|approximately|answer|total|price|costs?|usd|eur|gbp|rs)\b)
          \p{Ll}*\p{Lu}\p{L}*[ ]                     # any other word with a capital in it
    )
    \d+\.\d+
    (?! [\d%] | [ ]?\p{L}{1,2}\b | [ ]% )            # no unit follows
    """,
    regex.VERBOSE,
)
# It matches an answer such as 5! or 6!/2, which has no sentence to exclaim.
FACTORIAL = regex.compile(r"[-+*/() \d]*\d![-+*/()! \d]*")


def exact_match_tokens(text: str, reference: str) -> list[str]:
    """Return the tokens without final punctuation, unless there is nothing else."""
    tokens = _tokenize(text, reference)
    end = len(tokens)
    while end > 0 and tokens[end - 1] in FINAL_PUNCTUATION:
        end -= 1
    if end == 0:
        return tokens
    return tokens[:end]


def f1_tokens(text: str, reference: str) -> list[str]:
    """Return the tokens without punctuation and Markdown's marks.

    Where a script has no spaces, each character counts, and so does each pair of neighbours:
    上海 is not 海上.
    """
    text = MARKDOWN_BULLET_OR_HEADING.sub("", text)
    text = MARKDOWN_EMPHASIS.sub(r"\g<text>", text)
    tokens = [token for token in _tokenize(text, reference) if MEANINGFUL.search(token)]
    bigrams = []
    for first, second in pairwise(tokens):
        if _is_unspaced(first) and _is_unspaced(second):
            bigrams.append(first + second)
    return tokens + bigrams


def _tokenize(text: str, reference: str) -> list[str]:
    """Return the words, numbers and signs of a text, each in one spelling.

    The `reference` that the text will be compared with decides whether 3.10 is a version, and
    whether 5! is a factorial.
    """
    has_versions = VERSION.search(normalize_characters(reference)) is not None
    if FACTORIAL.fullmatch(reference):
        text = text.replace("!", " factorial ")
    tokens = []
    for match in TOKEN.finditer(_normalize_text(text)):
        if match["number"]:
            tokens.append(_normalize_number(match[0], may_be_version=has_versions))
        else:
            tokens.append(match[0])
    return tokens


def _is_unspaced(token: str) -> bool:
    return not token.isascii() and regex.match(UNSPACED_LETTER, token, regex.V1) is not None


def _normalize_text(text: str) -> str:
    text = normalize_characters(text).strip().casefold()
    # Turkish İ folds to an i with a second dot.
    text = text.replace("i\N{COMBINING DOT ABOVE}", "i")
    text = regex.sub(r"(?<=\d) ?per ?cent\b", "%", text)
    # An em dash may stand in the place of a minus sign.
    text = regex.sub(r"(?<!\S)\u2014(?=\d)", "-", text)
    # -$5 becomes $-5, so that the sign stays with the number.
    text = regex.sub(r"-(\p{Sc})(?=\d)", r"\1-", text)
    return unicodedata.normalize("NFC", text)


def _normalize_number(text: str, *, may_be_version: bool) -> str:
    # Leading zeros mark a code, such as 007.
    if regex.match(r"[-+]?0\d", text):
        return text
    # Version 3.10 is not version 3.1.
    if may_be_version and regex.fullmatch(r"\d+\.\d*[1-9]0+", text):
        return text
    value = Decimal(text.replace(",", ""))
    if value == 0:
        return "0"
    # `Decimal.normalize` would drop the zeros too, but it rounds to 28 digits.
    digits = f"{value:f}"
    if "." not in digits:
        return digits
    return digits.rstrip("0").rstrip(".")
