"""Exploration noise that lasts for several steps, for the start of a run with continuous actions.

Independent noise averages out in a system with inertia, so that it never gets far from where it
starts. Noise that keeps its direction for a while does. It also biases the policy gradient, so it
becomes independent over a run's first `exploration_steps`.
"""

import numpy as np

LONGEST_CORRELATION = 64  # steps
# Only this share of the environments gets such noise, so that the others keep the gradient sound.
CORRELATED_SHARE = 0.25


def correlation_steps(env_steps: int, exploration_steps: int) -> float:
    """Return the longest correlation time after that many environment steps. 1 means none."""
    # This is how a warm start turns it off, which must hold for its first rollout too.
    if exploration_steps == 1:
        return 1
    return LONGEST_CORRELATION ** max(0.0, 1 - env_steps / exploration_steps)


def correlated(noise: np.ndarray, longest: float, generator: np.random.Generator) -> np.ndarray:
    """Turn independent normal noise, [steps, slots, dimensions], into an AR(1) process.

    Each step's noise keeps its distribution. Each chosen slot gets a correlation time of its own,
    from 1 to `longest` steps, since the system's own time scale is not known.
    """
    _, slots, _ = noise.shape
    is_chosen = generator.random((slots, 1)) < CORRELATED_SHARE
    times = np.where(is_chosen, longest ** generator.random((slots, 1)), 1)
    kept_share = 1 - 1 / times
    new_share = np.sqrt(1 - kept_share**2)
    result = noise.copy()
    for step in range(1, len(result)):
        result[step] = kept_share * result[step - 1] + new_share * noise[step]
    return result
