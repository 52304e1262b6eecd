"""The rewards that compare a reply with an answer or a pattern. Each grades what follows the model's thoughts."""

import re
from collections import Counter
from typing import Any

from treadle.tasks.rewards.json_values import (
    Container,
    comparable,
    container_in,
    expected_container,
    leaves,
)
from treadle.tasks.rewards.references import accepted_texts, as_text
from treadle.tasks.rewards.thoughts import (
    USUAL_FORMAT,
    ThoughtFormat,
    after_thoughts,
    names_thought_tags,
    without_answer_tags,
)
from treadle.tasks.rewards.words import phrase, words


def none(completion: str) -> float:
    """For a run that learns from a teacher alone."""
    return 0.0


def exact(completion: str, answer: Any, thought_format: ThoughtFormat = USUAL_FORMAT) -> float:
    """1 if the reply is the answer, apart from case, spacing, final punctuation and how numbers are written."""
    reply = after_thoughts(completion, thought_format)
    if reply is None:
        return 0.0
    reply = _without_answer_tags(reply, answer)
    return float(any(_is_same(reply, reference) for reference in _references(reply, answer)))


def f1(completion: str, answer: Any, thought_format: ThoughtFormat = USUAL_FORMAT) -> float:
    """The overlap of the reply's words with the answer's: the harmonic mean of precision and recall."""
    reply = after_thoughts(completion, thought_format)
    if reply is None:
        return 0.0
    reply = _without_answer_tags(reply, answer)
    return max(
        (_overlap(reply, reference) for reference in _references(reply, answer)), default=0.0
    )


def math(
    completion: str,
    answer: Any,
    thought_format: ThoughtFormat = USUAL_FORMAT,
    *,
    skip_unreadable: bool = False,
) -> float | None:
    """1 if the reply's final answer is mathematically equal to the row's."""
    from treadle.tasks.rewards.mathematics.grading import (  # which need an optional package
        is_right,
        read_references,
    )

    try:
        references = read_references(answer)
    except ValueError:
        if skip_unreadable:
            return None
        raise
    reply = after_thoughts(completion, thought_format)
    return float(is_right(reply or "", references))


def regex(completion: str, pattern: str, thought_format: ThoughtFormat = USUAL_FORMAT) -> float:
    """1 if the pattern is found in the reply. A pattern that names the tags of thoughts is sought in the whole text."""
    if names_thought_tags(pattern, thought_format):
        texts = [completion]
        if (
            thought_format.starts_in_thoughts
        ):  # the model cannot be blamed for a tag that the template wrote
            openings = [
                opening for opening, closing in thought_format.tags.items() if closing in completion
            ]
            texts += [opening + gap + completion for opening in openings for gap in ("", "\n")]
        return float(any(re.search(pattern, text) for text in texts))
    reply = after_thoughts(completion, thought_format)
    return float(reply is not None and re.search(pattern, reply) is not None)


def json_reward(
    completion: str, answer: Any = None, thought_format: ThoughtFormat = USUAL_FORMAT
) -> float:
    """1 for a JSON object or array, bare or in a code fence. If the answer is one too, they must be equal."""
    expected = expected_container(answer)
    given = container_in(without_answer_tags(after_thoughts(completion, thought_format) or ""))
    if given is None:
        return 0.0
    return float(expected is None or comparable(given) == comparable(expected))


def _without_answer_tags(reply: str, answer: Any) -> str:
    return reply if "<answer>" in str(answer) else without_answer_tags(reply)


def _references(reply: str, answer: Any) -> list[str]:
    """A list means any of its items, and a reply in JSON may also give all of it."""
    references = accepted_texts(answer)
    # A table's cell such as `['a', 'b']` is read as the list that it spells, and its own text stays right.
    if isinstance(answer, list | dict) and _is_same(reply, repr(answer)):
        return [repr(answer)]
    if isinstance(answer, list | tuple) and isinstance(container_in(reply), list):
        whole = as_text(answer)
        return [whole, *(text for text in references if container_in(text) is not None)]
    return references


def _is_same(reply: str, reference: str) -> bool:
    given = container_in(reply.rstrip().removesuffix("."))
    expected = container_in(reference)
    if given is not None and expected is not None:
        return _ignoring_case(given) == _ignoring_case(expected)
    return phrase(reply, reference) == phrase(reference, reference)


def _ignoring_case(container: Container) -> dict[Any, Any]:
    values = {}
    for path, (is_boolean, value) in comparable(container).items():
        folded_path = tuple(key.casefold() if isinstance(key, str) else key for key in path)
        values[folded_path] = (is_boolean, value.casefold() if isinstance(value, str) else value)
    return values


def _overlap(reply: str, reference: str) -> float:
    if _is_same(reply, reference):  # also where the answer is nothing but punctuation
        return 1.0
    given_json = container_in(reply)
    expected_json = container_in(reference)
    given: Counter[Any]
    expected: Counter[Any]
    if given_json is not None and expected_json is not None:
        given = _placed_words(given_json)
        expected = _placed_words(expected_json)
    else:
        given = Counter(words(reply, reference))
        expected = Counter(words(reference, reference))
    return 2 * (given & expected).total() / max(1, given.total() + expected.total())


def _placed_words(container: Container) -> Counter[Any]:
    """In JSON a word counts only under the right keys. The order of an array is as free as that of a sentence."""
    found: Counter[Any] = Counter()
    for path, value in leaves(container):
        keys = tuple(key.casefold() for key in path if isinstance(key, str))
        found.update((keys, word) for word in words(str(value), "") or [str(value)])
    return found
