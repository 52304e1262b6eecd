"""Rolls rows out with the worker of training. A row starts when any other has ended."""

import itertools
import math
from typing import NamedTuple

from treadle.config.rollouts import RolloutSettings
from treadle.domains.language.rollouts.records import EpisodeRecords
from treadle.domains.language.rollouts.rows import RolloutInputs, RolloutRow
from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.exchanges import ExchangeWorker
from treadle.lm.rollout.sampler import Sampler
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.rollout.worker import CANCELLED, Split
from treadle.runtime.groups import TRAIN, Group, Lease, Work
from treadle.tasks.data.episode_format import RolloutEpisode

# This bounds the memory. Two rows are always let in, so that one cannot hold up all others.
EPISODES_AT_ONCE = 256
FEWEST_ROWS_AT_ONCE = 2


class EndedRow(NamedTuple):
    """A row whose episodes have all ended."""

    group: Group
    episodes: list[RolloutEpisode]


class RolloutRunner:
    """Holds the rows that are under way."""

    def __init__(
        self,
        sampler: Sampler,
        inputs: RolloutInputs,
        settings: RolloutSettings,
        records: EpisodeRecords,
    ) -> None:
        sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
        self._worker = ExchangeWorker(
            sampler,
            inputs.code,
            {TRAIN: Split(settings.samples, sampling)},
            seed=settings.seed,
            total_steps=inputs.recipe.steps or 1,
            max_calls=inputs.recipe.max_calls,
        )
        self._worker.refresh_weights()
        self._records = records
        self._lease_ids = itertools.count()
        self._open: dict[Lease, RolloutRow] = {}

    @property
    def open_rows(self) -> int:
        """Return how many rows are under way."""
        return len(self._open)

    @property
    def has_room(self) -> bool:
        """Say whether another row may start."""
        episodes = sum(len(lease.note.episodes) for lease in self._open)
        return episodes < EPISODES_AT_ONCE or len(self._open) < FEWEST_ROWS_AT_ONCE

    def start(self, row: RolloutRow, samples: int, *, position: int, version: int) -> Lease:
        """Start a row's episodes. Their seeds follow from its `position` among all rows."""
        work = Work(TRAIN, position, epoch=0)
        spec = GroupSpec.of(samples)
        lease = Lease(
            next(self._lease_ids), work, version, math.inf, example=row.example, note=spec
        )
        self._open[lease] = row
        self._worker.start(lease)
        return lease

    def cancel(self, lease: Lease) -> None:
        """Stop a row's episodes, and forget them."""
        del self._open[lease]
        self._worker.abort(lease, CANCELLED)

    def poll(self) -> list[EndedRow]:
        """Work for a moment, and return the rows that have ended."""
        return [
            EndedRow(group, self._records.of(self._open.pop(group.lease), group))
            for group in self._worker.poll()
            if group.lease in self._open
        ]
