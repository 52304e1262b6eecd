"""Plays a policy or a controller on given seeds.

    player = controller_player(partial(PI, kp=0.4), EnvSettings(env="oven.py:Oven"))
    returns = [episode.reward for episode in play_episodes(player, seeds)]

The episodes take turns in one environment. So each follows from its seed alone, and a real machine
is never asked for two at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from treadle.control.acting import ActingPolicyFactory
from treadle.control.clip import Clip
from treadle.control.collector import MAX_EVALUATION_STEPS, play
from treadle.control.envs.drawn_parameters import draw
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.guard import Watchdog
from treadle.control.envs.making import make_env
from treadle.control.envs.paced import PacedEnvs
from treadle.control.envs.steps import Envs, EpisodeOutcome
from treadle.control.envs.trial import inspect_env
from treadle.control.evaluation.episodes import PlayedEpisode
from treadle.control.evaluation.probes import AgentProbe, PlantProbe
from treadle.control.evaluation.single_env import SingleEnv
from treadle.control.seeds import parameter_generator
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO
from treadle.control.worker import acting_policy_factory
from treadle.errors import UserError
from treadle.runtime.system.machine import torch_settings
from treadle.tasks.settings import Function

Wrap = Callable[[gymnasium.Env], gymnasium.Env]


class Player(NamedTuple):
    """A policy or a controller, with the environment that it plays."""

    env_factory: EnvFactory
    policies: Mapping[str, ActingPolicyFactory]  # by team
    # So many of the last wrappers are its own, and no part of the plant.
    own_wrappers: int = 0
    control_rate: float | None = None  # actions a second


def controller_player(controller: Function, settings: EnvSettings) -> Player:
    """Return a user's function or class as a player. A `partial` of either gives it arguments."""
    env_factory = inspect_env(settings)
    if env_factory.kind == "parallel":
        raise UserError(
            "A controller plays one agent, and this environment is one of PettingZoo's."
        )
    policy = acting_policy_factory(controller, env_factory.teams[SOLO], "controller")
    return Player(env_factory, {SOLO: policy})


def play_episodes(
    player: Player,
    seeds: Sequence[int],
    *,
    keeps_traces: bool = False,
    clip: Clip | None = None,
    around: Wrap | None = None,
) -> Iterator[PlayedEpisode]:
    """Yield an episode for each seed. `clip` films the first, and `around` is a last wrapper."""
    factory = player.env_factory
    arguments = factory.render_arguments if clip else {}
    watchdog = Watchdog(factory.settings.env_timeout)
    with closing(watchdog), torch_settings(1, deterministic=False):
        probe: PlantProbe | AgentProbe
        envs: Envs
        if factory.is_single:
            probe = PlantProbe(keeps_trace=keeps_traces)
            make = partial(_probed_env, player, probe, around, arguments)
            envs = watchdog.run(partial(watchdog.open, make, factory.teams))
        else:
            make = partial(factory.make, factory.fixed_size or 1, **arguments)
            envs = watchdog.run(partial(watchdog.open, make, factory.teams))
            probe = AgentProbe(envs, factory.teams, keeps_trace=keeps_traces)
            envs = probe
        if player.control_rate:
            envs = PacedEnvs(envs, player.control_rate)

        for number, seed in enumerate(seeds):
            on_step = None
            if clip and number == 0:
                on_step = partial(clip.record_frame, envs)
            outcome = watchdog.run(partial(play, envs, player.policies, seed, on_step))
            if isinstance(probe, PlantProbe) and player.own_wrappers:
                _refuse_an_early_end(probe, outcome)
            episode = probe.episode(seed, outcome)
            if factory.settings.env_ranges:
                drawn = draw(factory.settings.env_ranges, parameter_generator(seed))
                episode = replace(episode, drawn=drawn)
            yield episode

        # Closing writes a recording. It is done here, so that a failure is not passed over.
        if around:
            watchdog.run(envs.close)


def _refuse_an_early_end(probe: PlantProbe, outcome: EpisodeOutcome) -> None:
    if not probe.has_ended and outcome.length < MAX_EVALUATION_STEPS:
        raise UserError(
            "A wrapper of one policy ends its episodes before the environment does, so its "
            "returns cannot be compared. Give all the same --wrappers, or --max-episode-steps."
        )


def _probed_env(
    player: Player, probe: PlantProbe, around: Wrap | None, arguments: Mapping[str, Any]
) -> Envs:
    """Return a single environment, with the probe between the plant and the player's wrappers."""
    factory = player.env_factory
    wrappers = list(factory.settings.wrappers)
    wrappers.insert(len(wrappers) - player.own_wrappers, probe.attach)
    settings = factory.settings.model_copy(update={"wrappers": wrappers})
    env = make_env(settings, factory.spec, **arguments)
    if around:
        env = around(env)
    return SingleEnv(env, factory.teams[SOLO])
