"""How each row has fared, and a prediction for the rows that have not been tried."""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import as_messages

# The others' pass rates are predicted from this many of the rows that were measured last.
REFERENCE_ROWS = 256
# A row's words are hashed into this many features.
FEATURES = 2048
# The noise of a measured rate, relative to the variance that the words can explain.
RIDGE = 0.5
CACHED_ROWS = 8192


class History:
    """The rows' visits and pass rates so far, which all strategies share."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        self._cached_word_features = lru_cache(CACHED_ROWS)(self._word_features)
        self.restore({})

    def state(self) -> dict[str, Any]:
        """Return it as JSON."""
        return {
            "step": self.step,
            "rounds": self.rounds,
            "rates": list(self.rates.items()),
            "visits": list(self.visits.items()),
            "reward_ranges": dict(self.reward_ranges),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to what `state` returned. An empty state is the start of a run."""
        # The steps taken so far, and the rounds planned, each of a step's worth of groups.
        self.step: int = state.get("step", 0)
        self.rounds: int = state.get("rounds", 0)
        # Each row's latest pass rate, with the most recently measured row last.
        self.rates: dict[int, float] = dict(state.get("rates", ()))
        self.visits: Counter[int] = Counter(dict(state.get("visits", ())))
        # The lowest and the highest reward of each task so far.
        self.reward_ranges: dict[str, Sequence[float]] = dict(state.get("reward_ranges", {}))

    def note_rewards(self, row: int, rewards: Sequence[float]) -> None:
        """Widen the range of the rewards that a row's task has given."""
        task = self.examples[row].task
        seen = [*self.reward_ranges.get(task, ()), *rewards]
        self.reward_ranges[task] = [min(seen), max(seen)]

    def measure(self, row: int, rate: float) -> None:
        """Record a row's pass rate, as the newest measurement."""
        self.rates.pop(row, None)
        self.rates[row] = rate

    def latest(self, count: int) -> list[int]:
        """Return the rows that were measured last, with the newest first."""
        return list(itertools.islice(reversed(self.rates), count))

    def expected(self, rows: Sequence[int]) -> np.ndarray:
        """Predict pass rates [rows], by ridge regression on the words of the latest rows."""
        known_rows = self.latest(REFERENCE_ROWS)
        if not known_rows:
            return np.full(len(rows), 0.5)
        rates = np.array([self.rates[row] for row in known_rows])
        features = self._features(known_rows)  # [known rows, FEATURES]
        centre = features.mean(0)
        features -= centre

        # There are fewer rows than features, so the system is solved in its dual form.
        similarity = (features @ features.T).astype(np.float64)  # [known rows, known rows]
        variance = similarity.diagonal().mean()
        if variance == 0:
            variance = 1
        noise = RIDGE * variance * np.eye(len(known_rows))
        row_weights = np.linalg.solve(similarity + noise, rates - rates.mean())
        word_effects = row_weights.astype(np.float32) @ features  # [FEATURES]

        predicted = rates.mean() + (self._features(rows) - centre) @ word_effects
        return predicted.clip(0, 1)

    def likely(self, rows: Sequence[int]) -> np.ndarray:
        """Return each row's latest pass rate, or else the expected one."""
        pairs = zip(rows, self.expected(rows), strict=True)
        return np.array([self.rates.get(row, expected) for row, expected in pairs])

    def _features(self, rows: Sequence[int]) -> np.ndarray:
        """Return [rows, FEATURES], with a 1 for each word that a row has."""
        features = np.zeros((len(rows), FEATURES), np.float32)
        for index, row in enumerate(rows):
            features[index, self._cached_word_features(row)] = 1
        return features

    def _word_features(self, row: int) -> np.ndarray:
        """Return the feature of each of a row's words. Numbers count only by their length."""
        example = self.examples[row]
        if example.prompt:
            parts = [message["content"] for message in as_messages(example.prompt)]
        else:
            parts = list(example.row.values())
        text = " ".join(str(part) for part in parts if isinstance(part, str | int | float))
        text = re.sub(r"\d", "0", text.lower())
        words = {example.task, *re.findall(r"\w+|[^\w\s]", text)}
        return np.array([zlib.crc32(word.encode(errors="replace")) % FEATURES for word in words])


class Candidates:
    """Rows of one task to choose among. Its attributes are what a selector can ask for."""

    INPUTS = ("pass_rates", "expected", "visits", "rows", "step")

    def __init__(self, history: History, numbers: list[int]) -> None:
        self._history = history
        self.numbers = numbers
        self.step = history.step
        self.task = history.examples[numbers[0]].task

    @property
    def pass_rates(self) -> np.ndarray:
        """Return each row's latest pass rate, or NaN if it has not been tried."""
        return np.array([self._history.rates.get(row, np.nan) for row in self.numbers])

    @property
    def expected(self) -> np.ndarray:
        """Return each row's predicted pass rate."""
        return self._history.expected(self.numbers)

    @property
    def visits(self) -> np.ndarray:
        """Return how often each row has come up."""
        return np.array([self._history.visits[row] for row in self.numbers])

    @property
    def rows(self) -> list[Row]:
        """Return each row's columns."""
        return [self._history.examples[row].row for row in self.numbers]
