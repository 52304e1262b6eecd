"""Gives one spelling to characters that mean the same."""

import re
import unicodedata

INVISIBLE_CHARACTERS = (
    "\u00ad\u200b\u200c\u2060\ufeff"  # the soft hyphen, and characters of no width
    "\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"  # marks of direction
    "\ufe0e\ufe0f"  # the selectors of an emoji's style
)
# For each plain text, the characters that it replaces.
TYPOGRAPHIC_VARIANTS = {
    "": INVISIBLE_CHARACTERS,
    "-": "\u2010\u2011\u2012\u2013\u2212\ufe63",  # hyphens, the en dash and the minus sign
    "'": "\u2018\u2019\u201a\u201b\u02bc",
    '"': "\u201c\u201d\u201e\u201f\u00ab\u00bb",
    "/": "\N{FRACTION SLASH}\N{DIVISION SLASH}",
    ".": "\N{ARABIC DECIMAL SEPARATOR}",
    ",": "\N{ARABIC THOUSANDS SEPARATOR}",
    "%": "\N{ARABIC PERCENT SIGN}",
}
# It matches a thin or no-break space that groups digits, as in 12 000.
THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def _translation_table() -> dict[int, str]:
    table = {}
    for replacement, variants in TYPOGRAPHIC_VARIANTS.items():
        for character in variants:
            table[ord(character)] = replacement
    return table


TO_PLAIN_TYPOGRAPHY = _translation_table()


def normalize_characters(text: str) -> str:
    """Undo typography, full-width forms, ligatures, separate accents and other scripts' digits.

    Unicode's own NFKC form goes too far: it makes 22 of 2², and 21/2 of 2½.
    """
    text = THOUSANDS_SPACE.sub(",", text)
    text = NOT_ASCII.sub(_normalize_character, text)
    return unicodedata.normalize("NFC", text).translate(TO_PLAIN_TYPOGRAPHY)


def word_pattern(word: str) -> str:
    """Return a pattern for a word in lower case, whose matches `lower()` turns into that word.

    Where a pattern ignores case, `re` would also take Turkish's dotless i for an i, and the long s
    for an s. Such a match could not be looked up in a table of words.
    """
    return re.sub("[is]", r"(?a:\g<0>)", re.escape(word))


def _normalize_character(match: re.Match[str]) -> str:
    character = match[0]
    if character.isdecimal():
        return str(int(character))
    # This comma separates the items of a list, and never the digits of a number.
    if character == "\N{FULLWIDTH COMMA}":
        return ", "
    decomposition = unicodedata.decomposition(character)
    if decomposition.startswith(("<super>", "<sub>")):
        return character

    normalized = unicodedata.normalize("NFKC", character)
    previous_character = match.string[match.start() - 1 : match.start()]
    if decomposition.startswith("<fraction>") and previous_character.isdecimal():
        return f" {normalized}"
    return normalized
