"""A log as standardised tensors, and the recent past that goes with each of its rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import one_hot

from treadle.control.log_evaluation.stretches import Split, next_observations, rows_of
from treadle.control.logs.log import Log
from treadle.control.spaces import Arrays, Team, select

# Of a number's size. What varies by less is float32's rounding.
RESOLUTION = 1e-6


class Standardiser:
    """Gives each column a mean of 0 and a standard deviation of 1. A constant one becomes 0."""

    def __init__(self, values: torch.Tensor) -> None:
        std, mean = torch.std_mean(values.double(), dim=0, correction=0)
        self.mean = mean.float()
        self.varies = std > RESOLUTION * mean.abs()
        self.std = torch.where(self.varies, std, 1).float()

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Return the values in standard deviations from their mean."""
        return (values - self.mean) / self.std

    def undo(self, values: torch.Tensor) -> torch.Tensor:
        """Return standardised values in their own units."""
        return self.mean + values * self.std


class Coding:
    """Converts observations and actions to flat, standardised tensors, and back."""

    def __init__(self, team: Team, observations: Arrays, actions: np.ndarray) -> None:
        """Take the scales from a log's observations, and from its actions on a head's scale."""
        self.team = team
        self._observation_scale = Standardiser(self._flatten(observations))
        self._action_scale = Standardiser(torch.tensor(actions))

    def _flatten(self, observations: Arrays) -> torch.Tensor:
        parts = [observations[key].reshape(-1, part.size) for key, part in self.team.parts.items()]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def encode_observations(self, observations: Arrays) -> torch.Tensor:
        """Return [rows, observation size]."""
        return self._observation_scale(self._flatten(observations))

    def decode_observations(self, encoded: torch.Tensor) -> Arrays:
        """Return observations as a policy takes them. Discrete ones are rounded."""
        parts = self.team.parts
        columns = self._observation_scale.undo(encoded).split([p.size for p in parts.values()], 1)
        observations = {}
        for (key, part), tensor in zip(parts.items(), columns, strict=True):
            values = tensor.numpy()
            if part.kind == "choice":
                values = values.round().clip(part.low, part.high)
            observations[key] = values.reshape(-1, *part.shape).astype(part.dtype)
        return observations

    def encode_actions(self, actions: np.ndarray) -> torch.Tensor:
        """Return actions in the environment's units as [rows, action size]. Choices are one-hot."""
        space = self.team.actions
        values = torch.from_numpy(space.from_env(actions))
        if space.kind != "choice":
            return self._action_scale(values)
        columns = zip(values.T, space.choices, strict=True)
        return torch.cat([one_hot(column, choices) for column, choices in columns], 1).float()

    def decode_actions(self, encoded: torch.Tensor) -> np.ndarray:
        """Return the nearest actions of the space, in the environment's units."""
        space = self.team.actions
        if space.kind != "choice":
            return space.for_env(self._action_scale.undo(encoded).numpy())
        choices = [scores.argmax(1) for scores in encoded.split(space.choices, 1)]
        return space.for_env(torch.stack(choices, 1).numpy())


@dataclass(frozen=True)
class State:
    """An observation with the steps before it, which a plant with dead time also answers to."""

    observations: torch.Tensor  # [rows, observation size]
    # These are [rows, history, ...], and the latest step comes first.
    past_observations: torch.Tensor
    past_actions: torch.Tensor
    is_unknown: torch.Tensor  # 1 for a step before the episode's first

    def features(self) -> torch.Tensor:
        """Return all of it as a network's input, [rows, width]."""
        changes = self.past_observations - self.observations[:, None]
        past = torch.cat([changes, self.past_actions, self.is_unknown], 2)
        return torch.cat([self.observations, past.flatten(1)], 1)

    def after(self, actions: torch.Tensor, observations: torch.Tensor) -> "State":
        """Return the state in which these actions have led to these observations."""

        def pushed(past: torch.Tensor, latest: torch.Tensor) -> torch.Tensor:
            return torch.cat([latest[:, None], past], 1)[:, :-1]

        return State(
            observations=observations,
            past_observations=pushed(self.past_observations, self.observations),
            past_actions=pushed(self.past_actions, actions),
            is_unknown=pushed(self.is_unknown, torch.zeros(len(actions), 1)),
        )


class ActionsAlongLog(NamedTuple):
    """The encoded actions that a policy would take, [rows, action size]."""

    at_rows: torch.Tensor
    after_rows: torch.Tensor  # at the observation that each row led to


class LogRows:
    """A log's transitions. Each tensor has a row for each of them."""

    def __init__(self, log: Log, split: Split) -> None:
        fragment = log.fragment
        every_row = np.arange(len(log))
        self.split = split
        # These two hold the numbers of rows.
        self.training = torch.from_numpy(rows_of(split.training))
        self.held_out = torch.from_numpy(rows_of(split.held_out))

        # Policies are shown these, so that they see the very numbers that were logged.
        self.raw_observations = select(fragment.observations, (every_row, 0))
        self.raw_next_observations = next_observations(fragment, every_row)
        self.raw_actions = log.team.actions.for_env(fragment.actions[:, 0])

        self.coding = Coding(log.team, self.raw_observations, fragment.actions[:, 0])
        self.observations = self.coding.encode_observations(self.raw_observations)
        self.next_observations = self.coding.encode_observations(self.raw_next_observations)
        self.actions = self.coding.encode_actions(self.raw_actions)
        self.rewards = torch.tensor(fragment.rewards[:, 0])
        self.terminated = torch.tensor(fragment.terminated[:, 0])
        self.durations = torch.tensor(log.durations)  # in usual steps
        # A model is told how long each step took, unless all took as long: [rows, 1 or 0].
        scale = Standardiser(self.durations[:, None])
        self.timing = scale(self.durations[:, None])[:, scale.varies]

        is_first = np.append(True, ~fragment.goes_on[:-1, 0])
        first_rows = np.maximum.accumulate(np.where(is_first, every_row, 0))
        # How many steps of its episode came before each row.
        self.ages = torch.from_numpy(every_row - first_rows)

    def state(self, rows: torch.Tensor, history: int) -> State:
        """Return the state at each of these rows, with so many steps of its past."""
        lags = torch.arange(1, history + 1)
        ages = self.ages[rows, None]
        earlier = rows[:, None] - torch.minimum(lags, ages)  # [rows, history]
        is_unknown = (lags > ages).float()[:, :, None]
        return State(
            observations=self.observations[rows],
            past_observations=self.observations[earlier],
            past_actions=self.actions[earlier] * (1 - is_unknown),
            is_unknown=is_unknown,
        )

    def with_known_outcome(self, rows: torch.Tensor) -> torch.Tensor:
        """Leave out the rows that terminated, since a table need not say what they led to."""
        return rows[~self.terminated[rows]]
