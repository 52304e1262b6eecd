"""Builds the parts of a run that has several policies, from those that each would have alone."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.build import ALONE, LoadedModel, ModelInfo, ModelPlan
from treadle.domains.language.inputs import Examples
from treadle.domains.language.policies import policies_of
from treadle.errors import UserError
from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.learner.multi_policy import MultiPolicyLearner
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, has_adapter, trainable
from treadle.lm.model.memory import MemoryPlan
from treadle.lm.rollout.multi_policy import MultiPolicySampler, OnDemand, WeightsOf, past_names
from treadle.lm.rollout.provider import RemoteSampler
from treadle.lm.rollout.sampler import Sampler
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.lm.settings import ModelSettings, PromptSettings
from treadle.runtime.machine import ProcessRole
from treadle.runtime.weights import Weights
from treadle.tasks.provider import Provider
from treadle.tasks.scoring import UserCode


def plan_models(
    recipe: LanguageRecipe | EvalRecipe,
    examples: Examples,
    warn: Warn,
    process_role: ProcessRole = ALONE,
    moved_bases: Mapping[str, str] = {},
) -> "ModelPlan | MultiPolicyPlan":
    return (MultiPolicyPlan if recipe.policies else ModelPlan)(
        recipe, examples, warn, process_role, moved_bases
    )


class MultiPolicyPlan:
    """Checked against the machine, and not loaded yet."""

    def __init__(
        self,
        recipe: LanguageRecipe | EvalRecipe,
        examples: Examples,
        warn: Warn,
        process_role: ProcessRole,
        moved_bases: Mapping[str, str],
    ) -> None:
        self.recipe, self.process_role, self.members = recipe, process_role, policies_of(recipe)
        self.settings = {name: member.settings for name, member in self.members.items()}
        self.certain = [name for name, member in self.members.items() if member.is_certain]

        def policy(name: str) -> ModelPlan:
            past = sum(own.past_versions for own in self.settings.values() if own.past_of == name)
            own = replace(
                process_role,
                learns=process_role.learns and self.settings[name].is_trained,
                versions=process_role.versions + past,
            )
            try:
                return ModelPlan(self.members[name].recipe, {}, warn, own, moved_bases)
            except UserError as error:
                raise UserError(f"policies.{name}: {error}") from None

        self.policies = OnDemand(
            policy, [name for name in self.certain if not self.settings[name].base_url]
        )
        if here := [
            own
            for own in self.policies.values()
            if own.process_role.samples or own.process_role.learns
        ]:
            plans = MemoryPlan.together(
                [own.memory for own in here], [own.files.base for own in here]
            )
            for own, plan in zip(here, plans, strict=True):
                own.memory = plan
            if shortage := plans[0].shortage():
                warn(shortage)
        self.warned_of: list[str] = []

    def load(self, seed: int, warn: Warn, stack: ExitStack) -> "LoadedMultiPolicy":
        return LoadedMultiPolicy(self, seed, warn, stack)

    def describe(self, info: ModelInfo) -> str:
        return f"{'; '.join(map(self.describe_member, self.certain))}; {info}"

    def detokenizer(self, name: str) -> Detokenizer:
        return self.policies[name].detokenizer()

    def describe_member(self, name: str) -> str:
        recipe, own, is_certain = self.members[name]
        if own.base_url or own.past_of:
            return f"{name} is {f'the past of {own.past_of}' if own.past_of else f'{recipe.model} at {own.base_url}'}"
        rank = recipe.lora_rank if isinstance(recipe, LanguageRecipe) else 0
        what = f"a rank {rank} adapter on {recipe.model}" if rank else recipe.model
        return f"{name} is {what}{', frozen' * own.frozen}{'' if is_certain else ', if a role has no other'}"


class LoadedMultiPolicy:
    def __init__(self, team: MultiPolicyPlan, seed: int, warn: Warn, stack: ExitStack) -> None:
        self._team, self._seed, self._stack, self.renderer = team, seed, stack, None
        bases: dict[str, Model] | None = (
            {} if team.process_role.ranks == 1 else None
        )  # sharding gives each its own
        self._models = OnDemand(
            lambda name: LoadedModel(team.policies[name], seed, warn, stack, bases),
            [
                name
                for name, own in team.policies.items()
                if own.process_role.samples or own.process_role.learns
            ],
        )
        self._samplers: OnDemand[Sampler] | None = None
        info = [model.info for model in self._models.values()]
        hardware = Hardware.choose(team.recipe.part(ModelSettings))
        self.info = ModelInfo(
            hardware, all(own.tree for own in info), sum(own.trained for own in info)
        )

    def worker(
        self, weights: Weights, splits: Mapping[str, Split], code: UserCode, total_steps: int
    ) -> LanguageWorker:
        team = self._team
        role_of = {
            team.recipe.policy_of(role): role for role in (*team.recipe.roles, *team.members, "")
        }
        probed = [
            role_of[name]
            for name in team.certain
            if team.settings[name].is_trained and name in role_of
        ]
        sampler = self.sampler(weights)
        return LanguageWorker(
            sampler,
            code,
            splits,
            seed=self._seed,
            total_steps=total_steps,
            max_calls=team.recipe.max_calls,
            probed_roles=probed,
        )

    def sampler(self, weights: Weights) -> Sampler:
        team = self._team

        def make(name: str) -> Sampler:
            member, is_past, _ = name.partition("#")
            recipe, own, _ = team.members[member]
            if own.base_url:
                provider = Provider(own.base_url, os.getenv(own.api_key_variable))
                remote = RemoteSampler(provider, str(recipe.model), recipe.part(PromptSettings))
                return self._stack.enter_context(closing(remote))
            source = self._models[str(own.past_of) if is_past else member]
            own_weights = WeightsOf(weights, name, trainable(source.model))
            return source.sampler(own_weights, prompted_as=team.policies[member])

        is_training = isinstance(team.recipe, LanguageRecipe)
        past = [
            past
            for name, own in team.settings.items()
            for past in past_names(name, own)
            if is_training
        ]
        self._samplers = OnDemand(make, [*team.certain, *past])
        return MultiPolicySampler(self._samplers, team.settings, team.recipe.policy_of)

    def learner(self, total_steps: int) -> MultiPolicyLearner:
        def make(name: str) -> LanguageLearner:
            if self._samplers is not None:
                self._samplers.load(
                    name
                )  # first, since it copies a model that the learner then takes over
            return self._models[name].learner(total_steps, name)

        adapts = any(
            own.recipe.lora_rank or (name in self._models and has_adapter(self._models[name].model))
            for name, own in self._team.members.items()
            if isinstance(own.recipe, LanguageRecipe)
        )
        return MultiPolicyLearner(
            make, self._team.settings, self._team.certain, has_adapters=adapts
        )
