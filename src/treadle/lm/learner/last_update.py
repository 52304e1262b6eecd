"""The optimiser's latest step, as a step-size controller sees it, and the calls that measure it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.algorithms.step_size import MovedReply, has_room, movement
from treadle.lm.learner.backend import TrainingBackend
from treadle.lm.learner.logprob_model import LOGPROB
from treadle.lm.learner.packing import ByToken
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


class WatchedEpisode(NamedTuple):
    """What is known of an episode before the update. Its calls count as one long reply."""

    # Of each call: [its tokens].
    logprobs: ByToken
    is_trained: bool
    # True if the policy should go on giving these replies.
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
    best_reward = _best_reward(groups)
    watched = []
    for group in _groups_to_watch(groups, trained):
        for episode in kept(group):
            calls = [call for call in episode.calls if call in trained]
            logprobs = {call: trained[call].logprobs for call in calls}
            # A reply that only beats the rest of a failed group is not worth protecting.
            is_good = best_reward is not None and episode.reward == best_reward
            if calls:
                watched.append(WatchedEpisode(logprobs, is_trained=True, is_good=is_good))

    untrained_groups = [group for group in groups if not _has_any(group, trained)]
    solved_groups = [group for group in untrained_groups if _begins_with(group, best_reward)]
    for group in solved_groups[:SOLVED_GROUPS]:
        logprobs = _present_logprobs(kept(group)[0].calls, backend, version)
        watched.append(WatchedEpisode(logprobs, is_trained=False, is_good=True))
    solved_share = len(solved_groups) / len(groups)
    return LastUpdate(backend, lr, watched, solved_share, has_advantages=bool(rewarded))


def _groups_to_watch(groups: Sequence[Group], trained: Collection[Call]) -> list[Group]:
    """Return a few of the trained groups: those that are imitated, if there are any.

    Imitating a right reply may change the model's wrong ones a great deal, and that is no harm.
    """
    demonstrations = {call for call in trained if call.end_reason == DEMONSTRATED}
    calls = demonstrations or trained
    return [group for group in groups if _has_any(group, calls)][:TRAINED_GROUPS]


def _present_logprobs(calls: Sequence[Call], backend: TrainingBackend, version: int) -> ByToken:
    """Return the sampler's log-probabilities, or the learner's if the sampler had older weights."""
    logprobs = {call: np.array(call.logprobs) for call in calls}
    stale = [call for call in calls if set(call.token_versions) != {version}]
    for call, scores in backend.forward(stale).items():
        logprobs[call] = scores[:, LOGPROB]
    return logprobs


def _has_any(group: Group, calls: Collection[Call]) -> bool:
    return any(call in calls for episode in kept(group) for call in episode.calls)


def _joined(logprobs: ByToken) -> np.ndarray:
    """Return the log-probabilities of the tokens that the model chose, end to end."""
    return np.concatenate([values[call.chosen] for call, values in logprobs.items()])


def _best_reward(groups: Sequence[Group]) -> float | None:
    """Return the batch's highest reward, or None if no reward is higher than another."""
    episodes = [episode for group in groups for episode in kept(group)]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    if not rewards or min(rewards) == max(rewards):
        return None
    return max(rewards)


def _begins_with(group: Group, reward: float | None) -> bool:
    """Say whether a group's first episode was sampled, and has that reward."""
    episodes = kept(group)
    if reward is None or not episodes:
        return False
    return episodes[0].traits.has_own_logprobs and episodes[0].reward == reward


@dataclass
class LastUpdate:
    """Measures an optimiser step on some calls, and can take part of it back."""

    backend: TrainingBackend
    lr: float
    watched: Sequence[WatchedEpisode] = ()
    solved_share: float = 0.0
    has_advantages: bool = False
    # The latest measurement, if there was one, and whether any of the step was taken back.
    moved: float | None = None
    was_shortened: bool = False

    @property
    def imitates(self) -> bool:
        """Say whether any of the measured calls is a demonstration."""
        return any(call.end_reason == DEMONSTRATED for call in self._calls())

    @property
    def had_room(self) -> bool:
        """Say whether the policy was unsure enough of the trained calls to show a movement."""
        # A KL term alone has next to no gradient near its reference, whatever the rate.
        if not self.has_advantages:
            return False
        trained = [episode for episode in self.watched if episode.is_trained]
        return has_room([_joined(episode.logprobs) for episode in trained])

    def measure(self) -> float:
        """Return how far the episodes have moved, where about 1 is usual."""
        scores = self.backend.forward(self._calls())
        replies = []
        for episode in self.watched:
            after = {call: scores[call][:, LOGPROB] for call in episode.logprobs}
            before = _joined(episode.logprobs)
            replies.append(MovedReply(before, _joined(after), episode.is_trained, episode.is_good))
        self.moved = movement(replies)
        return self.moved

    def _calls(self) -> list[Call]:
        return [call for episode in self.watched for call in episode.logprobs]

    def shorten(self, share: float) -> None:
        """Make the weights what they would be after a step with that share of the rate."""
        self.backend.redo_step(self.lr, share * self.lr)
        self.lr *= share
        self.was_shortened = True
