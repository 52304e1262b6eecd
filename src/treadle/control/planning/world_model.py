"""Predicts what an action leads to, and what it is worth, from a latent state."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, silu

from treadle.control.networks.inputs import MAX_DEVIATIONS
from treadle.control.networks.mlp import MLP, NormalisedMLP
from treadle.control.planning.states import StateLayout

MIN_CHANGE = 1e-3  # standard deviations a step, for a number that hardly ever changes
# Errors above this count by their size, and not by their square. Otherwise a few impacts, which no
# smooth function fits, would spoil the fit of all other steps.
SMALL_ERROR = 0.1  # usual changes
VALUE_SCALE = 10.0  # usual rewards for an output of 1, so that values are soon within reach


class SmoothMLP(MLP):
    """An MLP without kinks, which follows a machine's physics better between the points it saw."""

    def activate(self, values: torch.Tensor) -> torch.Tensor:
        """Apply the SiLU function."""
        return silu(values)


class Outcome(NamedTuple):
    """What the model expects of some steps. Each tensor is [batch]."""

    rewards: torch.Tensor  # in units of a usual reward
    goes_on: torch.Tensor  # 0 where the episode terminates, and otherwise 1


class ModelErrors(NamedTuple):
    """How wrong the model is about some real steps. Each tensor is [batch]."""

    states: torch.Tensor  # in units of a usual change
    rewards: torch.Tensor  # squared, in units of the rewards' root mean square
    terminations: torch.Tensor  # the cross-entropy


class WorldModel(nn.Module):
    """Predicts the next state, the reward, and whether the episode terminates.

    The dynamics have a network of their own, so they can be learned without rewards, and outlast a
    change of task. The networks' outputs are scaled to about 1, whatever the length of a step.
    """

    usual_change: torch.Tensor  # [layout.present]: the root mean square of a step's change
    reward_spread: torch.Tensor  # the root mean square of the rewards, in usual rewards

    def __init__(self, layout: StateLayout, action_width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self._layout = layout
        self.dynamics = SmoothMLP([layout.width + action_width, *hidden, layout.present])
        # Rewards need less capacity than dynamics, and planning spends its time on both.
        narrow = [max(1, width // 2) for width in hidden]
        self.outcomes = SmoothMLP([2 * layout.present + action_width, *narrow, 2])
        self.register_buffer("usual_change", torch.ones(layout.present))
        self.register_buffer("reward_spread", torch.ones(()))

    def next_states(self, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return the states after these actions, [batch, state width]."""
        changes = self.dynamics.forward(torch.cat([states, actions], 1))
        present = self._layout.present_of(states).addcmul(changes, self.usual_change)
        present = present.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return torch.cat([present, self._layout.next_past_of(states)], 1)

    def outcome(
        self, states: torch.Tensor, actions: torch.Tensor, next_states: torch.Tensor
    ) -> Outcome:
        """Return the rewards and the terminations of these steps."""
        rewards, termination_logits = self._outcome_outputs(states, actions, next_states)
        return Outcome(rewards * self.reward_spread, (termination_logits < 0).float())

    def _outcome_outputs(
        self, states: torch.Tensor, actions: torch.Tensor, next_states: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        # Many rewards pay for progress, which is hard to read from two states that are so alike.
        changes = self.differences(next_states, states)
        inputs = torch.cat([self._layout.present_of(next_states), changes, actions], 1)
        return self.outcomes.forward(inputs).unbind(1)

    def differences(self, states: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        """Return how far states are from others, in usual changes, [batch, layout.present]."""
        present_of = self._layout.present_of
        return (present_of(states) - present_of(others)) / self.usual_change

    def errors(
        self,
        states: torch.Tensor,
        actions: torch.Tensor,
        next_states: torch.Tensor,
        real: Outcome,
        is_next_known: torch.Tensor,
    ) -> ModelErrors:
        """Compare the model's predictions with real steps.

        Where a step's next state is not known, the prediction stands in for it.
        """
        predicted = self.next_states(states, actions)
        next_states = torch.where(is_next_known[:, None], next_states, predicted.detach())
        # A learned state must not move towards its prediction, or all states would become alike.
        state_errors = self.differences(predicted, next_states.detach())
        rewards, termination_logits = self._outcome_outputs(states, actions, next_states)
        return ModelErrors(
            states=(state_errors.square() + SMALL_ERROR**2).sqrt().mean(1) - SMALL_ERROR,
            rewards=(rewards - real.rewards / self.reward_spread).square(),
            terminations=binary_cross_entropy_with_logits(
                termination_logits, 1 - real.goes_on, reduction="none"
            ),
        )

    def measure_changes(self, states: torch.Tensor, next_states: torch.Tensor) -> None:
        """Set `usual_change` from a sample of real steps."""
        changes = self._layout.present_of(next_states - states)
        self.usual_change.copy_(changes.square().mean(0).sqrt().clamp(min=MIN_CHANGE))


class LatentCritic(nn.Module):
    """Two estimates of Q for the model's states, in units of a usual reward."""

    def __init__(self, state_width: int, action_width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.body = NormalisedMLP([state_width + action_width, *hidden, 1], twins=True)

    def forward(self, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return values, [2, batch]."""
        inputs = torch.cat([states, actions], 1).expand(2, -1, -1)
        return VALUE_SCALE * self.body.forward(inputs).squeeze(2)
