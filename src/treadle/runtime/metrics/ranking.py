"""Decides which of two evaluations is the better one, as the setting `keep_best` asks."""

import math
import re
from dataclasses import dataclass

from treadle.errors import UserError, did_you_mean
from treadle.runtime.groups import Metrics

REWARD = "eval_reward"
LAST = "last"  # the value of `keep_best` that ranks nothing

# These patterns match a metric of the only held-out set, or of any of several.
EXCLUDED = "eval(_|/[^/]+/)excluded"
SET_REWARD = "eval(_|/[^/]+/)reward"


@dataclass(frozen=True)
class Ranking:
    """Orders evaluations by one metric. Ties go to the held-out reward, then to the later step."""

    key: str
    sign: int  # 1 where more is better, and -1 where less is

    @classmethod
    def parse(cls, keep_best: str | None) -> "Ranking":
        """Read `KEY`, `KEY:max` or `KEY:min`. The default is the held-out reward."""
        text = keep_best or REWARD
        if text.endswith(":min"):
            return cls(text.removesuffix(":min"), sign=-1)
        return cls(text.removesuffix(":max"), sign=1)

    def can_rank(self, line: Metrics) -> bool:
        """Say whether a line of metrics has a value for the ranking's metric."""
        return line.get(self.key) is not None

    def refuse_unknown_key(self, line: Metrics) -> None:
        """Raise a `UserError` if an evaluation does not have the ranking's metric at all."""
        if self.key in line:
            return
        known = [key for key in line if key.startswith("eval")]
        raise UserError(
            f"keep_best: this run has no metric '{self.key}'.{did_you_mean(self.key, known)} "
            f"It has: {', '.join(known)}. Correct it and add --resume."
        )

    def beats(self, challenger: Metrics, best: Metrics) -> bool:
        """Say whether `challenger` should take the place of `best`, which can be ranked."""
        if not self.can_rank(challenger):
            return False
        has_lost_episodes = unscored_episodes(challenger) > unscored_episodes(best)
        if has_lost_episodes and not self._counts_unscored_episodes:
            # This metric is a mean over the scored episodes, so it may have gained only by losing
            # the hard ones. The reward counts them all.
            return _reward(challenger) > _reward(best)
        return self._sort_key(challenger) > self._sort_key(best)

    @property
    def _counts_unscored_episodes(self) -> bool:
        return self.sign == 1 and bool(re.fullmatch(SET_REWARD, self.key))

    def _sort_key(self, line: Metrics) -> tuple[float, float, int]:
        return self.sign * line[self.key], _reward(line), line["step"]


def unscored_episodes(line: Metrics) -> int:
    """Count the held-out episodes that got no score, over all of an evaluation's sets."""
    return sum(value for key, value in line.items() if re.fullmatch(EXCLUDED, key))


def _reward(line: Metrics) -> float:
    """Return an evaluation's reward. One that has none ranks below all others."""
    reward = line.get(REWARD)
    if reward is None:
        return -math.inf
    return reward
