"""The replay buffer, and the transitions that it holds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from treadle.algorithms.returns import n_step
from treadle.control.fragments import Fragment
from treadle.control.networks.inputs import Tensors
from treadle.control.spaces import MASK, Team, select

CORRECTIONS_SHARE = 0.25  # of the capacity, kept on top of it


class Transitions(NamedTuple):
    """Rows whose value target is `rewards + discounts * value(next_observations)`."""

    observations: Tensors
    actions: torch.Tensor  # [rows, dimensions]
    rewards: torch.Tensor  # [rows]: the discounted sum of up to n rewards
    discounts: torch.Tensor  # [rows]: gamma to the power of their duration, or 0 if it terminated
    next_observations: Tensors

    @classmethod
    def of(cls, fragment: Fragment, gamma: float, n: int) -> "Transitions":
        """Return an n-step transition for each valid step of a fragment."""
        durations = fragment.durations
        reward_sums, reward_counts = n_step(fragment.rewards, fragment.goes_on, gamma, n, durations)
        steps, slots = fragment.valid.nonzero(as_tuple=True)
        counts = reward_counts[steps, slots]
        last_steps = steps + counts - 1
        spans = counts.float()
        if durations is not None:
            # Undiscounted, the same sum gives the time that these steps took together.
            spans = n_step(durations, fragment.goes_on, 1.0, n)[0][steps, slots]
        discounts = gamma**spans

        next_observations = fragment.next_observations()
        if MASK in next_observations:
            # An episode's last mask may allow nothing, but after a time limit its value counts.
            allows_nothing = ~next_observations[MASK].any(-1, keepdim=True)
            next_observations[MASK] |= allows_nothing
        return cls(
            observations=select(fragment.observations, (steps, slots)),
            actions=fragment.actions[steps, slots],
            rewards=reward_sums[steps, slots],
            discounts=discounts.masked_fill(fragment.terminated[last_steps, slots], 0),
            next_observations=select(next_observations, (last_steps, slots)),
        )

    def columns(self) -> Tensors:
        """Return every tensor, under its name in a checkpoint."""
        columns = {"actions": self.actions, "rewards": self.rewards, "discounts": self.discounts}
        columns |= {f"now/{key}": values for key, values in self.observations.items()}
        columns |= {f"next/{key}": values for key, values in self.next_observations.items()}
        return columns

    def take(self, rows: torch.Tensor, device: torch.device) -> "Transitions":
        """Return a copy of these rows on the device."""

        def gather(values: torch.Tensor) -> torch.Tensor:
            """Return one column's rows."""
            return values.index_select(0, rows).to(device)

        return Transitions(
            observations={key: gather(x) for key, x in self.observations.items()},
            actions=gather(self.actions),
            rewards=gather(self.rewards),
            discounts=gather(self.discounts),
            next_observations={key: gather(x) for key, x in self.next_observations.items()},
        )


def successors(fragment: Fragment) -> torch.Tensor:
    """Return the number of each transition's successor in its episode, or else its own."""
    numbers = fragment.valid.flatten().cumsum(0).view_as(fragment.valid) - 1
    has_successor = fragment.goes_on[:-1] & fragment.valid[1:]
    next_numbers = torch.where(has_successor, numbers[1:], numbers[:-1])
    return torch.cat([next_numbers, numbers[-1:]])[fragment.valid]


@dataclass
class Ring:
    """A range of the buffer's rows, in which new rows overwrite the oldest."""

    start: int
    capacity: int
    added: int = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def filled(self) -> slice:
        """Return the rows that hold a transition."""
        return slice(self.start, self.start + len(self))

    def allocate(self, count: int) -> torch.Tensor:
        """Return the rows for the next `count` transitions."""
        offsets = torch.arange(self.added, self.added + count) % self.capacity
        self.added += count
        return self.start + offsets


class ReplayBuffer:
    """One table in main memory, whose pages cost nothing until they are filled.

    Its rows are three rings: the log, the steps that people corrected, and the run's latest
    transitions. The first two are the demonstrations.
    """

    def __init__(self, team: Team, capacity: int, log_size: int = 0) -> None:
        corrections_size = math.ceil(capacity * CORRECTIONS_SHARE)
        self.logged = Ring(start=0, capacity=log_size)
        self.corrections = Ring(start=log_size, capacity=corrections_size)
        self.latest = Ring(start=log_size + corrections_size, capacity=capacity)

        action_dtype = "int64" if team.actions.kind == "choice" else "float32"
        self.table = Transitions(
            observations=self._observation_columns(team),
            actions=self._column((team.actions.size,), action_dtype),
            rewards=self._column(),
            discounts=self._column(),
            next_observations=self._observation_columns(team),
        )
        # How many rows further on the episode's next transition is, or 0 if it is not here.
        self.next_offsets = self._column(dtype="int64")
        # These serve algorithms that sample by priority. A new row gets the top priority.
        self.priorities = self._column()
        self.top_priority = torch.ones(())

    def _column(self, shape: tuple[int, ...] = (), dtype: str = "float32") -> torch.Tensor:
        rows = self.latest.start + self.latest.capacity
        # In a deterministic run `torch.empty` would fill the pages.
        return torch.from_numpy(np.empty((rows, *shape), dtype))

    def _observation_columns(self, team: Team) -> Tensors:
        columns = {key: self._column(part.shape, part.dtype) for key, part in team.parts.items()}
        if team.masked:
            columns[MASK] = self._column((sum(team.actions.choices),), "bool")
        return columns

    @property
    def demonstrations(self) -> int:
        """Return how many of the table's first rows are demonstrations."""
        return len(self.logged) + len(self.corrections)

    def columns(self) -> Tensors:
        """Return every column, under its name in a checkpoint."""
        return self.table.columns() | {"onward": self.next_offsets, "priorities": self.priorities}

    def add(
        self, ring: Ring, transitions: Transitions, successors: torch.Tensor | None = None
    ) -> None:
        """Write transitions into a ring. If there are more than it holds, the last are kept."""
        rows = ring.allocate(len(transitions.rewards))
        next_offsets = torch.zeros_like(rows)
        if successors is not None:
            next_offsets = rows[successors.cpu()] - rows

        kept = slice(-ring.capacity, None)
        columns = self.table.columns()
        for name, values in transitions.columns().items():
            columns[name][rows[kept]] = values[kept].cpu()
        self.next_offsets[rows[kept]] = next_offsets[kept]
        self.priorities[rows] = self.top_priority


def bytes_of_a_transition(team: Team) -> int:
    """Return the memory that one row of the team's replay buffer takes."""
    columns = ReplayBuffer(team, capacity=1).columns()
    return sum(column[0].nbytes for column in columns.values())
