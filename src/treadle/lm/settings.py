"""Settings of models, sampling, evaluation and learning."""

import shlex
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from treadle.lm.presets import AUTO, PRESETS, algorithm_of
from treadle.runtime.extensions import extensions
from treadle.runtime.settings import CommaSeparated, Device, Settings, Share, as_list
from treadle.tasks.settings import Function, PathOrValue

# The metrics that a model can be best at.
QUALITY_METRICS = ("reward", "log", "completion_tokens", "truncated", "entropy")

# What the recipe's own policy is called, among several.
DEFAULT_POLICY = "default"

# Every engine samples within these as it is told. vLLM raises a lower temperature, unless it is 0,
# and refuses a higher one.
MIN_TEMPERATURE = 0.01
MAX_TEMPERATURE = 2.0

# The most tokens that can be recorded at one position of a reply.
MAX_CANDIDATES = 1024

MEMORY_SIZE = TypeAdapter(ByteSize)
LEAST_DEVICE_BYTES = 10**8


def _as_memory_size(given: Any) -> Any:
    """Refuse a size without a unit, which would be so many bytes."""
    if given is None:
        return None
    with suppress(ValidationError):
        if MEMORY_SIZE.validate_python(given) >= LEAST_DEVICE_BYTES:
            return str(given)
    raise ValueError("give a size of 100MB or more with its unit, such as 24GB")


def _as_stop_strings(given: Any) -> Any:
    """Take a single string as a list of one. A comma in it is no separator."""
    if isinstance(given, str):
        return [given]
    return given


def _as_variable_value(given: Any) -> Any:
    """Take a whole number as text, as in `CUDA_VISIBLE_DEVICES=1`."""
    if type(given) is int:
        return str(given)
    return given


def _as_arguments(given: Any) -> Any:
    """Split a line as a shell would."""
    if isinstance(given, str):
        return shlex.split(given)
    return given


def _as_layer_names(given: Any) -> Any:
    """Take layers' names as a list or a line, or as peft's `LoraConfig` holds them."""
    if isinstance(given, set):
        given = sorted(given)
    names = as_list(given)
    if names == ["all-linear"]:
        return []
    return names


def _strategies_field(key: str, description: str) -> Any:
    """Return a field that lists strategies. Its help ends with the experimental ones."""
    names = ", ".join(f"`{name}`" for name in extensions(key))
    if names:
        description += f" Experimental: {names}."
    return Field([], description=description)


def _as_learning_rate(given: Any, as_union: ValidatorFunctionWrapHandler) -> Any:
    """Report a wrong rate once, and not for each of the types that it might have had."""
    try:
        return as_union(given)
    except ValidationError:
        raise ValueError("give a number from 0 to 1, or auto") from None


LearningRate = Annotated[Share | Literal["auto"] | None, WrapValidator(_as_learning_rate)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_stop_strings)
]
Methods = Annotated[list[Function], CommaSeparated]
VariableName = Annotated[str, Field(pattern=r"^\w+$")]
VariableValue = Annotated[str, BeforeValidator(_as_variable_value)]


class ModelSettings(Settings):
    """The model"""

    model: Annotated[str | None, PathOrValue] = None
    """A Hub id, a model folder, an adapter folder or a run folder."""
    processor_kwargs: dict[str, Any] = {}
    """For the processor of a vision-language model, such as `--set
    processor_kwargs.do_image_splitting=false`."""
    device: Device = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a CUDA device if there is one."""
    device_memory: Annotated[str | None, BeforeValidator(_as_memory_size)] = None
    """Plan for a device of this size, such as `24GB`. With it, `treadle check` needs no CUDA
    device."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the model computes in. `auto` is bfloat16 where the hardware has it, and float16 on
    older GPUs, but not for a trained float32 model."""
    quantize: Literal["4bit", "8bit", "none"] | None = None
    """Keep the frozen base under an adapter in fewer bits (QLoRA); by default as in the adapter's
    training, or as in a checkpoint of bitsandbytes."""
    float32_head: bool = True
    """In 16 bits, keep the logits in float32, which brings sampler and learner closer. On a CPU it
    costs some speed."""

    @property
    def device_memory_bytes(self) -> int | None:
        """Return `device_memory` as a number."""
        if self.device_memory is None:
            return None
        return MEMORY_SIZE.validate_python(self.device_memory)


class ServerSettings(Settings):
    """vLLM or SGLang"""

    program: Annotated[str | None, PathOrValue] = None
    """The server's program, such as `vllm-env/bin/vllm`; by default the engine's name on `PATH`."""
    tensor_parallel: int = Field(1, ge=1)
    """GPUs that each server splits the model over."""
    args: Annotated[list[str], BeforeValidator(_as_arguments)] = []
    """More arguments for the server, as a list or one line. They come last, so they override
    Treadle's."""
    env: dict[VariableName, VariableValue] = {}
    """Variables for the server alone, such as `--set server.env.CUDA_VISIBLE_DEVICES=1`."""
    timeout: float = Field(900.0, gt=0)
    """Seconds that the server may take to start, to load weights, or to send any token."""

    @property
    def has_own_gpus(self) -> bool:
        """Say whether the server is told which GPUs to use."""
        return "CUDA_VISIBLE_DEVICES" in self.env


class EngineSettings(Settings):
    """The engine"""

    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """What samples. Treadle starts `vllm` or `sglang` itself, one server for each worker."""
    cache_tokens: int | None = Field(None, ge=1)
    """The most tokens in the built-in engine's KV cache; by default what fits the spare memory,
    or on a CPU a third of it."""
    server: ServerSettings = Field(default_factory=ServerSettings)

    @property
    def has_server(self) -> bool:
        """Say whether a server samples, in place of the built-in engine."""
        return self.engine != "builtin"


class PromptSettings(Settings):
    """Prompts and completions"""

    system: str | None = None
    """A system message for each prompt that has none; by default the one that the model was trained
    with."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `--set
    chat_template_kwargs.enable_thinking=false`."""
    plain_text: bool = False
    """Give text prompts to the model as they are, although it has a chat template."""
    max_tokens: int = Field(256, ge=1)
    """The most tokens that one model call may sample."""
    max_context: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its completion together; by default the model's own limit."""
    stop: StopStrings = []
    """Strings that end a completion. They are trained on, and left out of the text that rewards
    see."""
    image_hosts: Annotated[list[str], CommaSeparated] = []
    """Hosts that images in messages may be fetched from, such as `example.com`. By default no URL
    is fetched."""
    max_calls: int = Field(32, ge=1)
    """The most model calls in one episode of a task."""

    def with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the messages with the `system` message first, unless they have one."""
        if self.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages


class EvalSettings(Settings):
    """Evaluation"""

    samples: int = Field(1, ge=1)
    """Completions for each row: the k of avg@k and pass@k."""
    temperature: float | None = Field(None, ge=0, le=MAX_TEMPERATURE)
    """Up to 2. By default 0 (greedy) for one sample and 1 for more."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the most likely tokens that together have this probability."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the most likely tokens; 0 for all."""

    @property
    def temperature_in_effect(self) -> float:
        """Return the temperature that was given, or else the default for the number of samples."""
        if self.temperature is not None:
            return self.temperature
        return 1.0 if self.samples > 1 else 0.0


class GroupSettings(Settings):
    """Sampling in training"""

    epochs: int | None = Field(None, ge=1)
    """Passes over the data. Without this or `steps`, a run stops when its score no longer rises."""
    prompts_per_step: int = Field(8, ge=1)
    """Rows in each step."""
    group_size: int = Field(8, ge=1)
    """Episodes for each row, whose rewards are compared. `auto` samples fewer where they
    suffice."""
    temperature: float = Field(1.0, ge=MIN_TEMPERATURE, le=MAX_TEMPERATURE)
    """The sampling temperature, from 0.01 to 2."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the most likely of the `top_k` tokens that together have this probability. The
    learner renormalises over them."""
    top_k: int = Field(0, ge=0, le=MAX_CANDIDATES)
    """Sample from this many of the most likely tokens, up to 1,024. 0 means all, or with `top_p`
    64."""
    candidates: int | None = Field(None, ge=0, le=MAX_CANDIDATES)
    """How many of the sampler's most likely tokens are recorded at each position; by default 8 if
    the loss or `widen` needs them."""

    @property
    def limits_tokens(self) -> bool:
        """Say whether training samples from only the most likely tokens."""
        return self.top_k > 0 or self.top_p < 1


class LoraSettings(Settings):
    """LoRA"""

    alpha: float | None = Field(None, gt=0)
    """The adapter's output is scaled by alpha over the rank. By default twice the rank."""
    target_modules: Annotated[list[str], BeforeValidator(_as_layer_names)] = []
    """The names of the layers to adapt; by default every linear layer but the output head, or
    in a mixture of experts those of attention."""


class CreditSettings(Settings):
    """Credit for turns"""

    turns: Literal["advantage", "sum"] = "advantage"
    """Whether a reply's own reward gives it and earlier turns an advantage, or is added to the
    episode's reward."""
    turn_weight: float = Field(1.0, ge=0)
    """What replies' rewards count for, beside the episode's."""
    turn_discount: float = Field(0.9, ge=0, le=1)
    """The share of a turn's advantage that passes to the turn before it."""
    gate: float | None = None
    """An episode whose reward is below this loses its replies' positive rewards."""


class MultiPolicySettings(Settings):
    """Roles and policies"""

    roles: dict[str, str] = {}
    """The policy that plays each role. Any other role has the policy of its own name, or else the
    recipe's."""
    policies: dict[str, dict[str, Any]] = {}
    """Several policies by name, each with settings that override the recipe's. It may be `frozen`,
    or elsewhere."""

    def policy_of(self, role: str) -> str:
        """Return the name of the policy that plays a role."""
        if role in self.roles:
            return self.roles[role]
        if role in self.policies:
            return role
        return DEFAULT_POLICY


class PolicySettings(Settings):
    """What one of several policies has, beside the settings of its model, prompts and learner."""

    frozen: bool = False
    # A Chat Completions endpoint that answers for it, and the variable that holds the key.
    base_url: str | None = Field(None, pattern="^https?://")
    api_key_variable: VariableName = "OPENAI_API_KEY"
    # The policy whose earlier versions it plays. One in every `past_every` of those is kept, and
    # `past_versions` in all.
    past_of: str | None = None
    past_every: int = Field(5, ge=1)
    past_versions: int = Field(4, ge=1)
    temperature: float | None = Field(None, ge=0, le=MAX_TEMPERATURE)
    staleness: int = Field(0, ge=0)  # in its own versions
    prompts_per_step: int = Field(1, ge=1)  # it waits until so many rows have called it

    @property
    def is_trained(self) -> bool:
        """Say whether it has a learner."""
        return not (self.frozen or self.base_url or self.past_of)


class StrategySettings(Settings):
    """Sample efficiency"""

    select: Methods = _strategies_field(
        "select", "Which rows: `drop_solved`, `rlve`, `scaler` or `FILE.py:FUNCTION`."
    )
    sampling: Methods = _strategies_field("sampling", "How to sample: `widen` or `scope_rl`.")
    keep: Methods = _strategies_field(
        "keep",
        "What to keep: `dynamic`, `drop_flat`, `overlong`, `mask_truncated` or `FILE.py:FUNCTION`.",
    )
    reuse: Methods = _strategies_field("reuse", "What to reuse: `replay`.")
    supervise: Methods = _strategies_field(
        "supervise", "What to imitate as well: `answers`, `trim` or `relift`."
    )
    pass_threshold: float | None = None
    """The least reward that these count as a success; by default the sum of the positive
    `reward_weights`, or 1."""


class LearnerSettings(Settings):
    """Learning"""

    algorithm: Literal[*PRESETS] = AUTO  # type: ignore[valid-type]
    """A preset of other settings, which each override it. A recipe that names a loss, an advantage
    or a strategy and no algorithm gets `grpo`. `sft` imitates the transcripts in `data`. `sao` is
    experimental."""
    advantage: Function = "group_std"
    """What an episode's reward is compared with, such as `group_mean`, `whiten`, `gae` or
    `FILE.py:FUNCTION`."""
    loss: Function = "clip"
    """Each token's loss, such as `two_sided`, `sequence_clip`, `cispo` or `FILE.py:FUNCTION`."""
    aggregation: Function = "token_mean"
    """How losses are averaged, such as `episode_mean`, `prompt_mean`, `constant` or
    `FILE.py:FUNCTION`."""
    correction: Function = "truncate"
    """The weight for a lagging sampler, such as `mask`, `sequence_mask`, `f_tis`, `none` or
    `FILE.py:FUNCTION`."""
    kl_estimator: Function = "k3"
    """`k1`, `k2`, `k3` or `FILE.py:FUNCTION`."""
    method_options: dict[str, dict[str, Any]] = {}
    """Fixed arguments by the name of one of these or of a strategy, such as `--set
    method_options.clip.high=0.3`."""
    lr: LearningRate = None
    """AdamW's peak learning rate, or `auto` for one that sets itself, as in the algorithm `auto`.
    The others have 1e-5, or 1e-4 for an adapter."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises to its peak."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: float = Field(1.0, gt=0)
    """A longer gradient is scaled down to this norm."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight of a KL penalty for leaving the starting model, or the `teacher`."""
    teacher: Annotated[str | None, PathOrValue] = None
    """A model with the same vocabulary, given like `model`, that the KL term pulls towards."""
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of a bonus for each token's entropy."""
    minibatches: int = Field(1, ge=1)
    """Parts that a step's groups are dealt into, with an optimiser step for each."""
    update_epochs: int = Field(1, ge=1)
    """Passes over a step's groups."""
    critic_lr: float | None = Field(None, ge=0, le=1)
    """For an advantage that needs values; by default five times `lr`."""
    critic_updates: int = Field(1, ge=1)
    """The critic's optimiser steps on each batch."""
    pack_tokens: int | None = Field(None, ge=1)
    """Tokens in one backward pass; by default what suits the device and its memory. The gradient is
    the same."""
    optimiser_state: Literal["auto", "device", "host"] = "auto"
    """Where AdamW's moments rest between steps. `auto` takes main memory if a GPU is short of
    room. The weights come out the same."""
    dither: bool = False
    """In bfloat16, let small updates act from the first step, so that a rate means what it does in
    float32. It acts when a run starts."""
    replay_routes: bool = True
    """In a mixture of experts, learn through the experts that the built-in engine chose for each
    token (R3)."""
    train_vision: bool = False
    """Train the vision tower and its projection too, or with `lora_rank` give them adapters."""
    lora_rank: int = Field(0, ge=0)
    """Train a LoRA adapter of this rank; 0 trains all weights. An adapter given as `model` is
    trained further."""
    lora: LoraSettings = Field(default_factory=LoraSettings)
    credit: CreditSettings = Field(default_factory=CreditSettings)

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Fill in what the algorithm's preset sets, as far as this class has those fields."""
        values = {"algorithm": algorithm_of(values)} | values
        preset = PRESETS.get(str(values["algorithm"]), {})
        defaults = {key: value for key, value in preset.items() if key in cls.model_fields}
        return defaults | values
