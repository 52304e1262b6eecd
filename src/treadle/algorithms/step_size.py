"""A learning rate that sets itself, from how far each update really moved the policy.

A good rate differs tenfold between models, adapters and tasks, and changes within a run. How far an
update should move the policy differs much less. So after each update the learner scores some of the
trained replies again, and the rate is steered to keep their *movement* near an aim. The aim falls
as more rows are solved.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from treadle.algorithms.schedules import TakenUpdate, lr_factor

# A reply's surprisal is minus its log-probability. An update should change its logarithm by this.
SURPRISAL_CHANGE = 1.3
# This is added to a surprisal, in nats, so that rounding does not count in a near-certain reply.
LEAST_SURPRISAL = 0.02
# Replies below this surprisal stay where they are at any rate, so they are no reason to raise it.
ROOMY_SURPRISAL = 0.2
# The squared Hellinger distances of a reply's tokens should add up to no more than this, with a
# little more for each token. For a small change, such a distance is a quarter of the KL divergence.
REPLY_DISTANCE = 0.2
TOKEN_DISTANCE = 0.0005
# This takes the place of REPLY_DISTANCE for what a good reply loses.
LOST_DISTANCE = 0.02

# The movement to aim at, for an update that imitates a reply and for one from sampled replies
# alone. A sample's tokens all share one reward, the good with the bad, so its gradient is far
# noisier than that of a reply which is known to be right.
IMITATION_AIM = 2.0
SAMPLED_AIM = 0.6
# The weight of the latest update in the share of solved groups.
SMOOTHING = 0.3

# An update that moved the policy this many times too far is shortened, and then measured again.
TOO_FAR = 3.0
MOST_SHORTENINGS = 3
# The most that the rate rises in one step: until an update first moves far enough, and afterwards.
FIRST_RISE = 2.0
LATER_RISE = 1.15
# This share of the aim counts as far enough. Momentum lags, so a quick rise would overshoot.
NEAR_ENOUGH = 0.5
LARGEST_FALL = 0.5
# The rate stays within these multiples of the one that it starts from. A model that is trained at
# too high a rate becomes less sensitive, so its movement alone would let the rate go on rising.
LOWEST_MULTIPLE = 1e-3
HIGHEST_MULTIPLE = 3.0


class MovedReply(NamedTuple):
    """A reply's log-probabilities [tokens] before an update and after it."""

    before: np.ndarray
    after: np.ndarray
    is_trained: bool = True
    # True if the policy should go on giving it, because it was among the best.
    is_good: bool = False


def movement(replies: Sequence[MovedReply]) -> float:
    """Return how far an update moved some replies, where about 1 is a usual update's movement.

    Of three measures the largest counts. Each is about proportional to the learning rate:

    - The change of a trained reply's surprisal, as a ratio, limits short replies. It still sees a
      change when the policy is nearly certain, where probabilities hardly move.
    - The Hellinger distance limits long replies, whose tokens can each move far while the changes
      cancel in their sum.
    - The same distance, over only the tokens of good replies that became less likely, limits what
      is unlearned. It brings the rate down once there is much to lose.
    """
    surprisal_changes = []
    distances = []
    losses = []
    for reply in replies:
        by_token = _squared_hellinger(reply.before, reply.after)
        for_length = TOKEN_DISTANCE * len(by_token)
        if reply.is_trained:
            ratio = _surprisal(reply.after) / _surprisal(reply.before)
            surprisal_changes.append(abs(math.log(ratio)) / SURPRISAL_CHANGE)
            distances.append(by_token.sum() / (REPLY_DISTANCE + for_length))
        if reply.is_good:
            lost = by_token[reply.after < reply.before].sum()
            losses.append(lost / (LOST_DISTANCE + for_length))

    measures = [fmean(surprisal_changes), np.sqrt(fmean(distances))]
    if losses:
        measures.append(np.sqrt(fmean(losses)))
    # numpy's maximum passes on a NaN, which is what broken weights give.
    return float(np.max(measures))


def has_room(replies: Sequence[np.ndarray]) -> bool:
    """Say whether replies with these log-probabilities can move as far as an update should."""
    return fmean(_surprisal(logprobs) for logprobs in replies) > ROOMY_SURPRISAL


def _surprisal(logprobs: np.ndarray) -> float:
    return LEAST_SURPRISAL + abs(float(logprobs.sum(dtype=np.float64)))


def _squared_hellinger(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return [tokens]: the distance between two choices of "this token or any other"."""
    p = np.exp(np.minimum(old, 0), dtype=np.float64)
    q = np.exp(np.minimum(new, 0), dtype=np.float64)
    return ((np.sqrt(p) - np.sqrt(q)) ** 2 + (np.sqrt(1 - p) - np.sqrt(1 - q)) ** 2) / 2


@dataclass
class AdaptiveStepSize:
    """The `StepSizeController` of `lr = "auto"`. A warm-up or a schedule scales its rate."""

    first_lr: float
    schedule: str
    total_steps: int
    warmup_steps: int

    reviews = True

    def __post_init__(self) -> None:
        self._peak_lr = self.first_lr
        # True once an update has moved the policy nearly as far as it should.
        self._has_arrived = False
        # The share of solved groups, as a running mean over the updates.
        self._solved_share = 0.0

    def lr(self, step: int) -> float:
        """Return the rate for a step, counted from 1."""
        return self._peak_lr * self._schedule_factor(step)

    def review(self, update: TakenUpdate, step: int) -> None:
        """Take back part of an update that went too far, and choose the next rate."""
        self._solved_share += SMOOTHING * (update.solved_share - self._solved_share)
        aim = self._aim(update, step)
        moved = update.measure() / aim
        shortenings = 0
        # This is also true of NaN.
        while not moved <= TOO_FAR:
            self._has_arrived = True
            if shortenings == MOST_SHORTENINGS or not math.isfinite(moved):
                update.shorten(0.0)
                self._scale_lr(1 / TOO_FAR)
                return
            update.shorten(1 / moved)
            self._scale_lr(1 / moved)
            shortenings += 1
            moved = update.measure() / aim

        if moved >= NEAR_ENOUGH:
            self._has_arrived = True
        # AdamW's first update changes every weight by the full rate, and so moves unusually far.
        if step == 1:
            self._has_arrived = False
        largest_rise = LATER_RISE if self._has_arrived else FIRST_RISE
        if not update.had_room:
            largest_rise = 1.0
        # One batch is a noisy measure, so the rate goes only half of the way, in its logarithm.
        change = 1 / math.sqrt(max(moved, 1e-12))
        self._scale_lr(min(max(change, LARGEST_FALL), largest_rise))

    def _aim(self, update: TakenUpdate, step: int) -> float:
        """Return how far this update should move the policy."""
        # A few failed rows are a noisy guide, and the solved ones have more to lose.
        aim = math.sqrt(1 - self._solved_share) * self._schedule_factor(step)
        if update.imitates:
            return IMITATION_AIM * aim
        return SAMPLED_AIM * aim

    def _scale_lr(self, factor: float) -> None:
        lowest = LOWEST_MULTIPLE * self.first_lr
        highest = HIGHEST_MULTIPLE * self.first_lr
        self._peak_lr = min(max(self._peak_lr * factor, lowest), highest)

    def _schedule_factor(self, step: int) -> float:
        return lr_factor(self.schedule, step, self.total_steps, self.warmup_steps)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs to choose the same rates."""
        return {
            "peak_lr": self._peak_lr,
            "lr_has_arrived": self._has_arrived,
            "solved_share": self._solved_share,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. One of a run with a fixed rate has no state."""
        self._peak_lr = state.get("peak_lr", self.first_lr)
        self._has_arrived = state.get("lr_has_arrived", False)
        self._solved_share = state.get("solved_share", 0.0)
