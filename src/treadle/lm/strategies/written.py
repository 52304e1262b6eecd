"""What `answers` and `trim` share: groups that hold written replies beside the sampled ones.

A task's `AnswerUse` gives its groups to at most one of the two.
"""

from collections.abc import Sequence

from treadle.lm.trajectory import Origin, Trajectory


def samples_of(episodes: Sequence[Trajectory]) -> list[Trajectory]:
    """Return the episodes that the model has sampled, and that have a reward."""
    return [episode for episode in episodes if episode.traits.is_rollout and episode.is_scored]


def written_of(episodes: Sequence[Trajectory]) -> list[Trajectory]:
    """Return the episodes that were written for the model to imitate."""
    return [episode for episode in episodes if episode.origin == Origin.SUPERVISED]


def imitate_alone(episodes: Sequence[Trajectory]) -> None:
    """Give a group's samples no loss if it has a written reply.

    Imitation takes probability from every other reply, so the samples have nothing to add.
    """
    samples = samples_of(episodes)
    for written in written_of(episodes):
        # Other groups' advantages are in the reward's units. In a mix they are scaled to about 1.
        if samples and not written.task:
            worst = min(episode.reward or 0 for episode in samples)
            written.given_advantage = max(0.0, (written.reward or 0) - worst)
        for episode in samples:
            episode.masked = True
