"""Gives one spelling to characters that mean the same."""

import re
import unicodedata

INVISIBLE = "\u00ad\u200b\u200c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufe0e\ufe0f\ufeff"
TYPOGRAPHY = {
    "": INVISIBLE,
    "-": "\u2010\u2011\u2012\u2013\u2212\ufe63",  # hyphens, the en dash and the minus sign
    "'": "\u2018\u2019\u201a\u201b\u02bc",
    '"': "\u201c\u201d\u201e\u201f\u00ab\u00bb",
    "/": "\u2044\u2215",
    ".": "\u066b",  # Arabic's decimal point
    ",": "\u066c",  # and its thousands separator
    "%": "\u066a",
}
PLAIN = {
    ord(character): plain for plain, characters in TYPOGRAPHY.items() for character in characters
}
THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def plain_characters(text: str) -> str:
    """Undo typography, full-width forms, ligatures, separate accents and other scripts' digits.

    Unicode's own NFKC form goes too far: it makes 22 of 2², and 21/2 of 2½.
    """
    text = THOUSANDS_SPACE.sub(",", text)
    text = NOT_ASCII.sub(_plain_character, text)
    return unicodedata.normalize("NFC", text).translate(PLAIN)


def _plain_character(match: re.Match[str]) -> str:
    character = match[0]
    if character.isdecimal():
        return str(int(character))
    if (
        character == "\uff0c"
    ):  # the full-width comma parts the items of a list, and never a number's digits
        return ", "
    decomposition = unicodedata.decomposition(character)
    if decomposition.startswith(("<super>", "<sub>")):
        return character
    plain = unicodedata.normalize("NFKC", character)
    if (
        decomposition.startswith("<fraction>")
        and match.string[match.start() - 1 : match.start()].isdecimal()
    ):
        return f" {plain}"
    return plain
