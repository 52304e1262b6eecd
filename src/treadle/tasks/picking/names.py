"""What the name of a column says about it. The last word counts, as in `ticket_body`."""

import re

from treadle.tasks.data.rows import column_key

INPUT_WORDS = (
    *("text", "input", "source", "src", "sentence", "utterance", "transcript", "request"),
    *("review", "comment", "feedback", "complaint", "tweet", "post", "message", "sms", "email"),
    *("subject", "title", "headline", "body", "content", "description", "ticket", "phrase"),
    *("document", "article", "abstract", "passage", "paragraph", "context", "story"),
    *("premise", "hypothesis", "claim", "evidence", "choices", "options", "dialog", "dialogue"),
    *("prompt", "question", "problem", "query"),
)
LABEL_WORDS = (
    *("label", "class", "category", "intent", "sentiment", "topic", "emotion", "polarity"),
    *("tag", "type", "genre", "rating", "stars", "score", "grade", "verdict", "stance", "spam"),
    *("priority", "severity", "urgency", "department", "queue", "team"),
)
# A cell of these columns holds several values, all of which are wanted.
COLLECTION_WORDS = ("labels", "tags", "categories", "topics", "keywords", "entities", "slots")
OUTPUT_WORDS = (
    *("answer", "answers", "output", "response", "reply", "completion", "target", "tgt"),
    *("solution", "result", "summary", "translation", "fields", "json"),
    *COLLECTION_WORDS,
)
BOOKKEEPING_WORDS = (
    *("id", "ids", "idx", "index", "uid", "uuid", "guid", "unnamed", "row", "split", "fold"),
    *("date", "time", "datetime", "timestamp", "created", "updated", "at", "url", "link"),
)


def words_of(name: str) -> list[str]:
    """Return a name's words in lower case, without any digits."""
    return re.findall(r"[^\W\d_]+", column_key(name))


def names_labels(name: str) -> bool:
    """Return whether a name is like `intent`, `label_text` or `is_spam`."""
    words = words_of(name)
    if len(words) > 1 and words[0] in ("is", "has"):
        return True
    if len(words) > 1 and words[-1] in ("text", "name"):
        words.pop()
    return "".join(words).endswith(LABEL_WORDS)


def names_answers(name: str) -> bool:
    """Return whether a name is that of labels, or of anything else that a model is to write."""
    return names_labels(name) or "".join(words_of(name)).endswith(OUTPUT_WORDS)


def names_inputs(name: str) -> bool:
    """Return whether a name is like `review`, `ticket_body` or `sentence1`."""
    return "".join(words_of(name)).endswith(INPUT_WORDS) and not names_labels(name)


def names_bookkeeping(name: str) -> bool:
    """Return whether a name is like `id`, `created_at` or pandas' `Unnamed: 0`."""
    words = words_of(name)
    return not words or words[-1] in BOOKKEEPING_WORDS
