"""Turns language groups into a step's metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

from treadle.lm.rollout.extras import CALL_EXTRAS
from treadle.lm.trajectory import UNNAMED, Call, Trajectory, scored, trajectories
from treadle.runtime.groups import STALE, TRAIN, Group, Metrics


def metrics(groups: list[Group]) -> Metrics:
    """Return the metrics of a step's groups, or of an evaluation's.

    Rewards are those of the episodes that were sampled without help and not as a retry, whether or
    not they were kept.
    """
    episodes = [episode for group in groups for episode in scored(group)]
    rollouts = [episode for episode in episodes if episode.traits.is_rollout]
    unbiased = [episode for episode in rollouts if episode.measures_policy]
    # A branch's first tokens were chosen for it, so it says nothing of how the policy samples.
    samples = [episode for episode in rollouts if not episode.is_branch]
    # A supervised step has no rollouts, so it reports the lengths of its transcripts.
    measured = samples or episodes
    calls = _calls_of(measured)

    result = _reward_metrics(unbiased) | _role_metrics(unbiased)
    result["completion_tokens"] = _mean(episode.tokens for episode in measured)
    result["truncated"] = _truncated_share(calls)
    if len(calls) > len(measured):
        result["truncated_episodes"] = _mean(episode.is_truncated for episode in measured)
    result["entropy"] = _mean(value for call in _calls_of(samples) for value in call.neg_logprobs)
    if any(episode.turns for episode in samples):
        result["calls"] = len(calls) / len(samples)
    result["episodes"] = len(rollouts or episodes)
    if any(group.lease.work.split == TRAIN for group in groups):
        result |= _strategy_metrics(episodes, rollouts)
        result["rollouts"] = _count_rollouts(groups)
        result |= _row_reward(groups)
    return result | _exclusion_metrics(groups)


def truncated_episodes(line: Metrics) -> float | None:
    """Return the share of a step's episodes in which any reply was cut off."""
    # Where each episode has one call, the share of the calls is that of the episodes.
    return line.get("truncated_episodes", line.get("truncated"))


def same_reply_share(groups: list[Group]) -> float:
    """Return the share of the rows whose first episode has the commonest replies."""
    replies: Counter[tuple[tuple[int, ...], ...]] = Counter()
    for group in groups:
        for episode in scored(group)[:1]:
            calls = [call for call in episode.calls if not call.is_frozen]
            replies[tuple(tuple(call.tokens) for call in calls)] += 1
    return max(replies.values(), default=0) / len(groups)


def _row_reward(groups: list[Group]) -> Metrics:
    """Return the mean of the rows' mean rewards, unless all rows have equally many episodes.

    A strategy may give hard rows more episodes, and then `reward` is lower than the policy's score.
    """
    by_row = []
    for group in groups:
        measured = [episode for episode in scored(group) if episode.measures_policy]
        rewards = [episode.reward for episode in measured if episode.reward is not None]
        if rewards:
            by_row.append(rewards)
    if len({len(rewards) for rewards in by_row}) < 2:
        return {}
    return {"row_reward": fmean(map(fmean, by_row))}


def held_out_rewards(groups: list[Group]) -> list[list[float | None]]:
    """Return each row's rewards, with None for each episode that was excluded or cut short."""
    rows = []
    for group in groups:
        rewards = [episode.reward for episode in scored(group)]
        missing = len(trajectories(group)) - len(rewards)
        rows.append(rewards + [None] * missing)
    return rows


def _reward_metrics(episodes: list[Trajectory]) -> Metrics:
    """Return the mean reward: in all, by task, by turn and by part, and what was logged."""
    values: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.task and episode.reward is not None:
            values[f"task/{episode.task}/reward"].append(episode.reward)
        turn_rewards = [turn.reward for turn in episode.turns.values() if turn.reward is not None]
        if turn_rewards:
            values["turn_reward"].append(sum(turn_rewards))
        for name, part in episode.parts.items():
            values[f"reward/{name}"].append(part)
        for name, logged in episode.logged.items():
            if isinstance(logged, float):
                values[f"log/{name}"].append(logged)

    reward = _mean(episode.reward for episode in episodes if episode.reward is not None)
    return {"reward": reward} | {key: fmean(numbers) for key, numbers in values.items()}


def _role_metrics(episodes: list[Trajectory]) -> Metrics:
    """Return each role's reward and use, unless no call has a role."""
    roles = sorted({role for episode in episodes for role in episode.roles})
    if not any(roles):
        return {}
    result: Metrics = {}
    all_calls = _calls_of(episodes)
    for role in roles:
        calls = [call for call in all_calls if call.role == role]
        # A role may have a reward and no call, as when it wins a game before its first move.
        rewards = [
            episode.reward_of(role)
            for episode in episodes
            if role in episode.roles or role in episode.role_rewards
        ]
        prefix = f"role/{role or UNNAMED}"
        result[f"{prefix}/reward"] = _mean(reward for reward in rewards if reward is not None)
        result[f"{prefix}/calls"] = len(calls) / len(episodes)
        result[f"{prefix}/tokens"] = fmean(len(call.tokens) for call in calls)
        result[f"{prefix}/truncated"] = _truncated_share(calls)
    return result


def _strategy_metrics(episodes: list[Trajectory], rollouts: list[Trajectory]) -> Metrics:
    """Return what strategies have made of a step. A metric that would be zero is left out."""
    # A written reply that was scored and rejected has had no part in the step.
    used = [episode for episode in episodes if episode.traits.is_rollout or not episode.left_out]
    origins = [episode.traits.metric for episode in used]
    occasional: Metrics = dict(Counter(metric for metric in origins if metric))
    untrained = [episode for episode in rollouts if episode.left_out or episode.masked]
    occasional["left_out"] = len(untrained)
    occasional |= _metrics_of_extras(rollouts)
    samples = [episode for episode in rollouts if not episode.is_branch]
    occasional["branches"] = len(rollouts) - len(samples)
    occasional["temperature"] = _mean(episode.calls[0].temperature for episode in samples)
    result = {key: value for key, value in occasional.items() if value}

    hinted_rewards = [episode.reward or 0 for episode in rollouts if episode.hinted]
    if hinted_rewards:
        result["hinted"] = len(hinted_rewards)
        result["hinted_reward"] = fmean(hinted_rewards)
    return result


def _metrics_of_extras(rollouts: list[Trajectory]) -> Metrics:
    result: Metrics = {}
    for name in sorted({name for call in _calls_of(rollouts) for name in call.extras}):
        metrics_of = CALL_EXTRAS[name].metrics
        if metrics_of is not None:
            result |= metrics_of(rollouts)
    return result


def _count_rollouts(groups: list[Group]) -> int:
    """Count all episodes that were sampled, also those that were then excluded or dropped."""
    episodes = [episode for group in groups for episode in trajectories(group)]
    return len([episode for episode in episodes if episode.traits.is_rollout])


def _exclusion_metrics(groups: list[Group]) -> Metrics:
    """Count the excluded episodes by reason. Stale groups are counted as dropped instead."""
    counts: Counter[str] = Counter()
    for group in groups:
        for episode in trajectories(group):
            if episode.failure and episode.failure.reason != STALE:
                counts[f"excluded/{episode.failure.reason}"] += 1
    return {"excluded": counts.total(), **counts}


def _calls_of(episodes: list[Trajectory]) -> list[Call]:
    return [call for episode in episodes for call in episode.calls]


def _truncated_share(calls: list[Call]) -> float | None:
    return _mean(call.end_reason == "truncated" for call in calls)


def _mean(values: Iterable[float]) -> float | None:
    numbers = list(values)
    if not numbers:
        return None
    return fmean(numbers)
