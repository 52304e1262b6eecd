"""Works out the settings under which each candidate plays, so that all meet the same plant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.config.files import FROM_PYTHON, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.paths import with_absolute_paths
from treadle.config.recipe import PlayRecipe
from treadle.config.validation import validate
from treadle.control.envs.making import default_arguments
from treadle.control.seeds import eval_seed
from treadle.control.settings import EnvSettings
from treadle.domains.control.evaluation.candidates import Candidate
from treadle.domains.control.evaluation.grid import NOISE, is_noise
from treadle.errors import UserError
from treadle.runtime.settings import omit, pick
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.functions import name_of
from treadle.tasks.settings import Function

# These make the plant. The other settings of an environment belong to the policy that plays it.
PLANT_SETTINGS = (
    "env",
    "env_args",
    "env_ranges",
    NOISE,
    "max_episode_steps",
    "atari",
    "control_rate",
)


def recipes_for(candidates: Sequence[Candidate], settings: Mapping[str, Any]) -> list[PlayRecipe]:
    """Return each candidate's recipe: its run's settings, with the user's on top.

    One that brings no environment gets the plant of the first that does. All get the seed of the
    first run.
    """
    given = validate(PlayRecipe, settings)
    stored = [candidate.saved.recipe if candidate.saved else {} for candidate in candidates]
    of_runs = [_settings_of_run(recipe, settings.get("env")) for recipe in stored]
    with_env = [own for own, recipe in zip(of_runs, stored, strict=True) if recipe.get("env")]
    plant = pick(with_env[0], (*PLANT_SETTINGS, "env_timeout")) if with_env else {}
    seed = next((recipe["seed"] for recipe in stored if "seed" in recipe), 0)

    recipes = []
    for candidate, own, recipe in zip(candidates, of_runs, stored, strict=True):
        if not recipe.get("env"):
            own = own | plant
        values = overlay(_without_replaced(own, given) | {"seed": seed}, settings)
        refuse_placeholders(values)
        if values.get("env") is None:
            raise UserError(_why_no_env(candidate))
        if len(candidates) > 1 and not _has_encoder(candidate):
            values.pop("encoder", None)
        recipes.append(validate(PlayRecipe, values))
    _refuse_unlike_plants(candidates, recipes)
    return recipes


def _without_replaced(values: Mapping[str, Any], given: PlayRecipe) -> dict[str, Any]:
    """Remove a run's ranges for arguments that the user fixes, and its noise if they give any."""
    kept = dict(values)
    kept["env_ranges"] = omit(values.get("env_ranges", {}), {*given.env_args, *given.env_ranges})
    if NOISE in given.model_fields_set or any(map(is_noise, given.grid)):
        kept.pop(NOISE, None)
    return kept


def _has_encoder(candidate: Candidate) -> bool:
    return bool(candidate.saved and candidate.saved.description.network.encoder)


def _why_no_env(candidate: Candidate) -> str:
    saved = candidate.saved
    if saved is None:
        return "A controller brings no environment. Pass --env."
    if saved.recipe:
        return f"{saved.path} was trained without an environment. Pass --env."
    return f"{saved.path} is not in a run folder, so it has no recipe. Pass --env."


def _settings_of_run(stored: Mapping[str, Any], env: Function | None) -> dict[str, Any]:
    """Return the settings of a run's evaluations. An `env` that is new to it gets no arguments."""
    values = pick(stored, {*EnvSettings.model_fields, "control_rate"})
    training = {
        "env": stored.get("env"),
        "env_args": stored.get("env_args", {}),
        "env_ranges": stored.get("env_ranges", {}),
    }
    eval_args = stored.get("eval_env_args", {})
    if "eval_env" in stored:
        evaluation = {"env": stored["eval_env"], "env_args": eval_args, "env_ranges": {}}
    else:
        evaluation = training | {
            "env_args": training["env_args"] | eval_args,
            "env_ranges": omit(training["env_ranges"], eval_args),
        }

    if not isinstance(env, str) or _is_same_env(env, evaluation["env"]):
        return values | evaluation
    if _is_same_env(env, training["env"]):
        return values | training
    return values | {"env_args": {}, "env_ranges": {}}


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


def _refuse_unlike_plants(candidates: Sequence[Candidate], recipes: Sequence[PlayRecipe]) -> None:
    if len(candidates) == 1:
        return
    first, *others = map(_plant_of, recipes)
    for candidate, other in zip(candidates[1:], others, strict=True):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise UserError(
                    f"This would not compare like with like: {key} is {_shown(first.get(key))} for "
                    f"{candidates[0].name}, and {_shown(other.get(key))} for {candidate.name}. "
                    f"Give all the same, with {_flags_for(key)}."
                )


def _plant_of(recipe: PlayRecipe) -> dict[str, Any]:
    """Return all that makes a recipe's plant, apart from the arguments that the grid sets."""
    plant = with_absolute_paths(pick(dict(recipe), PLANT_SETTINGS))
    plant = {"env": plant["env"]} | omit(plant, ("env_args", "env_ranges"))
    defaults = default_arguments(recipe.part(EnvSettings))
    for name, value in omit(recipe.env_args, recipe.grid).items():
        # An argument that only spells out its default makes no difference.
        if name not in defaults or repr(value) != repr(defaults[name]):
            plant[f"env_args.{name}"] = value
    for name, values in omit(recipe.env_ranges, recipe.grid).items():
        plant[f"env_args.{name}"] = f"drawn from {values}"
    return plant


def _shown(value: Any) -> str:
    if value is None or value == {}:
        return "not set"
    return f"{value!s:.200}"


def _flags_for(key: str) -> str:
    _, _, argument = key.partition(".")
    if argument:
        return (
            f"--set {key}=VALUE, --set env_ranges.{argument}=LOW,HIGH "
            f"or --grid {argument}=VALUE,VALUE,..."
        )
    if key == NOISE:
        return f"--set {NOISE}=DEVIATION"
    return f"--{key.replace('_', '-')}"


def seeds_for(candidates: Sequence[Candidate], recipe: PlayRecipe) -> list[int]:
    """Return the episodes' seeds. They pass over any by which a run has chosen its model."""
    if recipe.episode_seeds:
        return recipe.episode_seeds
    first = 0
    for saved in [own.saved for own in candidates if own.saved]:
        verdict = RunFolder(saved.path).verdict()
        if verdict.get("rows_chose_model") and saved.recipe.get("seed") == recipe.seed:
            first = max(first, verdict["rows"])
    return [eval_seed(recipe.seed, first + number) for number in range(recipe.episodes)]


def count_shared_wrappers(recipes: Sequence[PlayRecipe]) -> int:
    """Return how many wrappers, from the innermost on, all recipes have in common."""
    lists = [with_absolute_paths({"wrappers": recipe.wrappers})["wrappers"] for recipe in recipes]
    shared = 0
    for first, *others in zip(*lists, strict=False):
        if any(other != first for other in others):
            break
        shared += 1
    return shared
