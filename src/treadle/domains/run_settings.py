"""Checks of a run's settings that are no conflicts, and that all domains share."""

import os
import re
from collections.abc import Iterator, Sequence

from treadle.cluster.settings import ClusterSettings
from treadle.config.recipe import Recipe
from treadle.console.text import count
from treadle.errors import UserError, did_you_mean
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.security.redaction import OPTION_SETTINGS, references_in, without_secrets
from treadle.runtime.settings import Settings, pick


def check_keep_best(keep_best: str | None, metrics: Sequence[str]) -> None:
    """Refuse a `keep_best` that names none of the domain's metrics of quality."""
    if not keep_best or keep_best == LAST:
        return
    pattern = f"eval(_|/.+/)(role/[^/]+/)?({'|'.join(metrics)})(/[^:]+)?(:min|:max)?"
    if not re.fullmatch(pattern, keep_best):
        known = [f"eval_{name}" for name in metrics]
        raise UserError(
            f"keep_best cannot be '{keep_best}'.{did_you_mean(keep_best, [*known, LAST])} "
            "It takes a held-out figure, such as eval_reward or eval_reward/NAME, or last."
        )


def setting_warnings(recipe: Recipe, groups_per_step: int, *, sticky: bool) -> Iterator[str]:
    """Yield a warning for each setting that will not do what its user expects.

    `sticky` says that each of a step's groups is a cohort of environments, which one worker keeps.
    """
    yield from _secret_warnings(recipe)

    _, workers = recipe.worker_range
    groups_at_once = (recipe.staleness + 1) * groups_per_step
    if sticky and workers > groups_per_step:
        yield (
            f"The environments are in {count(groups_per_step, 'cohort')}, so some of the "
            f"{workers} workers will starve. Raise num_envs or cohorts, or use fewer workers."
        )
    elif workers > groups_at_once:
        yield (
            f"At most {count(groups_at_once, 'row')} can be sampled at once, so some of the "
            f"{workers} workers will starve. "
            "Raise staleness or prompts_per_step, or use fewer workers."
        )

    if not recipe.on_ray and recipe.cluster != ClusterSettings():
        yield (
            "[cluster] has no effect without --workers, --learners or --ray, "
            "so all runs in this process."
        )


def _secret_warnings(recipe: Recipe) -> Iterator[str]:
    options = pick(dict(recipe), (*OPTION_SETTINGS, "tasks", "policies", "server"))
    for key, value in options.items():
        if isinstance(value, Settings):
            options[key] = dict(value)
    for variable, place in references_in(without_secrets(options)).items():
        # A secret that came from a variable is read from there again.
        if variable not in os.environ:
            yield (
                f"{place} holds a secret, which the run does not store. To resume or evaluate the "
                "run later, give the setting again, or put the secret in the environment variable "
                f"{variable}."
            )
