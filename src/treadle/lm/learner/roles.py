"""Splits a group by role, because each role's rewards are compared only with its own (Dr. MAS)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from treadle.lm.trajectory import Trajectory, trajectories
from treadle.runtime.groups import Group


def split_by_role(groups: Iterable[Group], policy: str) -> list[Group]:
    """Return one group for each role that `policy` played in each of the groups.

    A group without roles is returned as it is. The others hold copies of the episodes, cut down to
    the role's calls, with the role's reward. The calls themselves are shared, and not copied.
    """
    parts: list[Group] = []
    for group in groups:
        if not has_roles(trajectories(group)):
            parts.append(group)
            continue
        episodes_by_role: dict[str, list[Trajectory]] = defaultdict(list)
        for episode in trajectories(group):
            for role, indices in call_indices_by_role(episode, policy).items():
                episodes_by_role[role].append(_part_of(episode, role, indices))
        for role in sorted(episodes_by_role):
            parts.append(replace(group, payload=episodes_by_role[role]))
    return parts


def has_roles(episodes: Sequence[Trajectory]) -> bool:
    """Return whether any of the episodes names a role or a policy."""
    calls = [call for episode in episodes for call in episode.calls]
    has_named_call = any(call.role or call.policy for call in calls)
    return has_named_call or any(episode.role_rewards for episode in episodes)


def call_indices_by_role(episode: Trajectory, policy: str) -> dict[str, list[int]]:
    """Return where in `episode.calls` the policy played each of its roles."""
    indices: dict[str, list[int]] = defaultdict(list)
    for index, call in enumerate(episode.calls):
        if call.policy == policy:
            indices[call.role].append(index)
    return indices


def _part_of(episode: Trajectory, role: str, indices: list[int]) -> Trajectory:
    calls = [episode.calls[index] for index in indices]
    turns = {
        new_index: episode.turns[old_index]
        for new_index, old_index in enumerate(indices)
        if old_index in episode.turns
    }
    return replace(episode, calls=calls, turns=turns, reward=episode.reward_of(role))
