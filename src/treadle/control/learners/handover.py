"""Jump-start RL (Uchendu et al., 2023): a guide plays the start of each episode, and less once the policy keeps up."""

from collections.abc import Sequence

import torch
from torch import nn

from treadle.control.networks.heads import ALL_THE_WAY
from treadle.runtime.groups import Group

LEVELS = 10  # from the guide's whole episode down to none of it
EPISODES = 3  # that a level is judged by
TOLERANCE = 0.1  # of the guide's mean return, or its standard deviation if that is more


class Handover(nn.Module):
    level: torch.Tensor  # at 0 the guide plays alone, which sets the bar
    heard: torch.Tensor  # episodes at this level
    since: torch.Tensor  # the first version at this level
    recent: torch.Tensor  # [2, EPISODES]: returns and lengths
    bar: torch.Tensor  # the return to keep up with
    horizon: torch.Tensor  # steps in the guide's own episodes

    def __init__(self) -> None:
        super().__init__()
        for name in ("level", "heard", "since", "bar", "horizon"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("recent", torch.zeros(2, EPISODES))

    def observe(self, groups: Sequence[Group], step: int) -> float:
        """Returns the steps that the guide plays from now on."""
        for episode in (
            e
            for group in groups
            if group.oldest_version >= self.since
            for e in group.payload.episodes
        ):
            self.recent[:, int(self.heard) % EPISODES] = torch.tensor(
                [episode.reward, episode.length]
            )
            self.heard += 1
        returns, lengths = self.recent
        if self.heard >= EPISODES and self.level == 0:
            self.bar.copy_(
                returns.mean() - torch.maximum(TOLERANCE * returns.mean().abs(), returns.std())
            )
            self.horizon.copy_(lengths.mean())
        if self.heard >= EPISODES and self.level < LEVELS and returns.mean() >= self.bar:
            self.level += 1
            self.heard.zero_()
            self.since.fill_(step)
        return (
            float((self.horizon * (1 - self.level / LEVELS)).floor()) if self.level else ALL_THE_WAY
        )
