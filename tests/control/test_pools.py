import gymnasium
import numpy as np
import pytest

import treadle
from treadle.control.envs.factory import EnvFactory
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO


def test_a_pool_follows_the_seed_of_a_reset_and_has_gymnasiums_physics():
    envs = EnvFactory.from_settings(EnvSettings(env="envpool:CartPole-v1")).make(3)
    first, other, again = (next(iter(envs.reset(seed)[SOLO].values())) for seed in (7, 8, 7))
    assert np.array_equal(first, again)
    assert np.array_equal(first[1:], other[:2])

    steps, _ = envs.step({SOLO: np.ones(3, int)})
    reference = gymnasium.make("CartPole-v1").unwrapped
    reference.reset()
    reference.state = first[2]
    (observations,) = steps[SOLO].observations.values()
    assert observations[2] == pytest.approx(reference.step(1)[0], abs=1e-6)
    assert envs.unfinished().metrics == {}
    envs.close()


def test_a_misspelt_pool_is_named():
    with pytest.raises(
        treadle.UserError, match=r"EnvPool has no environment 'CartPol-v1'.*CartPole"
    ):
        EnvFactory.from_settings(EnvSettings(env="envpool:CartPol-v1"))


def test_an_argument_that_a_pool_lacks_is_named():
    with pytest.raises(treadle.UserError, match=r"env_args do not fit.*'gravity'"):
        EnvFactory.from_settings(EnvSettings(env="envpool:CartPole-v1", env_args={"gravity": 1}))


@pytest.mark.slow
def test_ppo_learns_in_a_pool():
    run = treadle.train(env="envpool:CartPole-v1", env_steps=40_000, eval_episodes=3, out="run")
    assert run.metrics[-1]["eval_reward"] > 200
