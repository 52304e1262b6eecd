"""Settings that are each valid, and do not go together."""

import os
import re
from collections.abc import Iterator, Sequence

from treadle.cluster.settings import ClusterSettings
from treadle.config.files import recipe_text, storable
from treadle.config.paths import with_absolute_paths
from treadle.config.recipe import ControlRecipe, LanguageRecipe, Recipe
from treadle.console.text import count
from treadle.control.defaults import refuse_idle_settings
from treadle.control.settings import OFFLINE
from treadle.control.settings import QUALITY_FIGURES as CONTROL_FIGURES
from treadle.domains.language.inputs import tasks_of
from treadle.domains.language.policies import policies_of
from treadle.errors import UserError, did_you_mean, require
from treadle.launch.remote.conflicts import check_wide
from treadle.lm.settings import QUALITY_FIGURES as LANGUAGE_FIGURES
from treadle.runtime.best import LAST
from treadle.runtime.redaction import OPTION_SETTINGS, references_in, without_secrets
from treadle.tasks import functions
from treadle.tasks.processes.child import CHILD_MARKER

FREE_FORM = (
    "reward_options",
    "task_options",
    "method_options",
    "policies",
    "chat_template_kwargs",
    "processor_kwargs",
    "env_args",
    "eval_env_args",
    "wrappers",
)


def refuse_a_run_within_a_run() -> None:
    if os.environ.get(CHILD_MARKER) or functions.importing:
        raise UserError(
            "The file with the reward, task or environment starts a run when it is imported. "
            'Pass the function itself, or put the call under `if __name__ == "__main__":`.'
        )


def check_run_settings(recipe: Recipe) -> None:
    refuse_a_run_within_a_run()
    for tracker in recipe.log_to:
        require(tracker, f"log_to {tracker}")
    recipe.check_scale()
    if recipe.on_ray and ":" in recipe.device:
        raise UserError(
            "Ray deals the GPUs out. Use --device auto, and choose among them with CUDA_VISIBLE_DEVICES."
        )
    if isinstance(recipe, ControlRecipe):
        _check_control(recipe)
    else:
        _check_language(recipe)
    free_form = {key: value for key, value in recipe if key in FREE_FORM}
    recipe_text(storable(with_absolute_paths(free_form)), {})  # can it be stored?


def _check_language(recipe: LanguageRecipe) -> None:
    if recipe.inline and recipe.worker_range[1]:
        raise UserError(
            "inline runs your code in this process, and workers are other processes. Keep one of the two."
        )
    if recipe.steps and recipe.epochs:
        raise UserError("Both steps and epochs are set. Keep one of them.")
    if recipe.inline and recipe.command:
        raise UserError(
            "A command needs the gateway, which cannot answer a task that runs inline. Remove inline."
        )
    if recipe.deterministic and recipe.credit.duration_cap:
        raise UserError(
            "credit.duration_cap lets time decide the gradient, so it cannot be deterministic. Keep one."
        )
    _check_server(recipe)
    _check_team(recipe)
    check_wide(recipe)
    has_held_out = any(
        own.get("eval_data") is not None for own in (dict(recipe), *recipe.tasks.values())
    )
    _check_evaluation(
        recipe, LANGUAGE_FIGURES, None if has_held_out else "held-out rows. Set --eval-data"
    )


def _check_team(recipe: LanguageRecipe) -> None:
    if not policies_of(recipe):
        return
    if not all(task.task or task.command for task in tasks_of(recipe).values()):
        raise UserError(
            "policies play roles, which only a task or a command has. Set --task, or remove them."
        )
    if recipe.deterministic:
        raise UserError(
            "Several policies' engines take turns by timing, so the run cannot be deterministic."
        )
    if "spec_rl" in recipe.reuse:
        raise UserError(
            "spec_rl keeps one policy's answers as drafts, so it does not go with several. Remove it."
        )


def _check_server(recipe: LanguageRecipe) -> None:
    if recipe.has_server and recipe.deterministic:
        raise UserError(
            f"{recipe.engine} batches by timing, so it cannot be deterministic. Use --engine builtin."
        )
    split, given = (
        recipe.server.tensor_parallel if recipe.has_server else 1,
        recipe.cluster.worker_gpus or 1,
    )
    if recipe.worker_range[1] and recipe.device != "cpu" and max(1, given) != split:
        raise UserError(
            f"A worker gets {given:g} GPU (cluster.worker_gpus), and its engine would use {split} "
            "(server.tensor_parallel, with --engine vllm or sglang). Make them equal."
        )


def _check_control(recipe: ControlRecipe) -> None:
    if recipe.steps and recipe.env_steps:
        raise UserError("Both steps and env_steps are set. Keep one of them.")
    if (recipe.cluster.worker_gpus or 0) > 1:
        raise UserError(
            "cluster.worker_gpus cannot be above 1 in a control run, whose workers use one device."
        )
    if recipe.cluster.places_rewards:
        raise UserError(
            "cluster.reward_ settings do not apply to a control run, whose workers hold the environments."
        )
    refuse_idle_settings(recipe.algorithm, dict(recipe))
    if recipe.algorithm in OFFLINE:
        _check_offline(recipe)
    elif recipe.env is None:
        raise UserError(f"{recipe.algorithm} acts in an environment. Name one with --env.")
    elif recipe.control_rate:
        _check_pace(recipe)
    if (recipe.columns or recipe.action_range) and recipe.data is None:
        raise UserError(
            "columns and action_range describe a table, and no data is set. Pass --data, or remove them."
        )
    if recipe.video and not (recipe.env and recipe.eval_episodes):
        raise UserError(
            "video films the evaluations, which need an env and eval_episodes. Set those, or remove it."
        )
    lacking = "an environment. Set --env" if not recipe.env else "evaluations. Raise eval_episodes"
    _check_evaluation(
        recipe, CONTROL_FIGURES, None if recipe.env and recipe.eval_episodes else lacking
    )


def _check_offline(recipe: ControlRecipe) -> None:
    if recipe.data is None:
        raise UserError(
            f"{recipe.algorithm} learns from logs. Pass --data, with a Minari dataset or a table."
        )
    if recipe.worker_range[1]:
        raise UserError(
            f"{recipe.algorithm} collects nothing, so workers would idle. Remove them; --learners helps."
        )
    for key in (
        "env_args",
        "wrappers",
        "atari",
        "frame_stack",
        "max_episode_steps",
        "eval_env",
        "eval_env_args",
    ):
        if getattr(recipe, key) and not recipe.env:
            raise UserError(
                f"{key} needs an environment, and does not change the data. Set --env, or remove it."
            )


def _check_pace(recipe: ControlRecipe) -> None:
    if recipe.deterministic or recipe.ranks > 1:
        other = "deterministic" if recipe.deterministic else "several learners"
        raise UserError(
            f"Under a control_rate the clock decides what is learned, which {other} cannot. Keep one."
        )
    if recipe.staleness < 2:
        raise UserError(
            "Under a control_rate the actor must not wait for the learner. Raise staleness to 4."
        )
    if (recipe.cohorts or 1) > max(1, recipe.worker_range[0]):
        raise UserError(
            "A worker's cohorts take turns, so they cannot keep a control_rate. Remove cohorts."
        )


def _check_evaluation(recipe: Recipe, metrics: Sequence[str], lacking: str | None) -> None:
    ranks_by = None if recipe.keep_best == LAST else recipe.keep_best
    if lacking and (recipe.eval_every or ranks_by):
        raise UserError(f"{'eval_every' if recipe.eval_every else 'keep_best'} needs {lacking}.")
    pattern = f"eval(_|/.+/)(role/[^/]+/)?({'|'.join(metrics)})(/[^:]+)?(:min|:max)?"
    if ranks_by and not re.fullmatch(pattern, ranks_by):
        known = [f"eval_{name}" for name in metrics]
        raise UserError(
            f"keep_best cannot be '{recipe.keep_best}'.{did_you_mean(ranks_by, [*known, LAST])} "
            "It takes a held-out figure, such as eval_reward or eval_reward/NAME, or last."
        )


def _secret_warnings(recipe: Recipe) -> Iterator[str]:
    """A secret that came from a variable is read from there again, so only the others need a word."""
    options = {key: value for key, value in recipe if key in OPTION_SETTINGS}
    if isinstance(recipe, LanguageRecipe):
        options |= {
            "tasks": recipe.tasks,
            "policies": recipe.policies,
            "server": dict(recipe.server),
        }
    for variable, place in references_in(without_secrets(options)).items():
        if variable not in os.environ:
            yield (
                f"{place} holds a secret, which the run does not store. To resume or evaluate the run later, give the "
                f"setting again, or put the secret in the environment variable {variable}."
            )


def scale_warnings(recipe: Recipe, groups_per_step: int) -> Iterator[str]:
    yield from _secret_warnings(recipe)
    most, at_once = recipe.worker_range[1], (recipe.staleness + 1) * groups_per_step
    if isinstance(recipe, ControlRecipe) and most > groups_per_step:
        yield (
            f"The environments are in {count(groups_per_step, 'cohort')}, so some of the {most} workers will starve. "
            "Raise num_envs or cohorts, or use fewer workers."
        )
    elif most > at_once:
        yield (
            f"At most {count(at_once, 'row')} can be sampled at once, so some of the {most} workers will starve. "
            "Raise staleness or prompts_per_step, or use fewer workers."
        )
    if not recipe.on_ray and recipe.cluster != ClusterSettings():
        yield "[cluster] has no effect without --workers, --learners or --ray, so all runs in this process."
