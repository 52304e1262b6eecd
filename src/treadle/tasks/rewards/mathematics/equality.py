"""Decides whether two quantities are the same. Numbers are compared exactly, not as floats."""

import re
from collections.abc import Callable
from typing import Any

import sympy
from math_verify import verify
from math_verify.grader import is_assignment_relation, is_equation, take_last_relation
from sympy.core.evalf import PrecisionExhausted

from treadle.tasks.rewards.mathematics.quantities import Quantity
from treadle.tasks.rewards.mathematics.units import conversion_factor

# Values that cannot be compared exactly are compared to this many digits.
PRECISION_DIGITS = 100
# A decimal needs this many digits to stand for a number such as 1/3, which no decimal equals.
MIN_ROUNDED_DIGITS = 6
# The last digit of a printed float is not correctly rounded. This is its relative error.
FLOAT_ERROR = sympy.Rational(1, 2**51)


def is_equal(predicted: Quantity, reference: Quantity) -> bool:
    """Say whether a reply's quantity is the row's, once it is converted to the row's unit."""
    factor = conversion_factor(predicted.unit, reference.unit)
    if factor is None:
        return False
    has_same_scale = factor == 1 and predicted.is_percent == reference.is_percent
    if has_same_scale and predicted.text == reference.text:
        return True
    if predicted.value is None or reference.value is None:
        return False

    # The reply may end any equation in its result, but the row only one like x = 5.
    predicted_number = number_in(predicted.value, has_result=is_equation)
    reference_number = number_in(reference.value, has_result=is_assignment_relation)
    are_numbers = predicted_number is not None and reference_number is not None
    if not are_numbers or _have_different_left_sides(predicted, reference):
        return has_same_scale and _is_same_formula(predicted, reference)

    predicted_number *= sympy.Rational(factor)
    for target in _accepted_numbers(reference_number, predicted, reference):
        if _is_same_number(predicted_number, target):
            return True
        if _is_rounding_of(predicted_number, predicted.decimal_places, exact=target):
            return True
        if _is_rounding_of(target, reference.decimal_places, exact=predicted_number):
            return True
    return False


def number_in(value: Any, has_result: Callable[[Any], bool] = is_equation) -> Any:
    """Return the number that a value is, or that an equation such as x = 5 ends in, or None."""
    if has_result(value):
        value = take_last_relation(value).rhs
    # A list such as "0.5 or 1/2" has only one number in it.
    is_set = isinstance(value, sympy.FiniteSet)
    if is_set and all(isinstance(item, sympy.Expr) for item in value.args):
        distinct_items = {item.doit() for item in value.args}
        if len(distinct_items) == 1:
            value = distinct_items.pop()
    if isinstance(value, sympy.Expr) and not value.is_Matrix and not value.free_symbols:
        return value.doit()
    return None


def _have_different_left_sides(first: Quantity, second: Quantity) -> bool:
    """Say whether these are equations about different things, as x = 5 and y = 5 are."""
    if not is_equation(first.value) or not is_equation(second.value):
        return False
    return first.text.partition("=")[0] != second.text.partition("=")[0]


def _accepted_numbers(number: Any, predicted: Quantity, reference: Quantity) -> list[Any]:
    """Return what the reply's number may be, given the row's and which has a percent sign."""
    if predicted.is_percent == reference.is_percent:
        return [number]
    if predicted.is_percent:
        converted = 100 * number
    else:
        converted = number / 100
    # 25% is 0.25. It is also 25, as the answer to "what percentage?", but 0.25% is not 0.25.
    if abs(number) < 1:
        return [converted]
    return [number, converted]


def _is_same_formula(predicted: Quantity, reference: Quantity) -> bool:
    # math-verify takes the set {1, 2} for the pair (1, 2). A set like {x | x > 1} is an interval.
    texts = (predicted.text, reference.text)
    has_set = any(text.startswith(r"\{") for text in texts)
    has_pair = any(text.startswith(("(", "[")) for text in texts)
    has_condition = re.search(r"\||\\mid|:", predicted.text + reference.text)
    if has_set and has_pair and not has_condition:
        return False
    return verify(
        reference.value,
        predicted.value,
        float_rounding=PRECISION_DIGITS,
        numeric_precision=PRECISION_DIGITS,
        allow_set_relation_comp=True,  # x > 3 is (3, ∞)
        timeout_seconds=None,  # the time limit is the caller's
    )


def _is_same_number(first: Any, second: Any) -> bool:
    # 1/0 equals nothing, not even 2/0.
    if first.has(sympy.nan, sympy.zoo) or second.has(sympy.nan, sympy.zoo):
        return False
    if first == second:
        return True
    difference = first - second
    if difference.is_Rational:
        return difference == 0
    try:
        return difference.evalf(5, maxn=10 * PRECISION_DIGITS, strict=True) == 0
    except PrecisionExhausted:
        # No digit of the difference can be found, however small the two numbers are.
        return True


def _is_rounding_of(decimal: Any, decimal_places: int | None, exact: Any) -> bool:
    """Say whether a long decimal, such as 0.333333, rounds a number whose digits never end."""
    if decimal_places is None or decimal_places < MIN_ROUNDED_DIGITS:
        return False
    significant_digits = abs(decimal) * 10**decimal_places
    if significant_digits < 10 ** (MIN_ROUNDED_DIGITS - 1):
        return False
    if _is_finite_decimal(exact) or not exact.is_real:
        return False
    half_of_last_place = sympy.Rational(1, 2 * 10**decimal_places)
    tolerance = max(half_of_last_place, abs(decimal) * FLOAT_ERROR)
    return bool(abs(decimal - exact).evalf(30) <= tolerance)


def _is_finite_decimal(number: Any) -> bool:
    """Say whether a number is a fraction whose denominator divides a power of ten."""
    if not number.is_Rational:
        return False
    denominator = number.q
    return 10 ** denominator.bit_length() % denominator == 0
