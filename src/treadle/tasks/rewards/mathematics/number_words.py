"""Rewrites numbers that are given wholly or partly in words: "2.5 million", "twenty-one", "three quarters"."""

import re
from decimal import Decimal, localcontext

SMALL_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
SMALL = {word: value for value, word in enumerate(SMALL_WORDS.split())}
SMALL |= {word: 20 + 10 * place for place, word in enumerate(TENS_WORDS.split())}
SCALE_WORDS = {
    12: "dozen dozens",
    10**2: "hundred hundreds 百",
    10**3: "thousand thousands tausend mille 千",
    10**4: "万 萬 만",
    10**5: "lakh lakhs lac lacs",
    10
    ** 6: "million millions mn mln millionen mio millón millones milhão milhões milioni миллион миллиона миллионов млн",
    10**7: "crore crores",
    10**8: "亿 億 억",
    10
    ** 9: "billion billions bn milliard milliards milliarde milliarden mrd миллиард миллиарда миллиардов млрд",
    10**12: "trillion trillions",
    10**15: "quadrillion",
}
SCALES = {word: scale for scale, words in SCALE_WORDS.items() for word in words.split()}
MONEY_SCALES = {
    "k": "thousand",
    "m": "million",
    "b": "billion",
}  # elsewhere these letters are variables or units
PART_WORDS = "half third quarter fifth sixth seventh eighth ninth tenth"
PARTS = {word: size for size, word in enumerate(PART_WORDS.split(), start=2)}
PARTS |= {"fourth": 4, "twelfth": 12, "hundredth": 100, "thousandth": 1000, "millionth": 10**6}
PLURAL_PARTS = {f"{word}s": size for word, size in PARTS.items()} | {"halves": 2}


def _any_of(words: dict[str, int]) -> str:
    return rf"(?:{'|'.join(sorted(words, key=len, reverse=True))})(?![a-zà-ÿа-я])"


DIGITS = r"\d+(?:\.\d+)?"
WORD = rf"\b{_any_of(SMALL)}"
SCALE = _any_of(SCALES)
GROUP = rf"{WORD}(?:[- ]{WORD})?"  # below a hundred
IN_WORDS = re.compile(
    rf"(?:\ba(?= {SCALE})|{GROUP})(?: {SCALE}(?:,? (?:and )?{GROUP})?)*(?: point(?: {WORD})+)?",
    re.IGNORECASE,
)
# Chinese goes on after a scale, as in 1万2千.
SCALED = re.compile(
    rf"(?<![\d.]){DIGITS}(?:[ -]?{SCALE}(?:(?<=[^\x00-\u2fff]){DIGITS})?)+", re.IGNORECASE
)
ANY_SCALE = re.compile(rf"(?<=[\d}})]) ?({SCALE})", re.IGNORECASE)


def with_scales_applied(text: str) -> str:
    """Write "2.5 million" and "$3k" in digits."""
    if re.search(r"(?<![a-zA-Z])[mn]\^", text):  # in m^2 + 2mn it is no million
        text = re.sub(r"(?<=\d)mn\b", "*m*n", text)
    text = re.sub(
        rf"([$€£¥₹] ?{DIGITS}) ?([kmb])\b",
        lambda match: f"{match[1]} {MONEY_SCALES[match[2].lower()]}",
        text,
        flags=re.IGNORECASE,
    )
    parts = PARTS | PLURAL_PARTS
    text = re.sub(
        rf"(?<=\d) and (an?|\d+|{GROUP})[ -]({_any_of(parts)})",
        lambda match: f" {_value(match[1])}/{parts[match[2]]}",
        text,
    )
    # A scale after a fraction or a root multiplies all of it.
    text = re.sub(rf"((?:\d+ )?\d+/\d+)(?= ?{SCALE})", r"(\1)", text, flags=re.IGNORECASE)
    text = SCALED.sub(_in_digits, text)
    text = ANY_SCALE.sub(lambda match: f"*{SCALES[match[1].lower()]}", text)
    # "3 quarters" may be coins, so only the other parts are fractions after digits.
    plural = _any_of({word: size for word, size in PLURAL_PARTS.items() if word != "quarters"})
    return re.sub(
        rf"(\d)[ -]({plural})", lambda match: f"{match[1]}/{PLURAL_PARTS[match[2]]}", text
    )


def with_words_as_digits(text: str) -> str:
    """Write "two and a half" or "three quarters" in digits."""
    text = re.sub(r"\bhalf an? (?=[a-z])", "0.5 ", text, flags=re.IGNORECASE)
    text = re.sub(r"\b(?:a )?quarter of a (?=[a-z])", "0.25 ", text, flags=re.IGNORECASE)
    parts = PARTS | PLURAL_PARTS
    text = re.sub(
        rf"\b(an?|{GROUP})[ -]({_any_of(parts)})",
        lambda match: f"{_value(match[1])}/{parts[match[2].lower()]}",
        text,
        flags=re.IGNORECASE,
    )
    text = re.sub(
        rf"\b(no|this|that|which|each|any) one\b(?! {SCALE})", r"\1", text, flags=re.IGNORECASE
    )  # a pronoun
    text = re.sub(r"\bhalf\b", "1/2", text, flags=re.IGNORECASE)
    text = IN_WORDS.sub(_in_digits, text)
    return re.sub(r"(\d) and (\d+/\d)", r"\1 \2", text)


def _in_digits(match: re.Match[str]) -> str:
    whole, _, decimals = match[0].lower().partition(" point ")
    digits = f"{_value(whole):f}"
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    if decimals:
        digits += "." + "".join(str(SMALL[word]) for word in decimals.split())
    return digits


def _value(text: str) -> Decimal:
    """A scale multiplies all the smaller terms before it: two hundred five thousand is (200 + 5) * 1000."""
    terms: list[Decimal] = []
    with localcontext(prec=len(text) + 50):
        for word in re.findall(rf"{DIGITS}|{SCALE}|[a-z]+", text.lower()):
            if word in SCALES:
                factor = terms.pop()
                while terms and terms[-1] < SCALES[word]:
                    factor += terms.pop()
                terms.append(factor * SCALES[word])
            elif word in ("a", "an"):
                terms.append(Decimal(1))
            elif word != "and":
                terms.append(Decimal(SMALL.get(word, word)))
        return sum(terms, Decimal(0))
