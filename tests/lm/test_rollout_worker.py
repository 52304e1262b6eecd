"""The language worker and its samplers, around an engine that says what it is told to."""

import gc
import math
import time
import weakref
from contextlib import closing

import pytest
import scripted

from treadle.gateway.episodes import listen
from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.multi_policy import MultiPolicySampler, OnDemand
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.lm.settings import PolicySettings
from treadle.runtime.groups import STALE, TRAIN, Lease, Work
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import RewardSettings


def test_a_policy_that_was_loaded_after_the_last_refresh_gets_weights_before_its_first_step():
    def without_weights(name):
        sampler = scripted.sampler(["hi"])
        sampler.engine.version = None
        return sampler

    samplers = OnDemand(without_weights)
    sampler = MultiPolicySampler(samplers, {"late": PolicySettings()}, lambda role: "late")
    sampler.refresh_weights()
    # The learner does this, when a group from a checkpoint calls the policy.
    engine = samplers.load("late").engine

    sampler.ask(Recorder(Sampling(), "seed"), ChatRequest("go"), lambda reply: None)
    # A worker on Ray starts leases before it has any weights.
    assert engine.version is None
    sampler.step()
    assert engine.version is not None


async def talk(episode, row):
    return len((await episode.chat("go")).text)


@pytest.mark.parametrize("code", [{"reward": "exact"}, {"task": talk}], ids=["reward", "task"])
def test_an_aborted_episode_is_freed_without_the_garbage_collector(code):
    sampler = scripted.sampler(lambda context: "a long reply")
    example = Example("here", Row(), "go", "answer")
    lease = Lease(0, Work(TRAIN, 0, 0), 0, math.inf, example=example)
    with closing(UserCode(RewardSettings(inline=True, **code), listen=listen)) as user_code:
        splits = {TRAIN: Split(1, Sampling())}
        worker = LanguageWorker(sampler, user_code, splits, seed=0, total_steps=1, max_calls=1)
        worker.start(lease)
        deadline = time.monotonic() + 30
        while not sampler.unfinished():
            assert time.monotonic() < deadline
            worker.poll()
        recorder = weakref.ref(sampler.unfinished()[0][0])

        gc.disable()
        try:
            worker.abort(lease, STALE)
            assert recorder() is None
        finally:
            gc.enable()
