"""A ring of the latest transitions."""

from typing import NamedTuple

import numpy as np
import torch

from treadle.algorithms.returns import n_step
from treadle.control.fragments import Fragment
from treadle.control.networks.inputs import Tensors
from treadle.control.spaces import MASK, Team, select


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
        reached = {key: values[1:].clone() for key, values in fragment.observations.items()}
        for key, values in reached.items():
            values[tuple(fragment.ends.T)] = fragment.finals[key]
        if MASK in reached:  # a last observation need allow nothing, and after a time limit its value counts
            reached[MASK] |= ~reached[MASK].any(-1, keepdim=True)
        discounts = gamma ** counts[taken].float() * ~fragment.terminated[last]
        observations = select(fragment.observations, taken)
        return cls(observations, fragment.actions[taken], sums[taken], discounts, select(reached, last))

    def columns(self) -> dict[str, torch.Tensor]:
        named = {"actions": self.actions, "rewards": self.rewards, "discounts": self.discounts}
        named |= {f"now/{key}": values for key, values in self.observations.items()}
        return named | {f"next/{key}": values for key, values in self.next_observations.items()}

    def rows(self, index: torch.Tensor, device: torch.device) -> "Transitions":
        def take(values: torch.Tensor) -> torch.Tensor:
            return values.index_select(0, index).to(device)

        now, after = ({key: take(x) for key, x in own.items()} for own in (self.observations, self.next_observations))
        return Transitions(now, take(self.actions), take(self.rewards), take(self.discounts), after)


class Replay:
    """In main memory, whose pages cost nothing until they are filled."""

    def __init__(self, team: Team, capacity: int) -> None:
        def column(shape: tuple[int, ...], dtype: str = "float32") -> torch.Tensor:
            return torch.from_numpy(np.empty((capacity, *shape), dtype))  # torch fills them in deterministic runs

        def observations() -> Tensors:
            parts = {key: column(part.shape, part.dtype) for key, part in (team.observations | team.privileged).items()}
            return parts | ({MASK: column((sum(team.actions.choices),), "bool")} if team.masked else {})

        actions = column((team.actions.size,), "int64" if team.actions.kind == "choice" else "float32")
        self.ring = Transitions(observations(), actions, column(()), column(()), observations())
        self.capacity, self.added = capacity, 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions) -> None:
        count, ring = len(transitions.rewards), self.ring.columns()
        places = torch.arange(self.added, self.added + count)[-self.capacity :] % self.capacity
        for name, values in transitions.columns().items():
            ring[name][places] = values[-self.capacity :].cpu()
        self.added += count


def bytes_of_a_transition(team: Team) -> int:
    return sum(column.nbytes for column in Replay(team, 1).ring.columns().values())
