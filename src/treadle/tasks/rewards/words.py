"""Splits a text into the words, numbers and signs that `exact` and `f1` compare."""

import unicodedata
from decimal import Decimal
from itertools import pairwise

import regex

from treadle.tasks.rewards.characters import plain_characters

# Scripts that put no spaces between words. Python's own `re` knows neither scripts nor combining marks.
UNSPACED = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{Nl}]]"
LETTER = rf"[[\p{{L}}\p{{M}}\p{{Nl}}\p{{No}}_\u200d]--{UNSPACED}]"
IN_WORD = rf"[{LETTER}0-9]"
AT_START = (
    rf"(?<![{IN_WORD})\]%.+\-])"  # where a dash is a minus sign, and not a hyphen or a subtraction
)

GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"  # 1,000,000, and India's 10,00,000
NUMBER = rf"(?:(?:{GROUPED})(?!,?\d)|\d+)(?:\.\d+)?|{AT_START}\.\d+"
TOKEN = regex.compile(
    rf"""
    (?P<compound>  # a version, a date, a time, a fraction or a decimal comma, whose parts mean nothing apart
        (?:{AT_START}-)?
        (?: \d+(?:\.\d+){{2,}} | (?:{NUMBER})(?:[-/:^]-?(?:{NUMBER}))+
          | (?<!\d,)(?!(?:{GROUPED})(?!\d))\d+(?:\.\d{{3}})*,\d+(?!,?\d) ))
    | (?P<number> (?:{AT_START}[-+])? (?:{NUMBER}) (?:e[-+]?\d{{1,3}}(?!{IN_WORD}))? )
    | {UNSPACED}\p{{M}}*
    | (?:{AT_START}(?:--?|\.))?  # -x, --force, .net
      (?: {LETTER}{IN_WORD}{{0,2}}[-*](?![{IN_WORD}(*-])  # a-, a*
        | {LETTER}{IN_WORD}*(?:\+\+|[+\#](?![{IN_WORD}(]))? )  # c++, c#, a+
    | (?<={IN_WORD})(?:'+\(|!\))  # f'(x), O(n!)
    | [<>!=]= | \n[^\S\n]*(?=\S) | \S
    """,
    regex.VERBOSE | regex.V1,
)
FINAL_PUNCTUATION = ".,;:!?。、।؟\N{ARABIC FULL STOP}"
MEANINGFUL = regex.compile(r"[[\p{L}\p{M}\p{N}\p{S}%‰#&@*/]--[`]]|'\(|!\)", regex.V1)
EMPHASIS = regex.compile(r"(?<![\w*])(\*{1,3}|_{1,3})(?=[^\s*_])([^*\n]{1,200}?)(?<=\S)\1(?![\w*])")
BULLET = regex.compile(r"^ *(?:\*|#+) +(?=\S)", regex.MULTILINE)
# "Python 3.10" and "section 2.1", but neither "about 2.50", "Total 2.50" nor "Mass 2.50 kg".
VERSION = regex.compile(
    r"\b(?:(?i:version|release|section|chapter|figure|table|rule|python) |(?i:v)|"
    r"(?!(?i:about|around|approximately|answer|total|price|costs?|usd|eur|gbp|rs)\b)\p{Ll}*\p{Lu}\p{L}* )"
    r"\d+\.\d+(?![\d%]| ?\p{L}{1,2}\b| %)"
)
FACTORIAL = regex.compile(
    r"[-+*/() \d]*\d![-+*/()! \d]*"
)  # an answer such as 5!, with no sentence to exclaim


def tokens(text: str, reference: str) -> list[str]:
    """Return the words, numbers and signs of a text, each in one spelling.

    The `reference` that it will be compared with decides whether 3.10 is a version, and 5! a factorial.
    """
    has_versions = VERSION.search(plain_characters(reference)) is not None
    if FACTORIAL.fullmatch(reference):
        text = text.replace("!", " factorial ")
    found = []
    for match in TOKEN.finditer(_folded(text)):
        if match["number"]:
            found.append(_number(match[0], has_versions))
        else:
            found.append(match[0])
    return found


def phrase(text: str, reference: str) -> list[str]:
    """Return the tokens without final punctuation, unless there is nothing else."""
    found = tokens(text, reference)
    end = len(found)
    while end and found[end - 1] in FINAL_PUNCTUATION:
        end -= 1
    return found[:end] or found


def words(text: str, reference: str) -> list[str]:
    """Return the tokens without punctuation and Markdown's marks.

    Where a script has no spaces, each character counts, and so does each pair of neighbours: 上海 is not 海上.
    """
    text = EMPHASIS.sub(r"\2", BULLET.sub("", text))
    found = [token for token in tokens(text, reference) if MEANINGFUL.search(token)]
    pairs = [
        first + second
        for first, second in pairwise(found)
        if _is_unspaced(first) and _is_unspaced(second)
    ]
    return found + pairs


def _is_unspaced(token: str) -> bool:
    return not token.isascii() and regex.match(UNSPACED, token, regex.V1) is not None


def _folded(text: str) -> str:
    text = plain_characters(text).strip().casefold()
    text = text.replace("i\u0307", "i")  # Turkish İ folds to an i with a second dot
    text = regex.sub(r"(?<=\d) ?per ?cent\b", "%", text)
    text = regex.sub(r"(?<!\S)\u2014(?=\d)", "-", text)  # an em dash in the place of a minus sign
    text = regex.sub(r"-(\p{Sc})(?=\d)", r"\1-", text)  # -$5 is $-5
    return unicodedata.normalize("NFC", text)


def _number(text: str, may_be_version: bool) -> str:
    if regex.match(r"[-+]?0\d", text):  # a code, such as 007
        return text
    if may_be_version and regex.fullmatch(r"\d+\.\d*[1-9]0+", text):
        return text
    value = Decimal(text.replace(",", ""))
    if value == 0:
        return "0"
    digits = f"{value:f}"  # `normalize` would round to 28 digits
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
