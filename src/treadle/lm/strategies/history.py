"""How each row has fared, and a guess for the rows that have not been tried."""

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

REFERENCE_ROWS = 256  # the latest measured, from which the others are predicted
FEATURES = 2048
RIDGE = 0.5  # the noise of a measured rate, beside the variance that the words can explain


class History:
    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples, self._words = examples, lru_cache(8192)(self._hashed_words)
        self.restore({})

    def state(self) -> dict[str, Any]:
        by_row = {"rates": list(self.rates.items()), "visits": list(self.visits.items())}
        return {"step": self.step, "rounds": self.rounds, **by_row}

    def restore(self, state: dict[str, Any]) -> None:
        self.step: int = state.get("step", 0)  # taken so far
        self.rounds: int = state.get(
            "rounds", 0
        )  # planned so far, each of a step's worth of groups
        self.rates: dict[int, float] = dict(
            state.get("rates", ())
        )  # each row's latest pass rate, the newest last
        self.visits: Counter[int] = Counter(dict(state.get("visits", ())))

    def measure(self, row: int, rate: float) -> None:
        self.rates.pop(row, None)
        self.rates[row] = rate

    def latest(self, count: int) -> list[int]:
        return list(itertools.islice(reversed(self.rates), count))

    def expected(self, rows: Sequence[int]) -> np.ndarray:
        """Pass rates, by ridge regression on the words of the prompts that were measured last."""
        if not (known := self.latest(REFERENCE_ROWS)):
            return np.full(len(rows), 0.5)
        rates, seen = np.array([self.rates[row] for row in known]), self._features(known)
        seen -= (centre := seen.mean(0))
        similarity = (seen @ seen.T).astype(np.float64)
        noise = RIDGE * (similarity.diagonal().mean() or 1) * np.eye(len(known))
        effects = (
            np.linalg.solve(similarity + noise, rates - rates.mean()).astype(np.float32) @ seen
        )
        return (rates.mean() + (self._features(rows) - centre) @ effects).clip(0, 1)

    def likely(self, rows: Sequence[int]) -> np.ndarray:
        """Each row's latest pass rate, or else the expected one."""
        return np.array(
            [self.rates.get(row, own) for row, own in zip(rows, self.expected(rows), strict=True)]
        )

    def _features(self, rows: Sequence[int]) -> np.ndarray:
        features = np.zeros((len(rows), FEATURES), np.float32)
        for own, row in zip(features, rows, strict=True):
            own[self._words(row)] = 1
        return features

    def _hashed_words(self, row: int) -> np.ndarray:
        """Of a number, only its length tells."""
        example = self.examples[row]
        parts = (
            [m["content"] for m in as_messages(example.prompt)]
            if example.prompt
            else example.row.values()
        )
        text = " ".join(str(part) for part in parts if isinstance(part, str | int | float))
        words = {example.task, *re.findall(r"\w+|[^\w\s]", re.sub(r"\d", "0", text.lower()))}
        return np.array([zlib.crc32(word.encode(errors="replace")) % FEATURES for word in words])


class Candidates:
    """Rows of one task to choose among. Its properties are what a selector can ask for."""

    INPUTS = ("pass_rates", "expected", "visits", "rows", "step")

    def __init__(self, history: History, numbers: list[int]) -> None:
        self._history, self.numbers, self.step = history, numbers, history.step
        self.task = history.examples[numbers[0]].task

    @property
    def pass_rates(self) -> np.ndarray:
        return np.array([self._history.rates.get(row, np.nan) for row in self.numbers])

    @property
    def expected(self) -> np.ndarray:
        return self._history.expected(self.numbers)

    @property
    def visits(self) -> np.ndarray:
        return np.array([self._history.visits[row] for row in self.numbers])

    @property
    def rows(self) -> list[Row]:
        return [self._history.examples[row].row for row in self.numbers]
