"""Held-out scores that cannot rise because hard rows dropped out.

Training leaves out an episode that has no reward. An evaluation must not, or a model whose wrong answers crash the
reward would score full marks. There such an episode counts as 0, or as the lowest reward seen if that is less.
"""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from treadle.runtime.groups import Metrics

Rewards = Sequence[
    Sequence[float | None]
]  # for each row, each episode's reward, or None if it was excluded

LOWEST = "lowest_reward"


def lowest_reward(rewards: Rewards) -> float:
    """Return what an excluded episode counts as."""
    return min([0.0, *(reward for row in rewards for reward in row if reward is not None)])


def filled(rewards: Rewards, lowest: float) -> list[list[float]]:
    """Give every row its full number of rewards, with `lowest` for each that is missing."""
    samples = max(1, *map(len, rewards))
    scored = [[reward for reward in row if reward is not None] for row in rewards]
    return [row + [lowest] * (samples - len(row)) for row in scored]


def counting_excluded(metrics: Metrics, rewards: Rewards, lowest_before: float = 0.0) -> Metrics:
    """Turn one set's figures, which are means over its scored episodes, into means over all of its episodes.

    `lowest_before` is the lowest reward of the run's earlier evaluations, which may have scored the rows that are
    missing now.
    """
    lowest = min(lowest_before, lowest_reward(rewards))
    if lowest < 0:
        metrics = metrics | {LOWEST: lowest}
    every_reward = [reward for row in filled(rewards, lowest) for reward in row]
    scored = sum(reward is not None for row in rewards for reward in row)
    if scored == len(every_reward):
        return metrics
    metrics = metrics | {"excluded": len(every_reward) - scored}
    if not scored:
        return metrics
    share = scored / len(every_reward)
    parts = {
        key: min(value, share * value)  # as if the others had scored 0, unless that would flatter
        for key, value in metrics.items()
        if re.fullmatch("reward/.+|(task|role)/.+/reward", key) and value is not None
    }
    return metrics | parts | {"reward": fmean(every_reward), "scored_reward": metrics["reward"]}


def evaluation_metrics(sets: Mapping[str, tuple[Metrics, Rewards]], previous: Metrics) -> Metrics:
    """Name the figures of a run's evaluation, given each set's own and the run's `previous` evaluation.

    One set's are `eval_KEY`. Several sets' are `eval/NAME/KEY`, and `eval_reward` is the mean of the sets.
    A set of training rows counts in that mean only if there is no other, and `eval_trained_rows` then says so.
    """
    named: Metrics = {}
    means = []
    held_out = [name for name, (metrics, _) in sets.items() if not metrics.get("trained_rows")]
    if not held_out:
        named["eval_trained_rows"] = sum(metrics["trained_rows"] for metrics, _ in sets.values())
    for name, (metrics, rewards) in sets.items():
        prefix = "eval_" if len(sets) == 1 else f"eval/{name}/"
        counted = counting_excluded(metrics, rewards, previous.get(prefix + LOWEST, 0.0))
        named |= {prefix + key: value for key, value in counted.items()}
        if name in held_out or not held_out:
            means.append(counted["reward"])
    return {"eval_reward": None if None in means else fmean(means)} | named
