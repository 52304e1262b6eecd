"""The frozen models that sample rollouts, and what an episode says about each."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from treadle.config.recipe import EvalRecipe
from treadle.domains.language.build import LoadedModel, ModelPlan, RunSetup
from treadle.domains.language.inputs import Examples
from treadle.domains.language.multi_policy import MultiPolicyPlan, plan_models
from treadle.domains.language.rollouts.new_weights import refuse_unless_finite, with_new_weights
from treadle.errors import UserError
from treadle.lm.chat.sampled_transcripts import tokenizer_id
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.pins import revision_of, tokenizer_files, weight_files
from treadle.lm.rollout.multi_policy import MultiPolicySampler
from treadle.lm.rollout.sampler import Sampler
from treadle.lm.rollout.swapping import SwappableSampler
from treadle.lm.settings import PromptSettings
from treadle.provenance.fingerprints import digest
from treadle.provenance.named_files import file_digest
from treadle.runtime.system.machine import ProcessRole
from treadle.runtime.weights import Weights

# The name of the policy in a recipe that has only one.
ONLY_POLICY = ""


class ModelIdentity(NamedTuple):
    """Which model a policy is, at one version."""

    name: str
    # The fingerprints of its files, and of its vocabulary. A provider's model has neither.
    model_id: str = ""
    tokenizer_id: str = ""


class RolloutModels:
    """Plans the models, loads them when asked, and later puts new weights in their place."""

    def __init__(self, recipe: EvalRecipe, examples: Examples, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._seed = recipe.seed
        self.plan = plan_models(recipe, examples, warn)
        # The version of the newest weights of any policy. Those of the start have the version 0.
        self.version = 0
        self.prompt_settings: dict[str, PromptSettings] = {}  # by policy
        self.identities: dict[tuple[str, int], ModelIdentity] = {}  # by policy and version
        self._local_plans: dict[str, ModelPlan] = {}
        self._swappable: dict[str, SwappableSampler] = {}

        if isinstance(self.plan, MultiPolicyPlan):
            for name, policy in self.plan.policies.items():
                if policy.settings.base_url:
                    self.prompt_settings[name] = policy.recipe.part(PromptSettings)
                    self.identities[name, 0] = ModelIdentity(str(policy.recipe.model))
                else:
                    self._local_plans[name] = self.plan.model_plans[name]
        else:
            self._local_plans[ONLY_POLICY] = self.plan
        for name, plan in self._local_plans.items():
            self.prompt_settings[name] = plan.prompt_settings
            self.identities[name, 0] = _identity(plan, plan.files.adapter or plan.files.base)

    def fingerprint(self) -> str:
        """Return what stays the same as long as the models do, wherever their files are moved."""
        policies = sorted(self.identities.items())
        return digest(f"{key} {each.model_id or each.name}" for key, each in policies)

    def load(self, stack: ExitStack, say: Callable[[str], None]) -> tuple[Sampler, str]:
        """Load the weights. Return the sampler, and words for the models and where they run."""
        loaded = self.plan.load(ProcessRole(), RunSetup(self._seed), self._warn, stack)
        say(loaded.info.describe_compute_paths())
        self._sampler = loaded.build_sampler(Weights.as_loaded(loaded.dtype))
        if not isinstance(self._sampler, MultiPolicySampler):
            self._swappable[ONLY_POLICY] = SwappableSampler(self._sampler)
            self._sampler = self._swappable[ONLY_POLICY]
        return self._sampler, self.plan.describe(loaded.info)

    @property
    def holds_an_old_model(self) -> bool:
        """Say whether a model that was replaced still has replies to finish."""
        return any(sampler.holds_an_old_model for sampler in self._swappable.values())

    def load_weights(self, policy: str, folder: Path, version: int) -> ModelIdentity:
        """Let a policy sample with a folder's weights from now on. A failure changes nothing."""
        if policy not in self._local_plans:
            if ONLY_POLICY in self._local_plans:
                raise UserError("policy: this server has only one model. Leave it out.")
            raise UserError(f"policy: name one of these: {', '.join(self._local_plans)}.")
        if self._local_plans[policy].engine_settings.has_server:
            raise UserError("New weights need --engine builtin.")

        swappable = self._swappable_of(policy)
        # The old model's cache is freed, so that the new one is planned with that memory.
        swappable.sleep()
        with with_new_weights(self._local_plans[policy], folder) as plan, ExitStack() as stack:
            identity = _identity(plan, str(folder))
            # Whatever there was to warn of was said at the start.
            loaded = plan.load(ProcessRole(), RunSetup(self._seed), lambda _: None, stack)
        refuse_unless_finite(loaded.model, folder)
        swappable.swap(_sampler_at(loaded, version))
        self.identities[policy, version] = identity
        self.version = version
        return identity

    def _swappable_of(self, policy: str) -> SwappableSampler:
        if policy not in self._swappable:
            assert isinstance(self._sampler, MultiPolicySampler)
            self._swappable[policy] = SwappableSampler(self._sampler.samplers[policy])
            self._sampler.samplers[policy] = self._swappable[policy]
        return self._swappable[policy]


def _sampler_at(loaded: LoadedModel, version: int) -> Sampler:
    """Return a sampler of the model as it was loaded, whose tokens get this version."""
    weights = Weights(loaded.dtype)
    weights.publish(version, {})
    sampler = loaded.build_sampler(weights)
    sampler.refresh_weights()
    return sampler


def _identity(plan: ModelPlan, name: str) -> ModelIdentity:
    return ModelIdentity(name, digest(_file_digests(plan.files)), tokenizer_id(plan.renderer))


def _file_digests(files: ModelFiles) -> Iterable[str]:
    """Describe a model and any adapter on it: a folder by its files, and a Hub id by its commit."""
    for name in filter(None, (files.base, files.adapter)):
        folder = Path(name)
        if not folder.is_dir():
            yield f"{name}@{files.revision if name == files.base else revision_of(name)}"
            continue
        for file in [*weight_files(folder), *tokenizer_files(folder)]:
            # An adapter's configuration holds its base's path, which may move.
            if file.name != "adapter_config.json":
                yield file_digest(file)
