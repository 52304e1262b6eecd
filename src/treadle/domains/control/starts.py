"""Checks that what a run starts from fits it: its model, its guide and its teacher."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.config.files import refuse_placeholders
from treadle.config.recipe import ControlRecipe
from treadle.control.defaults import DEFAULTS
from treadle.control.description import Description, refuse_misfit
from treadle.control.envs.making import find_function
from treadle.control.settings import ON_POLICY
from treadle.control.spaces import Team
from treadle.domains.control.finding import SavedPolicy, find_policy
from treadle.errors import UserError
from treadle.runtime.settings import user_path

SHAPE_THE_ACTOR = ("hidden", "recurrent", "normalise_observations", "encoder")


class Start(NamedTuple):
    """A policy that a run starts from."""

    description: Description
    columns: Mapping[str, list[str]]  # of the table that it learned from
    saved: SavedPolicy | None = None  # None while its stage has not run


Planned = Mapping[str, Start]  # the models of stages that have not run yet, by name


def find_start(name: str, key: str, planned: Planned, *, may_be_gone: bool = False) -> Start | None:
    if name in planned:
        return planned[name]
    if saved := find_policy(name):
        return Start(saved.description, saved.recipe.get("columns", {}), saved)
    if may_be_gone:
        return None
    problem = (
        "is not a control run or its model folder" if user_path(name).exists() else "does not exist"
    )
    remedy = "Check the path." if key == "model" else "Check the path, or write FILE.py:FUNCTION."
    raise UserError(f"{key}: {name} {problem}. {remedy}")


def _family(algorithm: str) -> str:
    """Its actors have the same layers."""
    return "ppo" if algorithm in ON_POLICY else "mrq" if algorithm == "mrq" else "sac"


def inherited_settings(
    recipe: ControlRecipe, start: Start, teams: Mapping[str, Team]
) -> dict[str, Any]:
    """Those that the model decides."""
    whose, (own_teams, network), applies = (
        f"The model ({recipe.model})",
        start.description,
        DEFAULTS[recipe.algorithm],
    )
    if _family(network.algorithm) != _family(recipe.algorithm):
        way = (
            "a stage of distill between them"
            if recipe.algorithm in ON_POLICY
            else "it as guide, not as model"
        )
        raise UserError(
            f"{whose} is {network.algorithm}'s, and {recipe.algorithm} has other networks. Use {way}."
        )
    refuse_misfit(own_teams, teams, whose, "here")
    for name, team in teams.items():
        old = own_teams[name]
        if list(old.observations) != list(team.observations):
            raise UserError(
                f"{whose} sees {', '.join(old.observations)}. Make all else privileged, or use distill."
            )
        if not old.actions.has_bounds_of(team.actions):
            raise UserError(
                f"{whose} acts in {old.actions.text}, and here it is {team.actions.text}. Train it again with "
                "this --env, or with --action-range LOW,HIGH."
            )
    inherited = {
        key: getattr(network, key) for key in SHAPE_THE_ACTOR if key in applies or key == "encoder"
    }
    if any(team.has_unscaled_images for team in teams.values()):
        inherited["normalise_images"] = bool(network.normalise_images)
    if start.saved:  # its run knows where the file is after a move
        inherited["encoder"] = start.saved.recipe.get("encoder") or network.encoder
    for key, value in inherited.items():
        given = getattr(recipe, key)
        if given is not None and (not value if key == "encoder" else given != value):
            raise UserError(f"{whose} has {key} = {value}, which cannot become {given}. Remove it.")
    refuse_placeholders({"encoder": recipe.encoder or inherited["encoder"]})
    if "normalise_critics" in applies and network.normalise_critics is not None:
        inherited["normalise_critics"] = network.normalise_critics
    return inherited


def refuse_another_order(start: Start, columns: Mapping[str, list[str]]) -> None:
    """Of the same columns as the model learned from."""
    for role, old in start.columns.items():
        if role in columns and old != columns[role] and sorted(old) == sorted(columns[role]):
            raise UserError(
                f"The model has its columns in another order. Pass --set columns.{role}={','.join(old)}"
            )


def _is_folder(adviser: object) -> bool:
    """As opposed to a function."""
    return isinstance(adviser, str) and (":" not in adviser or user_path(adviser).is_dir())


def check_advisers(recipe: ControlRecipe, teams: Mapping[str, Team], planned: Planned) -> None:
    if recipe.algorithm == "distill" and not recipe.teacher:
        raise UserError(
            "distill needs a teacher. Pass --teacher with a run, or with FILE.py:FUNCTION."
        )
    for key in ("guide", "teacher"):
        if _is_folder(adviser := getattr(recipe, key)) and (
            found := find_start(adviser, key, planned)
        ):
            refuse_misfit(found.description.teams, teams, f"The {key}", "here")
        elif adviser:
            find_function(adviser, key)
