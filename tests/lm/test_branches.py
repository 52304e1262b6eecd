"""Which of a task's branches are trained on, where roles and turns have rewards of their own."""

from dataclasses import replace

import pytest
import tiny

from treadle.lm.strategies.widening import Widen
from treadle.lm.trajectory import Trajectory
from treadle.tasks.rewards.scores import Turn


def game(second_move, reward=0, roles=(1, -1), turns=(0, -1), is_branch=False):
    """Two roles move once each. The task's own reward says nothing of who has won."""
    calls = [
        replace(tiny.call([5], [6], [-0.1]), role="first"),
        replace(tiny.call([5, 6], [second_move], [-0.1]), role="second"),
    ]
    return Trajectory(
        calls,
        reward=reward,
        role_rewards=dict(zip(["first", "second"], roles, strict=True)),
        turns=dict(enumerate(map(Turn, turns))),
        is_branch=is_branch,
    )


@pytest.mark.parametrize(
    ("outcome", "is_kept"),
    [
        ({}, False),
        ({"reward": 1}, True),
        ({"roles": (-1, 1)}, True),
        ({"turns": (0, 0)}, True),
        ({"roles": (2, -2), "turns": (1, -1)}, False),
    ],
    ids=["the same", "the team gains", "its role gains", "its turn gains", "another role gains"],
)
def test_a_branch_is_kept_if_the_team_or_the_reply_that_it_changed_gains(outcome, is_kept):
    episodes = [game(7), game(7), game(8, is_branch=True, **outcome)]
    Widen().keep(None, episodes)
    assert [not episode.left_out for episode in episodes] == [True, True, is_kept]
