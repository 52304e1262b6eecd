"""What the name of a column says about it. Its end counts, as in `ticket_body`."""

import re
from collections.abc import Collection

from treadle.tasks.data.rows import column_key

INPUT_WORDS = (
    *("text", "input", "source", "src", "sentence", "utterance", "transcript", "request"),
    *("review", "comment", "feedback", "complaint", "tweet", "post", "message", "sms", "email"),
    *("subject", "title", "headline", "body", "content", "description", "ticket", "phrase"),
    *("document", "article", "abstract", "passage", "paragraph", "context", "story"),
    *("premise", "hypothesis", "claim", "evidence", "dialog", "dialogue"),
    *("prompt", "question", "problem", "query"),
)
CHOICE_WORDS = ("choice", "choices", "option", "options")
LABEL_WORDS = (
    *("label", "class", "category", "intent", "sentiment", "topic", "emotion", "polarity"),
    *("tag", "type", "genre", "rating", "stars", "score", "grade", "verdict", "stance", "spam"),
    *("priority", "severity", "urgency", "department", "queue", "team"),
)
# A cell of these columns holds several values, all of which are wanted.
COLLECTION_WORDS = (
    *("labels", "tags", "classes", "categories", "topics"),
    *("keywords", "entities", "slots"),
)
OUTPUT_WORDS = (
    *("answer", "answers", "output", "response", "reply", "completion", "target", "tgt"),
    *("solution", "result", "summary", "translation", "fields", "json"),
    *("expected", "gold", "correct"),
    *COLLECTION_WORDS,
)
# These say that a column is the answer, where others only say that it could be one.
ROLE_WORDS = ("label", "labels", "target", "answer", "answers", "output", "response", "completion")
# Beside a final answer, these columns hold the steps that lead to it.
WORKING_WORDS = ("solution", "rationale", "reasoning", "steps", "cot")
EXPLANATION_WORDS = ("explanation", "justification", *WORKING_WORDS)
# These say where a row comes from, which is seldom what a model is to learn.
ORIGIN_WORDS = ("lang", "language", "locale", "country", "source", "channel", "author", "user")
ID_WORDS = ("id", "ids", "idx", "index", "uid", "uuid", "guid", "unnamed", "row", "split", "fold")
STAMP_WORDS = (
    *("date", "day", "time", "datetime", "timestamp", "created", "updated", "at"),
    *("url", "link"),
)
# It matches what says in which form a value is given, as in `label_text` and `label_id`.
FORM_ENDING = re.compile(r"(text|name|id|idx|index|key)$")


def words_of(name: str) -> list[str]:
    """Return a name's words in lower case, without any digits."""
    return re.findall(r"[^\W\d_]+", column_key(name))


def _stem(name: str) -> str:
    """Return a name's words as one, without a last word that only gives the form."""
    return FORM_ENDING.sub("", "".join(words_of(name)))


def has_word(name: str, words: Collection[str]) -> bool:
    """Return whether one of the words stands anywhere in a name."""
    return any(word in words for word in words_of(name))


def ends_in(name: str, words: Collection[str]) -> bool:
    """Return whether a name's last word is one of these."""
    return any(word in words for word in words_of(name)[-1:])


def names_labels(name: str) -> bool:
    """Return whether a name is like `intent`, `genres`, `label_text` or `is_spam`."""
    words = words_of(name)
    if len(words) > 1 and words[0] in ("is", "has"):
        return True
    stem = _stem(name)
    return stem.endswith(LABEL_WORDS) or stem.removesuffix("s").endswith(LABEL_WORDS)


def names_collections(name: str) -> bool:
    """Return whether a name is like `tags` or `keywords`."""
    return _stem(name).endswith(COLLECTION_WORDS)


def names_answers(name: str) -> bool:
    """Return whether a name is that of labels, or of anything else that a model is to write."""
    return names_labels(name) or _stem(name).endswith(OUTPUT_WORDS)


def names_the_answer(name: str) -> bool:
    """Return whether a name is like `target_text` or `label_id`, which leave no doubt."""
    return _stem(name) in ROLE_WORDS


def names_choices(name: str) -> bool:
    """Return whether a name is like `options`, `answer_choices` or `option_a`."""
    words = [word for word in words_of(name) if len(word) > 1]
    if words[1:] and words[-1] in ("choice", "option"):
        # A `correct_option` is one of the choices, and most likely the answer.
        return False
    return ends_in(" ".join(words), CHOICE_WORDS)


def names_inputs(name: str) -> bool:
    """Return whether a name is like `review` or `sentence1`, and not like `label_description`."""
    if names_choices(name):
        return True
    if names_answers(name) or has_word(name, (*LABEL_WORDS, *OUTPUT_WORDS, *EXPLANATION_WORDS)):
        return False
    return "".join(words_of(name)).endswith(INPUT_WORDS)


def qualifiers_of(name: str) -> frozenset[str]:
    """Return the words that say whose or which input it is, such as that of `selected_text`."""
    words = [word for word in words_of(name) if len(word) > 1]
    return frozenset(words).difference(INPUT_WORDS, CHOICE_WORDS)


def names_ids(name: str) -> bool:
    """Return whether a name is like `id`, `user_id`, `ResponseId` or pandas' `Unnamed: 0`."""
    if names_answers(name) and column_key(name).endswith("id"):
        return True
    return not words_of(name) or ends_in(name, ID_WORDS)


def series_of(name: str) -> str | None:
    """Return what a name such as `ending2`, `option_b` or `C` shares with those next to it."""
    key = column_key(name)
    if re.search(r"[a-e\d]$", key):
        return key[:-1]
    return None
