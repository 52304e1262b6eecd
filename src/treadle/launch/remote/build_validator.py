"""Builds what checks and scores the groups that remote workers send."""

import json
import re
from datetime import date
from functools import partial
from typing import Any

from treadle.config.tasks import tasks_of
from treadle.domains.base import LoadedPolicy, Warn
from treadle.domains.language.build import LoadedModel, ModelPlan, training_splits
from treadle.domains.language.domain import LanguageDomain
from treadle.domains.language.multi_policy import MultiPolicyPlan
from treadle.domains.language.sampling import training_sampling
from treadle.errors import UserError
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.requests import Sampling
from treadle.lm.memory.plan import PACK_TOKENS
from treadle.lm.model.routing import has_experts
from treadle.lm.rollout.worker import LanguageWorker
from treadle.remote.payloads import Bounds
from treadle.remote.validator import LanguageValidator, PresampledSampler
from treadle.remote.verification import Verifier
from treadle.runtime.system.machine import device_kind
from treadle.tasks.data.images import IMAGE_COLUMNS

# A chat template's call for today's date. The second group is the date's format.
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def build_verifier(policy: LoadedPolicy) -> Verifier:
    """Return a verifier with a copy of the model. Build it before the learner."""
    assert isinstance(policy, LoadedModel), "several policies have a task, which is never verified"
    hardware = policy.info.hardware
    return Verifier(
        policy.model, policy.parity, hardware, PACK_TOKENS[device_kind(hardware.device)]
    )


def with_a_fixed_date(domain: LanguageDomain) -> dict[str, Any]:
    """Return the chat template's arguments, with a template whose date is fixed, if it has one.

    The run and its workers must render the same prompt, in any time zone and at midnight.
    """
    arguments = domain.recipe.chat_template_kwargs
    if not isinstance(domain.model_plan, ModelPlan):
        return arguments
    template = domain.model_plan.files.tokenizer.chat_template
    if not (isinstance(template, str) and DATE_CALL.search(template)):
        return arguments
    fixed = DATE_CALL.sub(lambda call: json.dumps(date.today().strftime(call[2])), template)
    return {"chat_template": fixed} | arguments


def build_validator(
    domain: LanguageDomain, template_kwargs: dict[str, Any], verifier: Verifier | None, warn: Warn
) -> LanguageValidator:
    """Return the run's validator. `template_kwargs` are those that workers render with."""
    recipe = domain.recipe
    if isinstance(domain.model_plan, MultiPolicyPlan):
        model_plans = list(domain.model_plan.model_plans.values())
    else:
        model_plans = [domain.model_plan]
    if any(map(_replays_routes, model_plans)):
        warn(
            "Remote workers do not record this model's expert routes, so they are not replayed. "
            "Watch logprob_gap."
        )

    image_columns = []
    if any(plan.image_encoder for plan in model_plans):
        chosen = [task.image_column for task in tasks_of(recipe).values() if task.image_column]
        image_columns = [*chosen, *IMAGE_COLUMNS]
    _refuse_rows_that_cannot_travel(domain, image_columns)

    # The workers' replies are scored here by an ordinary worker, whose sampler only repeats them.
    first = model_plans[0]
    settings = first.prompt_settings.model_copy(update={"chat_template_kwargs": template_kwargs})
    renderer = Renderer(first.files, settings, first.image_encoder)
    scoring_worker = LanguageWorker(
        PresampledSampler(renderer, settings),
        domain.code,
        training_splits(recipe, domain.examples, renderer),
        seed=recipe.seed,
        total_steps=domain.plan.total_steps,
        max_calls=recipe.max_calls,
    )
    return LanguageValidator(
        scoring_worker,
        renderer,
        partial(_bounds, domain.model_plan, training_sampling(recipe)),
        window=domain.plan.staleness + domain.plan.versions * recipe.publish_every,
        image_columns=image_columns,
        verifier=verifier,
        tolerance=recipe.remote.verify_tolerance,
    )


def _replays_routes(plan: ModelPlan) -> bool:
    learner = plan.learner_settings
    return bool(learner and learner.replay_routes and has_experts(plan.files.skeleton()))


def _bounds(
    plan: ModelPlan | MultiPolicyPlan, sampling: Sampling, policy_name: str
) -> Bounds | None:
    """Return the limits of a policy's calls, or None if the run has no policy of that name."""
    is_trained = True
    if isinstance(plan, MultiPolicyPlan):
        if policy_name not in plan.policies:
            return None
        is_trained = plan.settings[policy_name].is_trained
        plan = plan.model_plans[policy_name]
    elif policy_name:
        return None
    vocabulary_size = plan.files.config.get_text_config().vocab_size
    return Bounds(vocabulary_size, plan.renderer.context, plan.image_encoder, is_trained, sampling)


def _refuse_rows_that_cannot_travel(domain: LanguageDomain, image_columns: list[str]) -> None:
    """Refuse what JSON cannot hold. A worker gets a row's prompt, or for a task the whole row."""
    for examples in domain.examples.values():
        for example in examples:
            sent: Any = example.prompt
            if domain.code.reward_specs[example.task].task is not None:
                image_keys = {example.row.find(column) for column in image_columns}
                sent = {key: value for key, value in example.row.items() if key not in image_keys}
            try:
                json.dumps(sent)
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"{example.place}: remote workers get a task's rows as JSON, and {error}."
                ) from None
