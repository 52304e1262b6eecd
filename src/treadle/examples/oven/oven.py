"""A plant to start from: a curing oven with a limit, and the PI controller that runs it today."""

from collections import deque

import gymnasium
import numpy as np

TICK = 5.0  # seconds
MAX_TICKS = 100
LIMIT = 200.0  # °C. Above it the paint scorches.
MAX_POWER = 10.0  # kW
ROOM = 20.0  # °C
ELEMENT_CAPACITY = 2.0  # kJ/K, of the heating element
ELEMENT_TO_AIR = 0.1  # kW/K
STEEL = 0.5  # kJ/(kg·K), the specific heat of the parts
LOADS = (0.5, 2.0)  # kg/min, the least and the most that the belt carries
LOAD_CHANGES = 0.03  # the chance of another load, in each tick


class Oven(gymnasium.Env):
    """A belt carries cold parts through hot air, which must stay at a set-point near the limit."""

    def __init__(self, capacity=12.0, wall_loss=0.012, dead_time=3, sensor_noise=0.1):
        self.capacity = capacity  # kJ/K, of the chamber
        self.wall_loss = wall_loss  # kW/K
        self.dead_time = dead_time  # the ticks until a command reaches the heater
        self.sensor_noise = sensor_noise  # °C, the standard deviation of both thermocouples
        self.metadata = {
            # Plots and exports show these names, and the units in their brackets.
            "observation_names": ["air [°C]", "set-point [°C]", "element [°C]", "load [kg/min]"],
            "action_names": ["heater [kW]"],
            # The heater is at about this power after a reset. A rate limit goes on from there.
            "initial_action": [3.5],
        }
        self.observation_space = gymnasium.spaces.Box(
            np.float32([0, 0, 0, 0]), np.float32([400, LIMIT, 500, LOADS[1]])
        )
        self.action_space = gymnasium.spaces.Box(0, MAX_POWER, (1,))

    def reset(self, *, seed=None, options=None):
        """Begin with an oven that holds a lower temperature, and give it a new set-point."""
        # This seeds self.np_random, so that two controllers can meet the same episode.
        super().reset(seed=seed)
        self.air = self.np_random.uniform(165, 185)
        self.set_point = self.np_random.uniform(189, 197)
        self.load = self.np_random.uniform(*LOADS)
        holding_power = self.heat_lost()
        self.element = self.air + holding_power / ELEMENT_TO_AIR
        self.commands = deque([holding_power] * self.dead_time)
        self.ticks = 0
        return self.observe(), {}

    def step(self, action):
        """Heat for one tick. The reward is minus the distance from the set-point, in °C."""
        self.commands.append(min(max(float(action[0]), 0.0), MAX_POWER))
        power = self.commands.popleft()
        heat_to_air = ELEMENT_TO_AIR * (self.element - self.air)
        self.element += TICK * (power - heat_to_air) / ELEMENT_CAPACITY
        self.air += TICK * (heat_to_air - self.heat_lost()) / self.capacity
        if self.np_random.random() < LOAD_CHANGES:
            self.load = self.np_random.uniform(*LOADS)
        self.ticks += 1

        reward = -abs(self.air - self.set_point)
        # A cost above 0 says that a limit was crossed. It is kept apart from the reward.
        info = {"cost": float(self.air > LIMIT), "temperature": self.air}
        return self.observe(), reward, False, self.ticks >= MAX_TICKS, info

    def heat_lost(self):
        """Return the power in kW that the walls and the parts take from the air."""
        return (self.wall_loss + STEEL * self.load / 60) * (self.air - ROOM)

    def observe(self):
        """Return what the sensors read."""
        air_error, element_error = self.np_random.normal(0, self.sensor_noise, 2)
        return np.float32(
            [self.air + air_error, self.set_point, self.element + element_error, self.load]
        )


class PI:
    """A proportional-integral controller. Each episode gets a new one."""

    def __init__(self, kp=0.3, ki=0.0003):
        self.kp = kp  # kW/K
        self.ki = ki  # kW/(K·s)
        self.integral = 3.5  # kW, about what holds the temperature

    def __call__(self, observation):
        """Return the heater's power for one observation."""
        error = float(observation[1] - observation[0])
        power = self.kp * error + self.integral
        # The integral stands still while the heater is at a bound, or it would wind up.
        if 0 < power < MAX_POWER:
            self.integral += self.ki * error * TICK
        return [min(max(power, 0.0), MAX_POWER)]
