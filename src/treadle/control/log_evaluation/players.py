"""Asks a policy or a user's controller for its actions, in the model and along the log."""

from collections.abc import Mapping

import numpy as np
import torch

from treadle.control.acting import ActingPolicy, ActingPolicyFactory, Controller
from treadle.control.envs.steps import Step
from treadle.control.log_evaluation.rows import ActionsAlongLog, Coding, LogRows, State
from treadle.control.spaces import Arrays, count_slots, select

PROBED_ROWS = 200


class Player:
    """Plays one trial in each slot, with a policy whose memory is empty at first."""

    def __init__(self, make_policy: ActingPolicyFactory, coding: Coding) -> None:
        self._make_policy = make_policy
        self._coding = coding
        self._policy: ActingPolicy | None = None

    def __call__(self, state: State) -> torch.Tensor:
        """Return the encoded actions for the next state of each slot."""
        return self.act(self._coding.decode_observations(state.observations))

    def act(
        self,
        observations: Arrays,
        wanted: np.ndarray | None = None,
        taken: Mapping[int, np.ndarray] | None = None,
    ) -> torch.Tensor:
        """Return the encoded actions for the next observations, as far as they are `wanted`.

        `taken` has, by slot, what was done in place of the policy's last action.
        """
        if self._policy is None:
            self._policy = self._make_policy(observations)
        else:
            self._policy.observe(_step_to(observations, taken or {}))
        return self._coding.encode_actions(self._policy.act(wanted))


def _step_to(observations: Arrays, taken: Mapping[int, np.ndarray]) -> Step:
    nowhere = np.zeros(count_slots(observations), bool)
    return Step(
        observations=observations,
        rewards=np.zeros(len(nowhere)),
        valid=~nowhere,
        ended=nowhere,
        terminated=nowhere,
        final_observations=None,
        overrides=taken,
    )


def shares_its_memory(make_policy: ActingPolicyFactory, observations: Arrays) -> bool:
    """Return whether a policy that starts afresh answers otherwise than it did the first time."""
    probed = select(observations, slice(PROBED_ROWS))
    return not np.array_equal(make_policy(probed).act(), make_policy(probed).act())


def has_own_memory(make_policy: ActingPolicyFactory, log: LogRows, actions: torch.Tensor) -> bool:
    """Return whether it is a controller whose `actions` along the log depend on earlier rows."""
    rows = log.held_out[:: len(log.held_out) // PROBED_ROWS + 1]
    fresh = make_policy(select(log.raw_observations, rows.numpy()))
    if not isinstance(fresh, Controller):
        return False
    return not torch.equal(log.coding.encode_actions(fresh.act()), actions[rows])


def actions_along_log(make_policy: ActingPolicyFactory, log: LogRows) -> ActionsAlongLog:
    """Return what the policy would do at each row, and at the observation that the row led to.

    It is shown each stretch in order, so that one with a memory has something to remember.
    """
    stretches = [*log.split.training, *log.split.held_out]
    firsts = np.array([stretch.start for stretch in stretches])
    lengths = np.array([len(stretch) for stretch in stretches])
    player = Player(make_policy, log.coding)
    actions = torch.zeros_like(log.actions)
    next_actions = torch.zeros_like(log.actions)

    actions[firsts] = player.act(select(log.raw_observations, firsts))
    for step in range(lengths.max()):
        rows = firsts + np.minimum(step, lengths - 1)
        is_within = step < lengths
        taken = dict(enumerate(log.raw_actions[rows].reshape(len(rows), -1)))
        chosen = player.act(select(log.raw_next_observations, rows), is_within, taken)
        next_actions[rows[is_within]] = chosen[torch.from_numpy(is_within)]
        has_next_row = step + 1 < lengths
        actions[rows[has_next_row] + 1] = chosen[torch.from_numpy(has_next_row)]
    return ActionsAlongLog(actions, next_actions)
