"""The rewards that have a name. Where `answer` is a list, any of its items is right."""

import json
import re
import threading
import unicodedata
from collections import Counter
from decimal import Decimal
from functools import lru_cache
from typing import Any


def _accepted(answer: Any) -> list[str]:
    return [str(item) for item in (answer if isinstance(answer, list) else [answer])]


def _as_it_looks(text: str) -> str:
    """Copied text may have separate accents and no-break spaces, which nobody sees and no model writes."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _bare(text: str) -> str:
    text = _as_it_looks(text).strip().casefold()
    return text.rstrip(".,;:!?…。\uff01\uff1f \t\r\n") or text


def none(completion: str) -> float:
    """For a run that learns from a teacher alone."""
    return 0.0


def exact(completion: str, answer: Any) -> float:
    """1 if equal, ignoring case, surrounding space and final punctuation."""
    return float(any(_bare(completion) == _bare(text) for text in _accepted(answer)))


def f1(completion: str, answer: Any) -> float:
    """Overlap of lower-cased words: the harmonic mean of precision and recall."""
    texts = [_as_it_looks(text).lower() for text in (completion, *_accepted(answer))]
    got, *wanted = (Counter(re.findall(r"\w+", text)) for text in texts)
    return max(2 * (got & want).total() / max(1, got.total() + want.total()) for want in wanted)


def math(completion: str, answer: Any) -> float:
    """1 if the final answer is mathematically equal. Understands `\\boxed{}` and `#### 72` on both sides."""
    from math_verify import verify

    # Python writes a small float as 1e-05, which mathematics reads as e minus 5.
    texts = [f"{Decimal(str(answer)):f}"] if isinstance(answer, float) else _accepted(answer)
    references = [parsed for text in texts if (parsed := _parse_answer(text.rpartition("####")[2]))]
    if not references:
        raise ValueError(f"the row's answer cannot be read as mathematics: {answer!r}")
    marked = re.findall(r"####\s*([-$\\\d][^\n]*)", completion)
    # "#### 1. Add the costs" is a Markdown heading, not an answer.
    is_final = marked and "\\boxed" not in completion and not re.match(r"\d+[.):]\s+\S", marked[-1])
    got = _parse_answer(marked[-1]) if is_final else _parse(completion)
    return float(any(verify(reference, got, timeout_seconds=_time_limit()) for reference in references))


def _time_limit() -> int | None:
    """math-verify's limit is an alarm signal, which only the main thread can have."""
    return 5 if threading.current_thread() is threading.main_thread() else None


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_time_limit())


@lru_cache(maxsize=1024)
def _parse_answer(text: str) -> list[Any]:
    """An answer that stands alone: an expression, a number with words after it, or a sentence."""
    text = text.strip().rstrip(".")
    if number := re.match(r"\$?(-?[\d,.]*\d)(?=$|\s+[A-Za-z]{2})", text):
        text = number[1]
    in_prose = re.search(r"\\boxed|\$.*\$|\\[(\[]|(?<![\\\w{])[A-Za-z]{3,}\s", text + " ", re.DOTALL)
    return (_parse(text) if in_prose else []) or _parse(f"${text}$")


def regex(completion: str, pattern: str) -> float:
    """1 if the pattern is found anywhere in the completion."""
    return float(re.search(pattern, completion) is not None)


def json_reward(completion: str, answer: Any = None) -> float:
    """1 for a JSON object or array, bare or in a code fence. If the answer is one too, they must be equal."""
    fenced = re.fullmatch(r"\s*```(?:json)?(.*)```\s*", completion, re.DOTALL | re.IGNORECASE)
    got = _container(fenced[1] if fenced else completion)
    want = answer if isinstance(answer, dict | list) else _container(str(answer))
    if want is None and str(answer).lstrip().startswith(("{", "[")):
        raise ValueError(f"the row's answer is not valid JSON: {answer!r}")
    return float(got is not None and (want is None or _typed(got) == _typed(want)))


def _container(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, which are not JSON
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _typed(value: Any) -> Any:
    """In Python true equals 1; in JSON it does not."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    return [_typed(item) for item in value] if isinstance(value, list) else (isinstance(value, bool), value)
