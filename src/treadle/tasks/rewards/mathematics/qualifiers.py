"""Tells whether the words around a number change it, as in "more than 5".

Other words only say what was counted, as in "5 apples". A reply is trusted unless its words are
known to change the number. A row's answer is trusted only if they are known not to.
"""

import re

from treadle.tasks.rewards.mathematics.formulas import Formula
from treadle.tasks.rewards.mathematics.number_words import SMALL_NUMBERS
from treadle.tasks.rewards.mathematics.units import split_unit

# "One" is left out, since "each one" is no number.
NUMBER_WORD = "|".join(word for word in SMALL_NUMBERS if word != "one")

# Next to a number, these make it another number, or a range.
ALTERING_BEFORE = re.compile(
    r"""
      \b(?: not | twice | double | triple | half(?:[ ]of)?
          | (?:more|less|greater|fewer)[ ]than
          | (?:square|cube|root|reciprocal|inverse|log|logarithm|sine|cosine|factorial)[ ]of
      ) (?:[ ]the)? [ ]*$
    | n't [ ]*$
    | [<>]\W*$
    """,
    re.IGNORECASE | re.VERBOSE,
)
ALTERING_AFTER = re.compile(
    rf"""
      [^.,;\n]*? \bor[ ](?:more|less|fewer|greater|higher|lower)\b  # 5 days or more
    | \+(?![ ]?\w)                                                  # 5+
    | [ ](?: \w*illion\w*                                           # 5 zillion
           | \w+(?:te?en|ie|dred|sand)ths                           # 5 nineteenths
           | point[ ](?:one|{NUMBER_WORD})                          # 5 point two
      )\b
    """,
    re.IGNORECASE | re.VERBOSE,
)

# In a reply these are usually harmless, as in "he needs at least 5 buses". In a row's answer they
# may be the point.
DOUBTFUL_WORD = re.compile(
    rf"""
    \b(?:
      # Bounds
        at[ ](?:least|most) | up[ ]to | over | under | above | below | between | except | than
      # Arithmetic
      | plus | minus | negative | times(?=[ ]\w) | divided | multiplied | raised[ ]to | power
      | root | squared | cubed | halved | doubled | base | mod | modulo | remainder
      # Fractions and powers
      | recurring | repeating | half | thirds? | quarters? | basis[ ]points
      | to[ ]the(?=[ ][ ]|[ ]\w+th\b)
      # Further numbers
      | {NUMBER_WORD} | mille | hundred | thousand | \w*illion
    )\b
    | \.\.\.
    """,
    re.IGNORECASE | re.VERBOSE,
)
# It matches a scale or a fraction in a spelling that `number_words` does not convert.
UNKNOWN_SCALE = re.compile(
    r"""
    [ ]?
    (?: (?i: \w*illi(?:on|ard)\w* | [mb]il[ijhy]*(?:o|ar)\w*        # zillion, miljoen
           | mil[ls]? | thou | grand | gross | scores? | tens | myriads? | тыс\w*
           | \w*ths                                                 # sevenths
        )
      | MM | [KMB]
    )\b
    """,
    re.VERBOSE,
)
# These end as "sevenths" does, but are things that can be counted.
NOUN_IN_THS = re.compile(
    r" (?:paths|baths|booths|lengths|widths|cloths|deaths|births|moths|laths)\b"
)
# These may follow a number, as may a unit and a plural in s.
HARMLESS_WORDS_BY_KIND = {
    "irregular plurals": "people children men women fish sheep deer mice geese teeth dice",
    "collective nouns": "cattle staff candy",
    "function words": "a an each per in for on at is are was were will of",
    "amounts": "left more less fewer extra total altogether overall remaining",
    "rates and measures": "apiece daily weekly monthly yearly square cubic o'clock grade place",
    "East Asian counters": "个 人 元 只 本 件 次 岁 天 名 张 米 種 种 個 円 歳 개 명 원",
}
HARMLESS_WORDS = set(" ".join(HARMLESS_WORDS_BY_KIND.values()).split())

MATHEMATICAL_SIGN = re.compile(r"[-+*/^=<>\\(){}\[\]]")
SIGN_OF_PROSE = re.compile(
    r"""
      \([a-zA-Z ]+\)                    # (in all)
    | (?<=[\w ])[-/](?=[a-zA-Z]{2})     # ice-cream, eggs/day
    | ^[ ]*/(?=[a-zA-Z])                # the slash of $5/h
    """,
    re.VERBOSE,
)


def is_altered(formula: Formula) -> bool:
    """Say whether the words beside a formula are known to change its value."""
    if ALTERING_BEFORE.search(formula.before[-50:]):
        return True
    return ALTERING_AFTER.match(formula.after[:200]) is not None


def may_be_altered(formula: Formula) -> bool:
    """Say whether anything beside a formula is not known to leave its value as it is."""
    if is_altered(formula):
        return True
    unit, after_unit = split_unit(formula.after)
    if DOUBTFUL_WORD.search(f"{formula.before} {after_unit}"):
        return True
    if _has_stray_signs(formula.before, after_unit):
        return True

    # M and K are units, but they may also stand for a million and a thousand.
    unit_may_be_scale = re.match(r" ?(?:MM?|K)\b", formula.after)
    if unit is not None and not unit_may_be_scale:
        return False
    if NOUN_IN_THS.match(after_unit):
        return False
    if UNKNOWN_SCALE.match(formula.after):
        return True
    return not _names_what_is_counted(formula.text, after_unit)


def _names_what_is_counted(number: str, following: str) -> bool:
    """Say whether the words after a number look like an English noun, if there are any.

    No list has every language's word for a thousand, so no other word is trusted.
    """
    clause = re.split(r"[.,;:!?()。\n]", following)[0]
    words = clause.casefold().replace("/", " per ").split()
    if not words or words[0] in HARMLESS_WORDS:
        return True
    if words[0] in ("and", "or", "to") or not all(word.isascii() for word in words):
        return False
    # After 1 the noun is singular, so its ending tells nothing.
    if number == "1":
        return len(words[0]) > 2
    return any(word in HARMLESS_WORDS or _looks_plural(word) for word in words[:3])


def _looks_plural(word: str) -> bool:
    return len(word) > 2 and word.endswith("s")


def _has_stray_signs(before: str, after: str) -> bool:
    """Say whether the prose around a formula has signs that are not those of ordinary prose."""
    before = before.rstrip().removesuffix("=")
    prose = SIGN_OF_PROSE.sub("", f"{before} {after}")
    return MATHEMATICAL_SIGN.search(prose) is not None
