"""Rewrites numbers that are given wholly or partly in words, as "2.5 million" and "ten" are."""

import re
from collections.abc import Iterable
from decimal import Decimal, localcontext

from treadle.tasks.rewards.characters import word_pattern

BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SMALL_NUMBERS = {word: value for value, word in enumerate(BELOW_TWENTY.split())}
SMALL_NUMBERS |= {word: 10 * tens for tens, word in enumerate(TENS.split(), start=2)}

SCALES = {
    **dict.fromkeys(["dozen", "dozens"], 12),
    **dict.fromkeys(["hundred", "hundreds", "百"], 10**2),
    **dict.fromkeys(["thousand", "thousands", "tausend", "mille", "千"], 10**3),
    **dict.fromkeys(["万", "萬", "만"], 10**4),
    **dict.fromkeys(["lakh", "lakhs", "lac", "lacs"], 10**5),
    **dict.fromkeys(["million", "millions", "mn", "mln", "millionen", "mio"], 10**6),
    **dict.fromkeys(["millón", "millones", "milhão", "milhões", "milioni"], 10**6),
    **dict.fromkeys(["миллион", "миллиона", "миллионов", "млн"], 10**6),
    **dict.fromkeys(["crore", "crores"], 10**7),
    **dict.fromkeys(["亿", "億", "억"], 10**8),
    **dict.fromkeys(["billion", "billions", "bn"], 10**9),
    **dict.fromkeys(["milliard", "milliards", "milliarde", "milliarden", "mrd"], 10**9),
    **dict.fromkeys(["миллиард", "миллиарда", "миллиардов", "млрд"], 10**9),
    **dict.fromkeys(["trillion", "trillions"], 10**12),
    "quadrillion": 10**15,
}
# These count only after a currency sign. Elsewhere the letters are variables or units.
MONEY_SCALES = {"k": "thousand", "m": "million", "b": "billion"}

HALF_TO_TENTH = "half third quarter fifth sixth seventh eighth ninth tenth"
SINGULAR_DENOMINATORS = {
    **{word: value for value, word in enumerate(HALF_TO_TENTH.split(), start=2)},
    "fourth": 4,
    "twelfth": 12,
    "hundredth": 100,
    "thousandth": 1000,
    "millionth": 10**6,
}
PLURAL_DENOMINATORS = {f"{word}s": value for word, value in SINGULAR_DENOMINATORS.items()}
PLURAL_DENOMINATORS["halves"] = 2
DENOMINATORS = SINGULAR_DENOMINATORS | PLURAL_DENOMINATORS


def _any_of(words: Iterable[str]) -> str:
    """Return a pattern for any of the words, where no Latin or Cyrillic letter follows it."""
    longest_first = sorted(words, key=len, reverse=True)
    alternatives = "|".join(word_pattern(word) for word in longest_first)
    return rf"(?:{alternatives})(?![a-zà-ÿа-я])"


DIGITS = r"\d+(?:\.\d+)?"
SMALL_NUMBER = rf"\b{_any_of(SMALL_NUMBERS)}"
BELOW_HUNDRED = rf"{SMALL_NUMBER}(?:[- ]{SMALL_NUMBER})?"
SCALE = _any_of(SCALES)
DENOMINATOR = _any_of(DENOMINATORS)

NUMBER_IN_WORDS = re.compile(
    rf"""
    (?: \ba(?=[ ]{SCALE}) | {BELOW_HUNDRED} )                   # twenty-one
    (?: [ ]{SCALE} (?: ,?[ ] (?:and[ ])? {BELOW_HUNDRED} )? )*  # thousand and five
    (?: [ ]point (?:[ ]{SMALL_NUMBER})+ )?                      # point two five
    """,
    re.IGNORECASE | re.VERBOSE,
)
DIGITS_WITH_SCALES = re.compile(
    rf"""
    (?<![\d.]) {DIGITS}
    (?: [ -]? {SCALE}                                           # 2.5 million
        (?: (?<=[^\x00-\u2fff]) {DIGITS} )?                     # Chinese goes on, as in 1万2千
    )+
    """,
    re.IGNORECASE | re.VERBOSE,
)
# It matches the scale in "(1/2) million" and "\sqrt{2} million".
SCALE_AFTER_FORMULA = re.compile(rf"(?<=[\d}})]) ?(?P<scale>{SCALE})", re.IGNORECASE)
# It matches the fraction in "3 1/2 billion".
FRACTION_BEFORE_SCALE = re.compile(rf"((?:\d+ )?\d+/\d+)(?= ?{SCALE})", re.IGNORECASE)
# It matches "$3k".
MONEY_WITH_LETTER = re.compile(
    rf"(?P<amount>[$€£¥₹] ?{DIGITS}) ?(?P<letter>[kmb])\b", re.IGNORECASE
)
# It matches "three quarters" and "a third".
FRACTION_IN_WORDS = re.compile(
    rf"\b(?P<numerator>an?|{BELOW_HUNDRED})[ -](?P<denominator>{DENOMINATOR})", re.IGNORECASE
)
# It matches what follows the digit in "2 and a half".
AND_A_FRACTION = re.compile(
    rf"(?<=\d) and (?P<numerator>an?|\d+|{BELOW_HUNDRED})[ -](?P<denominator>{DENOMINATOR})"
)
# It matches "3 fifths", but not "3 quarters", which may be coins.
NOT_COINS = _any_of(word for word in PLURAL_DENOMINATORS if word != "quarters")
DIGIT_AND_DENOMINATOR = re.compile(rf"(?P<digit>\d)[ -](?P<denominator>{NOT_COINS})")
# It matches "no one" and "each one", but not "that one million".
PRONOUN_ONE = re.compile(rf"\b(no|this|that|which|each|any) one\b(?! {SCALE})", re.IGNORECASE)


def apply_scales(text: str) -> str:
    """Write in digits the numbers that begin with digits, such as "2.5 million" and "$3k"."""
    # In m^2 + 2mn, the last two letters are no million.
    if re.search(r"(?<![a-zA-Z])[mn]\^", text):
        text = re.sub(r"(?<=\d)mn\b", "*m*n", text)
    text = MONEY_WITH_LETTER.sub(_spell_out_money_scale, text)
    text = AND_A_FRACTION.sub(lambda match: f" {_fraction_in_digits(match)}", text)
    # A scale after a fraction or a root multiplies all of it.
    text = FRACTION_BEFORE_SCALE.sub(r"(\1)", text)
    text = DIGITS_WITH_SCALES.sub(_number_in_digits, text)
    text = SCALE_AFTER_FORMULA.sub(_scale_as_factor, text)
    return DIGIT_AND_DENOMINATOR.sub(_denominator_in_digits, text)


def words_to_digits(text: str) -> str:
    """Write in digits the numbers that are all words, such as "two and a half"."""
    # These two are for "half a million" and "a quarter of a mile".
    text = re.sub(r"\bhalf an? (?=[a-z])", "0.5 ", text, flags=re.IGNORECASE)
    text = re.sub(r"\b(?:a )?quarter of a (?=[a-z])", "0.25 ", text, flags=re.IGNORECASE)
    text = FRACTION_IN_WORDS.sub(_fraction_in_digits, text)
    text = PRONOUN_ONE.sub(r"\1", text)
    text = re.sub(r"\bhalf\b", "1/2", text, flags=re.IGNORECASE)
    text = NUMBER_IN_WORDS.sub(_number_in_digits, text)
    # "2 and 1/2" is the mixed number "2 1/2".
    return re.sub(r"(\d) and (\d+/\d)", r"\1 \2", text)


def _spell_out_money_scale(match: re.Match[str]) -> str:
    scale = MONEY_SCALES[match["letter"].lower()]
    return f"{match['amount']} {scale}"


def _scale_as_factor(match: re.Match[str]) -> str:
    factor = SCALES[match["scale"].lower()]
    return f"*{factor}"


def _denominator_in_digits(match: re.Match[str]) -> str:
    denominator = DENOMINATORS[match["denominator"]]
    return f"{match['digit']}/{denominator}"


def _fraction_in_digits(match: re.Match[str]) -> str:
    numerator = _evaluate(match["numerator"])
    denominator = DENOMINATORS[match["denominator"].lower()]
    return f"{numerator}/{denominator}"


def _number_in_digits(match: re.Match[str]) -> str:
    whole_words, _, decimal_words = match[0].lower().partition(" point ")
    digits = f"{_evaluate(whole_words):f}"
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    if decimal_words:
        decimals = "".join(str(SMALL_NUMBERS[word]) for word in decimal_words.split())
        digits += f".{decimals}"
    return digits


def _evaluate(text: str) -> Decimal:
    """Return the value of words and digits, without rounding.

    A scale multiplies all the smaller terms before it: two hundred five thousand is
    (200 + 5) * 1000.
    """
    terms: list[Decimal] = []
    with localcontext(prec=len(text) + 50):
        for word in re.findall(rf"{DIGITS}|{SCALE}|[a-z]+", text.lower()):
            if word in SCALES:
                multiplier = terms.pop()
                while terms and terms[-1] < SCALES[word]:
                    multiplier += terms.pop()
                terms.append(multiplier * SCALES[word])
            elif word in SMALL_NUMBERS:
                terms.append(Decimal(SMALL_NUMBERS[word]))
            elif word in ("a", "an"):
                terms.append(Decimal(1))
            elif word != "and":
                terms.append(Decimal(word))
        return sum(terms, Decimal(0))
