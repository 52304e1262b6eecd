"""Reads a formula, with its unit, as an exact value."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from math_verify.grader import should_treat_as_complex

from treadle.tasks.rewards.mathematics.formulas import Formula
from treadle.tasks.rewards.mathematics.units import UNITS, Unit, conversion_factor, split_unit

DECIMAL = re.compile(r"[-+]?\d+(?:\.\d+)?")
CURRENCY = re.compile(r"\\?(?P<sign>[$€£¥₹])")
# These are compared as text. As arithmetic, 3:30 would equal 1:10.
NOT_ARITHMETIC = re.compile(
    r"""
      \d\d?(?::\d\d)+           # a time: 3:30
    | \d+(?:-\d\d){2}           # a date: 2031-05-06
    | \d+(?:/\d\d?/)\d{4}       # a date: 6/5/2031
    | \d+(?:\.\d+){2,}          # a version: 1.2.3
    | [\dA-F.]+_\{?\d+\}?       # a number in another base: 101_2
    """,
    re.VERBOSE,
)
# It matches 0.1\overline{6}.
REPEATING_DECIMAL = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar|dot) ?\{?(\d+)\}?")
# The library's own removal of units would drop any word, "million" included.
LATEX_REPAIRS = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
)


class Quantity(NamedTuple):
    """One reading of an answer: a number or a formula with its unit, or else a mere text."""

    # It has no spaces. Equal texts are equal answers, even where they cannot be calculated with.
    text: str
    # It is a SymPy number, or the LaTeX that `value` is parsed from, or None for a mere text.
    expression: Any = None
    unit: Unit | None = None
    # The value of a percentage is the number before the sign.
    is_percent: bool = False
    # It is known if the quantity is written as one decimal number.
    decimal_places: int | None = None

    @property
    def value(self) -> Any:
        """Return the SymPy object, which has no floats in it, or None if there is none."""
        # The parser is slow, so it runs only when the value is needed.
        if isinstance(self.expression, str):
            return _parse_latex(self.expression)
        return self.expression

    @property
    def is_words(self) -> bool:
        """Say whether this is a phrase, such as "no solution"."""
        return self.expression is None and not re.search(r"\d", self.text)


class QuantityInText(NamedTuple):
    """A quantity, and the formula with the prose that stands around all of it."""

    quantity: Quantity
    formula: Formula


def read_quantities(formulas: list[Formula]) -> list[QuantityInText]:
    """Read the formulas of a short text. "2 hours 30 minutes" is one quantity."""
    quantities: list[QuantityInText] = []
    for formula in formulas:
        quantity = read_quantity(formula)
        if quantities and adds_smaller_unit(quantities[-1].formula, formula):
            larger = quantities.pop()
            quantity = _add(larger.quantity, quantity)
            formula = Formula(formula.text, before=larger.formula.before, after=formula.after)
        quantities.append(QuantityInText(quantity, formula))
    return quantities


def _add(larger: Quantity, smaller: Quantity) -> Quantity:
    factor = conversion_factor(smaller.unit, larger.unit)
    total = larger.value + smaller.value * factor
    return Quantity(f"{larger.text}+{smaller.text}", total, larger.unit)


def adds_smaller_unit(first: Formula, second: Formula) -> bool:
    """Say whether the second formula goes on from the first, as in "2 hours and 30 minutes"."""
    first_unit, between = split_unit(first.after)
    second_unit = split_unit(second.after).unit
    if first_unit is None or second_unit is None or between.strip() not in ("", "and", ","):
        return False
    if not DECIMAL.fullmatch(first.text) or not DECIMAL.fullmatch(second.text):
        return False
    return first_unit.dimension == second_unit.dimension and second_unit.size < first_unit.size


def read_quantity(formula: Formula) -> Quantity:
    """Read one formula, with the unit that follows it or the currency sign within it."""
    unit = _unit_of(formula)
    text = CURRENCY.sub("", formula.text).strip()
    text = re.sub(r",? *\b(?:and|or)\b", ",", text)
    text = _result_of_calculation(text)
    is_percent = text.endswith("%") and text.count("%") == 1
    if is_percent:
        text = text.removesuffix("%").strip()

    compact = text.replace(" ", "")
    if NOT_ARITHMETIC.fullmatch(text):
        # 04:40 is 4:40, and 101_{2} is 101_2.
        return Quantity(re.sub(r"^0(?=\d:)|[{}]", "", compact), unit=unit)

    # Most answers are one decimal number, and need no parser.
    if DECIMAL.fullmatch(compact) and " " not in text.lstrip("+- "):
        number = sympy.Rational(Fraction(compact))
        decimals = compact.partition(".")[2]
        return Quantity(compact, number, unit, is_percent, decimal_places=len(decimals))

    # An equation such as x = 0.333333 may end in a rounded number too.
    decimal_result = re.search(r"= ?-?\d+\.(?P<decimals>\d+)$", text)
    if decimal_result:
        decimals = decimal_result["decimals"]
        return Quantity(compact, text, unit, is_percent, decimal_places=len(decimals))
    return Quantity(compact, text, unit, is_percent)


def _unit_of(formula: Formula) -> Unit | None:
    result = formula.text.rpartition("=")[2]
    currency = CURRENCY.search(result)
    if currency:
        return UNITS[currency["sign"]]
    return split_unit(formula.after).unit


def _result_of_calculation(text: str) -> str:
    """Return the 7 of "3 + 4 = 7". An equation with variables, or a list, is returned whole."""
    left_side, _, result = text.rpartition("=")
    without_commands = re.sub(r"\\[a-z]+", "", left_side)
    if not left_side or re.search(r"[a-zA-Z,]", without_commands):
        return text
    return result.strip()


@lru_cache(maxsize=4096)
def _parse_latex(text: str) -> Any:
    """Return the SymPy object, or None if the text is no formula."""
    text = REPEATING_DECIMAL.sub(_repeating_as_fraction, text)
    # The parser would take 2(3) for a mixed number, which is 5.
    text = re.sub(r"(?<![_^\d.])(\d+(?:\.\d+)?|\)) ?\(", r"\1\\cdot (", text)
    # Two numbers side by side, as in "6 7", are no formula. The question mark makes it fail.
    text = re.sub(r"(?<![_^\d])(\d+) +(?=\d)", r"\1 ? ", text)
    # 1/2 \pi is half of pi.
    text = re.sub(r"(?<![\d.])(\d+)/(\d+) ?(?=\\pi|\\sqrt)", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\d+\.\d+", _decimal_as_fraction, text)
    text = text.replace("%", r"\%")
    try:
        latex = normalize_latex(text, LATEX_REPAIRS)
        is_real = not should_treat_as_complex(latex)
        return latex2sympy(latex, is_real=is_real, normalization_config=None)
    except Exception:
        # The parser raises nothing more specific.
        return None


def _decimal_as_fraction(match: re.Match[str]) -> str:
    """Write a decimal exactly. A float would make equal what differs only in a late digit."""
    following = match.string[match.end() :]
    if re.match(r" ?(?:%|\\frac)", following):
        return match[0]
    return _as_latex(Fraction(match[0]))


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, fixed_digits, repeating_digits = match.groups()
    fixed_part = Fraction(f"{whole}.{fixed_digits}0")
    # 0.272727... is 27/99. Each fixed digit moves that one place to the right.
    nines = 10 ** len(repeating_digits) - 1
    repeating_part = Fraction(int(repeating_digits), nines * 10 ** len(fixed_digits))
    return _as_latex(fixed_part + repeating_part)


def _as_latex(fraction: Fraction) -> str:
    return rf"(\frac{{{fraction.numerator}}}{{{fraction.denominator}}})"
