"""Plays episodes of catalogues' tasks against scripted replies."""

import json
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

    Its `contexts` are the texts that the model read. All share a task process, so each loads once.
    `play.rows(task)` gives a task's rows from that process too.
    """

    async def any_task(episode, row):
        from treadle.tasks.catalogues.table import load_task, with_catalogue_rows

        if row["row"] is None:
            settings = RewardSettings(task=row["task"], task_options=row["options"])
            rows = with_catalogue_rows("catalogue:all", settings, held_out=False)
            episode.log(rows=json.dumps(rows))
            return len((await episode.chat("An episode needs a call.")).text)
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

    def rows(task, **options):
        episode = play(task, None, ["Here it is."], **options)
        assert episode.failure is None
        return json.loads(episode.logged["rows"])

    play.rows = rows
    settings = RewardSettings(task=any_task, processes=1, timeout=600)
    with closing(UserCode(settings, listen=listen)) as code:
        yield play


def play_rows(sampler, rows, split="train", **settings):
    """Return one episode for each row, in the rows' order."""
    with closing(UserCode(RewardSettings(**{"processes": 1} | settings))) as code:
        splits = {split: Split(1, Sampling())}
        worker = LanguageWorker(sampler, code, splits, seed=0, total_steps=1, max_calls=100)
        for index, row in enumerate(rows):
            example = Example("here", Row(row))
            worker.start(Lease(index, Work(split, index, 0), 0, 0, example=example))
        groups = []
        deadline = time.monotonic() + 300
        while len(groups) < len(rows):
            groups += worker.poll()
            assert time.monotonic() < deadline
    return [group.payload[0] for group in sorted(groups, key=lambda group: group.lease.id)]


def outcomes(episodes):
    """Return each episode's reward, or else the reason for which it was excluded."""
    return [episode.failure.reason if episode.failure else episode.reward for episode in episodes]


def shown(episode):
    """Return what the model was told in an episode."""
    return [message["content"] for message in episode.messages if message["role"] != "assistant"]


def brief_run(model, task):
    """Return the settings of a run that takes a moment."""
    return {
        "model": model,
        "task": task,
        "steps": 1,
        "prompts_per_step": 2,
        "group_size": 2,
        "max_tokens": 3,
        "holdout": 6,
        "inline": True,
        "out": "run",
    }
