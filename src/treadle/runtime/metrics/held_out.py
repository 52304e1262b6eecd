"""Held-out scores that cannot rise because hard rows dropped out.

Training leaves out an episode that has no reward. An evaluation must not, or a model whose wrong
answers crash the reward would score full marks. There such an episode counts as 0, or as the lowest
reward seen if that is less.
"""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from treadle.runtime.groups import Metrics

# [rows, episodes of a row]. An episode that was excluded has None.
Rewards = Sequence[Sequence[float | None]]

LOWEST_REWARD = "lowest_reward"  # the metric that says what excluded episodes counted as
PARTIAL_REWARD = re.compile("reward/.+|(task|role)/.+/reward")  # of one function, task or role


def lowest_reward(rewards: Rewards) -> float:
    """Return what an excluded episode counts as."""
    lowest = 0.0
    for row in rewards:
        lowest = min([lowest, *_scored(row)])
    return lowest


def fill_missing_rewards(rewards: Rewards, lowest: float) -> list[list[float]]:
    """Give every row its full number of rewards, with `lowest` for each that is missing."""
    episodes_per_row = max(1, *map(len, rewards))
    full_rows = []
    for row in rewards:
        scored = _scored(row)
        missing = episodes_per_row - len(scored)
        full_rows.append(scored + [lowest] * missing)
    return full_rows


def include_excluded_episodes(
    metrics: Metrics, rewards: Rewards, lowest_before: float = 0.0
) -> Metrics:
    """Turn one set's means over its scored episodes into means over all of its episodes.

    `lowest_before` is the lowest reward of the run's earlier evaluations, which may have scored the
    rows that are missing in this one.
    """
    counted = dict(metrics)
    lowest = min(lowest_before, lowest_reward(rewards))
    if lowest < 0:
        counted[LOWEST_REWARD] = lowest

    all_rewards = []
    for row in fill_missing_rewards(rewards, lowest):
        all_rewards.extend(row)
    scored_count = sum(len(_scored(row)) for row in rewards)
    if scored_count == len(all_rewards):
        return counted
    counted["excluded"] = len(all_rewards) - scored_count
    if scored_count == 0:
        return counted

    scored_share = scored_count / len(all_rewards)
    for key, value in metrics.items():
        if PARTIAL_REWARD.fullmatch(key) and value is not None:
            # The excluded episodes count as 0 here, unless that would raise a negative mean.
            counted[key] = min(value, scored_share * value)
    counted["reward"] = fmean(all_rewards)
    counted["scored_reward"] = metrics["reward"]
    return counted


def evaluation_metrics(sets: Mapping[str, tuple[Metrics, Rewards]], previous: Metrics) -> Metrics:
    """Return an evaluation's metrics, given those of each set and the run's `previous` evaluation.

    A single set's keys are `eval_KEY`. With several sets they are `eval/NAME/KEY`, and
    `eval_reward` is the mean of the sets. A set of training rows counts in that mean only if there
    is no other, and `eval_trained_rows` then says so.
    """
    trained_rows = {name: metrics.get("trained_rows", 0) for name, (metrics, _) in sets.items()}
    has_only_trained_rows = all(trained_rows.values())
    evaluation: Metrics = {}
    if has_only_trained_rows:
        evaluation["eval_trained_rows"] = sum(trained_rows.values())

    set_means = []
    for name, (metrics, rewards) in sets.items():
        prefix = key_prefix(name, len(sets))
        lowest_before = previous.get(prefix + LOWEST_REWARD, 0.0)
        counted = include_excluded_episodes(metrics, rewards, lowest_before)
        for key, value in counted.items():
            evaluation[prefix + key] = value
        if has_only_trained_rows or not trained_rows[name]:
            set_means.append(counted["reward"])

    mean = None if None in set_means else fmean(set_means)
    return {"eval_reward": mean, **evaluation}


def key_prefix(name: str, set_count: int) -> str:
    """Return what the keys of a set's metrics begin with, in a run with that many sets."""
    if set_count == 1:
        return "eval_"
    return f"eval/{name}/"


def _scored(row: Sequence[float | None]) -> list[float]:
    return [reward for reward in row if reward is not None]
