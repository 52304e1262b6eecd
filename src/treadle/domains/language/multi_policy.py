"""Builds the parts of a run that has several policies, from those that each would have alone.

The recipe's own model may turn out to have no role, so it is planned and loaded only on demand.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from treadle.config.policies import policies_of
from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.build import LoadedModel, ModelInfo, ModelPlan, ProcessPlan, RunSetup
from treadle.domains.language.inputs import Examples
from treadle.domains.language.policies import errors_of_policy
from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.learner.multi_policy import MultiPolicyLearner
from treadle.lm.memory.plan import MemoryPlan
from treadle.lm.memory.shortage import check_memory
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, has_adapter, trainable
from treadle.lm.rollout.multi_policy import MultiPolicySampler, OnDemand, WeightsOf, past_names
from treadle.lm.rollout.provider import RemoteSampler
from treadle.lm.rollout.sampler import Sampler
from treadle.lm.rollout.worker import LanguageWorker
from treadle.lm.settings import ModelSettings, MultiPolicySettings, PromptSettings
from treadle.runtime.system.machine import ProcessRole
from treadle.runtime.weights import Weights
from treadle.tasks.provider import Provider


def plan_models(
    recipe: LanguageRecipe | EvalRecipe,
    examples: Examples,
    warn: Warn,
    moved_bases: Mapping[str, str] = {},
) -> "ModelPlan | MultiPolicyPlan":
    """Return the plan of a recipe's model, or of its several policies."""
    if recipe.policies:
        return MultiPolicyPlan(recipe, warn, moved_bases)
    return ModelPlan(recipe, examples, warn, moved_bases)


class MultiPolicyPlan:
    """Several policies whose models have been checked, and are not loaded yet."""

    # Their task writes the prompts, so the rows have none to render or to warn of.
    renderer = None
    warnings_given: tuple[str, ...] = ()

    def __init__(
        self, recipe: LanguageRecipe | EvalRecipe, warn: Warn, moved_bases: Mapping[str, str]
    ) -> None:
        self.is_training = isinstance(recipe, LanguageRecipe)
        self.model_settings = recipe.part(ModelSettings)
        self.role_settings = recipe.part(MultiPolicySettings)
        self.max_calls = recipe.max_calls
        self.policies = policies_of(recipe)
        self.settings = {name: policy.settings for name, policy in self.policies.items()}
        self.needed = [name for name, policy in self.policies.items() if policy.is_needed]
        self._needed_here = [name for name in self.needed if not self.settings[name].base_url]

        def plan_model(name: str) -> ModelPlan:
            with errors_of_policy(name):
                return ModelPlan(self.policies[name].recipe, {}, warn, moved_bases)

        self.model_plans = OnDemand(plan_model, self._needed_here)

    def plan_processes(
        self, role: ProcessRole, warn: Warn, *, may_imagine: bool = False
    ) -> OnDemand[ProcessPlan]:
        """Return how a process holds each policy. Those that it needs share its memory."""
        plan_process = partial(self._plan_process, role=role, warn=warn, may_imagine=may_imagine)
        processes = OnDemand(plan_process, self._needed_here)
        held = _held_policies(processes)
        if not held:
            return processes

        separate_plans = [processes[name].memory for name in held]
        memory_plans = MemoryPlan.together(separate_plans)
        for name, memory in zip(held, memory_plans, strict=True):
            processes[name] = processes[name]._replace(memory=memory)
        shortage = check_memory(memory_plans[0])
        if shortage:
            warn(shortage)
        return processes

    def _plan_process(
        self, name: str, role: ProcessRole, warn: Warn, may_imagine: bool
    ) -> ProcessPlan:
        past_versions = sum(
            other.past_versions for other in self.settings.values() if other.past_of == name
        )
        policy_role = replace(
            role,
            learns=role.learns and self.settings[name].is_trained,
            versions=role.versions + past_versions,
        )
        model_plan = self.model_plans[name]
        with errors_of_policy(name):
            # All policies have one dtype, so it cannot depend on any one's config.
            hardware = Hardware.choose(model_plan.model_settings, may_imagine=may_imagine)
            return model_plan.plan_process(policy_role, warn, hardware)

    def load(
        self, role: ProcessRole, run: RunSetup, warn: Warn, stack: ExitStack
    ) -> "LoadedMultiPolicy":
        """Load the needed policies for a process in that role."""
        return LoadedMultiPolicy(self, role, run, warn, stack)

    def detokenizer(self, policy_name: str) -> Detokenizer:
        """Return what turns a policy's tokens into text for the episode log."""
        return self.model_plans[policy_name].detokenizer()

    def describe(self, info: ModelInfo) -> str:
        """Return the part of the opening line that names the policies and where they run."""
        policies = "; ".join(map(self.describe_policy, self.needed))
        return f"{policies}; {info}"

    def describe_policy(self, name: str) -> str:
        """Return a clause that says what one policy is."""
        recipe, settings, is_needed = self.policies[name]
        if settings.past_of:
            return f"{name} is the past of {settings.past_of}"
        if settings.base_url:
            return f"{name} is {recipe.model} at {settings.base_url}"

        if isinstance(recipe, LanguageRecipe) and recipe.lora_rank:
            clause = f"{name} is a rank {recipe.lora_rank} adapter on {recipe.model}"
        else:
            clause = f"{name} is {recipe.model}"
        if settings.frozen:
            clause += ", frozen"
        if not is_needed:
            clause += ", if a role has no other"
        return clause


class LoadedMultiPolicy:
    """Several policies' weights in one process, from which one worker and one learner are built."""

    def __init__(
        self, plan: MultiPolicyPlan, role: ProcessRole, run: RunSetup, warn: Warn, stack: ExitStack
    ) -> None:
        self._plan = plan
        self._run = run
        self._stack = stack
        processes = plan.plan_processes(role, warn)
        # Policies on the same frozen weights share them, unless sharding gives each its own.
        shared_bases: dict[str, Model] | None = {} if role.ranks == 1 else None

        def load_model(name: str) -> LoadedModel:
            model_plan = plan.model_plans[name]
            return LoadedModel(model_plan, processes[name], run, warn, stack, shared_bases)

        self._models = OnDemand(load_model, _held_policies(processes))
        self._samplers: OnDemand[Sampler] | None = None

        infos = [model.info for model in self._models.values()]
        distinct_paths = dict.fromkeys(info.compute_paths for info in infos)
        self.info = ModelInfo(
            hardware=Hardware.choose(plan.model_settings),
            has_tree_attention=all(info.has_tree_attention for info in infos),
            trained_parameters=sum(info.trained_parameters for info in infos),
            compute_paths=" For another policy: ".join(distinct_paths),
        )
        self.dtype = self.info.hardware.dtype

    def build_worker(self, weights: Weights) -> LanguageWorker:
        """Return a worker whose sampler passes each call to the policy of its role."""
        run = self._run
        assert run.code is not None, "only a process that samples has a worker"
        return LanguageWorker(
            self.build_sampler(weights),
            run.code,
            run.splits,
            seed=run.seed,
            total_steps=run.total_steps,
            max_calls=self._plan.max_calls,
            probed_roles=self._roles_to_probe(),
        )

    def _roles_to_probe(self) -> list[str]:
        """Return one role for each policy that is trained."""
        plan = self._plan
        # A role may be named under [roles], be called like its policy, or have no name.
        roles = (*plan.role_settings.roles, *plan.policies, "")
        role_of = {plan.role_settings.policy_of(role): role for role in roles}
        trained = [name for name in plan.needed if plan.settings[name].is_trained]
        return [role_of[name] for name in trained if name in role_of]

    def build_sampler(self, weights: Weights) -> Sampler:
        """Return a sampler that has one sampler for each policy, and for each past version."""
        plan = self._plan
        names = list(plan.needed)
        if plan.is_training:
            for name, settings in plan.settings.items():
                names += past_names(name, settings)
        self._samplers = OnDemand(partial(self._build_one_sampler, weights=weights), names)
        return MultiPolicySampler(self._samplers, plan.settings, plan.role_settings.policy_of)

    def _build_one_sampler(self, name: str, weights: Weights) -> Sampler:
        """Return the sampler of a policy, or of one of its past versions, which is NAME#NUMBER."""
        policy_name, _, past_number = name.partition("#")
        recipe, settings, _ = self._plan.policies[policy_name]
        if settings.base_url:
            provider = Provider(settings.base_url, os.getenv(settings.api_key_variable))
            sampler = RemoteSampler(provider, str(recipe.model), recipe.part(PromptSettings))
            return self._stack.enter_context(closing(sampler))

        source_name = str(settings.past_of) if past_number else policy_name
        source = self._models[source_name]
        policy_weights = WeightsOf(weights, name, trainable(source.model))
        return source.build_sampler(policy_weights, prompted_as=self._plan.model_plans[policy_name])

    def build_learner(self) -> MultiPolicyLearner:
        """Return a learner that has one learner for each trained policy."""
        plan = self._plan
        has_adapters = any(self._trains_an_adapter(name) for name in plan.policies)
        return MultiPolicyLearner(
            self._build_one_learner, plan.settings, plan.needed, has_adapters=has_adapters
        )

    def _build_one_learner(self, name: str) -> LanguageLearner:
        # The sampler comes first, since it copies a model that the learner then takes over.
        if self._samplers is not None:
            self._samplers.load(name)
        return self._models[name].build_learner(name)

    def _trains_an_adapter(self, name: str) -> bool:
        recipe = self._plan.policies[name].recipe
        if not isinstance(recipe, LanguageRecipe):
            return False
        if recipe.lora_rank:
            return True
        return name in self._models and has_adapter(self._models[name].model)


def _held_policies(processes: Mapping[str, ProcessPlan]) -> list[str]:
    """Return the policies that a process has any use for. A learner has none for a frozen one."""
    return [name for name, plan in processes.items() if plan.role.samples or plan.role.learns]
