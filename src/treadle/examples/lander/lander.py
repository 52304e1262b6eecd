"""An environment to start from: a rocket that must come down gently, on little fuel."""

import gymnasium
import numpy as np

TICK = 0.1  # seconds
THRUST = 4.0  # m/s², at full throttle
SAFE_SPEED = 1.0  # m/s
CEILING = 15.0  # m


class Lander(gymnasium.Env):
    def __init__(self, gravity=1.6, render_mode=None):
        self.gravity, self.render_mode = gravity, render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / TICK}
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))  # height and speed
        self.action_space = gymnasium.spaces.Box(0, 1, (1,))  # the throttle

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # seeds self.np_random, which makes runs repeatable
        self.height, self.speed, self.ticks = (
            self.np_random.uniform(4, 10),
            self.np_random.uniform(-1, 0),
            0,
        )
        return self.observe(), {}

    def step(self, action):
        throttle = float(action[0])
        self.speed += (THRUST * throttle - self.gravity) * TICK
        self.height += self.speed * TICK
        self.ticks += 1

        landed, escaped = self.height <= 0, self.height > CEILING
        safely = landed and -self.speed < SAFE_SPEED
        reward = -0.05 * throttle + (5 + self.speed + 5 * safely if landed else -5 * escaped)
        # Terminated: nothing follows. Truncated: time ran out, and the critic estimates what would have followed.
        terminated, truncated = landed or escaped, self.ticks >= 200
        return (
            self.observe(),
            reward,
            terminated,
            truncated,
            {"landed_safely": safely},
        )  # logged as log/landed_safely

    def observe(self):
        return np.array([self.height, self.speed], np.float32)

    def render(self):
        picture = np.full((200, 120, 3), 20, np.uint8)
        picture[190:] = 130
        foot = 190 - int(170 * np.clip(self.height / CEILING, 0, 1))
        picture[foot - 16 : foot, 55:65] = 240
        return picture
