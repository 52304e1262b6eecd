"""An environment to start from: a rocket that must come down gently, on little fuel."""

import gymnasium
import numpy as np

TICK = 0.1  # seconds
MAX_TICKS = 200
THRUST = 4.0  # m/s², at full throttle
SAFE_SPEED = 1.0  # m/s
CEILING = 15.0  # m
FUEL_COST = 0.05  # for a tick at full throttle


class Lander(gymnasium.Env):
    """A rocket that moves only up and down. Its speed is negative while it falls."""

    def __init__(self, gravity=1.6, render_mode=None):
        self.gravity = gravity
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / TICK}
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))  # height and speed
        self.action_space = gymnasium.spaces.Box(0, 1, (1,))  # the throttle

    def reset(self, *, seed=None, options=None):
        """Begin an episode, and return the first observation."""
        # This seeds self.np_random, which makes runs repeatable.
        super().reset(seed=seed)
        self.height = self.np_random.uniform(4, 10)
        self.speed = self.np_random.uniform(-1, 0)
        self.ticks = 0
        return self.observe(), {}

    def step(self, action):
        """Fly for one tick with the given throttle."""
        throttle = float(action[0])
        self.speed += (THRUST * throttle - self.gravity) * TICK
        self.height += self.speed * TICK
        self.ticks += 1

        landed = self.height <= 0
        landed_safely = landed and -self.speed < SAFE_SPEED
        escaped = self.height > CEILING
        bonus = 0
        if landed:
            # The harder the landing, the less it earns.
            bonus = 5 + self.speed
            if landed_safely:
                bonus += 5
        elif escaped:
            bonus = -5
        reward = bonus - FUEL_COST * throttle

        # Nothing follows an episode that has terminated.
        terminated = landed or escaped
        # If time runs out instead, the critic estimates what would have followed.
        truncated = self.ticks >= MAX_TICKS
        # This is logged as log/landed_safely.
        info = {"landed_safely": landed_safely}
        return self.observe(), reward, terminated, truncated, info

    def observe(self):
        """Return what the policy sees."""
        return np.array([self.height, self.speed], np.float32)

    def render(self):
        """Return a picture of the rocket above the ground, as (height, width, RGB)."""
        picture = np.full((200, 120, 3), 20, np.uint8)
        ground = 190
        picture[ground:] = 130
        foot = ground - int(170 * np.clip(self.height / CEILING, 0, 1))
        picture[foot - 16 : foot, 55:65] = 240
        return picture
