"""Which of two evaluations is the better one."""

import re
from dataclasses import dataclass

from treadle.errors import UserError, did_you_mean
from treadle.runtime.groups import Metrics

REWARD = "eval_reward"
EXCLUDED = "eval(_|/[^/]+/)excluded"  # a pattern for the count of each held-out set
LAST = "last"  # the value of `keep_best` that ranks nothing


@dataclass(frozen=True)
class Ranking:
    """Orders evaluations by one metric. Ties go to the held-out reward, and then to the later step."""

    key: str
    sign: int  # -1 where less is better

    @classmethod
    def parse(cls, keep_best: str | None) -> "Ranking":
        text = keep_best or REWARD
        return cls(re.sub(":(min|max)$", "", text), -1 if text.endswith(":min") else 1)

    def can_rank(self, line: Metrics) -> bool:
        return line.get(self.key) is not None

    def refuse_unknown_key(self, line: Metrics) -> None:
        if self.key not in line:
            known = [key for key in line if key.startswith("eval")]
            raise UserError(
                f"keep_best: this run has no metric '{self.key}'.{did_you_mean(self.key, known)} "
                f"It has: {', '.join(known)}. Correct it and add --resume."
            )

    def beats(self, challenger: Metrics, best: Metrics) -> bool:
        """Say whether `challenger` should take the place of `best`, which can be ranked."""
        if not self.can_rank(challenger):
            return False
        if (
            unscored_episodes(challenger) > unscored_episodes(best)
            and not self._counts_unscored_episodes
        ):
            # This metric is a mean over the scored episodes, which may only have gained by losing the hard ones.
            return _reward(challenger) > _reward(best)
        return self._order(challenger) > self._order(best)

    @property
    def _counts_unscored_episodes(self) -> bool:
        return self.sign == 1 and bool(re.fullmatch("eval(_|/[^/]+/)reward", self.key))

    def _order(self, line: Metrics) -> tuple[float, float, int]:
        return self.sign * line[self.key], _reward(line), line["step"]


def unscored_episodes(line: Metrics) -> int:
    """Count the held-out episodes that got no score, over all of an evaluation's sets."""
    return sum(value for key, value in line.items() if re.fullmatch(EXCLUDED, key))


def _reward(line: Metrics) -> float:
    reward = line.get(REWARD)
    return float("-inf") if reward is None else reward
