"""The optimiser's latest step, as a step-size controller sees it, and the calls that measure it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treadle.algorithms.step_size import MovedReply, has_room, movement
from treadle.lm.learner.backend import TrainingBackend
from treadle.lm.learner.logprob_model import LOGPROB
from treadle.lm.trajectory import DEMONSTRATED, Call, kept
from treadle.runtime.groups import Group

# An update is measured on this many of its trained groups, and on one episode each of this many
# solved ones. Each costs a forward pass.
TRAINED_GROUPS = 2
SOLVED_GROUPS = 2


class TrainedCall(NamedTuple):
    """A call that has added to the gradient. Both fields are [its tokens]."""

    logprobs: np.ndarray
    advantages: np.ndarray


class WatchedCall(NamedTuple):
    """What is known of a call before the update."""

    logprobs: np.ndarray  # [its tokens]
    is_trained: bool
    # True if it is a reply that the policy should go on giving.
    is_good: bool


def watch_update(
    lr: float,
    groups: Sequence[Group],
    trained: Mapping[Call, TrainedCall],
    backend: TrainingBackend,
    version: int,
) -> "LastUpdate":
    """Prepare to measure the update that is about to leave that version of the weights.

    Trained calls show how much is learned. Those of solved groups, which have no gradient, show
    how much is unlearned.
    """
    # With a KL term or an entropy bonus, every call goes through the loss.
    rewarded = {call: values for call, values in trained.items() if values.advantages.any()}
    if rewarded:
        trained = rewarded
    trained_groups = [group for group in groups if _has_any(group, trained)]
    watched = {}
    for group in trained_groups[:TRAINED_GROUPS]:
        for call in filter(trained.__contains__, _calls_of(group)):
            logprobs, advantages = trained[call]
            is_good = bool(advantages.sum() > 0)
            watched[call] = WatchedCall(logprobs, is_trained=True, is_good=is_good)

    solved_groups = [group for group in _best_groups(groups) if not _has_any(group, trained)]
    solved = [call for group in solved_groups[:SOLVED_GROUPS] for call in kept(group)[0].calls]
    solved = [call for call in solved if any(call.chosen)]
    # The sampler's log-probabilities will do, unless it had older weights.
    stale = [call for call in solved if set(call.token_versions) != {version}]
    scores = backend.forward(stale)
    for call in solved:
        logprobs = scores[call][:, LOGPROB] if call in scores else np.array(call.logprobs)
        watched[call] = WatchedCall(logprobs, is_trained=False, is_good=True)
    solved_share = len(solved_groups) / len(groups)
    return LastUpdate(backend, lr, watched, solved_share, has_advantages=bool(rewarded))


def _calls_of(group: Group) -> list[Call]:
    return [call for episode in kept(group) for call in episode.calls]


def _has_any(group: Group, calls: Collection[Call]) -> bool:
    return any(call in calls for call in _calls_of(group))


def _best_groups(groups: Sequence[Group]) -> list[Group]:
    """Return the groups whose first episode was sampled and has the batch's highest reward."""
    episodes = [episode for group in groups for episode in kept(group)]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    if not rewards or min(rewards) == max(rewards):
        return []
    best = []
    for group in groups:
        for first in kept(group)[:1]:
            if first.traits.has_own_logprobs and first.reward == max(rewards):
                best.append(group)
    return best


@dataclass
class LastUpdate:
    """Measures an optimiser step on some calls, and can take part of it back."""

    backend: TrainingBackend
    lr: float
    watched: Mapping[Call, WatchedCall] = field(default_factory=dict)
    solved_share: float = 0.0
    has_advantages: bool = False
    # The latest measurement, if there was one, and whether any of the step was taken back.
    moved: float | None = None
    was_shortened: bool = False

    @property
    def imitates(self) -> bool:
        """Say whether any of the measured calls is a demonstration."""
        return any(call.end_reason == DEMONSTRATED for call in self.watched)

    @property
    def had_room(self) -> bool:
        """Say whether the policy was unsure enough of the trained calls to show a movement."""
        # A KL term alone has next to no gradient near its reference, whatever the rate.
        if not self.has_advantages:
            return False
        trained = {call: before for call, before in self.watched.items() if before.is_trained}
        return has_room([before.logprobs[call.chosen] for call, before in trained.items()])

    def measure(self) -> float:
        """Return how far the calls have moved, where about 1 is usual."""
        scores = self.backend.forward(self.watched)
        replies = [
            MovedReply(
                before.logprobs[call.chosen],
                after=scores[call][call.chosen, LOGPROB],
                is_trained=before.is_trained,
                is_good=before.is_good,
            )
            for call, before in self.watched.items()
        ]
        self.moved = movement(replies)
        return self.moved

    def shorten(self, share: float) -> None:
        """Make the weights what they would be after a step with that share of the rate."""
        self.backend.redo_step(self.lr, share * self.lr)
        self.lr *= share
        self.was_shortened = True
