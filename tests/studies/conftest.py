from pathlib import Path

import pytest
from pools import without_processes

GAME = '''
import os

import gymnasium
import numpy as np


class Lever(gymnasium.Env):
    """One choice. Action 1 pays and costs, whatever is seen. `fault` makes it fail."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.steps = fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        self.steps += 1
        if self.fault == "raises" and self.steps > 20:
            raise ValueError("the valve is stuck")
        if self.fault == "crashes" and self.steps > 20:
            os._exit(3)
        return self.seen, float(action), True, False, {"cost": float(action)}
'''


@pytest.fixture
def game():
    """A control run of five steps, which learns if its rate is high enough."""
    Path("game.py").write_text(GAME)
    sizes = {"num_envs": 2, "rollout_steps": 16, "env_steps": 160, "hidden": [8]}
    return {"env": "game.py:Lever", "eval_episodes": 12, "out": "study", **sizes}


@pytest.fixture
def in_process(monkeypatch):
    without_processes(monkeypatch)
