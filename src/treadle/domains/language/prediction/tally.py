"""Counts what a file's predictions came to, in memory that does not grow with the file."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.lm.prediction.forms import Prediction

# The summary counts the labels that the model finds less likely than this.
UNSURE_BELOW = 0.5


class Tally:
    """Counts the rows, those with a problem and, if answers are labels, those with each label."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._rows = 0
        self._by_label = Counter(dict.fromkeys(labels, 0))
        self._unsure = 0
        self._problems = 0
        self._first_problem = ""

    def add(self, place: str, prediction: Prediction) -> None:
        """Count the row at that place."""
        self._rows += 1
        if prediction.problem:
            self._problems += 1
            self._first_problem = self._first_problem or f"{place}: {prediction.problem}"
        elif prediction.text in self._by_label and prediction.confidence is not None:
            self._by_label[prediction.text] += 1
            self._unsure += prediction.confidence < UNSURE_BELOW

    def as_json(self) -> dict[str, Any]:
        """Return the counts."""
        result: dict[str, Any] = {"rows": self._rows, "problems": self._problems}
        if self._problems:
            result["first_problem"] = self._first_problem
        if self._by_label:
            result["labels"] = dict(self._by_label.most_common())
            result["unsure"] = self._unsure
        return result
