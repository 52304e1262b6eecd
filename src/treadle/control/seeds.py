"""Derives each stream of random numbers from the run's seed, so that any process finds the same."""

import numpy as np

_EVALUATION = 0
_EXPLORATION = 1
_RESET = 2
_UPDATE = 3
_VALIDATION = 9
# These two follow from the seed of an environment's reset.
_PARAMETERS = 20
_OBSERVATION_NOISE = 21


def eval_seed(seed: int, episode: int) -> int:
    """Return the seed of an evaluation's episode. Every evaluation of a run plays the same ones."""
    return int(np.random.default_rng([seed, _EVALUATION, episode]).integers(2**30))


def validation_seed(seed: int, episode: int) -> int:
    """Return the seed of an episode that helps to choose the model, and is in no evaluation."""
    return int(np.random.default_rng([seed, _VALIDATION, episode]).integers(2**30))


def exploration_generator(seed: int, order: int) -> np.random.Generator:
    """Return the source of the actions' noise, for the rollout of that order."""
    return np.random.default_rng([seed, _EXPLORATION, order])


def reset_seed(seed: int, order: int) -> int:
    """Return the seed of environments that start anew with the rollout of that order."""
    return int(np.random.default_rng([seed, _RESET, order]).integers(2**30))


def update_seed(seed: int, step: int) -> int:
    """Return the seed of a training step's minibatches and noise."""
    return int(np.random.default_rng([seed, _UPDATE, step]).integers(2**62))


def parameter_generator(seed: int) -> np.random.Generator:
    """Return the source of the drawn arguments, for an episode that is reset with that seed."""
    return np.random.default_rng([seed, _PARAMETERS])


def observation_noise_generator(seed: int) -> np.random.Generator:
    """Return the source of the sensors' noise, for an environment that is reset with that seed."""
    return np.random.default_rng([seed, _OBSERVATION_NOISE])
