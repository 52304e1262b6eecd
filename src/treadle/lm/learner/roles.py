"""Each role is compared only with itself (Dr. MAS), so a learner sees a row as one group for each of its roles."""

from collections import defaultdict
from dataclasses import replace

from treadle.lm.trajectory import Trajectory, trajectories
from treadle.runtime.groups import Group


def by_role(group: Group, policy: str) -> list[Group]:
    """The parts share `role_advantages` and `had_loss` with the whole episode, which is how that hears of them."""
    if not any(
        call.role or call.policy or own.role_rewards
        for own in trajectories(group)
        for call in own.calls
    ):
        return [group]
    parts = defaultdict[str, list[Trajectory]](list)
    for episode in trajectories(group):
        places = defaultdict[str, list[int]](list)
        for place, call in enumerate(episode.calls):
            if call.policy == policy:
                places[call.role].append(place)
        for role, own in places.items():
            turns = {new: episode.turns[old] for new, old in enumerate(own) if old in episode.turns}
            calls = [episode.calls[place] for place in own]
            parts[role].append(
                replace(episode, calls=calls, turns=turns, reward=episode.reward_of(role))
            )
    return [replace(group, payload=parts[role]) for role in sorted(parts)]
