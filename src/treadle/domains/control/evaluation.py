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
from treadle.control.acting import MakePilot, Noisy, Player
from treadle.control.clip import Clip, check_format
from treadle.control.collector import play
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.guard import Watchdog
from treadle.control.envs.paced import Paced
from treadle.control.envs.steps import Envs, Episode
from treadle.control.envs.trying import survey
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.control.logs.minari_sets import Recorder, recording
from treadle.control.reporting import divergence, summarise
from treadle.control.seeds import eval_seed
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO
from treadle.control.worker import pilot_of
from treadle.domains.control.finding import SavedPolicy
from treadle.domains.control.inputs import fitting_world
from treadle.errors import RunFailed, UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.machine import computing
from treadle.runtime.settings import user_path
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Function


def evaluate_policy(saved: SavedPolicy, settings: Mapping[str, Any]) -> Metrics:
    values = overlay(_settings_of_run(saved.recipe, settings.get("env")), settings)
    refuse_placeholders(values)
    recipe = validate(PlayRecipe, values)
    if recipe.env is None:
        why = (
            "was trained without an environment"
            if saved.recipe
            else "is not in a run folder, so it has no recipe"
        )
        raise UserError(f"{saved.named} {why}. Pass --env.")
    policy = saved.read(recipe.encoder).policy()
    world = fitting_world(recipe.part(EnvSettings), policy.teams)
    players = {name: partial(Player, actor) for name, actor in policy.actors.items()}
    result = _play(recipe, world, players, saved.named, LoggedEpisodes.read(saved.folder))
    trained = (
        json.loads(record.read_text()) if (record := saved.folder / "metrics.json").exists() else {}
    )
    return result | ({"warnings": [divergence(trained)]} if trained.get("diverged") else {})


def evaluate_controller(controller: Function, settings: Mapping[str, Any]) -> Metrics:
    recipe = validate(PlayRecipe, settings)
    if recipe.env is None:
        raise UserError("A controller brings no environment. Pass --env.")
    world = survey(recipe.part(EnvSettings))
    if world.kind == "parallel":
        raise UserError(
            "A controller plays one agent, and this environment is one of PettingZoo's."
        )
    return _play(
        recipe, world, {SOLO: pilot_of(controller, world.teams[SOLO], "controller")}, Path()
    )


def _play(
    recipe: PlayRecipe,
    world: EnvFactory,
    pilots: Mapping[str, MakePilot],
    home: Path,
    logged: LoggedEpisodes | None = None,
) -> Metrics:
    path = home / "clip.gif" if recipe.video is True else recipe.video and user_path(recipe.video)
    if path:
        check_format(path.suffix)
    if recipe.record and world.kind not in ("single", "native"):
        raise UserError(
            f"record takes a single Gymnasium environment, and this is a {world.kind} one."
        )
    if recipe.noise:
        generator = np.random.default_rng([recipe.seed, 4])
        pilots = {
            name: partial(Noisy, own, world.teams[name], recipe.noise, generator)
            for name, own in pilots.items()
        }
    clip = Clip(world.frames_per_second) if path else None
    if recipe.record:
        episodes = _recorded_episodes(recipe, world, pilots, clip, user_path(recipe.record))
    else:
        episodes = list(_episodes(recipe, world, pilots, clip))
    if path and clip:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(clip.encode(path.suffix))
    returns = [episode.reward for episode in episodes]
    more = {"video": path, "record": recipe.record, "noise": recipe.noise}
    result = summarise(episodes) | {"returns": returns, "intervals": {"reward": interval(returns)}}
    if logged and logged.is_comparable_with(episodes):
        result["data_reward"] = logged.mean_return
    return result | {key: value for key, value in more.items() if value}


def _episodes(
    recipe: PlayRecipe,
    world: EnvFactory,
    pilots: Mapping[str, MakePilot],
    clip: Clip | None,
    **options: Any,
) -> Iterator[Episode]:
    """Play the recipe's episodes in one environment, which is made with `options`."""
    options |= world.filming if clip else {}
    watchdog = Watchdog(recipe.env_timeout)
    with closing(watchdog), Terminal() as terminal, computing(1, deterministic=False):
        make = partial(world.make, world.fixed_size or 1, native=False, **options)
        envs: Envs = watchdog.run(partial(watchdog.open, make, world.teams))
        envs = Paced(envs, recipe.control_rate) if recipe.control_rate else envs
        for number in range(recipe.episodes):
            terminal.show_activity(f"evaluating {number}/{recipe.episodes}")
            camera = [partial(clip.film, envs)] if clip and not number else []
            yield watchdog.run(partial(play, envs, pilots, eval_seed(recipe.seed, number), *camera))
        if recipe.record:
            watchdog.run(envs.close)  # here, so that a failure to write is not passed over


def _recorded_episodes(
    recipe: PlayRecipe,
    world: EnvFactory,
    pilots: Mapping[str, MakePilot],
    clip: Clip | None,
    folder: Path,
) -> list[Episode]:
    """Demonstrations are dear, so those that have ended are kept when a later one fails or is interrupted."""
    episodes: list[Episode] = []
    with recording(folder) as recorder_of:
        recorders: list[Recorder] = []

        def around(env: Any) -> Recorder:
            recorders.append(recorder_of(env))
            recorders[-1].keeps_unfinished = False  # an episode that failed may hold NaN
            return recorders[-1]

        try:
            for episode in _episodes(recipe, world, pilots, clip, around=around):
                episodes.append(episode)
                if (
                    len(episodes) == recipe.episodes
                ):  # if we cut the last one off, only closing writes it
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
    """Those of its evaluations. An `env` that is not one of its own gets none of their arguments."""
    values = {
        key: stored[key]
        for key in stored.keys() & {*EnvSettings.model_fields, "seed", "control_rate"}
    }
    in_training = {"env": stored.get("env"), "env_args": stored.get("env_args", {})}
    arguments = ({} if "eval_env" in stored else in_training["env_args"]) | stored.get(
        "eval_env_args", {}
    )
    in_evaluation = {"env": stored.get("eval_env", in_training["env"]), "env_args": arguments}
    fitting = (
        own
        for own in (in_evaluation, in_training)
        if not isinstance(env, str) or _is_same(env, own["env"])
    )
    return values | next(fitting, {"env_args": {}})


def _is_same(env: str, stored: str | None) -> bool:
    """A function from Python may come again as a file's, and a file that is gone from another place."""
    if not stored or stored.startswith(FROM_PYTHON):
        return name_of(env) == name_of(stored or "")
    file = Path(stored.rpartition(":")[0])
    if file.suffix == ".py" and not file.exists():
        return Path(env).name == Path(stored).name
    return with_absolute_paths({"env": env}) == with_absolute_paths({"env": stored})
