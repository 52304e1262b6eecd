"""Builds what examines remote workers' answers."""

import json
import re
from datetime import date
from typing import Any

from treadle.domains.base import Warn
from treadle.domains.language.build import LoadedModel, ModelPlan, training_splits
from treadle.domains.language.domain import LanguageDomain
from treadle.domains.language.inputs import tasks_of
from treadle.domains.language.multi_policy import MultiPolicyPlan
from treadle.errors import UserError
from treadle.lm.chat.rendering import Renderer
from treadle.lm.model.memory import PACK_TOKENS
from treadle.lm.model.routing import has_experts
from treadle.lm.rollout.worker import LanguageWorker
from treadle.remote.payloads import Bounds
from treadle.remote.validator import LanguageValidator, given_only
from treadle.remote.verification import Verifier
from treadle.tasks.data.pictures import IMAGE_COLUMNS

CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def build_verifier(loaded: Any) -> Verifier:
    """Before a learner takes the model over, since it copies that."""
    assert isinstance(loaded, LoadedModel)  # a team has a task, which cannot be verified
    hardware = loaded.policy.hardware
    return Verifier(loaded.model, loaded.parity, hardware, PACK_TOKENS[hardware.device.type])


def with_a_fixed_date(domain: LanguageDomain) -> dict[str, Any]:
    """The chat template's arguments. Both sides must render the same prompt, in any time zone and at midnight."""
    template = (
        domain.policy.files.tokenizer.chat_template
        if isinstance(domain.policy, ModelPlan)
        else None
    )
    if not (isinstance(template, str) and CLOCK.search(template)):
        return domain.recipe.chat_template_kwargs
    fixed = CLOCK.sub(lambda call: json.dumps(date.today().strftime(call[2])), template)
    return {"chat_template": fixed} | domain.recipe.chat_template_kwargs


def build_validator(
    domain: LanguageDomain, variables: dict[str, Any], verifier: Verifier | None, warn: Warn
) -> LanguageValidator:
    """`variables` are the chat template's, as workers get them."""
    recipe, team = (
        domain.recipe,
        domain.policy if isinstance(domain.policy, MultiPolicyPlan) else None,
    )
    policies: dict[str, ModelPlan] = (
        domain.policy.policies
        if isinstance(domain.policy, MultiPolicyPlan)
        else {"": domain.policy}
    )
    learning = [own for own in policies.values() if own.learning and own.learning.replay_routes]
    if any(has_experts(own.files.skeleton()) for own in learning):
        warn(
            "Remote workers do not record this model's expert routes, so they are not replayed. Watch logprob_gap."
        )

    def bounds(name: str) -> Bounds | None:
        if name not in (team.members if team else policies):
            return None
        own, is_trained = policies[name], not team or team.settings[name].is_trained
        return Bounds(
            own.files.config.get_text_config().vocab_size,
            own.renderer.context,
            own.image_encoder,
            is_trained,
        )

    first = next(iter(policies.values()))
    prompts = first.prompts.model_copy(update={"chat_template_kwargs": variables})
    renderer = Renderer(first.files, prompts, first.image_encoder)
    splits, sampler = (
        training_splits(recipe, domain.examples, renderer),
        given_only(renderer, prompts),
    )
    chosen = [task.image_column for task in tasks_of(recipe).values() if task.image_column]
    pictured = (
        [*chosen, *IMAGE_COLUMNS] if any(own.image_encoder for own in policies.values()) else []
    )
    _refuse_rows_that_cannot_travel(domain, pictured)
    return LanguageValidator(
        LanguageWorker(
            sampler,
            domain.code,
            splits,
            seed=recipe.seed,
            total_steps=domain.plan.total_steps,
            max_calls=recipe.max_calls,
        ),
        renderer,
        bounds,
        window=domain.plan.staleness + domain.plan.versions * recipe.publish_every,
        image_columns=pictured,
        verifier=verifier,
        tolerance=recipe.remote.verify_tolerance,
    )


def _refuse_rows_that_cannot_travel(domain: LanguageDomain, image_columns: list[str]) -> None:
    for example in (example for examples in domain.examples.values() for example in examples):
        images = set(map(example.row.find, image_columns))
        row = {key: value for key, value in example.row.items() if key not in images}
        try:
            json.dumps(example.prompt if domain.code.scorers[example.task].task is None else row)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{example.place}: remote workers get a task's rows as JSON, and {error}."
            ) from None
