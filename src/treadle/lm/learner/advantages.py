"""What each sampled token counts for. It is decided before packing, so that packing cannot change the gradient."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from treadle.algorithms.advantages import ADVANTAGES, gated, turn_advantages
from treadle.algorithms.aggregations import AGGREGATIONS
from treadle.errors import RunFailed
from treadle.lm.learner.loss import one_for_each
from treadle.lm.learner.packing import ByToken, by_call
from treadle.lm.methods import Method
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call, Trajectory, kept
from treadle.runtime.groups import Group

BY_EPISODE, BY_TOKEN = (
    ("rewards", "lengths", "groups"),
    ("token_rewards", "values", "episodes"),
)  # for an advantage
BY_GROUP = ("lengths", "max_tokens")  # for an aggregation

ValueFn = Callable[[ByToken], ByToken]  # from the reward that was still to come, to its prediction


class AdvantageEstimator:
    def __init__(self, settings: LearnerSettings, max_tokens: int) -> None:
        self._settings, self._max_tokens, options = (
            settings.credit,
            max_tokens,
            settings.method_options,
        )
        self.advantage = Method.choose(
            "advantage", settings.advantage, ADVANTAGES, BY_EPISODE + BY_TOKEN, options
        )
        self.aggregation = Method.choose(
            "aggregation", settings.aggregation, AGGREGATIONS, BY_GROUP, options
        )
        self.episode_advantages: dict[Call, float] = {}  # by the episode's first call
        self.needs_values = "values" in self.advantage.inputs
        self._is_by_token = not self.advantage.inputs.isdisjoint(BY_TOKEN)
        self.spans_groups = self._is_by_token or "groups" in self.advantage.inputs

    def needs_whole_batch(self, groups: Sequence[Group]) -> bool:
        is_mix = any(episode.task for group in groups for episode in kept(group))
        return self.spans_groups or is_mix or bool(self._settings.duration_cap)

    def advantages(self, groups: Sequence[Group], critique: ValueFn | None = None) -> ByToken:
        """Of the calls that have a loss."""
        episodes = [episode for group in groups for episode in kept(group)]
        if any(
            len(c.logprobs) != len(c.tokens) and not c.is_foreign
            for own in episodes
            for c in own.calls
        ):
            raise RunFailed(
                "The engine returned tokens without their log-probabilities, which training needs."
            )
        advantages: ByToken = {}
        for episode in episodes:
            if (given := episode.given_advantage) is not None:
                self.episode_advantages[episode.calls[0]] = given
                advantages |= {call: np.full(len(call.tokens), given) for call in episode.calls}
        compared = defaultdict[str | int, list[list[Trajectory]]](
            list
        )  # by role, or each group by itself
        for number, group in enumerate(groups):
            if own := [episode for episode in kept(group) if episode.given_advantage is None]:
                compared[own[0].calls[0].role if self.spans_groups else number].append(own)
        for together in compared.values():
            advantages |= (
                self._by_token(together, critique)
                if self._is_by_token
                else self._by_episode(together)
            )
        trained = [episode for episode in episodes if not episode.masked]
        advantages = _scaled_by_task(
            {call: advantages[call] for e in trained for call in e.calls}, trained
        )
        return (
            _by_duration(advantages, trained, cap)
            if (cap := self._settings.duration_cap)
            else advantages
        )

    def _by_episode(self, groups: list[list[Trajectory]]) -> ByToken:
        episodes, settings = [episode for group in groups for episode in group], self._settings
        inputs, by_turn = self._inputs(groups), list[list[float]]()
        for rewards in map(self._turn_rewards, groups):
            own = turn_advantages(rewards, settings.turn_discount) * (settings.turns == "advantage")
            by_turn += (settings.turn_weight * own).tolist()
        advantages, by_outcome = ByToken(), self._ask(inputs, len(episodes), "episode")
        for episode, advantage, turns in zip(episodes, by_outcome, by_turn, strict=True):
            self.episode_advantages[episode.calls[0]] = float(advantage)
            for call, more in zip(episode.calls, turns, strict=False):
                advantages[call] = np.full(len(call.tokens), advantage + more)
        return advantages

    def _by_token(self, groups: list[list[Trajectory]], critique: ValueFn | None) -> ByToken:
        """Only tokens that the model chose are steps, so observations and forced tokens are skipped."""
        episodes, rewards, returns = (
            [episode for group in groups for episode in group],
            ByToken(),
            ByToken(),
        )
        for episode in episodes:
            own = self._token_rewards(episode)
            rewards |= _spread(own, episode.calls)
            returns |= _spread(own[::-1].cumsum()[::-1], episode.calls)
        inputs = self._inputs(groups)
        inputs["episodes"] = torch.repeat_interleave(inputs["lengths"].long())
        inputs["token_rewards"] = _gathered(rewards)
        if self.needs_values:
            assert critique
            inputs["values"] = _gathered(critique(returns))
        advantages = _spread(self._ask(inputs, len(inputs["episodes"]), "token"), list(rewards))
        for episode in episodes:
            self.episode_advantages[episode.calls[0]] = (
                _gathered({call: advantages[call] for call in episode.calls})
                .mean()
                .nan_to_num()
                .item()
            )
        return advantages

    def _inputs(self, groups: list[list[Trajectory]]) -> dict[str, torch.Tensor]:
        episodes = [episode for group in groups for episode in group]
        rewards = _tensor([(episode.reward or 0) + episode.shaping for episode in episodes])
        if self._settings.turns == "sum":
            rewards += self._settings.turn_weight * self._turn_rewards(episodes).nansum(1)
        numbers = torch.tensor([number for number, group in enumerate(groups) for _ in group])
        return {
            "rewards": rewards,
            "lengths": _tensor([_length(e.calls) for e in episodes]),
            "groups": numbers,
        }

    def _ask(self, inputs: Mapping[str, torch.Tensor], count: int, what: str) -> np.ndarray:
        return (
            _finite(self.advantage, self.advantage(inputs), count, what) if count else np.empty(0)
        )

    def _turn_rewards(self, episodes: list[Trajectory]) -> torch.Tensor:
        """[episodes, turns], NaN where there is none."""
        rewards = torch.full(
            (len(episodes), max(len(e.calls) for e in episodes)), math.nan, dtype=torch.float64
        )
        for row, episode in enumerate(episodes):
            for index, turn in episode.turns.items():
                if turn.reward is not None:
                    rewards[row, index] = turn.reward
        gate, outcomes = self._settings.gate, _tensor([episode.reward or 0 for episode in episodes])
        return rewards if gate is None else gated(rewards, outcomes, gate)

    def _token_rewards(self, episode: Trajectory) -> np.ndarray:
        """For each chosen token: a turn's reward stands on its last, and the episode's on the very last."""
        ends = np.cumsum([sum(call.chosen) for call in episode.calls])
        rewards = np.zeros(ends[-1] + 1)  # the first place takes what comes before any
        np.add.at(
            rewards,
            ends,
            self._settings.turn_weight * self._turn_rewards([episode])[0].nan_to_num().numpy(),
        )
        rewards[-1] += (episode.reward or 0) + episode.shaping
        return rewards[1:]

    def weights(self, group: Group, advantages: ByToken) -> tuple[dict[Call, float], float]:
        """Of the tokens of each call that has an advantage, and the group's share of the denominator."""
        episodes = [
            [call for call in episode.calls if call in advantages] for episode in kept(group)
        ]
        if not (episodes := [calls for calls in episodes if _length(calls)]):
            return {}, 0.0
        result = self.aggregation(
            {"lengths": _tensor(list(map(_length, episodes))), "max_tokens": self._max_tokens}
        )
        if not (
            isinstance(result, tuple)
            and len(result) == 2
            and 0 < torch.as_tensor(result[1]).sum() < math.inf
        ):
            raise self.aggregation.fault(
                "must return the episodes' weights, and a positive share of the denominator."
            )
        weights, share = (
            _finite(self.aggregation, result[0], len(episodes), "episode").tolist(),
            float(result[1]),
        )
        return {
            call: own for calls, own in zip(episodes, weights, strict=True) for call in calls
        }, share


def _tensor(values: Sequence[float] | np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _length(calls: Sequence[Call]) -> int:
    return sum(len(call.tokens) - len(call.forced) for call in calls)


def _finite(method: Method, result: Any, count: int, what: str) -> np.ndarray:
    if not (values := one_for_each(method, result, count, what)).isfinite().all():
        raise method.fault("gave a value that is not finite. Does it divide by a spread of zero?")
    return values.detach().double().numpy()


def _gathered(values: ByToken) -> torch.Tensor:
    return _tensor(np.concatenate([own[call.chosen] for call, own in values.items()]))


def _spread(chosen: np.ndarray, calls: Sequence[Call]) -> ByToken:
    """The reverse of `_gathered`."""
    whole = np.zeros(sum(len(call.tokens) for call in calls))
    whole[np.concatenate([call.chosen for call in calls])] = chosen
    return by_call(whole, calls)


def _scaled_by_task(advantages: ByToken, episodes: list[Trajectory]) -> ByToken:
    """Each task's tokens get advantages of size 1 (after AgentRL). They are not shifted, so that ties stay at zero."""
    by_task, scaled = defaultdict[str, list[Call]](list), dict(advantages)
    for episode in episodes:
        if episode.task and episode.given_advantage is None:
            by_task[episode.task] += episode.calls
    for calls in by_task.values():
        if size := math.sqrt(
            np.square(np.concatenate([advantages[call] for call in calls])).mean()
        ):
            scaled |= {call: advantages[call] / size for call in calls}
    return scaled


def _by_duration(advantages: ByToken, episodes: list[Trajectory], cap: float) -> ByToken:
    """Slow actions count for more, against asynchronous sampling's liking for quick ones (arXiv 2509.01684)."""
    seconds = {
        episode.calls[index]: turn.seconds
        for episode in episodes
        for index, turn in episode.turns.items()
    }
    if not any(seconds.values()):
        return advantages
    mean = fmean(seconds.values())
    return {
        call: own * min(seconds.get(call, mean) / mean, cap) for call, own in advantages.items()
    }
