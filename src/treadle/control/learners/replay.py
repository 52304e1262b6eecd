"""The transitions that replay learns from."""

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
    """The target of each is `rewards + discounts * value(next_observations)`."""

    observations: Tensors
    actions: torch.Tensor
    rewards: torch.Tensor
    discounts: torch.Tensor
    next_observations: Tensors

    @classmethod
    def of(cls, fragment: Fragment, gamma: float, n: int) -> "Transitions":
        sums, counts = n_step(fragment.rewards, fragment.goes_on, gamma, n)
        steps, lanes = taken = fragment.valid.nonzero(as_tuple=True)
        last = steps + counts[taken] - 1, lanes
        reached = fragment.reached()
        if (
            MASK in reached
        ):  # a last observation need allow nothing, and after a time limit its value counts
            reached[MASK] |= ~reached[MASK].any(-1, keepdim=True)
        discounts = gamma ** counts[taken].float() * ~fragment.terminated[last]
        observations = select(fragment.observations, taken)
        return cls(
            observations, fragment.actions[taken], sums[taken], discounts, select(reached, last)
        )

    def columns(self) -> dict[str, torch.Tensor]:
        named = {"actions": self.actions, "rewards": self.rewards, "discounts": self.discounts}
        named |= {f"now/{key}": values for key, values in self.observations.items()}
        return named | {f"next/{key}": values for key, values in self.next_observations.items()}

    def rows(self, index: torch.Tensor, device: torch.device) -> "Transitions":
        def take(values: torch.Tensor) -> torch.Tensor:
            return values.index_select(0, index).to(device)

        now, after = (
            {key: take(x) for key, x in own.items()}
            for own in (self.observations, self.next_observations)
        )
        return Transitions(now, take(self.actions), take(self.rewards), take(self.discounts), after)


def successors(fragment: Fragment) -> torch.Tensor:
    """For each of its transitions, the number of the next one in the episode, or its own if that is not there."""
    numbers = fragment.valid.flatten().cumsum(0).view_as(fragment.valid) - 1
    later = torch.where(fragment.goes_on[:-1] & fragment.valid[1:], numbers[1:], numbers[:-1])
    return torch.cat([later, numbers[-1:]])[fragment.valid]


@dataclass
class Ring:
    """Rows that are overwritten in turn."""

    start: int
    capacity: int
    added: int = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def filled(self) -> slice:
        return slice(self.start, self.start + len(self))

    def claim(self, count: int) -> torch.Tensor:
        self.added += count
        return self.start + torch.arange(self.added - count, self.added) % self.capacity


class Replay:
    """One table in main memory, whose pages cost nothing until they are filled. Its rows are the log, then what
    people corrected, then the run's latest transitions. The first two are the demonstrations.
    """

    def __init__(self, team: Team, capacity: int, logged: int = 0) -> None:
        self.logged, self.corrections = (
            Ring(0, logged),
            Ring(logged, math.ceil(capacity * CORRECTIONS_SHARE)),
        )
        self.latest = Ring(logged + self.corrections.capacity, capacity)

        def column(shape: tuple[int, ...], dtype: str = "float32") -> torch.Tensor:
            rows = self.latest.start + capacity
            return torch.from_numpy(
                np.empty((rows, *shape), dtype)
            )  # torch fills them in deterministic runs

        def observations() -> Tensors:
            parts = {key: column(part.shape, part.dtype) for key, part in team.parts.items()}
            return parts | (
                {MASK: column((sum(team.actions.choices),), "bool")} if team.masked else {}
            )

        actions = column(
            (team.actions.size,), "int64" if team.actions.kind == "choice" else "float32"
        )
        self.table = Transitions(observations(), actions, column(()), column(()), observations())
        self.onward = column(
            (), "int64"
        )  # rows to the episode's next transition; 0 if that is not here
        self.priorities, self.top_priority = column(()), torch.ones(())  # which new rows get

    @property
    def demonstrations(self) -> int:
        return len(self.logged) + len(self.corrections)

    def columns(self) -> dict[str, torch.Tensor]:
        return self.table.columns() | {"onward": self.onward, "priorities": self.priorities}

    def add(
        self, ring: Ring, transitions: Transitions, successors: torch.Tensor | None = None
    ) -> None:
        places, last = ring.claim(len(transitions.rewards)), slice(-ring.capacity, None)
        onward = (
            torch.zeros_like(places) if successors is None else places[successors.cpu()] - places
        )
        columns = self.columns()
        for name, values in (transitions.columns() | {"onward": onward}).items():
            columns[name][places[last]] = values[last].cpu()
        self.priorities[places] = self.top_priority


def bytes_of_a_transition(team: Team) -> int:
    return sum(column[0].nbytes for column in Replay(team, 1).columns().values())
