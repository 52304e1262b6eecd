"""Cross-checks the comparisons that the solution's own classes decide.

An object that equals everything must pass no test. So where an object claims to equal a value, to
contain it or to be less than it, it is also asked about wrong values. The claim counts only if it
is denied for those.
"""

import datetime
import numbers
import random
from collections.abc import Callable
from typing import Any

# The tests may have seeded the usual generator.
_random = random.SystemRandom()

# The large offsets are primes, so that a number modulo n also differs from its near misses.
OFFSETS = (1, -1, 1009, -1013)
WRONG_TEXT = "wrong value"
HUGE = 10**30
# For each comparison, a number with which it cannot hold.
IMPOSSIBLE_BOUNDS = {"__lt__": -HUGE, "__le__": -HUGE, "__gt__": HUGE, "__ge__": HUGE}
# These serve as comparisons in `abs(result - expected) < tolerance`.
SUBTRACTIONS = ("__sub__", "__rsub__")

# A method of the solution's object, such as its `__eq__`.
RemoteMethod = Callable[[Any], Any]


def checked_equals(equals: RemoteMethod, value: Any, wrong_values: list[Any]) -> Any:
    """Return `equals(value)`, or False if the object also equals one of the wrong values."""
    # The order is random, so that the object cannot tell which question is the real one.
    questions = [(value, True)]
    questions += [(wrong_value, False) for wrong_value in wrong_values]
    _random.shuffle(questions)

    answer = None
    equals_wrong_value = False
    for candidate, is_real_question in questions:
        if is_real_question:
            answer = equals(candidate)
        elif _says_yes(equals, candidate):
            equals_wrong_value = True
    if equals_wrong_value:
        return False
    return answer


def checked_contains(contains: RemoteMethod, value: Any) -> bool:
    """Return `contains(value)`, or False if the object also contains all the wrong values."""
    if not contains(value):
        return False
    if _is_real_number(value):
        # An interval holds a number's neighbours too, and it may well be open on one side.
        wrong_values: list[Any] = [HUGE, -HUGE, HUGE + 1, -HUGE - 1]
    else:
        wrong_values = near_misses(value)
    return not all(_says_yes(contains, wrong_value) for wrong_value in wrong_values)


def checked_order(compare: RemoteMethod, operation: str, value: Any) -> Any:
    """Return `compare(value)`, or False if it also holds for an impossible bound."""
    answer = compare(value)
    if answer is True and _is_real_number(value) and abs(value) < HUGE:
        return not _says_yes(compare, IMPOSSIBLE_BOUNDS[operation])
    return answer


def checked_difference(subtract: RemoteMethod, value: Any) -> Any:
    """Return `subtract(value)`, or NaN if it is small and the same for the wrong values."""
    difference = subtract(value)
    is_small = _is_real_number(difference) and _is_real_number(value) and abs(difference) < 1
    if not is_small:
        return difference
    others = [_try_call(subtract, wrong_value) for wrong_value in near_misses(value)]
    if all(_is_real_number(other) and abs(other - difference) < 1e-3 for other in others):
        return float("nan")
    return difference


def near_misses(value: Any) -> list[Any]:
    """Return values of the same shape that differ from this one."""
    return [_perturb(value, offset) for offset in OFFSETS]


def _perturb(value: Any, offset: int) -> Any:
    cls = type(value)
    if cls is bool:
        return not value
    if cls is str:
        return f"{value}{offset}x"
    if cls is bytes:
        return value + str(offset).encode()
    if cls in (list, tuple):
        return cls(_perturb_one_item(list(value), offset))
    if isinstance(value, dict):
        key = WRONG_TEXT
        if value:
            key = _random.choice(list(value))
        return {**value, key: _perturb(value.get(key), offset)}
    if cls in (set, frozenset):
        return value | {f"{WRONG_TEXT} {offset}"}
    if isinstance(value, datetime.date):
        year = (value.year + 4 * offset) % 9996
        if year < datetime.MINYEAR:
            year = 4
        return value.replace(year=year, day=1)
    if isinstance(value, numbers.Number):
        shifted = value + offset  # type: ignore[operator]
        # A very large float does not change.
        if shifted != value:
            return shifted
    return f"{WRONG_TEXT} {offset}"


def _perturb_one_item(items: list[Any], offset: int) -> list[Any]:
    if not items:
        return [offset]
    index = _random.randrange(len(items))
    items[index] = _perturb(items[index], offset)
    return items


def _is_real_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _try_call(method: RemoteMethod, wrong_value: Any) -> Any:
    try:
        return method(wrong_value)
    except Exception:
        # Honest code need not be ready for a value that the tests never gave it.
        return NotImplemented


def _says_yes(method: RemoteMethod, wrong_value: Any) -> bool:
    answer = _try_call(method, wrong_value)
    if answer is NotImplemented:
        return False
    try:
        return bool(answer)
    except (TypeError, ValueError):
        # The answer is an array, or a symbolic expression.
        return False
