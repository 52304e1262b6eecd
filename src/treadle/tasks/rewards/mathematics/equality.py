"""Whether two quantities are the same."""

import re
from typing import Any

import sympy
from math_verify import verify
from math_verify.grader import is_assignment_relation, is_equation, take_last_relation
from sympy.core.evalf import PrecisionExhausted

from treadle.tasks.rewards.mathematics.quantities import Quantity
from treadle.tasks.rewards.mathematics.units import conversion

DIGITS = 100  # to which values are compared where they cannot be compared exactly
ROUNDED_DIGITS = 6  # that a decimal needs, to stand for a number such as 1/3 that no decimal equals
FLOAT_ERROR = sympy.Rational(
    1, 2**51
)  # relative; the last digit of a printed float is not correctly rounded


def is_equal(given: Quantity, wanted: Quantity) -> bool:
    factor = conversion(given.unit, wanted.unit)
    if factor is None:
        return False
    if factor == 1 and given.text == wanted.text and given.is_percent == wanted.is_percent:
        return True
    if given.value is None or wanted.value is None:
        return False

    given_number = number_in(given.value, is_equation)
    wanted_number = number_in(wanted.value, is_assignment_relation)
    are_equations = is_equation(given.value) and is_equation(wanted.value)
    if (
        given_number is None
        or wanted_number is None
        or (are_equations and not _same_subject(given, wanted))
    ):
        if factor != 1 or given.is_percent != wanted.is_percent:
            return False
        return _is_same_formula(given, wanted)

    given_number *= sympy.Rational(factor)
    pairs = [(given_number, wanted_number)]
    if given.is_percent != wanted.is_percent:
        # 25% is 0.25. It is also 25, as the answer to "what percentage?", but 0.25% is not 0.25.
        if abs(wanted_number) < 1:
            pairs = []
        if given.is_percent:
            pairs.append((given_number, 100 * wanted_number))
        else:
            pairs.append((given_number, wanted_number / 100))
    return any(
        _is_same_number(first, second)
        or _stands_for(first, given.places, second)
        or _stands_for(second, wanted.places, first)
        for first, second in pairs
    )


def number_in(value: Any, has_result: Any = is_equation) -> Any:
    """Return the number that a value is, or that an equation such as x = 5 ends in. Otherwise return None."""
    if has_result(value):
        value = take_last_relation(value).rhs
    if isinstance(value, sympy.FiniteSet) and all(
        isinstance(item, sympy.Expr) for item in value.args
    ):
        different = {item.doit() for item in value.args}  # as in "0.5 or 1/2"
        value = different.pop() if len(different) == 1 else value
    if isinstance(value, sympy.Expr) and not value.is_Matrix and not value.free_symbols:
        return value.doit()
    return None


def _is_same_formula(given: Quantity, wanted: Quantity) -> bool:
    brackets = {given.text[:1], wanted.text[:1]}
    is_set = given.text.startswith(r"\{") or wanted.text.startswith(r"\{")
    has_condition = re.search(r"\||\\mid|:", given.text + wanted.text)
    if (
        is_set and not has_condition and brackets & {"(", "["}
    ):  # math-verify takes {1, 2} for (1, 2)
        return False
    return verify(
        wanted.value,
        given.value,
        float_rounding=DIGITS,
        numeric_precision=DIGITS,
        allow_set_relation_comp=True,  # x > 3 is (3, ∞)
        timeout_seconds=None,  # the time limit is the caller's
    )


def _same_subject(given: Quantity, wanted: Quantity) -> bool:
    return given.text.partition("=")[0] == wanted.text.partition("=")[0]


def _is_same_number(first: Any, second: Any) -> bool:
    if first.has(sympy.nan, sympy.zoo) or second.has(sympy.nan, sympy.zoo):
        return False
    if first == second:
        return True
    difference = first - second
    if difference.is_Rational:
        return difference == 0
    try:
        return difference.evalf(5, maxn=10 * DIGITS, strict=True) == 0
    except (
        PrecisionExhausted
    ):  # no digit of the difference can be found, however small the two numbers are
        return True


def _stands_for(decimal: Any, places: int | None, exact: Any) -> bool:
    """Say whether a long decimal, such as 0.333333, is the rounding of a number that has no last digit."""
    if (
        places is None
        or places < ROUNDED_DIGITS
        or abs(decimal) * 10**places < 10 ** (ROUNDED_DIGITS - 1)
    ):
        return False
    has_last_digit = exact.is_Rational and 10 ** exact.q.bit_length() % exact.q == 0
    if has_last_digit or not exact.is_real:
        return False
    tolerance = max(sympy.Rational(1, 2 * 10**places), abs(decimal) * FLOAT_ERROR)
    return bool(abs(decimal - exact).evalf(30) <= tolerance)
