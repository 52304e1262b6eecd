"""Builds a language run's worker and learner, in three steps.

    ModelPlan      the model's files, checked against the settings and the rows
    ProcessPlan    its device, its memory and any inference server, in one process
    LoadedModel    its weights in that process, from which the worker and the learner are built

Importing this module imports torch and transformers.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.prediction import LoadRecipe
from treadle.config.recipe import (
    AllLearnerSettings,
    EvalRecipe,
    LanguageRecipe,
    ServeRecipe,
    imitates,
)
from treadle.domains.base import Warn
from treadle.domains.language.inputs import Examples, resumes_release_1_0
from treadle.domains.language.learner_inputs import settings_for_model, teacher_files
from treadle.domains.language.model_names import model_files, model_name
from treadle.domains.language.prompt_lengths import measure_prompts
from treadle.domains.language.quantising import refuse_what_cannot_be_quantised, with_chosen_bits
from treadle.domains.language.sampling import training_sampling
from treadle.domains.language.servers import plan_server, warn_of_unused_settings
from treadle.domains.language.usage import needs_float32, usage_of_run
from treadle.errors import UserError
from treadle.lm.chat.demonstrations import demonstrate
from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.build import build_local_engine
from treadle.lm.engine.engine import LocalEngine
from treadle.lm.engine.requests import Engine, StopChecker
from treadle.lm.engine.server.backends import ServerLaunch
from treadle.lm.engine.server.engine import ServerEngine
from treadle.lm.learner.build import build_learner
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.memory.needs import Needs
from treadle.lm.memory.plan import MemoryPlan
from treadle.lm.memory.shortage import check_memory, oversized_settings
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.embeddings import has_untrained_output
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, ModelFiles, round_tables, trainable
from treadle.lm.model.parity import check_parity
from treadle.lm.model.preparing import freeze_vision, load_teacher, load_weights
from treadle.lm.model.routing import has_experts
from treadle.lm.model.usage import Usage
from treadle.lm.model.usage_files import save_usage
from treadle.lm.model.vision import ImageEncoder
from treadle.lm.rollout.lockstep import LockstepSampler, LockstepWorker
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.lm.settings import EngineSettings, LearnerSettings, ModelSettings, PromptSettings
from treadle.runtime.extensions import extensions
from treadle.runtime.groups import TRAIN
from treadle.runtime.system.allocator import tune_allocator
from treadle.runtime.system.machine import ProcessRole, bound_kernel_caches
from treadle.runtime.weights import Weights
from treadle.tasks.functions import name_of
from treadle.tasks.scoring import UserCode

# What a prompt is taken to have where none was measured, as for a task or on a cluster's node.
UNMEASURED_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class RunSetup:
    """What a worker and a learner need of their run, besides the model."""

    seed: int = 0
    total_steps: int = 0
    # How each split is sampled.
    splits: Mapping[str, Split] = field(default_factory=dict)
    # The user's rewards or task, which only a process that samples has started.
    code: UserCode | None = None


class ProcessPlan(NamedTuple):
    """How one process holds a model."""

    role: ProcessRole
    hardware: Hardware
    memory: MemoryPlan
    # This is None unless an inference server samples.
    server: ServerLaunch | None


class ModelInfo(NamedTuple):
    """What only a process that has loaded the model knows."""

    hardware: Hardware
    has_tree_attention: bool
    trained_parameters: int
    # Which fast paths were chosen, and why others were not.
    compute_paths: str

    def __str__(self) -> str:
        if not self.trained_parameters:
            return f"on {self.hardware}"
        return f"on {self.hardware}, {self.trained_parameters:,} trained parameters"

    def describe_compute_paths(self) -> str:
        """Return the line that tells the user of the compute paths, at start-up."""
        return f"Compute paths: {self.compute_paths}"


class ModelPlan:
    """A model that has been checked against the settings and the rows, and is not loaded yet.

    It divides the recipe into the settings of each part. No part sees the whole.
    """

    def __init__(
        self,
        recipe: LanguageRecipe | EvalRecipe | ServeRecipe | LoadRecipe,
        examples: Examples,
        warn: Warn,
        moved_bases: Mapping[str, str] = {},
    ) -> None:
        """Read the model's files. `moved_bases` says where adapters' bases are on this machine."""
        name = model_name(recipe.model)
        self.files = model_files(name, moved_bases.get(name), recipe.processor_kwargs)
        self.model_settings = recipe.part(ModelSettings)
        self.engine_settings = recipe.part(EngineSettings)
        self.prompt_settings = recipe.part(PromptSettings)
        if self.files.processor and recipe.has_server:
            raise UserError("A model that sees needs --engine builtin.")

        # These are for a model that is trained.
        self.learner_settings: LearnerSettings | None = None
        self.usage: Usage | None = None
        # The names of the strategies that may need a part of their own in the worker.
        self.strategies: list[str] = []
        self.imitates = imitates(recipe)
        self.may_adapt_head = False
        # Release 1.0 also trained experts' adapters and unused vision towers, so its checkpoints
        # have tensors for those.
        self.trains_every_part = False
        if isinstance(recipe, LanguageRecipe):
            self.learner_settings = settings_for_model(recipe.part(AllLearnerSettings), self.files)
            self.usage = usage_of_run(recipe)
            self.strategies = [name_of(strategy) for strategy in (*recipe.sampling, *recipe.reuse)]
            self.trains_every_part = resumes_release_1_0(recipe)
            # A checkpoint of that release has no tensors for an adapter on the output head.
            self.may_adapt_head = self.imitates and not self.trains_every_part
        refuse_conflicts(recipe, Scope.MODEL)

        learner = self.learner_settings
        self.files = with_chosen_bits(self.files, self.model_settings, learner, warn)
        self.trains_vision = learner is not None and learner.train_vision
        self.image_encoder = None
        if self.files.processor:
            self.image_encoder = ImageEncoder(
                self.files.processor,
                is_frozen=not self.trains_vision,
                has_plane_positions=self.files.has_plane_positions,
            )
        self.renderer = Renderer(self.files, self.prompt_settings, self.image_encoder)
        if learner and (learner.lora_rank or self.files.adapter):
            self.renderer.use_adapter_end_tokens(self.files)
        self.teacher: ModelFiles | None = None
        if learner and learner.teacher:
            self.teacher = teacher_files(learner.teacher, self.files, self.renderer.context)

        # In tokens, for the first rows of each split.
        self.prompt_lengths: dict[str, list[int]] = {}
        for split, rows in examples.items():
            self.prompt_lengths[split] = measure_prompts(
                self.renderer,
                rows,
                warn,
                are_transcripts=self.imitates and split == TRAIN,
                has_images=self.image_encoder is not None,
            )

    @property
    def warnings_given(self) -> list[str]:
        """Return the kinds of warning that the run need not give again."""
        for lengths in self.prompt_lengths.values():
            if max(lengths, default=0) >= self.renderer.context:
                return ["prompt_too_long"]
        return []

    @property
    def longest_episode(self) -> int:
        """Return the tokens of the longest prompt that was measured, with the longest reply."""
        prompts = [length for lengths in self.prompt_lengths.values() for length in lengths]
        reply = 0 if self.imitates else self.prompt_settings.max_tokens
        return min(self.renderer.context, max(prompts, default=UNMEASURED_PROMPT_TOKENS) + reply)

    def plan_process(
        self, role: ProcessRole, warn: Warn, hardware: Hardware | None = None
    ) -> ProcessPlan:
        """Divide the device's memory, or refuse a role that cannot fit."""
        if hardware is None:
            hardware = Hardware.choose(self.model_settings, self.files.config)
        refuse_what_cannot_be_quantised(self.files, self.teacher, role, self.engine_settings)
        has_server = role.samples and self.engine_settings.has_server
        if self.learner_settings is None:
            role = replace(role, learns=False)
        needs = Needs(
            self.files,
            hardware,
            role,
            self.learner_settings,
            self.longest_episode,
            self.teacher,
            has_server,
        )
        if role.samples:
            warn_of_unused_settings(self.engine_settings, warn)

        server = None
        if has_server:
            # Without a known limit, the server chooses its own.
            has_limit = self.files.context or self.prompt_settings.max_context
            context = self.renderer.context if has_limit else None
            server, memory = plan_server(self.engine_settings, needs, context, warn)
            self.renderer.context = server.context or self.renderer.context
        else:
            memory = MemoryPlan.of(needs)
        if role.samples or role.learns:
            shortage = check_memory(memory)
            if shortage:
                warn(shortage)
            for warning in oversized_settings(memory, self.engine_settings.cache_tokens):
                warn(warning)
        why_not_float16 = hardware.why_not_float16(self.files.config)
        if why_not_float16:
            warn(f"float16 is a poor choice here, because {why_not_float16}. Leave dtype unset.")
        return ProcessPlan(role, memory.needs.hardware, memory, server)

    def load(self, role: ProcessRole, run: RunSetup, warn: Warn, stack: ExitStack) -> "LoadedModel":
        """Load the weights for a process in that role. The `stack` closes what is built on them."""
        return LoadedModel(self, self.plan_process(role, warn), run, warn, stack)

    def save_usage(self, folder: Path, dtype: torch.dtype) -> None:
        """Write beside a trained model how it is to be prompted and sampled."""
        assert self.usage
        save_usage(folder, self.usage.needing(dtype), self.files)

    def describe(self, info: ModelInfo) -> str:
        """Return the part of the opening line that names the model and where it runs."""
        description = f"{self.files.adapter or self.files.base} {info}"
        if self.files.bits:
            description += f", a {self.files.bits}-bit base"
        if self.engine_settings.has_server:
            description += f", sampled by {self.engine_settings.engine}"
        return description

    def detokenizer(self, policy_name: str = "") -> Detokenizer:
        """Return what turns the model's tokens into text for the episode log."""
        plain_token = self.files.tokenizer.encode("a", add_special_tokens=False)[-1]
        return Detokenizer(self.renderer.decode, plain_token)


class LoadedModel:
    """A model's weights in one process. It builds that process's worker, its learner or both."""

    def __init__(
        self,
        plan: ModelPlan,
        process: ProcessPlan,
        run: RunSetup,
        warn: Warn,
        stack: ExitStack,
        shared_bases: dict[str, Model] | None = None,
    ) -> None:
        """Load it. Its frozen weights are shared with others that get the same `shared_bases`."""
        self.plan = plan
        self._process = process
        self._run = run
        self._stack = stack
        hardware = process.hardware
        learner = plan.learner_settings
        if hardware.device.type == "cpu":
            tune_allocator(min(process.memory.free, 3 * process.memory.least))
            bound_kernel_caches()

        self.model = load_weights(plan.files, hardware, learner, process.role, shared_bases)
        if learner and learner.lora_rank:
            self.model = self._with_adapter(learner)
        self.parity = check_parity(self.model, plan.image_encoder)
        trains_unused_tower = plan.trains_every_part and not plan.image_encoder
        if not (plan.trains_vision or trains_unused_tower):
            freeze_vision(self.model, hardware, process.role)
        round_tables(self.model, hardware.dtype)
        self.paths = choose_paths(
            self.model, self.parity, hardware, prepacks=process.memory.prepacks
        )
        self._replays_routes = bool(learner and learner.replay_routes and has_experts(self.model))
        self._warn_of_missing_paths(warn)

        trained_parameters = sum(weight.numel() for weight in trainable(self.model).values())
        self.info = ModelInfo(hardware, self.parity.tree, trained_parameters, self.paths.describe())
        # Workers get the weights in the dtype that sampling computes in.
        self.dtype = hardware.dtype

    def _with_adapter(self, learner: LearnerSettings) -> Model:
        plan = self.plan
        adapts_head = False
        if plan.may_adapt_head:
            adapts_head = has_untrained_output(self.model, plan.renderer.framing_tokens())
        return with_new_adapter(
            self.model,
            learner,
            self._run.seed,
            plan.files.revision,
            adapts_head=adapts_head,
            adapts_every_part=plan.trains_every_part,
        )

    def _warn_of_missing_paths(self, warn: Warn) -> None:
        if not self.parity.tree:
            warn(
                "This model runs on its stock cache and unpacked rows, because "
                f"{self.parity.why_not_tree}. The results are the same, but slower."
            )
        if not self._replays_routes or self.plan.imitates:
            return
        if not self.parity.experts:
            why = "its routers choose in an unknown way"
        elif self.plan.engine_settings.has_server:
            why = "Treadle records them only in the built-in engine"
        else:
            return
        warn(f"This model's expert routes are not replayed, because {why}. Watch logprob_gap.")

    def build_worker(self, weights: Weights) -> LanguageWorker:
        """Return a worker that samples with the versions in `weights`."""
        run = self._run
        assert run.code is not None, "only a process that samples has a worker"
        worker_class = LockstepWorker if self._process.role.deterministic else LanguageWorker
        return worker_class(
            self.build_sampler(weights),
            run.code,
            run.splits,
            seed=run.seed,
            total_steps=run.total_steps,
            max_calls=self.plan.prompt_settings.max_calls,
        )

    def build_learner(self, policy_name: str = "") -> LanguageLearner:
        """Return a learner that takes the model over. Any sampler has to be built before it."""
        plan = self.plan
        memory = self._process.memory
        hardware = self._process.hardware
        assert plan.learner_settings
        return build_learner(
            self.model,
            plan.files.processor_or_tokenizer,
            plan.learner_settings,
            parity=self.parity,
            hardware=hardware,
            total_steps=self._run.total_steps,
            max_tokens=plan.prompt_settings.max_tokens,
            pack_tokens=plan.learner_settings.pack_tokens or memory.pack_tokens,
            activation_tokens=memory.activation_tokens,
            policy=policy_name,
            teacher=self._load_teacher(),
            save_usage=plan.save_usage,
            coarse_weights=memory.needs.has_coarse_weights,
            moments_on_host=memory.moments_on_host,
            tensor_parallel=self._process.role.tensor_parallel,
        )

    def _load_teacher(self) -> Model | None:
        files = self.plan.teacher
        if files is None:
            return None
        is_rounded = self.dtype != torch.float32 and needs_float32(files.adapter or files.base)
        return load_teacher(files, self.model.device, self.dtype, rounds_at_random=is_rounded)

    def build_sampler(
        self, weights: Weights, prompted_as: ModelPlan | None = None
    ) -> EngineSampler:
        """Return a sampler for this model, with its own prompt settings or another policy's."""
        if prompted_as is None:
            prompted_as = self.plan
        sampler_class: type[EngineSampler] = self._class_for("sampler", EngineSampler)
        if self._process.role.deterministic:
            sampler_class = LockstepSampler
        engine = self._build_engine()
        return sampler_class(engine, weights, prompted_as.renderer, prompted_as.prompt_settings)

    def build_sampler_for_clients(self, weights: Weights) -> EngineSampler:
        """Return a sampler that adds no system prompt and no stop strings.

        A server adds those itself, where a client has sent none.
        """
        plan = self.plan
        settings = plan.prompt_settings.model_copy(update={"system": None, "stop": []})
        renderer = Renderer(plan.files, settings, plan.image_encoder)
        return EngineSampler(self._build_engine(), weights, renderer, settings)

    def _build_engine(self) -> Engine:
        plan = self.plan
        server = self._process.server
        stop_checker = StopChecker(plan.files.end_tokens, plan.renderer.decode)
        if server:
            engine = ServerEngine(
                self.model, plan.files.tokenizer, plan.engine_settings, server, stop_checker
            )
            return self._stack.enter_context(closing(engine))
        return build_local_engine(
            self.model,
            self.paths,
            engine_class=self._class_for("engine", LocalEngine),
            stop_checker=stop_checker,
            limits=self._process.memory.engine_limits(plan.engine_settings.cache_tokens),
            experts=self.parity.experts if self._replays_routes else None,
            image_encoder=plan.image_encoder,
        )

    def _class_for(self, seam: str, usual: type) -> type:
        """Return the class that one of the run's strategies puts in place of the usual one."""
        for name in self.plan.strategies:
            if name in extensions(seam):
                return extensions(seam)[name]
        return usual


def training_splits(
    recipe: LanguageRecipe, names: Iterable[str], renderer: Renderer | None
) -> dict[str, Split]:
    """Return how the training rows and the named held-out sets are sampled.

    Only a worker that is given a `renderer` can turn transcripts into episodes.
    """
    held_out = Split.for_evaluation(recipe.eval)
    held_out = replace(held_out, sampling=replace(held_out.sampling, is_checkable=recipe.verifies))
    splits = dict.fromkeys(names, held_out)
    splits[TRAIN] = Split(
        recipe.group_size,
        training_sampling(recipe),
        demonstrate=partial(demonstrate, renderer) if renderer else None,
        imitates=imitates(recipe),
    )
    return splits
