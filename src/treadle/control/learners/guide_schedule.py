"""Jump-start RL (Uchendu et al., 2023), in which a guide plays the start of each episode."""

from collections.abc import Sequence

import torch
from torch import nn

from treadle.control.networks.heads import WHOLE_EPISODE
from treadle.runtime.groups import Group

# The guide's part shrinks in this many levels, from its whole episode down to nothing.
LEVELS = 10
# A level is judged by this many episodes.
EPISODES = 3
# Returns may fall short by this share of the guide's mean, or by its deviation if that is more.
TOLERANCE = 0.1


class GuideSchedule(nn.Module):
    """Shortens the guide's part by a level whenever the returns keep up with the guide's own."""

    level: torch.Tensor  # at 0 the guide plays alone, which sets `bar` and `horizon`
    heard: torch.Tensor  # the number of episodes at this level
    since: torch.Tensor  # the first version at this level
    recent: torch.Tensor  # [2, EPISODES]: the latest episodes' returns and lengths
    bar: torch.Tensor  # the return to keep up with
    horizon: torch.Tensor  # steps in the guide's own episodes

    def __init__(self) -> None:
        super().__init__()
        for name in ("level", "heard", "since", "bar", "horizon"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("recent", torch.zeros(2, EPISODES))

    def observe(self, groups: Sequence[Group], step: int) -> None:
        """Note a training step's episodes, and go to the next level if they were good enough."""
        for group in groups:
            if group.oldest_version < self.since:
                continue
            for episode in group.payload.episodes:
                column = int(self.heard) % EPISODES
                self.recent[:, column] = torch.tensor([episode.reward, episode.length])
                self.heard += 1
        if self.heard < EPISODES:
            return

        returns, lengths = self.recent
        if self.level == 0:
            tolerance = torch.maximum(TOLERANCE * returns.mean().abs(), returns.std())
            self.bar.copy_(returns.mean() - tolerance)
            self.horizon.copy_(lengths.mean())
        if self.level < LEVELS and returns.mean() >= self.bar:
            self.level += 1
            self.heard.zero_()
            self.since.fill_(step)

    @property
    def guided_steps(self) -> float:
        """Return the steps that the guide is to play at the start of each episode."""
        if self.level == 0:
            return WHOLE_EPISODE
        return float((self.horizon * (1 - self.level / LEVELS)).floor())
