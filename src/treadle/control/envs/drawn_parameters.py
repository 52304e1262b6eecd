"""Domain randomisation: each episode is played in an environment with newly drawn arguments."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import gymnasium
import numpy as np

from treadle.control.env_variation import CHOICES
from treadle.control.envs.steps import DRAWN
from treadle.control.seeds import parameter_generator
from treadle.errors import EnvFailed


def draw(ranges: Mapping[str, Any], generator: np.random.Generator) -> dict[str, Any]:
    """Return a value for each argument. The ranges are as `EnvSettings` has checked them."""
    values = {}
    # The order in which the settings happen to name them must not matter.
    for name in sorted(ranges):
        if isinstance(ranges[name], Mapping):
            choices = ranges[name][CHOICES]
            values[name] = choices[generator.integers(len(choices))]
            continue
        low, high = ranges[name]
        if isinstance(low, int) and isinstance(high, int):
            values[name] = int(generator.integers(low, high, endpoint=True))
        else:
            values[name] = float(generator.uniform(low, high))
    return values


class DrawnParameters(gymnasium.Wrapper):
    """Makes its environment anew at each reset, with all its wrappers.

    Only a constructor knows what follows from its arguments, so no attribute is ever set. The
    draws follow from the seed of the last reset that had one.
    """

    def __init__(
        self, make: Callable[[dict[str, Any]], gymnasium.Env], ranges: Mapping[str, Any]
    ) -> None:
        self._make = make
        self._ranges = ranges
        # Until the first reset all copies are alike, since a vector needs them to have one space.
        self._generator = parameter_generator(0)
        self._values = draw(ranges, self._generator)
        super().__init__(make(self._values))
        self.observation_space = self.env.observation_space
        self.action_space = self.env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Draw the arguments, and start an episode in a new environment."""
        if seed is None:
            seed = int(self._generator.integers(2**30))
        else:
            self._generator = parameter_generator(seed)
        self._values = draw(self._ranges, self._generator)
        self.env.close()
        try:
            self.env = self._make(self._values)
        except Exception as error:
            error.add_note(f"env_ranges had drawn {self._values}.")
            raise
        if self.env.action_space != self.action_space:
            raise EnvFailed(
                f"With {self._values} from env_ranges its action space is {self.env.action_space}, "
                f"and before it was {self.action_space}. Give it one that holds for all draws."
            )
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        """Take a step. An episode's last one has the drawn values in its `info`."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, DRAWN: self._drawn_numbers()}
        return observation, reward, terminated, truncated, info

    def _drawn_numbers(self) -> dict[str, float]:
        """Return this episode's values. A choice that is no number is given by its index."""
        numbers = {}
        for name, value in self._values.items():
            if isinstance(value, Real):
                numbers[name] = float(value)
            else:
                numbers[name] = float(self._ranges[name][CHOICES].index(value))
        return numbers
