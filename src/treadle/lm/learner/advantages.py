"""Turns rewards into what each sampled token counts for: its advantage, and its weight in the sum.

Both are decided before packing, so that packing cannot change the gradient. The formulas are in
`treadle.algorithms.advantages` and `treadle.algorithms.aggregations`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.algorithms.advantages import ADVANTAGES, gated, turn_advantages
from treadle.algorithms.aggregations import AGGREGATIONS
from treadle.errors import RunFailed
from treadle.lm.learner.loss import one_for_each
from treadle.lm.learner.packing import ByToken, by_call
from treadle.lm.methods import Method, enabled_extensions
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call, Trajectory, kept
from treadle.runtime.groups import Group

# What an advantage function can ask for, by episode and by token, and what an aggregation can.
BY_EPISODE = ("rewards", "lengths", "groups")
BY_TOKEN = ("token_rewards", "values", "episodes")
BY_GROUP = ("lengths", "max_tokens")

# A critic: it is given the reward that was still to come at each token, and returns its prediction.
ValueFn = Callable[[ByToken], ByToken]
# Rescales the advantages of a whole batch, given the episodes that have a loss.
AdvantageTransform = Callable[[ByToken, Sequence[Trajectory]], ByToken]


class Advantages(NamedTuple):
    """The advantages of some groups' episodes."""

    # For each call that has a loss, float64 [its tokens].
    by_token: ByToken
    # One number for each episode, for logs and strategies. The key is the episode's first call.
    by_episode: dict[Call, float]


class AdvantageEstimator:
    """Applies the advantage function and the aggregation that the settings name."""

    def __init__(self, settings: LearnerSettings, max_tokens: int) -> None:
        self._credit = settings.credit
        self._max_tokens = max_tokens
        choose = partial(Method.choose, options=settings.method_options)
        self.advantage = choose("advantage", settings.advantage, ADVANTAGES, BY_EPISODE + BY_TOKEN)
        self.aggregation = choose("aggregation", settings.aggregation, AGGREGATIONS, BY_GROUP)
        self._transforms: list[AdvantageTransform]
        self._transforms = enabled_extensions("advantage_transform", settings)
        self.needs_values = "values" in self.advantage.inputs
        self._is_by_token = not self.advantage.inputs.isdisjoint(BY_TOKEN)
        self._spans_groups = self._is_by_token or "groups" in self.advantage.inputs

    def needs_whole_batch(self, groups: Sequence[Group]) -> bool:
        """Return whether these groups' advantages depend on the rest of their batch."""
        is_task_mix = any(episode.task for episode in _episodes_of(groups))
        return self._spans_groups or is_task_mix or bool(self._transforms)

    def advantages(self, groups: Sequence[Group], value_fn: ValueFn | None = None) -> Advantages:
        """Return the advantages of the groups' episodes. Each group must have a single role."""
        episodes = _episodes_of(groups)
        _check_logprobs(episodes)

        result = _given_advantages(episodes)
        for compared in self._compared_together(groups):
            if self._is_by_token:
                estimated = self._estimate_by_token(compared, value_fn)
            else:
                estimated = self._estimate_by_episode(compared)
            result.by_token.update(estimated.by_token)
            result.by_episode.update(estimated.by_episode)

        # A masked episode has counted for the others' baseline, and has no loss itself.
        trained = [episode for episode in episodes if not episode.masked]
        by_token = {call: result.by_token[call] for episode in trained for call in episode.calls}
        for transform in (_scale_by_task, *self._transforms):
            by_token = transform(by_token, trained)
        return Advantages(by_token, result.by_episode)

    def weights(self, group: Group, advantages: ByToken) -> tuple[dict[Call, float], float]:
        """Return the weight of each call's tokens, and the group's share of the denominator.

        Only the calls that are in `advantages` count.
        """
        calls_by_episode = []
        for episode in kept(group):
            calls = [call for call in episode.calls if call in advantages]
            if _chosen_count(calls):
                calls_by_episode.append(calls)
        if not calls_by_episode:
            return {}, 0.0

        lengths = _float64([_chosen_count(calls) for calls in calls_by_episode])
        result = self.aggregation({"lengths": lengths, "max_tokens": self._max_tokens})
        if not _is_weights_and_share(result):
            raise self.aggregation.fault(
                "must return the episodes' weights, and a positive share of the denominator."
            )
        episode_weights, share = result
        episode_weights = _checked(self.aggregation, episode_weights, len(lengths), "episode")
        weights: dict[Call, float] = {}
        for calls, weight in zip(calls_by_episode, episode_weights.tolist(), strict=True):
            weights |= dict.fromkeys(calls, weight)
        return weights, float(share)

    def _compared_together(self, groups: Sequence[Group]) -> list[list[list[Trajectory]]]:
        """Return what each call of the advantage function sees: one group, or all of one role's."""
        together: dict[str | int, list[list[Trajectory]]] = defaultdict(list)
        for index, group in enumerate(groups):
            episodes = [episode for episode in kept(group) if episode.given_advantage is None]
            if not episodes:
                continue
            role = episodes[0].calls[0].role
            together[role if self._spans_groups else index].append(episodes)
        return list(together.values())

    def _estimate_by_episode(self, groups: list[list[Trajectory]]) -> Advantages:
        """Give every token its episode's advantage, plus its turn's if replies have rewards."""
        episodes = [episode for group in groups for episode in group]
        result = self.advantage(self._episode_inputs(groups))
        outcomes = _checked(self.advantage, result, len(episodes), "episode")
        turns_by_episode = [turns for group in groups for turns in self._turn_advantages(group)]

        advantages = Advantages({}, {})
        for episode, outcome, turns in zip(episodes, outcomes, turns_by_episode, strict=True):
            advantages.by_episode[episode.calls[0]] = float(outcome)
            for index, call in enumerate(episode.calls):
                advantages.by_token[call] = np.full(len(call.tokens), outcome + turns[index])
        return advantages

    def _episode_inputs(self, groups: list[list[Trajectory]]) -> dict[str, torch.Tensor]:
        """Return the tensors that `BY_EPISODE` names, each [episodes]."""
        episodes = [episode for group in groups for episode in group]
        rewards = _float64([_shaped_reward(episode) for episode in episodes])
        if self._credit.turns == "sum":
            rewards += self._credit.turn_weight * self._turn_rewards(episodes).nansum(1)
        lengths = _float64([_chosen_count(episode.calls) for episode in episodes])
        group_numbers = torch.repeat_interleave(torch.tensor([len(group) for group in groups]))
        return {"rewards": rewards, "lengths": lengths, "groups": group_numbers}

    def _turn_advantages(self, episodes: list[Trajectory]) -> list[list[float]]:
        """Return [episodes, turns]: what replies' own rewards add to one group's advantages."""
        rewards = self._turn_rewards(episodes)
        if self._credit.turns == "sum" or rewards.isnan().all():
            return torch.zeros_like(rewards).tolist()
        advantages = turn_advantages(rewards, self._credit.turn_discount)
        return (self._credit.turn_weight * advantages).tolist()

    def _turn_rewards(self, episodes: list[Trajectory]) -> torch.Tensor:
        """Return replies' own rewards [episodes, turns], with NaN where there is none."""
        most_turns = max(len(episode.calls) for episode in episodes)
        rewards = torch.full((len(episodes), most_turns), math.nan, dtype=torch.float64)
        for row, episode in enumerate(episodes):
            for index, turn in episode.turns.items():
                if turn.reward is not None:
                    rewards[row, index] = turn.reward
        if self._credit.gate is None:
            return rewards
        outcomes = _float64([episode.reward or 0 for episode in episodes])
        return gated(rewards, outcomes, self._credit.gate)

    def _estimate_by_token(
        self, groups: list[list[Trajectory]], value_fn: ValueFn | None
    ) -> Advantages:
        """Treat each token that the model chose as a step. Other tokens are skipped."""
        episodes = [episode for group in groups for episode in group]
        calls = [call for episode in episodes for call in episode.calls]
        rewards = [self._token_rewards(episode) for episode in episodes]

        inputs = self._episode_inputs(groups)
        inputs["episodes"] = torch.repeat_interleave(inputs["lengths"].long())
        inputs["token_rewards"] = _float64(np.concatenate(rewards))
        if self.needs_values:
            assert value_fn is not None
            returns = np.concatenate([_sums_to_the_end(values) for values in rewards])
            inputs["values"] = _gather_chosen(value_fn(_scatter_chosen(returns, calls)), calls)

        count = len(inputs["episodes"])
        flat_advantages = np.empty(0)
        if count:
            flat_advantages = _checked(self.advantage, self.advantage(inputs), count, "token")
        by_token = _scatter_chosen(flat_advantages, calls)
        by_episode = {}
        for episode in episodes:
            mean = _gather_chosen(by_token, episode.calls).mean()
            # The mean is NaN for an episode whose tokens were all forced.
            by_episode[episode.calls[0]] = mean.nan_to_num().item()
        return Advantages(by_token, by_episode)

    def _token_rewards(self, episode: Trajectory) -> np.ndarray:
        """Return [chosen tokens]. A turn's reward is on its last, and the episode's at the end."""
        turn_rewards = self._turn_rewards([episode])[0].nan_to_num().numpy()
        turn_ends = np.cumsum([sum(call.chosen) for call in episode.calls])
        # An extra first place takes any reward that comes before the first chosen token.
        rewards = np.zeros(turn_ends[-1] + 1)
        np.add.at(rewards, turn_ends, self._credit.turn_weight * turn_rewards)
        rewards[-1] += _shaped_reward(episode)
        return rewards[1:]


def _episodes_of(groups: Sequence[Group]) -> list[Trajectory]:
    return [episode for group in groups for episode in kept(group)]


def _check_logprobs(episodes: Sequence[Trajectory]) -> None:
    sampled_here = [episode for episode in episodes if episode.traits.has_own_logprobs]
    calls = [call for episode in sampled_here for call in episode.calls]
    if any(len(call.logprobs) != len(call.tokens) for call in calls):
        raise RunFailed(
            "The engine returned tokens without their log-probabilities, which training needs."
        )


def _given_advantages(episodes: Sequence[Trajectory]) -> Advantages:
    """Return the advantages that episodes came with, for want of a group to be compared with."""
    given = Advantages({}, {})
    for episode in episodes:
        if episode.given_advantage is None:
            continue
        given.by_episode[episode.calls[0]] = episode.given_advantage
        for call in episode.calls:
            given.by_token[call] = np.full(len(call.tokens), episode.given_advantage)
    return given


def _scale_by_task(advantages: ByToken, episodes: Sequence[Trajectory]) -> ByToken:
    """In a mix of tasks, scale each task's advantages to a root mean square of 1 (after AgentRL).

    They are not shifted, so that ties stay at zero.
    """
    calls_by_task: dict[str, list[Call]] = defaultdict(list)
    for episode in episodes:
        if episode.task and episode.given_advantage is None:
            calls_by_task[episode.task] += episode.calls
    scaled = dict(advantages)
    for calls in calls_by_task.values():
        values = np.concatenate([advantages[call] for call in calls])
        root_mean_square = math.sqrt(np.square(values).mean())
        if root_mean_square:
            scaled |= {call: advantages[call] / root_mean_square for call in calls}
    return scaled


def _shaped_reward(episode: Trajectory) -> float:
    return (episode.reward or 0) + episode.shaping


def _chosen_count(calls: Sequence[Call]) -> int:
    return sum(len(call.tokens) - len(call.forced) for call in calls)


def _float64(values: Sequence[float] | np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _sums_to_the_end(values: np.ndarray) -> np.ndarray:
    return values[::-1].cumsum()[::-1]


def _gather_chosen(values: ByToken, calls: Sequence[Call]) -> torch.Tensor:
    """Return the values of the calls' chosen tokens, end to end."""
    return _float64(np.concatenate([values[call][call.chosen] for call in calls]))


def _scatter_chosen(values: np.ndarray, calls: Sequence[Call]) -> ByToken:
    """Undo `_gather_chosen`. Forced tokens get zeros."""
    is_chosen = np.concatenate([call.chosen for call in calls])
    all_values = np.zeros(len(is_chosen))
    all_values[is_chosen] = values
    return by_call(all_values, calls)


def _is_weights_and_share(result: Any) -> bool:
    if not isinstance(result, tuple) or len(result) != 2:
        return False
    _, share = result
    return bool(0 < torch.as_tensor(share).sum() < math.inf)


def _checked(method: Method, result: Any, count: int, unit: str) -> np.ndarray:
    """Return a function's result as float64 [count]. Raise RunFailed unless it is finite."""
    values = one_for_each(method, result, count, unit)
    if not values.isfinite().all():
        raise method.fault("gave a value that is not finite. Does it divide by a spread of zero?")
    return values.detach().double().numpy()
