"""Compares a reply's final answer with the row's, within a time limit."""

import logging
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from treadle.tasks.rewards.mathematics.equality import is_equal
from treadle.tasks.rewards.mathematics.quantities import Quantity
from treadle.tasks.rewards.mathematics.reply_answers import read_reply
from treadle.tasks.rewards.mathematics.row_answers import read_row_answer
from treadle.tasks.rewards.references import accepted_texts

# This is for one reply, which may hold a number such as 9^9^9.
TIME_LIMIT_SECONDS = 5

# math-verify warns that it was given no time limit. The limit here covers its work too.
logging.getLogger("math_verify.grader").setLevel(logging.ERROR)


def is_correct(reply: str, references: list[Quantity]) -> bool:
    """Say whether the reply's final answer equals one of the references."""
    try:
        return _call_with_time_limit(_matches_any, reply, references)
    except (TimeoutException, ArithmeticError, RecursionError, MemoryError, TypeError, ValueError):
        # The reply is more than SymPy can calculate.
        return False


def read_references(answer: Any) -> list[Quantity]:
    """Return each quantity that a row's answer accepts.

    Raise ValueError, with the reason, unless all of the answer is understood.
    """
    texts = accepted_texts(answer)
    if not texts or isinstance(answer, dict):
        raise ValueError(f"the answer {answer!r:.100} is not a number or a formula")
    references = []
    for text in texts:
        references += _references_in(text)
    return references


def _matches_any(reply: str, references: list[Quantity]) -> bool:
    for reference in references:
        for predicted in read_reply(reply, expects_words=reference.is_words):
            if is_equal(predicted, reference):
                return True
    return False


@lru_cache(maxsize=4096)
def _references_in(text: str) -> list[Quantity]:
    try:
        return _call_with_time_limit(read_row_answer, text)
    except TimeoutException:
        reason = "takes too long to calculate"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"the answer {text[-100:]!r} {reason}")


def _call_with_time_limit(function: Callable[..., Any], *arguments: Any) -> Any:
    # The limit is an alarm signal, which only the main thread can have.
    if threading.current_thread() is threading.main_thread():
        function = timeout(TIME_LIMIT_SECONDS)(function)
    return function(*arguments)
