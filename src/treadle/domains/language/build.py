"""Builds a language run's parts from a recipe. Importing this module imports torch and transformers."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from treadle.config.recipe import AllLearnerSettings, EvalRecipe, LanguageRecipe, ServeRecipe
from treadle.domains.base import Warn
from treadle.domains.language.inputs import (
    Examples,
    imitates,
    model_files,
    model_name,
    resumes_release_1_0,
)
from treadle.domains.language.servers import beside, plan_launch
from treadle.domains.language.usage import usage_of
from treadle.errors import BadRequest, ContextFull, UserError
from treadle.lm.chat.demonstrations import demonstrate, supervised_turns
from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.build import build_local_engine
from treadle.lm.engine.engine import LocalEngine
from treadle.lm.engine.requests import Engine, Sampling, StopChecker
from treadle.lm.engine.server.backends import ServerLaunch
from treadle.lm.engine.server.engine import ServerEngine
from treadle.lm.learner.build import build_learner
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.embeddings import has_untrained_output
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import (
    Model,
    ModelFiles,
    refuse_unknown_layers,
    round_tables,
    trainable,
    vision_modules,
    with_new_adapter,
)
from treadle.lm.model.memory import MemoryPlan
from treadle.lm.model.parity import check_parity
from treadle.lm.model.rounding import StochasticRounding
from treadle.lm.model.routing import has_experts
from treadle.lm.model.usage import Usage
from treadle.lm.model.usage_files import save_usage
from treadle.lm.model.vision import ImageEncoder
from treadle.lm.rollout.lockstep import LockstepSampler, LockstepWorker
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.lm.settings import (
    EngineSettings,
    LearnerSettings,
    LoraSettings,
    ModelSettings,
    PromptSettings,
)
from treadle.runtime.extensions import extensions
from treadle.runtime.groups import TRAIN
from treadle.runtime.machine import ProcessRole, bound_kernel_caches
from treadle.runtime.system.allocator import tune_allocator
from treadle.runtime.weights import Weights
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example
from treadle.tasks.functions import name_of
from treadle.tasks.scoring import UserCode

RENDERED_UP_FRONT = 2000  # rows of each split; a later row's problem is counted when its turn comes
RENDERED_WITH_IMAGES = 32
DEFAULT_LR, DEFAULT_ADAPTER_LR = 1e-5, 1e-4
ALONE = ProcessRole()


class ModelPlan:
    """A model that has been checked against the data and the machine, and is not loaded yet."""

    def __init__(
        self,
        recipe: LanguageRecipe | EvalRecipe | ServeRecipe,
        examples: Examples,
        warn: Warn,
        process_role: ProcessRole = ALONE,
        moved_bases: Mapping[str, str] = {},
    ) -> None:
        name, self.process_role = model_name(recipe.model), process_role
        self.files = model_files(name, moved_bases.get(name), recipe.processor_kwargs)
        trains_vision = isinstance(recipe, LanguageRecipe) and recipe.train_vision
        self.image_encoder = (
            ImageEncoder(self.files.processor, is_frozen=not trains_vision)
            if self.files.processor
            else None
        )
        if self.image_encoder and recipe.has_server:
            raise UserError("A model that sees needs --engine builtin.")
        if trains_vision and not self.image_encoder:
            raise UserError(
                f"train_vision applies to models that see, and {recipe.model} is used for text only."
            )
        self.hardware, self.engine = (
            Hardware.choose(recipe.part(ModelSettings)),
            recipe.part(EngineSettings),
        )
        self.prompts = recipe.part(PromptSettings)
        self.renderer = Renderer(self.files, self.prompts, self.image_encoder)
        # The names of the strategies that may need a part of their own in the worker.
        self.strategies: list[str] = []
        if isinstance(recipe, LanguageRecipe):
            self.strategies = [name_of(strategy) for strategy in (*recipe.sampling, *recipe.reuse)]
        self.learning = (
            self._resolved(recipe.part(AllLearnerSettings))
            if isinstance(recipe, LanguageRecipe)
            else None
        )
        self._usage = (
            Usage.of_run(self.prompts, recipe.eval) if isinstance(recipe, LanguageRecipe) else None
        )
        self.imitates = bool(self.learning and self.learning.algorithm == "sft")
        # A checkpoint of release 1.0 has no tensors for an adapter on the output head.
        self.may_adapt_head = (
            self.imitates and isinstance(recipe, LanguageRecipe) and not resumes_release_1_0(recipe)
        )
        if self.learning and (self.learning.lora_rank or self.files.adapter):
            self.renderer.teach_an_adapter(self.files)
        self.teacher = (
            self._teacher(self.learning.teacher)
            if self.learning and self.learning.teacher
            else None
        )
        self.prompt_lengths = {
            name: own for name in examples if (own := self._measure(name, examples[name], warn))
        }
        self.learns = bool(self.learning and process_role.learns)
        self.launch, taken = self._launch(warn) if process_role.samples else None, None
        if self.launch:
            self.hardware, taken = beside(
                self.launch, self.engine.server, self.hardware, learns=self.learns
            )
        self.memory = MemoryPlan.estimate(
            self.files, self.hardware, self.learning, process_role, taken, self.teacher
        )
        if (process_role.samples or process_role.learns) and (shortage := self.memory.shortage()):
            warn(shortage)

    def load(self, seed: int, warn: Warn, stack: ExitStack) -> "LoadedModel":
        return LoadedModel(self, seed, warn, stack)

    def save_usage(self, folder: Path, dtype: torch.dtype) -> None:
        assert self._usage
        save_usage(folder, self._usage.needing(dtype), self.files)

    def describe(self, info: "ModelInfo") -> str:
        engine = f", sampled by {self.engine.engine}" if self.engine.has_server else ""
        return f"{self.files.adapter or self.files.base} {info}{engine}"

    @property
    def warned_of(self) -> list[str]:
        is_long = any(
            max(lengths) >= self.renderer.context for lengths in self.prompt_lengths.values()
        )
        return ["prompt_too_long"] if is_long else []

    def detokenizer(self, name: str = "") -> Detokenizer:
        return Detokenizer(
            self.renderer.decode, self.files.tokenizer.encode("a", add_special_tokens=False)[-1]
        )

    def _teacher(self, name: str) -> ModelFiles:
        teacher, own = model_files(model_name(name, "teacher")), self.files
        sizes = [files.config.get_text_config().vocab_size for files in (own, teacher)]
        if own.processor or teacher.processor:
            raise UserError("teacher: distillation works only between models that read text alone.")
        if teacher.tokenizer.get_vocab() != own.tokenizer.get_vocab():
            raise UserError(
                f"teacher: {name} has another vocabulary than the model. Choose one of the same family."
            )
        if sizes[0] > sizes[1]:
            raise UserError(
                f"teacher: {name} scores {sizes[1]} token ids, and the model can sample {sizes[0]}."
            )
        if (teacher.context or math.inf) < self.renderer.context:
            raise UserError(
                f"teacher: {name} reads at most {teacher.context} tokens. Set --max-context to that."
            )
        return teacher

    def _launch(self, warn: Warn) -> ServerLaunch | None:
        return plan_launch(
            self.engine,
            self.files,
            self.hardware,
            warn,
            context=self.renderer.context
            if self.files.context or self.prompts.max_context
            else None,
            lora_rank=self.files.adapter_rank or (self.learning.lora_rank if self.learning else 0),
            is_trained=bool(self.learning),
            learns=self.learns,
            neighbours=self.process_role.neighbours,
        )

    def _resolved(self, settings: LearnerSettings) -> LearnerSettings:
        if self.files.adapter and (settings.lora_rank or settings.lora != LoraSettings()):
            raise UserError(
                "The model is an adapter, which is trained further as it is. Remove lora_rank and [lora]."
            )
        if not settings.lora_rank and settings.lora != LoraSettings():
            raise UserError(
                "[lora] applies only with lora_rank. Set --lora-rank 16, or remove the section."
            )
        if settings.lora.target_modules:
            refuse_unknown_layers(self.files.skeleton(), settings.lora.target_modules)
        default = DEFAULT_ADAPTER_LR if settings.lora_rank or self.files.adapter else DEFAULT_LR
        return settings.model_copy(update={"lr": default if settings.lr is None else settings.lr})

    def chat_of(self, split: str, example: Example) -> ChatRequest:
        if not (self.imitates and split == TRAIN):
            return example.chat()
        last_chat, _ = supervised_turns(self.renderer, example)[-1]
        return last_chat

    def _measure(self, split: str, examples: Sequence[Example], warn: Warn) -> list[int]:
        lengths, context = [], self.renderer.context
        most = RENDERED_WITH_IMAGES if self.image_encoder else RENDERED_UP_FRONT
        examples = list(itertools.islice((example for example in examples if example.prompt), most))
        is_taught = self.imitates and split == TRAIN
        for example in examples:
            try:
                if is_taught:  # a reply can be at fault too
                    self.renderer.taught(*supervised_turns(self.renderer, example)[-1])
                lengths.append(len(self.renderer.render(self.chat_of(split, example)).tokens))
            except ContextFull:
                lengths.append(context)
            except BadRequest as error:
                subject = "transcript" if is_taught else "prompt"
                raise UserError(f"{example.place}: the {subject} {error}.") from None
        if long := [index for index, length in enumerate(lengths) if length >= context]:
            problem = (
                f"{len(long)} of {len(lengths)} prompts are too long for the context of {context} tokens; the first is "
                f"{examples[long[0]].place}, with at least {lengths[long[0]]}. Shorten them, raise max_context if you "
                "set it, or choose a model with a longer context."
            )
            if len(long) == len(lengths):
                raise UserError(problem)
            warn(f"{problem} Until then they are skipped and counted.")
        return lengths


class ModelInfo(NamedTuple):
    """What only a process that has loaded the model knows."""

    hardware: Hardware
    tree: bool
    trained: int  # parameters
    compute_paths: str = ""  # which fast paths were chosen, and why others were not

    def __str__(self) -> str:
        return f"on {self.hardware}" + (
            f", {self.trained:,} trained parameters" if self.trained else ""
        )


class LoadedModel:
    """A policy in memory."""

    def __init__(
        self,
        policy: ModelPlan,
        seed: int,
        warn: Warn,
        stack: ExitStack,
        bases: dict[str, Model] | None = None,
    ) -> None:
        """Its frozen weights are shared with the others that are given the same `bases`."""
        self.policy, self.renderer, self._seed, self._stack = policy, policy.renderer, seed, stack
        files, hardware, learning, process_role = (
            policy.files,
            policy.hardware,
            policy.learning,
            policy.process_role,
        )
        if hardware.device.type == "cpu":
            tune_allocator(min(policy.memory.free, 3 * policy.memory.least))
            bound_kernel_caches()
        changes_all = learning is not None and not (learning.lora_rank or files.adapter)
        device = (
            torch.device("cpu") if process_role.ranks > 1 else hardware.device
        )  # only a rank's shard goes to its GPU
        dtype = torch.float32 if changes_all and process_role.learns else hardware.dtype
        self.model = files.load(device, dtype, None if changes_all else bases)
        if learning is None:
            if (
                files.adapter
            ):  # peft loads it as float32, but in its run it was scored in the sampler's dtype
                for parameter in trainable(self.model).values():
                    parameter.data = parameter.data.to(hardware.dtype)
            self.model.requires_grad_(False)
        elif learning.lora_rank:
            adapts_head = policy.may_adapt_head and has_untrained_output(
                self.model, self.renderer.framing_tokens()
            )
            self.model = with_new_adapter(
                self.model, learning, seed, files.revision, adapts_head=adapts_head
            )
        self.parity = check_parity(self.model, policy.image_encoder)
        for module in (
            () if learning and learning.train_vision else vision_modules(self.model).values()
        ):
            module.requires_grad_(False).to(
                hardware.dtype if process_role.ranks == 1 else None
            )  # FSDP2 wants one dtype
        round_tables(self.model, hardware.dtype)
        self.paths = choose_paths(
            self.model, self.parity, hardware, prepacks=policy.memory.prepacks
        )
        if not self.parity.tree:
            warn(
                f"This model runs on its stock cache and unpacked rows, because {self.parity.why_not_tree}. "
                "The results are the same, but slower."
            )
        self._replays = bool(learning and learning.replay_routes and has_experts(self.model))
        if (
            self._replays
            and not policy.imitates
            and (policy.engine.has_server or not self.parity.experts)
        ):
            why = (
                "that needs the built-in engine"
                if self.parity.experts
                else "its routers choose in an unknown way"
            )
            warn(f"This model's expert routes are not replayed, because {why}. Watch logprob_gap.")
        self.info = ModelInfo(
            hardware,
            self.parity.tree,
            sum(p.numel() for p in trainable(self.model).values()),
            self.paths.describe(),
        )

    def worker(
        self, weights: Weights, splits: Mapping[str, Split], code: UserCode, total_steps: int
    ) -> LanguageWorker:
        sampler = self.sampler(weights)
        worker_class = LockstepWorker if isinstance(sampler, LockstepSampler) else LanguageWorker
        max_calls = sampler.settings.max_calls
        return worker_class(
            sampler, code, splits, seed=self._seed, total_steps=total_steps, max_calls=max_calls
        )

    def sampler(self, weights: Weights, prompted_as: ModelPlan | None = None) -> EngineSampler:
        """Return a sampler for this model, with its own prompt settings or another policy's."""
        prompting = prompted_as or self.policy
        return self._sampler_class()(self._engine(), weights, prompting.renderer, prompting.prompts)

    def _sampler_class(self) -> type[EngineSampler]:
        if self.policy.process_role.deterministic:
            return LockstepSampler
        return self._class_for("sampler", EngineSampler)

    def _class_for(self, seam: str, usual: type) -> type:
        """Return the class that one of the run's strategies puts in place of the usual one."""
        for name in self.policy.strategies:
            if name in extensions(seam):
                return extensions(seam)[name]
        return usual

    def sampler_for_clients(self, weights: Weights) -> EngineSampler:
        """Return a sampler that adds no system prompt and no stop strings.

        A server adds those itself, where a client has sent none.
        """
        policy = self.policy
        prompts = policy.prompts.model_copy(update={"system": None, "stop": []})
        renderer = Renderer(policy.files, prompts, policy.image_encoder)
        return EngineSampler(self._engine(), weights, renderer, prompts)

    def _engine(self) -> Engine:
        policy = self.policy
        stop_checker = StopChecker(policy.files.end_tokens, policy.renderer.decode)
        if policy.launch:
            engine = ServerEngine(
                self.model, policy.files.tokenizer, policy.engine, policy.launch, stop_checker
            )
            return self._stack.enter_context(closing(engine))
        return build_local_engine(
            self.model,
            self.paths,
            engine_class=self._class_for("engine", LocalEngine),
            stop_checker=stop_checker,
            cache_tokens=policy.engine.cache_tokens or policy.memory.cache_tokens,
            experts=self.parity.experts if self._replays else None,
            image_encoder=policy.image_encoder,
        )

    def learner(self, total_steps: int, name: str = "") -> LanguageLearner:
        policy = self.policy
        assert policy.learning
        teacher = policy.teacher and _load_teacher(
            policy.teacher, self.model.device, policy.hardware.dtype
        )
        return build_learner(
            self.model,
            policy.files.companion,
            policy.learning,
            parity=self.parity,
            hardware=policy.hardware,
            total_steps=total_steps,
            max_tokens=policy.prompts.max_tokens,
            pack_tokens=policy.learning.pack_tokens or policy.memory.pack_tokens(policy.hardware),
            activation_tokens=policy.memory.activation_tokens,
            policy=name,
            teacher=teacher,
            save_usage=policy.save_usage,
        )


def _load_teacher(files: ModelFiles, device: torch.device, dtype: torch.dtype) -> Model:
    """A trained float32 teacher is rounded as an export would be, or it would lose a part of what it has to teach."""
    teacher = files.load(device, dtype).requires_grad_(False)
    usage = usage_of(files.adapter or files.base) if dtype != torch.float32 else None
    if usage and usage.dtype == "float32":
        exact = files.load(torch.device("cpu"), torch.float32)
        rounding = StochasticRounding()
        for name, parameter in teacher.named_parameters():
            parameter.copy_(rounding(exact.get_parameter(name).detach(), parameter.dtype))
    return teacher


def training_splits(
    recipe: LanguageRecipe, names: Iterable[str], renderer: Renderer | None
) -> dict[str, Split]:
    """Return how the training rows and the named held-out sets are sampled."""
    held_out = Split.for_evaluation(recipe.eval)
    held_out = replace(held_out, sampling=replace(held_out.sampling, is_checkable=recipe.verifies))
    splits = dict.fromkeys(names, held_out)
    splits[TRAIN] = Split(
        recipe.group_size,
        Sampling(recipe.temperature, is_checkable=recipe.verifies),
        demonstrate=partial(demonstrate, renderer) if renderer else None,
        imitates=imitates(recipe),
    )
    return splits
