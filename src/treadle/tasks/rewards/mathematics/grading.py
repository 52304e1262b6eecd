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
from treadle.tasks.rewards.mathematics.replies import read_reply
from treadle.tasks.rewards.mathematics.row_answers import read_whole
from treadle.tasks.rewards.references import accepted_texts

SECONDS = 5  # for one reply, which may hold a number such as 9^9^9

# math-verify warns that it was given no time limit. The limit here covers its work too.
logging.getLogger("math_verify.grader").setLevel(logging.ERROR)


def is_right(reply: str, references: list[Quantity]) -> bool:
    def compare() -> bool:
        return any(
            is_equal(given, wanted) for wanted in references for given in read_reply(reply, wanted)
        )

    try:
        return _within_time(compare)
    except (TimeoutException, ArithmeticError, RecursionError, MemoryError, TypeError, ValueError):
        return False  # the reply is more than SymPy can calculate


def read_references(answer: Any) -> list[Quantity]:
    """Raise ValueError, with the reason, unless all of each accepted answer is understood."""
    texts = accepted_texts(answer)
    if not texts or isinstance(answer, dict):
        raise ValueError(f"the answer {answer!r:.100} is not a number or a formula")
    return [reference for text in texts for reference in _references_in(text)]


@lru_cache(maxsize=4096)
def _references_in(text: str) -> list[Quantity]:
    try:
        return _within_time(lambda: read_whole(text))
    except TimeoutException:
        reason = "takes too long to calculate"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"the answer {text[-100:]!r} {reason}")


def _within_time(work: Callable[[], Any]) -> Any:
    """The limit is an alarm signal, which only the main thread can have."""
    if threading.current_thread() is threading.main_thread():
        return timeout(SECONDS)(work)()
    return work()
