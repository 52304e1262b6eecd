"""Scores a control policy or a controller by playing episodes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.algorithms.statistics import interval
from treadle.config.files import FROM_PYTHON, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.paths import with_absolute_paths
from treadle.config.recipe import PlayRecipe
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.console.text import count
from treadle.control.acting import ActingPolicyFactory, ActorRunner, NoisyPolicy
from treadle.control.clip import Clip, check_format
from treadle.control.collector import play
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.guard import Watchdog
from treadle.control.envs.paced import PacedEnvs
from treadle.control.envs.steps import Envs, EpisodeOutcome
from treadle.control.envs.trial import inspect_env
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.control.logs.minari_datasets import MinariRecorder, recording
from treadle.control.reporting import divergence, summarise
from treadle.control.seeds import eval_seed
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO
from treadle.control.worker import acting_policy_factory
from treadle.domains.control.finding import SavedPolicy
from treadle.domains.control.inputs import env_factory_for_actors
from treadle.domains.stored_evaluations import EvaluationKeeper
from treadle.errors import RunFailed, UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import pick, user_path
from treadle.runtime.system.machine import torch_settings
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Function

# With the seed, this number picks the stream that the noise on actions is drawn from.
NOISE_STREAM = 4


def evaluate_policy(saved: SavedPolicy, settings: Mapping[str, Any]) -> Metrics:
    """Score a trained policy. Its run supplies the environment, unless the settings name one."""
    values = overlay(_settings_of_run(saved.recipe, settings.get("env")), settings)
    refuse_placeholders(values)
    recipe = validate(PlayRecipe, values)
    if recipe.env is None and saved.recipe:
        raise UserError(f"{saved.path} was trained without an environment. Pass --env.")
    if recipe.env is None:
        raise UserError(f"{saved.path} is not in a run folder, so it has no recipe. Pass --env.")

    keeper = EvaluationKeeper(saved.path)
    policy = saved.read(recipe.encoder).policy()
    env_factory = env_factory_for_actors(recipe.part(EnvSettings), policy.teams)
    policies = {name: partial(ActorRunner, actor) for name, actor in policy.actors.items()}
    logged = LoggedEpisodes.read(saved.model_folder)
    result = _evaluate(recipe, env_factory, policies, saved.path, logged)

    metrics_file = saved.model_folder / "metrics.json"
    if metrics_file.exists():
        training_metrics = json.loads(metrics_file.read_text())
        if training_metrics.get("diverged"):
            result["warnings"] = [divergence(training_metrics)]
    keeper.keep(result, [], _scored_on(recipe))
    return result


def _scored_on(recipe: PlayRecipe) -> str:
    """Name the environment, with all that makes it another than the run's may have been."""
    parts = [Path(name_of(recipe.env or "")).name]
    parts += [f"{key} {value}" for key, value in recipe.env_args.items()]
    if recipe.noise:
        parts.append(f"noise {recipe.noise:g}")
    return ", ".join(parts)


def evaluate_controller(controller: Function, settings: Mapping[str, Any]) -> Metrics:
    """Score a user's function that maps observations to actions."""
    recipe = validate(PlayRecipe, settings)
    if recipe.env is None:
        raise UserError("A controller brings no environment. Pass --env.")
    env_factory = inspect_env(recipe.part(EnvSettings))
    if env_factory.kind == "parallel":
        raise UserError(
            "A controller plays one agent, and this environment is one of PettingZoo's."
        )
    policies = {SOLO: acting_policy_factory(controller, env_factory.teams[SOLO], "controller")}
    return _evaluate(recipe, env_factory, policies, clip_folder=Path())


def _evaluate(
    recipe: PlayRecipe,
    env_factory: EnvFactory,
    policies: Mapping[str, ActingPolicyFactory],
    clip_folder: Path,
    logged: LoggedEpisodes | None = None,
) -> Metrics:
    """Play the episodes, write any clip or dataset of them, and return their metrics."""
    clip = None
    clip_path = _clip_path(recipe.video, clip_folder)
    if clip_path:
        check_format(clip_path.suffix)
        clip = Clip(env_factory.frames_per_second)
    if recipe.record and env_factory.kind not in ("single", "native"):
        raise UserError(
            f"record takes a single Gymnasium environment, and this is a {env_factory.kind} one."
        )
    if recipe.noise:
        generator = np.random.default_rng([recipe.seed, NOISE_STREAM])
        policies = {
            name: partial(
                NoisyPolicy, make_policy, env_factory.teams[name], recipe.noise, generator
            )
            for name, make_policy in policies.items()
        }

    if recipe.record:
        episodes = _record_episodes(recipe, env_factory, policies, clip, user_path(recipe.record))
    else:
        episodes = list(_play_episodes(recipe, env_factory, policies, clip))

    returns = [episode.reward for episode in episodes]
    result = summarise(episodes) | {"returns": returns, "intervals": {"reward": interval(returns)}}
    if logged and logged.is_comparable_with(episodes):
        result["data_reward"] = logged.mean_return
    if clip and clip_path:
        clip_path.parent.mkdir(parents=True, exist_ok=True)
        clip_path.write_bytes(clip.encode(clip_path.suffix))
        result["video"] = clip_path
    if recipe.record:
        result["record"] = recipe.record
    if recipe.noise:
        result["noise"] = recipe.noise
    return result


def _clip_path(video: bool | str, folder: Path) -> Path | None:
    if video is True:
        return folder / "clip.gif"
    if video:
        return user_path(video)
    return None


def _play_episodes(
    recipe: PlayRecipe,
    env_factory: EnvFactory,
    policies: Mapping[str, ActingPolicyFactory],
    clip: Clip | None,
    **options: Any,
) -> Iterator[EpisodeOutcome]:
    """Play the recipe's episodes in one environment, which is made with `options`."""
    if clip:
        options |= env_factory.render_arguments
    watchdog = Watchdog(recipe.env_timeout)
    with closing(watchdog), Terminal() as terminal, torch_settings(1, deterministic=False):
        make_envs = partial(env_factory.make, env_factory.fixed_size or 1, native=False, **options)
        envs: Envs = watchdog.run(partial(watchdog.open, make_envs, env_factory.teams))
        if recipe.control_rate:
            envs = PacedEnvs(envs, recipe.control_rate)

        for number in range(recipe.episodes):
            terminal.show_activity(f"evaluating {number}/{recipe.episodes}")
            play_episode = partial(play, envs, policies, eval_seed(recipe.seed, number))
            if clip and number == 0:
                play_episode = partial(play_episode, partial(clip.record_frame, envs))
            yield watchdog.run(play_episode)

        # Closing writes a recording. It is done here, so that a failure is not passed over.
        if recipe.record:
            watchdog.run(envs.close)


def _record_episodes(
    recipe: PlayRecipe,
    env_factory: EnvFactory,
    policies: Mapping[str, ActingPolicyFactory],
    clip: Clip | None,
    folder: Path,
) -> list[EpisodeOutcome]:
    """Play the episodes, and write them as a Minari dataset.

    Demonstrations are dear, so those that have ended are kept if a later one fails or is stopped.
    """
    episodes: list[EpisodeOutcome] = []
    recorders: list[MinariRecorder] = []
    with recording(folder) as recorder_of:

        def wrap_env(env: Any) -> MinariRecorder:
            recorder = recorder_of(env)
            # An episode that failed may hold NaN.
            recorder.keeps_unfinished = False
            recorders.append(recorder)
            return recorder

        try:
            for episode in _play_episodes(recipe, env_factory, policies, clip, around=wrap_env):
                episodes.append(episode)
                # If the last episode was cut off by a limit of ours, only closing writes it.
                if len(episodes) == recipe.episodes:
                    recorders[-1].keeps_unfinished = True
            return episodes
        except (KeyboardInterrupt, RunFailed) as error:
            if not episodes:
                raise
            stopped_by = error
    with Terminal() as terminal:
        terminal.say(f"{folder} holds the {count(len(episodes), 'episode')} that had ended.")
    raise stopped_by


def _settings_of_run(stored: Mapping[str, Any], env: Function | None) -> dict[str, Any]:
    """Return the settings of a run's evaluations. An `env` that is new to it gets no arguments."""
    values = pick(stored, {*EnvSettings.model_fields, "seed", "control_rate"})
    training_env = stored.get("env")
    training_args = stored.get("env_args", {})
    eval_env = stored.get("eval_env", training_env)
    eval_args = stored.get("eval_env_args", {})
    if "eval_env" not in stored:
        eval_args = training_args | eval_args

    if not isinstance(env, str) or _is_same_env(env, eval_env):
        return values | {"env": eval_env, "env_args": eval_args}
    if _is_same_env(env, training_env):
        return values | {"env": training_env, "env_args": training_args}
    return values | {"env_args": {}}


def _is_same_env(env: str, stored: str | None) -> bool:
    # A function that was given in Python may come again as a file's.
    if not stored or stored.startswith(FROM_PYTHON):
        return name_of(env) == name_of(stored or "")
    # A file that is gone may come again from another place.
    file_name, _, _ = stored.rpartition(":")
    file = Path(file_name)
    if file.suffix == ".py" and not file.exists():
        return Path(env).name == Path(stored).name
    return with_absolute_paths({"env": env}) == with_absolute_paths({"env": stored})
