"""Checks that what a run starts from fits it: its model, its guide and its teacher."""

from collections.abc import Mapping
from typing import Any

from treadle.control.defaults import DEFAULTS
from treadle.control.description import Description, refuse_misfit
from treadle.control.envs.making import find_function
from treadle.control.settings import ON_POLICY
from treadle.control.spaces import Team
from treadle.errors import UserError
from treadle.launch.control.finding import find_policy
from treadle.launch.recipe import ControlRecipe
from treadle.launch.recipe_file import refuse_placeholders
from treadle.runtime.settings import user_path

Planned = Mapping[str, Description]  # the models of stages that have not run yet, by name

SHAPE_THE_ACTOR = ("hidden", "recurrent", "normalise_observations", "encoder")


def described(name: str, key: str, planned: Planned, *, may_be_gone: bool = False) -> Description | None:
    if name in planned:
        return planned[name]
    if saved := find_policy(name):
        return Description.read(saved.folder)
    if may_be_gone:
        return None
    problem = "is not a control run or its model folder" if user_path(name).exists() else "does not exist"
    raise UserError(
        f"{key}: {name} {problem}. Check the path{'.' if key == 'model' else ', or write FILE.py:FUNCTION.'}"
    )


def _family(algorithm: str) -> str:
    """Its actors have the same layers."""
    return "ppo" if algorithm in ON_POLICY else "mrq" if algorithm == "mrq" else "sac"


def inherited_settings(recipe: ControlRecipe, start: Description, teams: Mapping[str, Team]) -> dict[str, Any]:
    """Those that the model decides."""
    whose, (own_teams, network), applies = f"The model ({recipe.model})", start, DEFAULTS[recipe.algorithm]
    if _family(network.algorithm) != _family(recipe.algorithm):
        way = "a stage of distil between them" if recipe.algorithm in ON_POLICY else "it as guide, not as model"
        raise UserError(f"{whose} is {network.algorithm}'s, and {recipe.algorithm} has other networks. Use {way}.")
    refuse_misfit(own_teams, teams, whose, "here")
    for name, team in teams.items():
        old = own_teams[name]
        if list(old.observations) != list(team.observations):
            raise UserError(f"{whose} sees {', '.join(old.observations)}. Make all else privileged, or use distil.")
        if not old.actions.has_bounds_of(team.actions):
            raise UserError(
                f"{whose} acts in {old.actions.text}, and here it is {team.actions.text}. Train it again with "
                "this --env, or with --action-range LOW,HIGH."
            )
    inherited = {key: getattr(network, key) for key in SHAPE_THE_ACTOR if key in applies or key == "encoder"}
    for key, value in inherited.items():
        given = getattr(recipe, key)
        if given is not None and (not value if key == "encoder" else given != value):
            raise UserError(f"{whose} has {key} = {value}, which cannot become {given}. Remove it.")
    refuse_placeholders({"encoder": recipe.encoder or network.encoder})
    if "normalise_critics" in applies and network.normalise_critics is not None:
        inherited["normalise_critics"] = network.normalise_critics
    return inherited


def refuse_another_order(recipe: ControlRecipe, columns: Mapping[str, list[str]]) -> None:
    """Of the same columns as the model learned from."""
    for role, old in saved.recipe.get("columns", {}).items() if (saved := find_policy(recipe.model)) else ():
        if role in columns and old != columns[role] and sorted(old) == sorted(columns[role]):
            raise UserError(f"The model has its columns in another order. Pass --set columns.{role}={','.join(old)}")


def _is_folder(adviser: object) -> bool:
    """As opposed to a function."""
    return isinstance(adviser, str) and (":" not in adviser or user_path(adviser).is_dir())


def check_advisers(recipe: ControlRecipe, teams: Mapping[str, Team], planned: Planned) -> None:
    if recipe.algorithm == "distil" and not recipe.teacher:
        raise UserError("distil needs a teacher. Pass --teacher with a run, or with FILE.py:FUNCTION.")
    for key in ("guide", "teacher"):
        if _is_folder(adviser := getattr(recipe, key)) and (found := described(adviser, key, planned)):
            refuse_misfit(found.teams, teams, f"The {key}", "here")
        elif adviser:
            find_function(adviser, key)
