"""Finds a control algorithm by its name."""

from collections.abc import Mapping

import torch

from treadle.control.learners.algorithm import Algorithm
from treadle.control.learners.cost_limit import with_cost_limit
from treadle.control.learners.distill import Distill
from treadle.control.learners.dqn import DQN
from treadle.control.learners.impala import Impala
from treadle.control.learners.iql import IQL
from treadle.control.learners.mpc import MPC, ModelPretraining
from treadle.control.learners.offline import BehaviourCloning
from treadle.control.learners.ppo import PPO
from treadle.control.learners.quantile_sac import QuantileSAC
from treadle.control.learners.rebrac import ReBRAC
from treadle.control.learners.sac import SAC
from treadle.control.learners.smoothness import with_smoothness
from treadle.control.learners.td3 import TD3
from treadle.control.networks.actor import Actor
from treadle.control.settings import NetworkSettings, UpdateSettings
from treadle.control.spaces import Team
from treadle.runtime.extensions import extensions

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "mappo": PPO,
    "impala": Impala,
    "distill": Distill,
    "sac": SAC,
    "td3": TD3,
    "dqn": DQN,
    "mpc": MPC,
    "world_model": ModelPretraining,
    "bc": BehaviourCloning,
    "rebrac": ReBRAC,
    "iql": IQL,
}


def find_algorithm(name: str) -> type[Algorithm]:
    """Return the class of a core or an experimental algorithm."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    return extensions("control_algorithm")[name]


def with_add_ons(algorithm: type[Algorithm], settings: UpdateSettings) -> type[Algorithm]:
    """Return the class with what the settings add to it.

    An experimental add-on is named after its setting, and makes a subclass of the algorithm that
    it is given.
    """
    if settings.worst_share is not None:
        algorithm = QuantileSAC
    if settings.cost_limit is not None:
        algorithm = with_cost_limit(algorithm)
    if settings.smoothness:
        algorithm = with_smoothness(algorithm)
    add_ons = extensions("control_add_on")
    for setting in add_ons:
        if getattr(settings, setting):
            algorithm = add_ons[setting](algorithm)
    return algorithm


def build_actors(teams: Mapping[str, Team], network: NetworkSettings) -> dict[str, Actor]:
    """Return an actor for each team, to load weights into."""
    algorithm = find_algorithm(network.algorithm)
    # Initialising weights must not use up the caller's random numbers.
    with torch.random.fork_rng([]):
        return {
            name: algorithm.build_actor(team, network).to(network.device).eval()
            for name, team in teams.items()
        }
