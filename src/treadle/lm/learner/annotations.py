"""What the learner tells the driver about each episode, for the episode log and the strategies.

The learner may run in other processes, on copies of the episodes. So it changes none of them, and
returns these few numbers instead.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from treadle.lm.learner.roles import call_indices_by_role, has_roles
from treadle.lm.trajectory import Call, Trajectory, trajectories
from treadle.runtime.groups import Group


class RoleAnnotation(NamedTuple):
    """How one role of one episode was trained. An episode without roles has the one role ""."""

    episode_index: int
    role: str
    advantage: float
    # For each of the role's calls, whether it went through a backward pass.
    had_loss: list[bool]


@dataclass(frozen=True)
class GroupAnnotation:
    """How a group's episodes were trained. Those that the learner left out have no entry."""

    roles: list[RoleAnnotation]

    def write_into(self, payload: list[Trajectory]) -> None:
        """Set the episodes' `advantage`, `role_advantages` and `had_loss`."""
        is_single_role = not has_roles(payload)
        for annotation in self.roles:
            episode = payload[annotation.episode_index]
            episode.role_advantages[annotation.role] = annotation.advantage
            episode.had_loss[annotation.role] = annotation.had_loss
            if is_single_role:
                episode.advantage = annotation.advantage


def annotate(
    group: Group, policy: str, episode_advantages: Mapping[Call, float], trained_calls: Set[Call]
) -> GroupAnnotation:
    """Collect a group's annotation. `episode_advantages` is keyed by each role's first call."""
    roles = []
    for episode_index, episode in enumerate(trajectories(group)):
        for role, indices in sorted(call_indices_by_role(episode, policy).items()):
            calls = [episode.calls[index] for index in indices]
            if calls[0] not in episode_advantages:
                continue
            had_loss = [call in trained_calls for call in calls]
            advantage = episode_advantages[calls[0]]
            roles.append(RoleAnnotation(episode_index, role, advantage, had_loss))
    return GroupAnnotation(roles)
