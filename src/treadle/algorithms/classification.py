"""Each class's precision and recall, and the confusions, where rows have labels as answers."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

LONGEST_LABEL = 80  # characters
# More different answers than this are taken for labels only if the run says that they are.
MOST_CLASSES = 30


class Prediction(NamedTuple):
    """A row's label, the reply to it, and whether the reward accepted that reply."""

    answer: str
    reply: str
    is_right: bool


def label_key(label: str) -> str:
    """Return the form in which labels are compared. Case, spacing and a full stop do not count."""
    key = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return key.removesuffix(".") or key


def look_like_labels(answers: Sequence[str]) -> bool:
    """Return whether some rows' answers are a few short texts that come again."""
    keys = set(map(label_key, answers))
    if not 2 <= len(keys) <= min(MOST_CLASSES, len(answers) / 2):
        return False
    return all(0 < len(key) <= LONGEST_LABEL and key[0] not in "{[" for key in keys)


def label_report(
    predictions: Sequence[Prediction], known_labels: Iterable[str] = ()
) -> dict[str, Any]:
    """Return the figures of a classifier, as JSON.

    `known_labels` are further classes, which none of these rows need have.

    The result has these keys:
        classes: For each label, its `rows`, how often it was `predicted`, and its `precision`,
            `recall` and `f1`. A share of nothing is None.
        confusions: Each wrong pair of `expected` and `predicted` with its `rows`, commonest first.
            `predicted` is None for the replies that are no label.
        macro_f1: The mean `f1` of the classes that have rows.
    """
    spellings: dict[str, str] = {}
    for label in [*known_labels, *(prediction.answer for prediction in predictions)]:
        spellings.setdefault(label_key(label), label.strip())

    pairs = Counter(_expected_and_predicted(prediction, spellings) for prediction in predictions)
    classes = [_class_figures(label, pairs) for label in sorted(spellings.values(), key=label_key)]
    confusions = [
        {"expected": expected, "predicted": predicted, "rows": rows}
        for (expected, predicted), rows in pairs.most_common()
        if expected != predicted
    ]
    scores = [figures["f1"] for figures in classes if figures["rows"]]
    return {
        "classes": [figures for figures in classes if figures["rows"] or figures["predicted"]],
        "confusions": confusions,
        "macro_f1": sum(scores) / len(scores),
    }


def _expected_and_predicted(
    prediction: Prediction, spellings: dict[str, str]
) -> tuple[str, str | None]:
    """The reward decides what is right, so that these figures agree with the score."""
    expected = spellings[label_key(prediction.answer)]
    if prediction.is_right:
        return expected, expected
    predicted = spellings.get(label_key(prediction.reply))
    if predicted == expected:
        return expected, None
    return expected, predicted


def _class_figures(label: str, pairs: Counter[tuple[str, str | None]]) -> dict[str, Any]:
    right = pairs[label, label]
    rows = sum(count for (expected, _), count in pairs.items() if expected == label)
    predicted = sum(count for (_, given), count in pairs.items() if given == label)
    return {
        "label": label,
        "rows": rows,
        "predicted": predicted,
        "precision": _share(right, predicted),
        "recall": _share(right, rows),
        "f1": _share(2 * right, rows + predicted),
    }


def _share(part: int, whole: int) -> float | None:
    if not whole:
        return None
    return part / whole
