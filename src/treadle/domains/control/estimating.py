"""Evaluates policies and controllers from a log alone, without an environment."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from treadle.config.files import StrPath, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.recipe import EstimateRecipe, PlayRecipe
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.control.acting import ActingPolicyFactory, ActorRunner, Controller
from treadle.control.defaults import MOST_CHOICES
from treadle.control.description import check_spaces_match
from treadle.control.log_evaluation.estimation import LogEstimator, why_too_small
from treadle.control.log_evaluation.players import shares_its_memory
from treadle.control.log_evaluation.stretches import HELD_OUT_SHARE, split_log
from treadle.control.logs.log import Log
from treadle.control.logs.reading import read_log
from treadle.control.names import ACTION, labels, named_by_columns
from treadle.control.settings import LogSettings
from treadle.control.spaces import SOLO, Team, select
from treadle.domains.control.evaluation.candidates import Candidate, find_candidates
from treadle.domains.control.evaluation.remarks import training_warnings
from treadle.domains.control.held_out import has_learned_from, why_not_modelled
from treadle.errors import UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import pick, user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.machine import torch_settings
from treadle.tasks.data.load import data_names
from treadle.tasks.settings import Function


def evaluate_on_log(models: Sequence[StrPath | Function], settings: Mapping[str, Any]) -> Metrics:
    """Estimate each policy against the controller that made the log.

    The first run with a log supplies it and how it is read, unless the settings say otherwise.
    """
    candidates = find_candidates(models)
    recipe = _recipe(candidates, settings)
    team = _team_of_runs(candidates)
    if team and "action_range" not in settings:
        recipe = recipe.model_copy(update={"action_range": []})
    log = read_log(
        recipe.part(LogSettings), team, (), imitates=False, most_choices=MOST_CHOICES["iql"]
    )
    log = with_names(log)
    problem = why_no_estimate(log, recipe.holdout or HELD_OUT_SHARE)
    if problem:
        raise UserError(f"{problem} Evaluate in an environment, with --env.")

    result = estimate(candidates, log, recipe)
    warnings = [*log.warnings, *_warnings_of_runs(candidates, log, recipe)]
    if log.columns and not (team or recipe.action_range):
        warnings += _warnings_of_bounds(log)
    return result | {"warnings": warnings}


def _recipe(candidates: Sequence[Candidate], settings: Mapping[str, Any]) -> EstimateRecipe:
    for key in settings:
        if key in PlayRecipe.model_fields and key not in EstimateRecipe.model_fields:
            remedy = "pass --env, since no run here brings an environment"
            if "data" in settings:
                remedy = "give --env in place of --data"
            raise UserError(
                f"{key} is for playing episodes, and this is an estimate from a log. "
                f"Remove it, or {remedy}."
            )
    with_data = [own.saved for own in candidates if own.saved and "data" in own.saved.recipe]
    stored = pick(with_data[0].recipe, set(LogSettings.model_fields)) if with_data else {}
    values = overlay(stored, settings)
    refuse_placeholders(values)
    # A policy with lags keeps its past itself.
    return validate(EstimateRecipe, values | {"lags": None})


def _team_of_runs(candidates: Sequence[Candidate]) -> Team | None:
    """Return the spaces of the first trained policy, as far as its actor uses them."""
    for candidate in candidates:
        if candidate.saved:
            teams = candidate.saved.description.teams
            if SOLO not in teams or teams[SOLO].agents:
                raise UserError(f"{candidate.name} plays several agents, and a log has only one.")
            return teams[SOLO]
    return None


def with_names(log: Log) -> Log:
    """Call the numbers of a table's observations and actions as its headers do."""
    return replace(log, team=named_by_columns(log.team, log.spelled_columns, keeps_names=False))


def why_no_estimate(log: Log, share: float) -> str | None:
    """Say why this log gives no estimate at all, with this share of it held out."""
    return why_not_modelled(log) or why_too_small(log, share)


def estimate(candidates: Sequence[Candidate], log: Log, recipe: EstimateRecipe) -> Metrics:
    """Fit one model to a log without lags, and return its account of each candidate as JSON."""
    policies = [_acting_policy(candidate, log, recipe) for candidate in candidates]
    logging_controller = None
    if recipe.logging_controller:
        (logger,) = find_candidates([recipe.logging_controller])
        logging_controller = _acting_policy(logger, log, recipe)

    estimates = []
    with Terminal() as terminal, torch_settings(1, deterministic=False):
        terminal.show_activity("fitting a model to the log")
        estimator = LogEstimator(
            log,
            split_log(log.fragment, recipe.holdout or HELD_OUT_SHARE),
            seed=recipe.seed,
            horizon=recipe.horizon,
            logging_controller=logging_controller,
        )
        for candidate, policy in zip(candidates, policies, strict=True):
            terminal.show_activity(f"estimating {candidate.name}")
            estimates.append({"name": candidate.name} | estimator.estimate(policy))

    observed = [label for key, part in log.team.parts.items() for label in labels(key, part)]
    return estimator.describe() | {
        "observation_names": [str(label) for label in observed],
        "action_names": [str(label) for label in labels(ACTION, log.team.actions)],
        "estimates": estimates,
    }


def _acting_policy(candidate: Candidate, log: Log, recipe: EstimateRecipe) -> ActingPolicyFactory:
    """Return what lets a candidate act on the log's observations, or say why it cannot."""
    source = candidate.source
    if callable(source):
        make_controller = partial(Controller, source, log.team)
        is_class = inspect.isclass(getattr(source, "func", source))
        observations = select(log.fragment.observations, (slice(-1), 0))
        if not is_class and shares_its_memory(make_controller, observations):
            raise UserError(
                f"{candidate.name} gives other actions for the same observations, so it has a "
                "memory or is random. Many trials are played side by side: name a class, of which "
                "each trial gets an instance."
            )
        return make_controller

    teams = {name: team.unlimited for name, team in source.description.teams.items()}
    check_spaces_match(teams, {SOLO: log.team}, candidate.name, "in the log")
    _refuse_other_columns(candidate.name, source.recipe.get("columns", {}), log)
    return partial(ActorRunner, source.read(recipe.encoder).policy().actors[SOLO], recordings={})


def _refuse_other_columns(name: str, learned: Mapping[str, list[str]], log: Log) -> None:
    """Refuse a policy that would get the columns that it learned from in another order."""
    for role in (*log.team.parts, ACTION):
        own = learned.get(role, [])
        here = log.columns.get(role, [])
        if own != here and set(own) & set(here):
            raise UserError(
                f"{name} has learned from {', '.join(own)}, and here the {role} is "
                f"{', '.join(here)}. Estimate it by itself, and without columns.{role}."
            )


def _warnings_of_runs(
    candidates: Sequence[Candidate], log: Log, recipe: EstimateRecipe
) -> Iterator[str]:
    """Warn of each run that diverged, or that has learned from the held-out stretches."""
    share = recipe.holdout or HELD_OUT_SHARE
    for candidate in candidates:
        saved = candidate.saved
        if not (saved and "data" in saved.recipe):
            continue
        for warning in training_warnings(saved):
            yield f"{candidate.name}: {warning}"
        if has_learned_from(RunFolder(saved.path), log):
            if saved.recipe.get("holdout") != share:
                yield (
                    f"{candidate.name} has learned from the stretches that are held out here, so "
                    f"its estimate may be too high. To avoid that, train with --holdout {share:g}."
                )
        elif _share_a_file(saved.recipe["data"], recipe.data):
            yield (
                f"The log's rows or rewards are not those that {candidate.name} has learned from, "
                "so it may have learned from the stretches that are held out here, and its "
                "estimate may be too high. To avoid that, train it on the log as it is read here."
            )


def _share_a_file(first: Any, second: Any) -> bool:
    """Say whether two values of `data` name one file, however spelled, or a folder and its file."""
    firsts = [user_path(name).resolve() for name in data_names(first)]
    seconds = [user_path(name).resolve() for name in data_names(second)]
    pairs = product(firsts, seconds)
    return any(one.is_relative_to(other) or other.is_relative_to(one) for one, other in pairs)


def _warnings_of_bounds(log: Log) -> Iterator[str]:
    """Warn that controllers are clipped to bounds which were only guessed from a table."""
    space = log.team.actions
    if space.kind != "choice":
        yield (
            f"A controller's actions are clipped to the table's extremes, {space.text}. If the "
            "machine allows more, a controller may look tamer than it is: give --action-range."
        )
