"""Plays many episodes of catalogues' tasks in one task process, so that each loads only once."""

import time
from contextlib import closing, contextmanager

import scripted

from treadle.gateway.episodes import listen
from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.runtime.groups import Lease, Work
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import RewardSettings


@contextmanager
def player():
    """Gives `play(task, row, replies, **task_options)`, which returns the episode's trajectory.

    Its `contexts` are the texts that the model read.
    """

    async def any_task(episode, row):
        from treadle.tasks.catalogues.table import load_task

        return await load_task(row["task"])(episode, Row(row["row"]), **row["options"])

    def play(task, row, replies, max_calls=8, **options):
        sampler = scripted.sampler(replies, max_calls=max_calls, max_tokens=1000)
        splits = {"train": Split(1, Sampling())}
        worker = LanguageWorker(sampler, code, splits, seed=0, total_steps=1, max_calls=max_calls)
        example = Example("here", Row({"task": task, "row": row, "options": options}))
        worker.start(Lease(0, Work("train", 0, 0), 0, 0, example=example))
        deadline = time.monotonic() + 900
        while not (groups := worker.poll()):
            assert time.monotonic() < deadline
        trajectory = groups[0].payload[0]
        trajectory.contexts = sampler.engine.contexts
        return trajectory

    settings = RewardSettings(task=any_task, processes=1, timeout=600)
    with closing(UserCode(settings, listen=listen)) as code:
        yield play
