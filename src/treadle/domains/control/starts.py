"""Checks that what a run starts from fits it: its model, its guide and its teacher."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.config.files import refuse_placeholders
from treadle.config.recipe import ControlRecipe
from treadle.control.defaults import DEFAULTS
from treadle.control.description import PolicyDescription, check_spaces_match
from treadle.control.envs.making import find_function
from treadle.control.reordering import refuse_reordered
from treadle.control.settings import ON_POLICY, PLANNING
from treadle.control.spaces import Team
from treadle.domains.control.finding import SavedPolicy, find_policy
from treadle.errors import UserError
from treadle.runtime.extensions import extensions
from treadle.runtime.settings import user_path

# A warm start takes these settings from its model, as far as its algorithm has them.
NETWORK_SETTINGS = ("hidden", "recurrent", "normalise_observations")


class StartingPolicy(NamedTuple):
    """A policy that a run starts from."""

    description: PolicyDescription
    # The columns of the table that it learned from, by their role.
    columns: Mapping[str, list[str]]
    # This is None while the stage that trains it has not run.
    saved: SavedPolicy | None = None


# The models of stages that have not run yet, by name.
PlannedModels = Mapping[str, StartingPolicy]


def find_start(
    name: str, key: str, planned: PlannedModels, *, may_be_gone: bool = False
) -> StartingPolicy | None:
    """Return the policy that the setting `key` names, or None if it is gone and may be."""
    if name in planned:
        return planned[name]
    saved = find_policy(name)
    if saved:
        return StartingPolicy(saved.description, saved.recipe.get("columns", {}), saved)
    if may_be_gone:
        return None

    problem = "does not exist"
    if user_path(name).exists():
        problem = "is not a control run or its model folder"
    remedy = "Check the path."
    if key != "model":
        remedy = "Check the path, or write FILE.py:FUNCTION."
    raise UserError(f"{key}: {name} {problem}. {remedy}")


def with_models_lags(recipe: ControlRecipe, start: StartingPolicy | None) -> ControlRecipe:
    """Give a run the lags of its model, whose inputs they are."""
    if start is None:
        return recipe
    lags = max(team.lags for team in start.description.teams.values())
    if recipe.lags not in (None, lags):
        raise UserError(
            f"The model ({recipe.model}) has lags = {lags}, which cannot become {recipe.lags}. "
            "Remove it."
        )
    if not lags:
        return recipe
    return recipe.model_copy(update={"lags": lags})


def with_models_rate_limit(recipe: ControlRecipe, start: StartingPolicy | None) -> ControlRecipe:
    """Give a run the rate limit of its model, unless it sets another."""
    if start is None:
        return recipe
    limits = {team.actions.max_change for team in start.description.teams.values()}
    if not any(limits):
        if recipe.max_action_change:
            raise UserError(
                f"The model ({recipe.model}) has no max_action_change, so its outputs are whole "
                "actions, and not moves. A model must have been trained with that setting. "
                "Train without --model, or use this one as guide or teacher."
            )
        return recipe
    if recipe.max_action_change:
        return recipe
    if len(limits) > 1:
        raise UserError(
            f"The policies of the model ({recipe.model}) have a max_action_change. Set it here too."
        )
    return recipe.model_copy(update={"max_action_change": list(limits.pop())})


def inherited_settings(
    recipe: ControlRecipe, start: StartingPolicy, teams: Mapping[str, Team]
) -> dict[str, Any]:
    """Check that the model fits the run, and return the settings that it decides."""
    subject = f"The model ({recipe.model})"
    network = start.description.network
    _refuse_other_networks(subject, network.algorithm, recipe.algorithm)
    _refuse_other_spaces(subject, start.description.teams, teams)
    if recipe.env:
        refuse_reordered(start.description.teams, teams, subject, "in the environment")

    applicable = DEFAULTS[recipe.algorithm]
    inherited = {key: getattr(network, key) for key in NETWORK_SETTINGS if key in applicable}
    inherited["encoder"] = network.encoder
    # The model's run knows where the encoder's file is after a move.
    if start.saved and start.saved.recipe.get("encoder"):
        inherited["encoder"] = start.saved.recipe["encoder"]
    if any(team.has_unscaled_images for team in teams.values()):
        inherited["normalise_images"] = bool(network.normalise_images)

    for key, value in inherited.items():
        given = getattr(recipe, key)
        # An encoder can be named anew, as long as the model has one.
        is_renamed_encoder = key == "encoder" and value
        if given is not None and given != value and not is_renamed_encoder:
            raise UserError(
                f"{subject} has {key} = {value}, which cannot become {given}. Remove it."
            )
    refuse_placeholders({"encoder": recipe.encoder or inherited["encoder"]})

    # This one may be changed, and the critics then start anew.
    if "normalise_critics" in applicable and network.normalise_critics is not None:
        inherited["normalise_critics"] = network.normalise_critics
    return inherited


def _family(algorithm: str) -> str:
    """Return a name that the algorithms whose actors have the same layers share."""
    if algorithm in ON_POLICY:
        return "ppo"
    if algorithm in PLANNING:
        return "mpc"
    if algorithm in extensions("control_algorithm"):
        return algorithm
    return "sac"


def _refuse_other_networks(subject: str, old_algorithm: str, algorithm: str) -> None:
    if _family(old_algorithm) == _family(algorithm):
        return
    remedy = "Use it as guide, not as model."
    if algorithm in ON_POLICY:
        remedy = "Use a stage of distill between them."
    raise UserError(f"{subject} is {old_algorithm}'s, and {algorithm} has other networks. {remedy}")


def _refuse_other_spaces(
    subject: str, old_teams: Mapping[str, Team], teams: Mapping[str, Team]
) -> None:
    check_spaces_match(old_teams, teams, subject, "here")
    for name, team in teams.items():
        old = old_teams[name]
        if list(old.observations) != list(team.observations):
            raise UserError(
                f"{subject} sees {', '.join(old.unlimited.observations)}. "
                "Make all else privileged, or use distill."
            )
        if not old.actions.has_bounds_of(team.actions):
            raise UserError(
                f"{subject} acts in {old.actions.text}, and here it is {team.actions.text}. "
                "Train it again with this --env, or with --action-range LOW,HIGH."
            )


def refuse_another_order(start: StartingPolicy, columns: Mapping[str, list[str]]) -> None:
    """Refuse the very columns that the model learned from, if they come in another order."""
    for role, old in start.columns.items():
        if role in columns and old != columns[role] and sorted(old) == sorted(columns[role]):
            raise UserError(
                "The model has its columns in another order. "
                f"Pass --set columns.{role}={','.join(old)}"
            )


def check_experts(recipe: ControlRecipe, teams: Mapping[str, Team], planned: PlannedModels) -> None:
    """Check the guide and the teacher. Each is a trained policy or a function."""
    # This is no row of the table of conflicts, since an earlier stage may supply the teacher.
    if recipe.algorithm == "distill" and not recipe.teacher:
        raise UserError(
            "distill needs a teacher. Pass --teacher with a run, or with FILE.py:FUNCTION."
        )
    for key in ("guide", "teacher"):
        expert = getattr(recipe, key)
        if _names_a_folder(expert):
            policy = find_start(expert, key, planned)
            assert policy is not None
            check_spaces_match(policy.description.teams, teams, f"The {key}", "here")
            refuse_reordered(policy.description.teams, teams, f"The {key}", "here")
        elif expert:
            find_function(expert, key)


def _names_a_folder(expert: object) -> bool:
    return isinstance(expert, str) and (":" not in expert or user_path(expert).is_dir())
