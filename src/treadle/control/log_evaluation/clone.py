"""The logging controller without its noise, as far as the log shows it."""

import torch

from treadle.control.log_evaluation.regression import Regression
from treadle.control.log_evaluation.rows import ActionsAlongLog, LogRows, State

# In standard deviations of the logged actions. A smaller difference is no other action.
NOTICEABLE = 0.02
# A clone misses less than this share of a controller's actions. More than that is noise.
MOST_MISSED = 0.1
# In standard deviations of the logged actions. A clone's usual miss is larger only in a noisy log.
PLAINLY_NOISY = 0.1
# A rare action is unexpected only beyond this many times the members' disagreement.
DOUBT = 8


class Clone:
    """Predicts the usual logged action in a state.

    Noise that was added to explore lowers a log's return. A policy that only drops that noise is no
    improvement, so policies are compared with this clone.
    """

    def __init__(self, log: LogRows, history: int, generator: torch.Generator) -> None:
        self._log = log
        self._history = history
        self._has_choices = log.coding.team.actions.kind == "choice"
        inputs = log.state(log.training, history).features()
        # The median passes over spells in manual and random actions. The mean of one-hot choices
        # is their probability.
        self._regression = Regression(
            inputs, log.actions[log.training], generator, robust=not self._has_choices
        )

    def __call__(self, state: State) -> torch.Tensor:
        """Return encoded actions, [rows, action size]."""
        if not self._history:
            return self._nearest_actions(self._regression(state.observations).mean(0))
        return self._nearest_actions(self._regression(state.features()).mean(0))

    def actions_along_log(self) -> ActionsAlongLog:
        """Return its actions at each row in use, and at the state that the row led to."""
        log = self._log
        rows = torch.cat([log.training, log.held_out])
        state = log.state(rows, self._history)
        actions = torch.zeros_like(log.actions)
        next_actions = torch.zeros_like(log.actions)
        actions[rows] = self(state)
        next_actions[rows] = self(state.after(log.actions[rows], log.next_observations[rows]))
        return ActionsAlongLog(actions, next_actions)

    def _nearest_actions(self, outputs: torch.Tensor) -> torch.Tensor:
        coding = self._log.coding
        return coding.encode_actions(coding.decode_actions(outputs))

    def variety(self) -> float:
        """Return the share of logged actions that do not follow from the state.

        Only those show what an action does, apart from the state that it was taken in.
        """
        rows = self._log.training
        outputs = self._regression(self._log.state(rows, self._history).features())
        expected = torch.stack([self._nearest_actions(of_member) for of_member in outputs])
        actions = self._log.actions[rows]
        beyond = torch.maximum(actions - expected.amax(0), expected.amin(0) - actions)
        disagreement = expected.amax(0) - expected.amin(0)

        def share_beyond(doubt: float) -> float:
            return (beyond - doubt * disagreement > NOTICEABLE).any(1).float().mean().item()

        # Members that fit much noise disagree so widely that their disagreement would hide it.
        if (actions - expected.mean(0)).abs().amax(1).median() > PLAINLY_NOISY:
            return share_beyond(0)
        if share_beyond(1) > MOST_MISSED:
            return share_beyond(1)
        # A few misses may be spells in manual, or only the places where the controller switches.
        # The members disagree at a switch, and are sure and wrong in such a spell.
        return share_beyond(DOUBT)
