"""The built-in rewards that compare a reply with an answer or a pattern.

Each grades only what follows the model's thoughts.
"""

import re
from collections import Counter
from typing import Any

from treadle.tasks.rewards.json_values import (
    JsonContainer,
    JsonPath,
    TypedValue,
    comparable_leaves,
    expected_container,
    leaves,
    parse_container,
)
from treadle.tasks.rewards.references import accepted_texts, as_text
from treadle.tasks.rewards.thoughts import (
    DEFAULT_THOUGHT_FORMAT,
    ThoughtFormat,
    after_thoughts,
    mentions_thought_tags,
    without_answer_tags,
)
from treadle.tasks.rewards.words import exact_match_tokens, f1_tokens


def none(completion: str) -> float:
    """Return 0, for a run that learns from a teacher alone."""
    return 0.0


def exact(
    completion: str, answer: Any, thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT
) -> float:
    """Return 1 if the reply is the answer.

    Case, spacing, final punctuation and the way numbers are written make no difference.
    """
    reply = _graded_text(completion, answer, thought_format)
    if reply is None:
        return 0.0
    references = _references(reply, answer)
    return float(any(_is_exact_match(reply, reference) for reference in references))


def f1(
    completion: str, answer: Any, thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT
) -> float:
    """Return the harmonic mean of the precision and the recall of the reply's words."""
    reply = _graded_text(completion, answer, thought_format)
    if reply is None:
        return 0.0
    scores = [_f1_score(reply, reference) for reference in _references(reply, answer)]
    return max(scores, default=0.0)


def math(
    completion: str,
    answer: Any,
    thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT,
    *,
    skip_unreadable: bool = False,
) -> float | None:
    """Return 1 if the reply's final answer is mathematically equal to the row's."""
    # This needs an optional package.
    from treadle.tasks.rewards.mathematics.grading import is_correct, read_references

    try:
        references = read_references(answer)
    except ValueError:
        if skip_unreadable:
            return None
        raise
    reply = after_thoughts(completion, thought_format)
    if reply is None:
        reply = ""
    return float(is_correct(reply, references))


def regex(
    completion: str, pattern: str, thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT
) -> float:
    """Return 1 if the pattern is found in the reply.

    A pattern that names the tags of thoughts is sought in the whole text, thoughts included.
    """
    if mentions_thought_tags(pattern, thought_format):
        texts = [completion, *_with_opening_tag(completion, thought_format)]
        return float(any(re.search(pattern, text) for text in texts))
    reply = after_thoughts(completion, thought_format)
    if reply is None:
        return 0.0
    return float(re.search(pattern, reply) is not None)


def json_reward(
    completion: str, answer: Any = None, thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT
) -> float:
    """Return 1 for a JSON object or array, bare or in a code fence.

    If the answer is an object or an array too, the two must be equal.
    """
    expected = expected_container(answer)
    reply = after_thoughts(completion, thought_format)
    if reply is None:
        return 0.0
    predicted = parse_container(without_answer_tags(reply))
    if predicted is None:
        return 0.0
    if expected is None:
        return 1.0
    return float(comparable_leaves(predicted) == comparable_leaves(expected))


def _with_opening_tag(completion: str, thought_format: ThoughtFormat) -> list[str]:
    """Return the ways the completion could look if the model had opened its own thoughts.

    The model cannot be blamed for leaving out a tag that the template wrote.
    """
    if not thought_format.starts_in_thoughts:
        return []
    texts = []
    for opening, closing in thought_format.tags.items():
        if closing in completion:
            texts.append(f"{opening}{completion}")
            texts.append(f"{opening}\n{completion}")
    return texts


def _graded_text(completion: str, answer: Any, thought_format: ThoughtFormat) -> str | None:
    """Return the text that is compared with the answer, or None if the thoughts never end."""
    reply = after_thoughts(completion, thought_format)
    if reply is None or "<answer>" in str(answer):
        return reply
    return without_answer_tags(reply)


def _references(reply: str, answer: Any) -> list[str]:
    """Return the right texts. A list means any of its items, or all of it for a reply in JSON."""
    references = accepted_texts(answer)
    # A table's cell such as `['a', 'b']` is read as a list, and the cell's own text stays right.
    if isinstance(answer, list | dict) and _is_exact_match(reply, repr(answer)):
        return [repr(answer)]
    if isinstance(answer, list | tuple) and isinstance(parse_container(reply), list):
        json_items = [text for text in references if parse_container(text) is not None]
        return [as_text(answer), *json_items]
    return references


def _is_exact_match(reply: str, reference: str) -> bool:
    predicted_json = parse_container(reply.rstrip().removesuffix("."))
    expected_json = parse_container(reference)
    if predicted_json is not None and expected_json is not None:
        return _caseless_leaves(predicted_json) == _caseless_leaves(expected_json)
    return exact_match_tokens(reply, reference) == exact_match_tokens(reference, reference)


def _caseless_leaves(container: JsonContainer) -> dict[JsonPath, TypedValue]:
    caseless = {}
    for path, leaf in comparable_leaves(container).items():
        caseless_path = tuple(_casefold(key) for key in path)
        caseless[caseless_path] = TypedValue(leaf.is_boolean, _casefold(leaf.value))
    return caseless


def _casefold(value: Any) -> Any:
    if isinstance(value, str):
        return value.casefold()
    return value


def _f1_score(reply: str, reference: str) -> float:
    # This also covers an answer that is nothing but punctuation, and so has no words.
    if _is_exact_match(reply, reference):
        return 1.0

    predicted_json = parse_container(reply)
    expected_json = parse_container(reference)
    if predicted_json is not None and expected_json is not None:
        predicted = _count_words_by_key(predicted_json)
        expected = _count_words_by_key(expected_json)
    else:
        predicted = Counter(f1_tokens(reply, reference))
        expected = Counter(f1_tokens(reference, reference))

    shared_count = (predicted & expected).total()
    return 2 * shared_count / max(1, predicted.total() + expected.total())


def _count_words_by_key(container: JsonContainer) -> Counter[Any]:
    """Count pairs of keys and a word, since in JSON a word is right only under the right keys.

    Indices are left out: the order of an array is as free as that of a sentence.
    """
    counts: Counter[Any] = Counter()
    for path, value in leaves(container):
        keys = tuple(key.casefold() for key in path if isinstance(key, str))
        words = f1_tokens(str(value), reference="")
        if not words:
            words = [str(value)]
        counts.update((keys, word) for word in words)
    return counts
