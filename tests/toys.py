"""Small environments whose right answers are known."""

import os
import time

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv


class Counting(gym.Env):
    """It shows its episode and its step. Even episodes terminate after 3 steps, and odd ones are cut off after 4."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1 if seed is None else seed % 2, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        ended, is_odd = self.time == 3 + self.episode % 2, bool(self.episode % 2)
        observation, info = (
            np.array([self.episode, self.time], np.float32),
            {"time": self.time, "name": "text"},
        )
        return (
            observation,
            10.0 * self.episode + self.time,
            ended and not is_odd,
            ended and is_odd,
            info,
        )


def counting(num_envs, mode):
    return SyncVectorEnv([Counting] * num_envs, autoreset_mode=mode)


class Constant(gym.Env):
    """A reward of 1 for ever, but for a time limit. With `trap`, episodes start in a state that loses 50."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, continuous=False, terminates=False, trap=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.terminates, self.trap = terminates, trap

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.array([-1.0 if self.trap else 1.0], np.float32), {}

    def step(self, action):
        self.time += 1
        reward, ended = (
            -5.0 if self.trap and self.time == 1 else 1.0,
            self.time == (1 if self.terminates else 4),
        )
        return np.ones(1, np.float32), reward, ended and self.terminates, ended, {}


ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([2, 4], start=[5, 0]),
    "binary": spaces.MultiBinary([1, 2]),
    "box": spaces.Box(np.array([10, -4], np.float32), np.array([20, 0], np.float32)),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,), np.float64),
    "integers": spaces.Box(0, 5, (1,), int),
}
OBSERVATION_SPACES = {
    "vector": spaces.Box(100, 101, (2, 2)),
    "choice": spaces.Discrete(4, start=2),
    "nested": spaces.Dict(
        camera=spaces.Box(0, 255, (8, 6, 3), np.uint8),
        more=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, ())]),
    ),
    "text": spaces.Dict(mission=spaces.Text(5)),
}


class Spaces(gym.Env):
    """It sees noise, takes only actions from its space, and rewards large ones."""

    def __init__(self, sees="vector", does="discrete"):
        self.observation_space, self.action_space = OBSERVATION_SPACES[sees], ACTION_SPACES[does]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), float(np.sum(action)), True, False, {}


class Masked(gym.Env):
    """Higher actions pay more, and one that is masked raises."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def __init__(self, by="info"):
        self.by = by
        if by == "method":
            self.action_masks = lambda: self.mask
        if by == "observation":
            self.observation_space = spaces.Dict(
                observation=self.observation_space, action_mask=spaces.MultiBinary(4)
            )

    def look(self):
        self.mask = self.np_random.permutation(np.array([1, 1, 0, 0], np.int8)) * (self.time < 3)
        seen, mask = np.ones(1, np.float32), {"action_mask": self.mask}
        return (
            {"observation": seen} | mask if self.by == "observation" else seen
        ), mask if self.by == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert self.mask[action]
        self.time += 1
        observation, info = self.look()
        return observation, float(action), self.time == 3, False, info


class Secret(gym.Env):
    """The reward is a number that only a privileged critic can see."""

    observation_space = spaces.Dict(public=spaces.Box(-1, 1, (1,)), secret=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {
            key: self.np_random.uniform(-1, 1, 1).astype(np.float32)
            for key in self.observation_space
        }
        return self.seen, {}

    def step(self, action):
        return self.seen, float(self.seen["secret"][0]), True, False, {}


class Recall(gym.Env):
    """A cue is shown once, and has to be named `delay` steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=2):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        ended = self.time > self.delay
        return (
            np.array([0, self.time == self.delay], np.float32),
            float(ended and action == self.cue),
            ended,
            False,
            {},
        )


class Catch(gym.Env):
    """A ball falls through a picture of 10 by 10 pixels, and a paddle has to get under it."""

    observation_space, action_space = (
        spaces.Box(0, 255, (10, 10, 3), np.uint8),
        spaces.Discrete(3, start=-1),
    )

    def look(self):
        picture = np.zeros((10, 10, 3), np.uint8)
        picture[self.row, self.column, 0] = picture[9, self.paddle, 2] = 255
        return picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(10, size=2)
        return self.look(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(9, max(0, self.paddle + action))
        return (
            self.look(),
            float(self.row == 9 and self.paddle == self.column),
            self.row == 9,
            False,
            {},
        )


class Overridden(gym.Env):
    """The reward is the action that was taken. At every other step of its three, a person takes 19."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"intervene_action": np.array([19.0])} if self.time % 2 else {}
        taken = info.get("intervene_action", action)
        return np.array([self.time], np.float32), float(taken[0]), self.time == 3, False, info


class Aim(gym.Env):
    """One shot at a target, whose exact place is a secret."""

    observation_space = spaces.Dict(blurred=spaces.Box(-2, 2, (1,)), secret=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        secret = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        self.seen = {
            "blurred": np.float32(secret + self.np_random.uniform(-0.1, 0.1)),
            "secret": secret,
        }
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(float(action[0] - self.seen["secret"][0])), True, False, {}


class Corridor(gym.Env):
    """The only reward is at its far end, and a wrong step leads back to the start."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=6):
        self.length, self.observation_space = length, spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        self.place, self.time = self.place + 1 if action == self.place % 2 else 0, self.time + 1
        arrived = self.place == self.length
        return (
            self.place,
            float(arrived),
            arrived,
            self.time == self.length + 2,
            {"furthest": self.place},
        )


def way_out(place):
    return place % 2


class Changed(gym.Wrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, action):
        return self.change(*self.env.step(action))


class Faulty(gym.Wrapper):
    """CartPole, until its step number `at`."""

    def __init__(self, fault, at=40):
        super().__init__(gym.make("CartPole-v1"))
        self.fault, self.left = fault, at

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.left -= 1
        match self.fault if self.left < 0 or self.fault in ("slow", "chance") else None:
            case "raises":
                raise ValueError("the motor burned out")
            case "sleeps":
                time.sleep(4)
            case "spins":
                while True:
                    pass
            case "exits":
                os._exit(3)
            case "nan":
                observation[2] = np.nan
            case "reward":
                reward = np.inf
            case "slow":
                time.sleep(0.003)
                rest[-1] = {"process": os.getpid()}
            case "chance":
                observation += np.random.default_rng().normal()
        return observation, reward, *rest


class Party(pettingzoo.ParallelEnv):
    """Each agent is paid for naming what it sees. `guest_1` leaves after one step, and `late` comes after two."""

    possible_agents = ("guest_0", "guest_1", "late")

    def observation_space(self, agent):
        return spaces.Discrete(3 if agent == "late" else 2)

    action_space = observation_space

    def look(self, agents):
        self.seen = {
            agent: self.generator.integers(self.observation_space(agent).n) for agent in agents
        }
        return self.seen

    def reset(self, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.default_rng(seed)
        self.agents, self.time = ["guest_0", "guest_1"], 0
        return self.look(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        rewards = {agent: float(action == self.seen[agent]) for agent, action in actions.items()}
        terminated, truncated = (
            {a: a == "guest_1" for a in actions},
            dict.fromkeys(actions, self.time == 4),
        )
        seen = self.look([*actions, *["late"] * (self.time == 2)])
        self.agents = [
            agent for agent in seen if not (terminated.get(agent) or truncated.get(agent))
        ]
        return (
            seen,
            rewards,
            terminated,
            truncated,
            {agent: {"time": self.time} for agent in actions},
        )


class Valves(gym.Env):
    """Two valves should follow a demand for six steps. It raises if one moves further than `limit`.

    With `seized`, a person throws both wide open at the third step.
    """

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(np.float32([1000, -3]), np.float32([3000, 5]))

    def __init__(self, limit=(np.inf, np.inf), seized=False, start=None):
        self.limit = limit
        self.start = start
        self.seized = seized
        self.metadata = {
            "observation_names": ["demand [kg/h]", "level [m]"],
            "action_names": ["steam [W]", "drain [mm]"],
            "initial_action": start,
        }

    def look(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.position = np.array(self.start or [1000.0, 0.0])
        return self.look(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert (abs(action - self.position) <= self.limit).all(), (action, self.position)
        self.position = action.astype(float)
        self.time += 1
        info = {}
        if self.seized and self.time == 3:
            self.position = np.array([3000.0, 5.0])
            info["intervene_action"] = self.position
        return self.look(), float(self.position[1]), False, self.time == 6, info


class Throttle(gym.Env):
    """Earns as much as its throttle is open, and costs that opening squared, in these units."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, reward_unit=1.0, cost_unit=1.0, fixed_cost=0.0):
        self.reward_unit = reward_unit
        self.cost_unit = cost_unit
        self.fixed_cost = fixed_cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        opening = float(action[0])
        info = {"cost": self.fixed_cost + self.cost_unit * opening**2}
        return np.ones(1, np.float32), self.reward_unit * opening, self.steps == 4, False, info


class Gamble(gym.Env):
    """One bet, which wins its stake four times in five, and otherwise loses twice the stake."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        payout = 1 if self.np_random.random() < 0.8 else -2
        return np.ones(1, np.float32), payout * float(action[0]), True, False, {}
