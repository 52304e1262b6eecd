"""Features: named things that a recipe can have. `compatibility.py` says which of them conflict."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from treadle.config.policies import policies_of
from treadle.config.recipe import AllLearnerSettings, ControlRecipe, LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.control.defaults import DEFAULTS, is_set, unused_settings
from treadle.control.settings import OFFLINE
from treadle.lm.presets import PARTS, PRESETS, SEAMS
from treadle.lm.settings import StrategySettings
from treadle.remote.settings import RemoteRunSettings, host_and_port
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.settings import LOOPBACK, as_list
from treadle.tasks.functions import name_of
from treadle.tasks.settings import MixedTask


def _no_words(recipe: Any) -> Mapping[str, object]:
    return {}


@dataclass(frozen=True)
class Feature:
    """Something that a recipe has or has not."""

    # What the manual calls it, in Markdown.
    name: str
    # Returns a true value for a recipe that has the feature.
    is_in: Callable[[Any], object]
    # Returns words by name, for a message to fill in, from a recipe that has the feature.
    words: Callable[[Any], Mapping[str, object]] = _no_words


def _one_of(names: Collection[str], find: Callable[[Any], list[str]]) -> Feature:
    """Return the feature of having any of `names`. In a message, {name} is the first found."""
    title = ", ".join(f"`{name}`" for name in names)
    return Feature(title, find, lambda recipe: {"name": find(recipe)[0]})


def setting(*keys: str) -> Feature:
    """Return the feature that one of these settings is not at its default."""

    def find(recipe: Any) -> list[str]:
        return [key for key in keys if _is_changed(recipe, key)]

    return _one_of(keys, find)


def method(*names: str) -> Feature:
    """Return the feature that one of these methods is chosen, by a preset or by a setting."""

    def find(recipe: LanguageRecipe) -> list[str]:
        return [name for name in _method_names(recipe) if name in names]

    return _one_of(names, find)


def given(*keys: str) -> Feature:
    """Return the feature that one of these keys is among the values that a command was given."""

    def find(values: Mapping[str, Any]) -> list[str]:
        return [key for key in keys if key in values]

    return _one_of(keys, find)


def without(feature: Feature) -> Feature:
    """Return the feature of lacking another."""
    return Feature(f"no {feature.name}", lambda recipe: not feature.is_in(recipe))


def public_address(key: str) -> Feature:
    """Return the feature that a setting names an address which other machines can reach."""

    def is_public(recipe: LanguageRecipe) -> bool:
        address = getattr(recipe, key)
        if not address:
            return False
        host, _ = host_and_port(address)
        return host not in LOOPBACK

    return Feature(f"`{key}` beyond loopback", is_public)


def _is_changed(recipe: Any, key: str) -> bool:
    """Return whether a recipe has that setting, with another value than its default."""
    field = type(recipe).model_fields.get(key)
    if field is None:
        return False
    value = getattr(recipe, key)
    default = field.get_default(call_default_factory=True)
    if default is None and isinstance(value, str):
        # An empty text clears a setting, as in `--teacher "$UNSET"`.
        return value != ""
    # Data may be an array, which cannot be compared.
    if default is None:
        return value is not None
    return bool(value != default)


def _method_names(recipe: LanguageRecipe) -> list[str]:
    names = []
    for key in (*PARTS, *SEAMS):
        names += [name_of(chosen) for chosen in as_list(getattr(recipe, key))]
    return names


# Any run.


def _most_workers(recipe: Any) -> int:
    _, most = recipe.worker_range
    return most


def _ranks_by_a_metric(recipe: Any) -> bool:
    return bool(recipe.keep_best) and recipe.keep_best != LAST


DETERMINISTIC = setting("deterministic")
ON_RAY = Feature("Ray (`workers`, `learners` or `ray`)", attrgetter("on_ray"))
WORKERS = Feature("`workers`", _most_workers)
RAY_WITHOUT_WORKERS = Feature(
    "Ray without `workers`", lambda recipe: recipe.on_ray and not _most_workers(recipe)
)
SEVERAL_LEARNERS = Feature("several `learners`", lambda recipe: recipe.ranks > 1)
NUMBERED_GPU = Feature(
    "`device` with a number", lambda recipe: ":" in getattr(recipe, "device", "")
)
REWARD_RESOURCES = Feature("`cluster` resources for rewards", attrgetter("cluster.places_rewards"))
KEEP_BEST = Feature("`keep_best` with a metric", _ranks_by_a_metric)


# A language model's rows and rewards.


def _has_held_out_rows(recipe: LanguageRecipe) -> bool:
    """Whether there are enough rows to set some aside shows only when they are read."""
    tables = [dict(recipe), *recipe.tasks.values()]
    return recipe.holdout != 0 or any(table.get("eval_data") is not None for table in tables)


def _has_shared_rows(recipe: LanguageRecipe) -> bool:
    """Supervised learning takes its transcripts from the top of the recipe, also in a mix."""
    if recipe.eval_data is not None:
        return True
    return recipe.data is not None and not imitates(recipe)


def _any_task(has_it: Callable[[MixedTask], object]) -> Callable[[Any], bool]:
    """Return a predicate that holds if one of the recipe's tasks has something."""
    return lambda recipe: any(has_it(task) for task in tasks_of(recipe).values())


def _only_task(has_it: Callable[[MixedTask], object]) -> Callable[[Any], bool]:
    """Return a predicate that holds if the recipe samples for one task, which has something.

    A mix never counts, because its shared settings may be of use to only some of its tasks.
    """

    def is_in(recipe: Any) -> bool:
        first, *others = tasks_of(recipe).values()
        if others or imitates(recipe):
            return False
        return bool(has_it(first))

    return is_in


def _is_single_reply(task: MixedTask) -> bool:
    return not (task.task or task.command)


def _is_given_in_python(task: MixedTask) -> bool:
    return callable(task.task) or callable(task.task_options.get("env"))


HELD_OUT_ROWS = Feature("`eval_data` or `holdout`", _has_held_out_rows)
SHARED_ROWS = Feature("`data` or `eval_data` at the top of the recipe", _has_shared_rows)
TASK = Feature("`task`", _any_task(attrgetter("task")))
COMMAND = Feature("`command`, also in a mix", _any_task(attrgetter("command")))
SINGLE_REPLIES = Feature("rows without a `task` or a `command`", _any_task(_is_single_reply))
TASK_FROM_PYTHON = Feature("a task that is given in Python", _any_task(_is_given_in_python))
ONLY_A_TASK = Feature("`task`, outside a mix", _only_task(attrgetter("task")))
ONLY_REWARDS = Feature("no `task`, outside a mix", _only_task(lambda task: not task.task))
ONLY_SINGLE_REPLIES = Feature("no `task` or `command`, outside a mix", _only_task(_is_single_reply))


# A language model's policies and engine.


def _has_a_policy_that_imitates(recipe: LanguageRecipe) -> bool:
    return any(imitates(policy.recipe) for policy in policies_of(recipe).values())


def _has_a_policy_at_a_provider(recipe: LanguageRecipe) -> bool:
    return any(policy.settings.base_url for policy in policies_of(recipe).values())


def _gpus_of_a_worker(recipe: LanguageRecipe) -> dict[str, float]:
    """Return how many GPUs a worker is given, and how many its engine would use."""
    used = recipe.server.tensor_parallel if recipe.has_server else 1
    return {"given": recipe.cluster.worker_gpus or 1, "used": used}


def _has_mismatched_gpus(recipe: LanguageRecipe) -> bool:
    gpus = _gpus_of_a_worker(recipe)
    return recipe.device != "cpu" and max(1, gpus["given"]) != gpus["used"]


def _starts_a_server_on_any_gpu(recipe: Any) -> bool:
    """A run that listens leaves the sampling to its workers, so it starts no server."""
    is_listening = isinstance(recipe, LanguageRecipe) and recipe.listen
    return recipe.has_server and not recipe.server.has_own_gpus and not is_listening


def _has_a_later_gpu(recipe: Any) -> bool:
    _, _, number = recipe.device.partition(":")
    return number != "" and int(number) > 0


POLICIES = setting("policies")
SFT_POLICY = Feature("a policy whose `algorithm` is `sft`", _has_a_policy_that_imitates)
PROVIDER_POLICY = Feature("a policy with a `base_url`", _has_a_policy_at_a_provider)
SERVER = Feature("`engine` `vllm` or `sglang`", attrgetter("has_server"))
SERVER_ON_ANY_GPU = Feature(
    "`engine` `vllm` or `sglang`, without `server.env.CUDA_VISIBLE_DEVICES`",
    _starts_a_server_on_any_gpu,
)
LATER_GPU = Feature("`device` `cuda:1` or above", _has_a_later_gpu)
MISMATCHED_GPUS = Feature(
    "`cluster.worker_gpus` unlike `server.tensor_parallel`", _has_mismatched_gpus, _gpus_of_a_worker
)
QUANTISED = Feature(
    "`quantize` `4bit` or `8bit`", lambda recipe: recipe.quantize in ("4bit", "8bit")
)
MOMENTS_ON_HOST = Feature(
    "`optimiser_state` `host`", lambda recipe: recipe.optimiser_state == "host"
)
SEVERAL_RANKS = Feature("`learners` above 1", lambda recipe: recipe.ranks > 1)
APPLE_GPU = Feature("`device` `mps`", lambda recipe: recipe.device == "mps")
EARLIER_STAGE = Feature("a stage before the last", lambda recipe: True)


# A language model's learner.

CRITIC_SETTINGS = ("critic_lr", "critic_updates")


def _has_a_critic(recipe: LanguageRecipe) -> bool:
    """A preset that sets up a critic counts, so that its advantage can be replaced."""
    if PRESETS[recipe.algorithm].keys() & set(CRITIC_SETTINGS):
        return True
    # This imports torch, which is slow. Only a recipe with a critic's settings comes here.
    from treadle.lm.learner.trial import chosen_methods

    return chosen_methods(recipe.part(AllLearnerSettings), recipe.max_tokens).needs_critic


def _has_a_loss_that_corrects_lag(recipe: LanguageRecipe) -> bool:
    # This imports torch, which is slow. Only a recipe that chooses a correction comes here.
    from treadle.lm.learner.loss import Objective

    return Objective(recipe.part(AllLearnerSettings)).loss_corrects_lag


CHOSEN_CORRECTION = Feature(
    "`correction` other than the default or `none`",
    lambda recipe: _is_changed(recipe, "correction") and recipe.correction != "none",
)
LOSS_CORRECTS_LAG = Feature(
    "a `loss` that asks for `sampler_ratios`, such as `dppo`",
    _has_a_loss_that_corrects_lag,
    lambda recipe: {"name": name_of(recipe.loss)},
)
SFT = Feature("`algorithm` `sft`", imitates)
CRITIC = Feature("critic", _has_a_critic)
LIMITED_TOKENS = setting("top_k", "top_p")
NO_ADVANTAGE = Feature("`advantage` `none`", lambda recipe: recipe.advantage == "none")
ONE_ROW_A_STEP = Feature("`prompts_per_step` 1", lambda recipe: recipe.prompts_per_step == 1)
ONE_EPISODE_A_ROW = Feature(
    "`group_size` 1", lambda recipe: recipe.group_size == 1 and not imitates(recipe)
)
FEWER_ROWS_THAN_MINIBATCHES = Feature(
    "a smaller `prompts_per_step`", lambda recipe: recipe.prompts_per_step < recipe.minibatches
)
COMPARING_METHOD = method(
    "group_std",
    "group_mean",
    "leave_one_out",
    "batch_std",
    "batch_advantage_std",
    "dynamic",
    "drop_flat",
)


# Remote workers.

LISTEN = setting("listen")
ANY_WORKERS = Feature(
    "`listen` or `workers`", lambda recipe: recipe.listen or WORKERS.is_in(recipe)
)
TOO_LITTLE_STALENESS = Feature(
    "`staleness` below `publish_every` - 1",
    lambda recipe: recipe.staleness < recipe.publish_every - 1,
    lambda recipe: {"least": recipe.publish_every - 1},
)
VERIFY = Feature("`verify`", attrgetter("verify"))
VERIFY_BY_DEFAULT = Feature(
    "`listen` beyond loopback, without `verify`",
    lambda recipe: recipe.verify is None and recipe.verifies,
)
TRUNCATED_EVALUATION = Feature(
    "`eval.top_k`, `eval.top_p`", lambda recipe: recipe.eval.top_k or recipe.eval.top_p < 1
)
TLS_OR_TRUST = Feature(
    "`tls_cert` or `plain_http`", lambda recipe: recipe.tls_cert or recipe.plain_http
)


# Control.


def _settings_of_other_algorithms(recipe: ControlRecipe) -> list[str]:
    return [
        key for key in sorted(unused_settings(recipe.algorithm)) if is_set(getattr(recipe, key))
    ]


def _setting_and_its_algorithms(recipe: ControlRecipe) -> dict[str, str]:
    key = _settings_of_other_algorithms(recipe)[0]
    algorithms = [name for name, defaults in DEFAULTS.items() if key in defaults]
    if key == "cost_limit":
        # A cost limit is for one agent, and mappo is for several.
        algorithms.remove("mappo")
    return {"name": key, "algorithms": ", ".join(algorithms)}


def _has_more_cohorts_than_workers(recipe: ControlRecipe) -> bool:
    least_workers, _ = recipe.worker_range
    return (recipe.cohorts or 1) > max(1, least_workers)


def control_algorithm(*names: str) -> Feature:
    """Return the feature that a control run has one of these algorithms."""
    title = ", ".join(f"`{name}`" for name in names)
    return Feature(f"`algorithm` {title}", lambda recipe: recipe.algorithm in names)


CONTROL_RUN = Feature("a control run", lambda recipe: True)
ENV = Feature("`env`", attrgetter("env"))
ENV_SETTING = setting(
    "env_args",
    "env_ranges",
    "observation_noise",
    "wrappers",
    "atari",
    "frame_stack",
    "max_episode_steps",
    "eval_env",
    "eval_env_args",
)
COST_LIMIT = Feature("`cost_limit`", lambda recipe: recipe.cost_limit is not None)
SMOOTHNESS = Feature("`smoothness`", attrgetter("smoothness"))
RECURRENT = Feature("`recurrent`", attrgetter("recurrent"))
ANY_ALGORITHM = Feature("`algorithm`", lambda recipe: True)
OFFLINE_ALGORITHM = control_algorithm(*OFFLINE)
ONLINE_ALGORITHM = Feature("an `algorithm` that acts", without(OFFLINE_ALGORITHM).is_in)
OTHER_ALGORITHMS_SETTING = Feature(
    "a setting that only other algorithms have",
    _settings_of_other_algorithms,
    _setting_and_its_algorithms,
)
PACED_ACTOR = Feature(
    "`control_rate` while acting",
    lambda recipe: recipe.control_rate and recipe.algorithm not in OFFLINE,
)
LITTLE_STALENESS = Feature("`staleness` below 2", lambda recipe: recipe.staleness < 2)
MORE_COHORTS_THAN_WORKERS = Feature("more `cohorts` than workers", _has_more_cohorts_than_workers)
SEVERAL_GPUS_A_WORKER = Feature(
    "`cluster.worker_gpus` above 1", lambda recipe: (recipe.cluster.worker_gpus or 0) > 1
)
PLAYED_EVALUATIONS = Feature(
    "`env` with `eval_episodes`", lambda recipe: recipe.env and recipe.eval_episodes
)
NO_EVAL_EPISODES = Feature("`eval_episodes` 0", lambda recipe: recipe.eval_episodes == 0)


# `treadle serve`. These read the values that it was given, since a default is no mistake.

LEARN = Feature("`learn`", lambda values: values.get("learn"))
OUT = Feature("`out`", lambda values: values.get("out"))
GIVEN_SERVER = Feature(SERVER.name, lambda values: values.get("engine") in ("vllm", "sglang"))
SETTING_FOR_ROWS = given(
    "data",
    "epochs",
    "holdout",
    "tasks",
    "stages",
    "group_size",
    "algorithm",
    "advantage",
    "credit",
    "keep_best",
    "deterministic",
    "roles",
    "policies",
    *StrategySettings.model_fields,
)
SETTING_FOR_SCALE = given(
    "workers", "max_workers", "learners", "ray", "cluster", *RemoteRunSettings.model_fields
)
