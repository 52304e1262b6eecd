"""A boat has to get into its berth, and is paid only for the time that it lies there."""

import gymnasium
import numpy as np

BERTH = np.array([0.6, 0.4])
BERTH_RADIUS = 0.1
THRUST = 0.04  # the speed that full power adds in a step
GLIDE = 0.8  # the share of its speed that the boat keeps in a step
STEPS = 50


class Dock(gymnasium.Env):
    """A square harbour, from -1 to 1 in both directions."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))  # position and velocity
    action_space = gymnasium.spaces.Box(-1, 1, (2,))  # the thrusters

    def reset(self, *, seed=None, options=None):
        """Put the boat at rest somewhere on the far side of the harbour."""
        super().reset(seed=seed)
        self.position = self.np_random.uniform(low=[-1, -1], high=[-0.5, 1])
        self.velocity = np.zeros(2)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        """Move the boat. The reward is 1 in the berth, and 0 anywhere else."""
        self.velocity = GLIDE * self.velocity + THRUST * action
        self.position = (self.position + self.velocity).clip(-1, 1)
        self.steps += 1

        is_docked = np.linalg.norm(self.position - BERTH) < BERTH_RADIUS
        terminated = False
        truncated = self.steps == STEPS
        return self.observe(), float(is_docked), terminated, truncated, {}

    def observe(self):
        """Return the position and the velocity, which is scaled so that top speed is 1."""
        return np.concatenate([self.position, 5 * self.velocity], dtype=np.float32)


def autopilot(observation):
    """Steer for the berth, safely and slowly."""
    position = observation[:2]
    velocity = observation[2:]
    return (BERTH - position).clip(-0.25, 0.25) - 0.2 * velocity
