"""Reads a formula, with its unit, as an exact value."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from math_verify.grader import should_treat_as_complex

from treadle.tasks.rewards.mathematics.finding import Formula
from treadle.tasks.rewards.mathematics.units import UNITS, Unit, conversion, unit_at_start

DECIMAL = re.compile(r"[-+]?\d+(?:\.\d+)?")
CURRENCY = re.compile(r"\\?([$€£¥₹])")
# A time, a date, a version or a number in another base. As arithmetic, 3:30 would equal 1:10.
LITERAL = re.compile(
    r"\d\d?(?::\d\d)+|\d+(?:-\d\d){2}|\d+(?:/\d\d?/)\d{4}|\d+(?:\.\d+){2,}|[\dA-F.]+_\{?\d+\}?"
)
REPEATING = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar|dot) ?\{?(\d+)\}?")
# The library's own removal of units would drop any word, "million" included.
LATEX_REPAIRS = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
)


class Quantity(NamedTuple):
    text: str  # without spaces; equal texts are equal answers, even where they cannot be calculated with
    exact: Any = None  # SymPy's number, or the LaTeX that `value` is parsed from
    unit: Unit | None = None
    is_percent: bool = False  # the value is then the number before the sign
    places: int | None = None  # after the point, if it is written as one decimal number

    @property
    def value(self) -> Any:
        """SymPy's, with no floats in it. The parser is slow, so it runs only when the value is needed."""
        return _parsed(self.exact) if isinstance(self.exact, str) else self.exact

    @property
    def is_words(self) -> bool:
        return self.exact is None and not re.search(r"\d", self.text)


def quantities(found: list[Formula]) -> list[tuple[Quantity, Formula]]:
    """Read the formulas of a short text. "2 hours 30 minutes" is one quantity."""
    read: list[tuple[Quantity, Formula]] = []
    for formula in found:
        quantity = read_quantity(formula)
        if read and continues(read[-1][1], formula):
            first, beginning = read.pop()
            factor = conversion(quantity.unit, first.unit)
            quantity = Quantity(
                f"{first.text}+{quantity.text}", first.value + quantity.value * factor, first.unit
            )
            formula = formula._replace(before=beginning.before)
        read.append((quantity, formula))
    return read


def continues(first: Formula, second: Formula) -> bool:
    """Say whether the second formula adds a smaller unit to the first."""
    large, between = unit_at_start(first.after)
    small, _ = unit_at_start(second.after)
    if not (large and small and between.strip() in ("", "and", ",")):
        return False
    are_numbers = DECIMAL.fullmatch(first.text) and DECIMAL.fullmatch(second.text)
    return bool(are_numbers) and large.kind == small.kind and small.size < large.size


def read_quantity(formula: Formula) -> Quantity:
    text = formula.text
    unit, _ = unit_at_start(formula.after)
    currency = CURRENCY.search(text.rpartition("=")[2])
    if currency:
        unit = UNITS[currency[1]]
    text = CURRENCY.sub("", text).strip()
    text = re.sub(r",? *\b(?:and|or)\b", ",", text)

    # Of a calculation such as 3 + 4 = 7, the result counts.
    calculation, _, result = text.rpartition("=")
    if calculation and not re.search(r"[a-zA-Z,]", re.sub(r"\\[a-z]+", "", calculation)):
        text = result.strip()
    is_percent = text.endswith("%") and text.count("%") == 1
    if is_percent:
        text = text.removesuffix("%").strip()

    compact = text.replace(" ", "")
    if LITERAL.fullmatch(text):
        return Quantity(re.sub(r"^0(?=\d:)|[{}]", "", compact), unit=unit)
    if DECIMAL.fullmatch(compact) and " " not in text.lstrip(
        "+- "
    ):  # most answers, and no need for the slow parser
        places = len(compact.partition(".")[2])
        return Quantity(compact, sympy.Rational(Fraction(compact)), unit, is_percent, places)
    last_decimal = re.search(r"= ?-?\d+\.(\d+)$", text)
    return Quantity(compact, text, unit, is_percent, len(last_decimal[1]) if last_decimal else None)


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    """Return None for what is not a formula."""
    text = REPEATING.sub(_repeating_as_fraction, text)
    # The parser takes 2(3) for a mixed number, which is 5.
    text = re.sub(r"(?<![_^\d.])(\d+(?:\.\d+)?|\)) ?\(", r"\1\\cdot (", text)
    text = re.sub(r"(?<![_^\d])(\d+) +(?=\d)", r"\1 ? ", text)
    text = re.sub(r"(?<![\d.])(\d+)/(\d+) ?(?=\\pi|\\sqrt)", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\d+\.\d+", _decimal_as_fraction, text).replace("%", r"\%")
    try:
        latex = normalize_latex(text, LATEX_REPAIRS)
        return latex2sympy(
            latex, is_real=not should_treat_as_complex(latex), normalization_config=None
        )
    except Exception:  # which is all that the parser raises
        return None


def _decimal_as_fraction(match: re.Match[str]) -> str:
    """A float would make equal what differs only in a late digit."""
    fraction = Fraction(match[0])
    if re.match(r" ?(?:%|\\frac)", match.string[match.end() :]):
        return match[0]
    return rf"(\frac{{{fraction.numerator}}}{{{fraction.denominator}}})"


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, once, repeated = match.groups()
    fraction = Fraction(f"{whole}.{once}0") + Fraction(
        int(repeated), (10 ** len(repeated) - 1) * 10 ** len(once)
    )
    return rf"(\frac{{{fraction.numerator}}}{{{fraction.denominator}}})"
