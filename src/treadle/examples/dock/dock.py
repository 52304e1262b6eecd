"""A boat has to get into its berth, and is paid only for the time that it lies there. Its autopilot is slow."""

import gymnasium
import numpy as np

BERTH, BERTH_RADIUS = np.array([0.6, 0.4]), 0.1
THRUST, GLIDE = (
    0.04,
    0.8,
)  # the speed that full power adds in a step, and the share of speed that the water leaves
STEPS = 50


class Dock(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (4,))  # position and velocity
    action_space = gymnasium.spaces.Box(-1, 1, (2,))  # the thrusters

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform([-1, -1], [-0.5, 1]), np.zeros(2)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.velocity = GLIDE * self.velocity + THRUST * action
        self.position = (self.position + self.velocity).clip(-1, 1)
        self.steps += 1
        is_docked = np.linalg.norm(self.position - BERTH) < BERTH_RADIUS
        return self.observe(), float(is_docked), False, self.steps == STEPS, {}

    def observe(self):
        return np.concatenate([self.position, 5 * self.velocity], dtype=np.float32)


def autopilot(observation):
    position, velocity = observation[:2], observation[2:]
    return (BERTH - position).clip(-0.25, 0.25) - 0.2 * velocity
