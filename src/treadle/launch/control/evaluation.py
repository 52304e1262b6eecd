"""Scores a control policy by playing episodes."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

from treadle.algorithms.statistics import interval
from treadle.control.clip import Clip, check_format, filming
from treadle.control.collector import play
from treadle.control.envs.guard import Watchdog
from treadle.control.reporting import summarise
from treadle.control.settings import EnvSettings
from treadle.control.worker import trial_seed
from treadle.errors import UserError
from treadle.launch.control.finding import SavedPolicy
from treadle.launch.control.inputs import fitting_world
from treadle.launch.recipe import PlayRecipe, overlay, validate
from treadle.launch.recipe_file import refuse_placeholders
from treadle.launch.terminal import Terminal
from treadle.runtime.groups import Metrics
from treadle.runtime.machine import computing
from treadle.runtime.settings import user_path


def evaluate_policy(saved: SavedPolicy, settings: Mapping[str, Any]) -> Metrics:
    values = overlay(_settings_of_run(saved.recipe, settings), settings)
    refuse_placeholders(values)
    recipe = validate(PlayRecipe, values)
    if recipe.env is None:
        raise UserError(f"{saved.named} is not in a run folder, so it brings no environment. Pass --env.")
    policy = saved.load(recipe.encoder)
    world = fitting_world(recipe.part(EnvSettings), policy.teams)
    path = saved.named / "clip.gif" if recipe.video is True else recipe.video and user_path(recipe.video)
    if path:
        check_format(path.suffix)
    clip = Clip(world.frames_per_second) if path else None
    make = partial(world.make, world.fixed_size or 1, native=False, **filming(world) if clip else {})

    episodes = []
    with Terminal() as terminal, computing(1, deterministic=False), closing(Watchdog(recipe.env_timeout)) as watchdog:
        envs = watchdog.run(partial(watchdog.open, make, world.teams))
        for number in range(recipe.episodes):
            terminal.show_activity(f"evaluating {number}/{recipe.episodes}")
            camera = [partial(clip.film, envs)] if clip and not number else []
            episodes.append(watchdog.run(partial(play, envs, policy.actors, trial_seed(recipe.seed, number), *camera)))
    if path and clip:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(clip.encode(path.suffix))
    returns = [episode.reward for episode in episodes]
    result = summarise(episodes) | {"returns": returns, "intervals": {"reward": interval(returns)}}
    return result | ({"video": path} if clip else {})


def _settings_of_run(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its evaluations. Another environment does not get its arguments."""
    values = {key: stored[key] for key in stored.keys() & {*EnvSettings.model_fields, "seed"}}
    own = {} if "eval_env" in stored else stored.get("env_args", {})
    values |= {"env": stored.get("eval_env") or stored.get("env"), "env_args": own | stored.get("eval_env_args", {})}
    return values | ({"env_args": {}} if isinstance(given.get("env"), str) and given["env"] != values["env"] else {})
