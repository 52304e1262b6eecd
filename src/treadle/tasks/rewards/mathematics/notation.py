"""Brings the many ways of writing mathematics to one, which is LaTeX with plain words around it.

Most of the work is four lists of rewrites. Their order matters, since each sees what the earlier
ones have left. The comment on a rewrite shows what it does, as `before -> after`.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from treadle.tasks.rewards.characters import normalize_characters
from treadle.tasks.rewards.mathematics.number_words import apply_scales


class Rewrite(NamedTuple):
    """The arguments of one `re.sub`."""

    pattern: str
    replacement: str | Callable[[re.Match[str]], str]


GREEK_LETTERS = "αβγδεθλρστφψω"
GREEK_NAMES = "alpha beta gamma delta epsilon theta lambda rho sigma tau phi psi omega"
GREEK_COMMANDS = [f"\\{name} " for name in GREEK_NAMES.split()]
SYMBOLS = str.maketrans(
    {
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "·": r"\cdot ",
        "⋅": r"\cdot ",
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "\N{UNION}": r"\cup ",
        "√": " sqrt ",
        "∛": " cbrt ",
        "‰": "/1000",
        **dict(zip(GREEK_LETTERS, GREEK_COMMANDS, strict=True)),
    }
)
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ", "0123456789-+n")
SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")

# These are parts of the patterns below.
GREEK_NAME = GREEK_NAMES.replace(" ", "|")
# "sec" is a function only before a bracket, and otherwise a second.
FUNCTION_NAME = r"arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec(?=\()|csc|ln|log|exp"
AFTER_VALUE = r"(?<=[\d)])"
BEFORE_THREE_DIGITS = r"(?=\d{3}(?!\d))"
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)"
SPECIAL_TOKEN = r"<\|[^<>\s]+\|>"
CLOSING_TAG = r"</[\w:]+>"
# A tag of one letter, such as <b>, must be closed later. Otherwise it may be a part of a<b>c.
OPENING_TAG = r"<(?:[a-zA-Z_:]{2,}|[biup](?=>[^<]*</))>"

# It matches 1,000,000, and India's 10,00,000.
COMMA_GROUPED_NUMBER = re.compile(
    r"""
    (?<![\d.]) (?<!\d,)
    (?: [1-9]\d{0,2}(?:,\d{3})+ | [1-9]\d?(?:,\d\d)+,\d{3} )
    (?!,?\d)
    """,
    re.VERBOSE,
)
# These match brackets with others in them, to a depth of one, two and three.
BRACKETS_1 = r"\([^()]*\)"
BRACKETS_2 = rf"\((?:[^()]|{BRACKETS_1})*\)"
BRACKETS_3 = rf"\((?:[^()]|{BRACKETS_2})*\)"
ROOT_OR_POWER = re.compile(
    rf"""
      \\? (?<![a-zA-Z]) (?P<root>sqrt|cbrt) [ ]*                        # sqrt(x + 1), sqrt 2
      (?P<radicand> {BRACKETS_3} | \d+(?:\.\d+)? | \\pi\b | [a-z]\b )
    | \^ [ ]? (?P<exponent>{BRACKETS_3})                                # ^(x + 1)
    """,
    re.VERBOSE,
)
ROOT_COMMANDS = {"sqrt": r"\sqrt", "cbrt": r"\sqrt[3]"}


def _digits_only(match: re.Match[str]) -> str:
    return re.sub(r"\D", "", match[0])


def _with_decimal_point(match: re.Match[str]) -> str:
    return match[0].replace(".", "").replace(",", ".")


def _without_exponent(match: re.Match[str]) -> str:
    return f"{Decimal(match[0]):f}"


MARKUP_REWRITES = [
    # GSM8K has notes for a calculator: <<3*4=12>>12 -> 12
    Rewrite(r"<<[^<>\n]*>>", ""),
    # <b>7</b><|end|> -> 7
    Rewrite(rf"{SPECIAL_TOKEN}|{CLOSING_TAG}|{OPENING_TAG}", " "),
    # x**2 -> x^2
    Rewrite(rf"(?<=[\w)])\*\*(?=[-\d(])|{AFTER_VALUE} \*\* (?=[-\d(])", "^"),
    # **7** -> 7
    Rewrite(r"\*\*|__|`", ""),
    # \left( -> (
    Rewrite(r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])|\\! *", ""),
    # 5^{\text{th}} -> 5th
    Rewrite(r"(?<=\d)\^?\{?\\(?:text|mathrm)\{ ?(st|nd|rd|th)\}\}?", r"\1"),
    # 1\,000 and 1{,}000 -> 1,000
    Rewrite(rf"(?<=\d)\\[,; ]{BEFORE_THREE_DIGITS}|\{{,\}}{BEFORE_THREE_DIGITS}", ","),
    # 2{,}5 -> 2.5
    Rewrite(r"(?<=\d)\{,\}(?=\d)", "."),
    # 5\,cm -> 5 cm
    Rewrite(r"(?<!\\)\\(?:[,;: ]|q?quad\b)", " "),
    # \dfrac -> \frac
    Rewrite(r"\\[dtc]frac", r"\\frac"),
    # 40^\circ -> 40°
    Rewrite(r"\^ ?\{? ?\\circ ?\}?|\\degree\b", "°"),
    # A unit is recognised after a digit or a brace: 16\pi cm -> 16{\pi} cm
    Rewrite(r"\\pi(?= *\\(?:text|mathrm)| +(?:[cmk]m|ft|in|units)\b)", r"{\\pi}"),
    # \text{cm} -> cm
    Rewrite(TEXT_COMMAND + r"\s*\{([^{}]*)\}", r" \1 "),
    # 5 \Omega -> 5 ohm
    Rewrite(r"(?<=\d) *(?:\\Omega\b|Ω)", " ohm"),
    # cm ^2 -> cm^2
    Rewrite(r"(?<=[a-z]) +\^", "^"),
    # Only with a power is "in" sure to be a unit: in^2 -> inch^2
    Rewrite(r"\bin(?=\^)", "inch"),
    Rewrite(r"\\varnothing\b", r"\\emptyset"),
    # 5\% and 5 percent -> 5%
    Rewrite(r"\\?%| ?\b(?:per ?cent|pct)\b", "%"),
    Rewrite(r"\\approx\b", "≈"),
    # 3 : 4 -> 3:4
    Rewrite(r"(?<=\d) : (?=\d)", ":"),
    # LaTeX's tie, and any run of spaces or tabs, becomes one space.
    Rewrite(r"~", " "),
    Rewrite(r"[^\S\n]+", " "),
]
NUMBER_REWRITES = [
    # 1.234,5 -> 1234.5
    Rewrite(r"(?<![\d.,])\d{1,3}(?:\.\d{3})+,\d+", _with_decimal_point),
    # 1.000.000 -> 1000000
    Rewrite(r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3}){2,}(?![\d.]\d)", _digits_only),
    # 1 000 and 1'000 -> 1000
    Rewrite(r"(?<![\d.,/^_])[1-9]\d{0,2}(?:[ ']\d{3})+(?![\d/])", _digits_only),
    # .5 -> 0.5
    Rewrite(r"(?<![\w.)}])\.(?=\d)", "0."),
    # 0,75 -> 0.75
    Rewrite(r"(?<![\d.,(\[{])0,(?=\d+(?![\d,]))", "0."),
    # A unit shows that this is no list: 8,50 € -> 8.50 €
    Rewrite(r"(?<![\d,])(\d+),(\d\d?)(?= ?[%€°]| (?!and\b|or\b)[^\W\d]{2})", r"\1.\2"),
    # 5th -> 5
    Rewrite(r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    # 3e6 -> 3000000
    Rewrite(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?![\w.]\d|\w)", _without_exponent),
]
# These ignore case.
WORD_REWRITES = [
    Rewrite(r"\b(?:the )?square root of\b", "sqrt"),
    Rewrite(r"\b(?:the )?cube root of\b", "cbrt"),
    # 3 root 5 -> 3 sqrt 5
    Rewrite(r"(?<=\d) root (?=\d)|\broot (?=\d+\W*$)", " sqrt "),
    Rewrite(r"(?<![\\a-z])pi\b", r"\\pi "),
    # 3 theta -> 3 \theta, but not in "3 beta testers"
    Rewrite(rf"(?:(?<=[\d(*/+-])|(?<=\d ))({GREEK_NAME})\b(?! [a-z]{{2}})", r"\\\1 "),
    Rewrite(r"(?<![\\a-z])inf(?:inity)?\b", r"\\infty "),
    Rewrite(rf"{AFTER_VALUE} plus (?=\d)", " + "),
    Rewrite(rf"{AFTER_VALUE} minus (?=\d)", " - "),
    # negative 3 -> -3
    Rewrite(r"\b(?:negative|minus) (?=[\d\\$])", "-"),
    # 3x10^6 -> 3 * 10^6, and 3 times 4 -> 3 * 4
    Rewrite(
        rf"{AFTER_VALUE} ?(?:times|multiplied by|x) ?(?=10\^)"
        rf"|{AFTER_VALUE} (?:times|multiplied by|x) (?=[\d\\])",
        " * ",
    ),
    # 3 times y -> 3 * y, but not in "3 times a day"
    Rewrite(rf"{AFTER_VALUE} (?:times|multiplied by) +(?=sqrt|cbrt|[b-hj-z]\b)", " * "),
    Rewrite(rf"{AFTER_VALUE} (?:divided by|over|out of) (?=\d)", "/"),
    Rewrite(rf"{AFTER_VALUE} to the power(?: of)? (?=-?\d)", "^"),
    Rewrite(rf"{AFTER_VALUE} squared\b", "^2"),
    Rewrite(rf"{AFTER_VALUE} cubed\b", "^3"),
    Rewrite(r"(?<=\d) factorial\b", "!"),
    # 5 degrees below zero -> -5 degrees
    Rewrite(r"(\d+(?:\.\d+)?)( ?(?:°|degrees?)(?: ?[a-z]+)??) below zero", r"-\1\2"),
]
FORMULA_REWRITES = [
    Rewrite(r"<=", r"\\le "),
    Rewrite(r">=", r"\\ge "),
    # sin x -> \sin x
    Rewrite(rf"(?<![\\a-z])({FUNCTION_NAME})(?= ?[(\d_\\^]| [a-z]\b)", r"\\\1"),
    # 10^-9 -> 10^{-9}
    Rewrite(r"\^ ?(-\d+(?:\.\d+)?|\d+\.\d+)", r"^{\1}"),
    # These two are for mixed numbers: 3 1/4 and 3 \frac{1}{4} -> 3\frac{1}{4}
    Rewrite(r"(?<![\d./^_])(\d+) (\d+)/(\d+)(?![\d.]\d)", r"\1\\frac{\2}{\3}"),
    Rewrite(r"(?<=\d) (?=\\frac)", ""),
    # -$5 -> $-5
    Rewrite(r"-(\\?[$€£¥₹]) ?(?=\d)", r"\1-"),
]


def normalize_notation(text: str) -> str:
    """Rewrite the mathematics in a text as LaTeX, with numbers in plain digits."""
    text = normalize_characters(text)
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+", _as_superscript, text)
    text = re.sub("[₀-₉]+", _as_subscript, text)
    text = text.translate(SYMBOLS)

    text = _apply(MARKUP_REWRITES, text)
    text = COMMA_GROUPED_NUMBER.sub(_without_commas, text)
    text = _apply(NUMBER_REWRITES, text)
    text = apply_scales(text)
    text = _apply(WORD_REWRITES, text, flags=re.IGNORECASE)
    text = _apply(FORMULA_REWRITES, text)
    return _add_braces(text)


def _apply(rewrites: list[Rewrite], text: str, flags: int = re.NOFLAG) -> str:
    for rewrite in rewrites:
        text = re.sub(rewrite.pattern, rewrite.replacement, text, flags=flags)
    return text


def _as_superscript(match: re.Match[str]) -> str:
    return "^{" + match[0].translate(SUPERSCRIPTS) + "}"


def _as_subscript(match: re.Match[str]) -> str:
    return "_{" + match[0].translate(SUBSCRIPTS) + "}"


def _without_commas(match: re.Match[str]) -> str:
    """Remove a number's commas, unless it fills a pair of brackets: (100,200) is a pair."""
    before = match.string[max(0, match.start() - 2) : match.start()].removesuffix("-")
    after = match.string[match.end() : match.end() + 1]
    if before.endswith(("(", "[", "\\{")) and after in (")", "]", "\\"):
        return match[0]
    return match[0].replace(",", "")


def _add_braces(text: str) -> str:
    """Write sqrt(x) and 2^(x) as LaTeX does, from the outside in."""
    return ROOT_OR_POWER.sub(_with_braced_operand, text)


def _with_braced_operand(match: re.Match[str]) -> str:
    if match["root"]:
        command = ROOT_COMMANDS[match["root"]]
        operand = match["radicand"]
    else:
        command = "^"
        operand = match["exponent"]
    if operand.startswith("("):
        operand = operand[1:-1]
    return command + "{" + _add_braces(operand) + "}"
