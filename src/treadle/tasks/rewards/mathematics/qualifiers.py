"""Whether the words around a number change it, as in "more than 5", or only say what was counted, as in "5 apples"."""

import re

from treadle.tasks.rewards.mathematics.finding import Formula
from treadle.tasks.rewards.mathematics.number_words import SMALL
from treadle.tasks.rewards.mathematics.units import unit_at_start

# "A thousand" and "a million", in spellings and languages that `number_words` does not convert.
OTHER_SCALES = r"\w*illi(?:on|ard)\w*|[mb]il[ijhy]*(?:o|ar)\w*|mil[ls]?|thou|grand|gross|scores?|tens|myriads?|тыс\w*|\w*ths"
NUMBER_WORDS = "|".join(word for word in SMALL if word != "one")  # "each one" is no number

# Next to a number, these make it another number, or a range.
ALTERING_BEFORE = re.compile(
    r"\b(?:not|twice|double|triple|half(?: of)?|(?:more|less|greater|fewer) than|"
    r"(?:square|cube|root|reciprocal|inverse|log|logarithm|sine|cosine|factorial) of)(?: the)? *$|n't *$|[<>]\W*$",
    re.IGNORECASE,
)
ALTERING_AFTER = re.compile(
    r"[^.,;\n]*?\bor (?:more|less|fewer|greater|higher|lower)\b|\+(?! ?\w)|"
    rf" (?:\w*illion\w*|\w+(?:te?en|ie|dred|sand)ths|point (?:one|{NUMBER_WORDS}))\b",
    re.IGNORECASE,
)
# In a reply these are usually harmless, as in "he needs at least 5 buses". In a row's answer they may be the point.
DOUBTFUL = re.compile(
    r"\b(?:at (?:least|most)|up to|over|under|above|below|between|except|than|plus|minus|negative|times(?= \w)|"
    r"divided|multiplied|raised to|power|root|squared|cubed|halved|doubled|base|mod|modulo|remainder|recurring|"
    rf"repeating|half|thirds?|quarters?|basis points|to the(?=  | \w+th\b)|{NUMBER_WORDS}|"
    r"mille|hundred|thousand|\w*illion)\b|\.\.\.",
    re.IGNORECASE,
)
DOUBTFUL_NEXT = re.compile(rf" ?(?:(?i:{OTHER_SCALES})|MM|[KMB])\b")
WORDS_LIKE_SCALES = re.compile(
    r" (?:paths|baths|booths|lengths|widths|cloths|deaths|births|moths|laths)\b"
)
# What may follow a number that is not 1, besides a unit and a plural in s.
PLAIN_WORDS = (
    "people children men women fish sheep deer mice geese teeth dice cattle staff candy "
    "a an each per in for on at is are was were will of left more less fewer extra total altogether overall remaining "
    "apiece daily weekly monthly yearly square cubic o'clock grade place "
    "个 人 元 只 本 件 次 岁 天 名 张 米 種 种 個 円 歳 개 명 원"
)


def is_altered(formula: Formula) -> bool:
    return bool(
        ALTERING_BEFORE.search(formula.before[-50:]) or ALTERING_AFTER.match(formula.after[:200])
    )


def may_be_altered(formula: Formula) -> bool:
    """Say whether anything beside a row's formula is not known to leave it as it is."""
    unit, rest = unit_at_start(formula.after)
    if (
        is_altered(formula)
        or DOUBTFUL.search(f"{formula.before} {rest}")
        or _has_loose_signs(formula.before, rest)
    ):
        return True
    is_known = unit is not None and not re.match(
        r" ?(?:MM?|K)\b", formula.after
    )  # which may be scales
    if is_known or WORDS_LIKE_SCALES.match(rest):
        return False
    return bool(DOUBTFUL_NEXT.match(formula.after)) or not _names_what_is_counted(
        formula.text, rest
    )


def _names_what_is_counted(number: str, rest: str) -> bool:
    """No list has every language's word for a thousand, so a word is trusted only if it looks like an English noun."""
    words = re.split(r"[.,;:!?()。\n]", rest)[0].casefold().replace("/", " per ").split()
    if not words or words[0] in PLAIN_WORDS.split():
        return True
    if words[0] in ("and", "or", "to") or not all(word.isascii() for word in words):
        return False
    if number == "1":
        return len(words[0]) > 2
    return any(
        word in PLAIN_WORDS.split() or (len(word) > 2 and word.endswith("s")) for word in words[:3]
    )


def _has_loose_signs(before: str, after: str) -> bool:
    """Look for signs in the prose around a formula, apart from those that prose has too."""
    prose = f"{before.rstrip().removesuffix('=')} {after}"
    prose = re.sub(r"\([a-zA-Z ]+\)|(?<=[\w ])[-/](?=[a-zA-Z]{2})|^ */(?=[a-zA-Z])", "", prose)
    return re.search(r"[-+*/^=<>\\(){}\[\]]", prose) is not None
